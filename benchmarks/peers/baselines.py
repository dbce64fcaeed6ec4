"""The trained baselines in PyTorch, at 5 ways and 1 shot. Each maps a batch to its loss."""

import torch
import torch.nn.functional as F
from torch import nn

WAYS = 5


def conv_block(inputs, pool=True, outputs=64):
    conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    pooling = nn.MaxPool2d(2) if pool else nn.Identity()
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), pooling, nn.ReLU(inplace=True))


def conv4(pools=4):
    return nn.Sequential(*(conv_block(n, i < pools) for i, n in enumerate((3, 64, 64, 64))))


def closeness(queries, centres):
    return -(queries[:, None] - centres).square().sum(2)


class Classifier(nn.Sequential):
    def forward(self, images, labels):
        return F.cross_entropy(super().forward(images), labels)


class Cosine(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.utils.parametrizations.weight_norm(nn.Linear(64, 60, bias=False))

    def forward(self, x):
        return 2 * self.head(F.normalize(x))


class ProtoNet(nn.Module):
    def __init__(self, pools=4):
        super().__init__()
        self.backbone = conv4(pools)

    def forward(self, images, labels):
        maps = self.backbone(images)
        return F.cross_entropy(self.logits(maps[:WAYS], maps[WAYS:]), labels[WAYS:])

    def logits(self, support, queries):
        return closeness(queries.flatten(1), support.flatten(1))


class MatchingNet(ProtoNet):
    def __init__(self):
        super().__init__()
        self.context, self.reader = nn.LSTM(64, 64, bidirectional=True), nn.LSTMCell(128, 64)

    def logits(self, support, queries):
        support, queries = support.flatten(1), queries.flatten(1)
        memory = support + sum(self.context(support)[0].chunk(2, 1))
        hidden, cell = queries, torch.zeros_like(queries)
        for _ in support:
            seen = (hidden @ memory.T).softmax(1) @ memory
            hidden, cell = self.reader(torch.hstack([queries, seen]), (hidden, cell))
            hidden = hidden + queries
        return 100 * (F.normalize(hidden) @ F.normalize(memory).T).relu()


class RelationNet(ProtoNet):
    def __init__(self):
        super().__init__(pools=2)
        dense = nn.Flatten(), nn.Linear(64, 8), nn.ReLU(), nn.Linear(8, 1)
        self.relation = nn.Sequential(conv_block(128), conv_block(64), *dense)

    def logits(self, support, queries):
        pairs = torch.cat(torch.broadcast_tensors(support, queries[:, None]), 2)
        return self.relation(pairs.flatten(0, 1)).view(-1, WAYS)


class Feat(ProtoNet):
    def __init__(self):
        super().__init__()
        self.attention, self.norm = nn.MultiheadAttention(64, 1, 0.1), nn.LayerNorm(64)

    def adapt(self, x):
        return self.norm(x + F.dropout(self.attention(x, x, x, need_weights=False)[0]))

    def forward(self, images, labels):
        x = self.backbone(images).flatten(1)
        auxiliary = F.cross_entropy(
            closeness(x, self.adapt(x.view(-1, WAYS, 64)).mean(0)) / 64, labels
        )
        logits = closeness(x[WAYS:], self.adapt(x[:WAYS])) / 64
        return F.cross_entropy(logits, labels[WAYS:]) + 0.01 * auxiliary


def adapted(module, inputs, labels, steps):
    """First-order: the gradient passes to the start unchanged."""
    weights = dict(module.named_parameters())
    for _ in range(steps):
        loss = F.cross_entropy(torch.func.functional_call(module, weights, inputs), labels)
        gradients = torch.autograd.grad(loss, list(weights.values()))
        weights = {k: w - 0.01 * g for (k, w), g in zip(weights.items(), gradients, strict=True)}
    return weights


class Maml(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(conv4(), nn.Flatten(), nn.Linear(64, WAYS))

    def forward(self, images, labels):
        weights = adapted(self.network, images[:WAYS], labels[:WAYS], 5)
        logits = torch.func.functional_call(self.network, weights, images[WAYS:])
        return F.cross_entropy(logits, labels[WAYS:])


class MetaTransfer(ProtoNet):
    """It learns the kernels in place of their scales, which costs the same."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(64, WAYS)

    def forward(self, images, labels):
        with torch.no_grad():
            support = self.backbone(images[:WAYS]).flatten(1)
        weights, queries = (
            adapted(self.head, support, labels[:WAYS], 50),
            self.backbone(images[WAYS:]),
        )
        return F.cross_entropy(F.linear(queries.flatten(1), **weights), labels[WAYS:])


MODELS = {
    "baseline": lambda: Classifier(conv4(), nn.Flatten(), nn.Linear(64, 60)),
    "baseline_pp": lambda: Classifier(conv4(), nn.Flatten(), Cosine()),
    **{"protonet": ProtoNet, "matchingnet": MatchingNet, "relationnet": RelationNet},
    **{"maml": Maml, "meta_transfer": MetaTransfer, "feat": Feat},
}
