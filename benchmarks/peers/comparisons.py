"""The published comparison methods, batched over episodes. Tests also check ours against these.

Each takes `[episode, 1, image, dim]` features and one-hot targets, and returns the queries' scores.
"""

import torch
import torch.nn.functional as F


def unit(x):
    return F.normalize(x, dim=-1)


def means(weights, x):
    return weights.mT @ x / weights.sum(1)[..., None]


def squared_distances(x, w):
    return x.square().sum(2, True) - 2 * x @ w.mT + w.square().sum(2)[:, None]


def _flat(support, queries):
    return unit(support[:, 0]), unit(queries[:, 0])


def _shifted(s, q):
    return q + s.mean(1, True) - q.mean(1, True)


def _entropy(p):
    return -(p * (p + 1e-12).log()).sum(-1)


def _adam(start, loss, steps, lr):
    w = start.clone().requires_grad_()
    optimiser = torch.optim.Adam([w], lr, fused=True)
    for _ in range(steps):
        optimiser.zero_grad()
        loss(w).sum().backward()
        optimiser.step()
    return w.detach()


def simpleshot(support, y, queries):
    s, q = _flat(support, queries)
    return -squared_distances(q, means(y, s))


def bdcspn(support, y, queries):
    s, q = _flat(support, queries)
    q, w = unit(_shifted(s, q)), unit(means(y, s))
    cosines = q @ w.mT
    nearest = F.one_hot(cosines.argmax(2), y.shape[2])
    surest = (cosines - 9 * (1 - nearest)).topk(8, dim=1).indices
    taken = torch.zeros_like(cosines).scatter(1, surest, 1) * nearest
    x = torch.cat([s, q], 1)
    return q @ unit(means(torch.cat([y, taken], 1) * (10 * x @ w.mT).exp(), x)).mT


def laplacianshot(support, y, queries):
    s, q = _flat(support, queries)
    centre = torch.cat([s, q], 1).mean(1, keepdim=True)
    s, q = unit(s - centre), unit(q - centre)
    x = torch.cat([s, q := _shifted(s, q)], 1)
    cosines = unit(x) @ unit(means(y, s)).mT
    nearest = F.one_hot(cosines.argmax(2), y.shape[2])
    w = (nearest * (10 * cosines).softmax(2)).mT @ x / nearest.sum(1)[..., None]
    unary, apart = squared_distances(q, w), squared_distances(q, q)
    edges = torch.zeros_like(apart).scatter(2, apart.topk(3, largest=False).indices[..., 1:], 1)
    z = (-unary).softmax(2)
    for _ in range(20):
        z = (0.7 * edges @ z - unary).softmax(2)
    return z


def tim(support, y, queries, weights=(0.1, 1, 0.1), entropy=_entropy):
    s, q = _flat(support, queries)
    x, size = torch.cat([s, q], 1), s.shape[1]

    def loss(w):
        p = (15 * (x @ w.mT - w.square().sum(2)[:, None] / 2)).softmax(2)
        fit, p = -(y * (p[:, :size] + 1e-12).log()).sum(2).mean(1), p[:, size:]
        return weights[0] * fit - weights[1] * entropy(p.mean(1)) + weights[2] * entropy(p).mean(1)

    return -squared_distances(q, _adam(means(y, s), loss, 1000, 1e-4))


def alpha_tim(support, y, queries):
    alpha = {1: 2, 2: 5, 3: 5, 4: 5}.get(y.shape[1] // y.shape[2], 7)
    return tim(support, y, queries, (1, 1, 1), lambda p: (1 - (p**alpha).sum(-1)) / (alpha - 1))


def ptmap(support, y, queries):
    s, q = (unit((x.relu() + 1e-6).sqrt()) for x in _flat(support, queries))
    s, q = (unit(x - x.mean(1, True)) for x in (s, q))
    x, w = torch.cat([s, q], 1), means(y, s)

    def assign(w):
        z = (-10 * squared_distances(q, w)).softmax(2)
        for _ in range(1000):
            z = z * (q.shape[1] / y.shape[2] / z.sum(1, True))
            z = z / (rows := z.sum(2, True))
            if (rows - 1).abs().max() < 1e-4:
                break
        return z

    for _ in range(20):
        w = w + 0.2 * (means(torch.cat([y, assign(w)], 1), x) - w)
    return assign(w)


def transductive_finetune(support, y, queries):
    s, q = _flat(support, queries)
    x, size = torch.cat([s, q], 1), s.shape[1]

    def loss(w):
        p = (-torch.cdist(x, w)).softmax(2)
        return -(y * p[:, :size].log()).sum(2).mean(1) + _entropy(p[:, size:]).mean(1)

    return -torch.cdist(q, _adam(means(y, s), loss, 25, 5e-5))


def oslo(support, y, queries):
    x = torch.cat(_flat(support, queries), 1)
    x = unit(x - x.mean(1, True))
    s, q = x[:, : y.shape[1]], x[:, y.shape[1] :]
    cosines, z = q @ unit(means(y, s)).mT, 1 / y.shape[2]
    for _ in range(2):
        inlier = ((z * cosines).sum(2, True) / 0.05).sigmoid()
        z = (inlier * cosines / 0.1).softmax(2)
        cosines = q @ unit(means(torch.cat([y, inlier * z], 1), x)).mT
    return cosines


def prototype_loss(features, y):
    logits = 10 * unit(features) @ unit(means(y, features)).mT
    return -(y * logits.log_softmax(2)).sum(2).mean(1)


def url(support, y, queries):
    s, q = support[:, 0], queries[:, 0]
    alignment = torch.eye(s.shape[2], device=s.device).repeat(len(s), 1, 1).requires_grad_()
    optimiser = torch.optim.Adadelta([alignment], 1.0)
    for _ in range(40):
        optimiser.zero_grad()
        prototype_loss(s @ alignment, y).sum().backward()
        optimiser.step()
    alignment = alignment.detach()
    return unit(q @ alignment) @ unit(means(y, s @ alignment)).mT
