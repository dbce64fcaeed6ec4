"""Episodes on features in memory, at the batch size that is fastest."""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from cases import EASYFSL

from peers import comparisons, solvers
from peers.timing import COMPILES, DEVICE, GPU, flops, timed

QUERIES = 15
_SLOW = ("head", "tim", "alpha_tim", "url")  # They need no warming up.


def measure(case, short):
    fields = case.fields
    method = EASYFSL[fields["methods"]] if case.peer == "easyfsl" else case.peer
    setting = fields.get("episodes.ways"), fields.get("episodes.shots")
    return _measure(method, fields["datasets"], *setting, 0 if method == "head" else case.count)


def forget():
    _measure.cache_clear()


@functools.cache
def _measure(method, file, ways, shots, count):
    blocks = dict(np.load(file))
    labels, blocks = torch.tensor(blocks.pop("labels")), list(map(torch.tensor, blocks.values()))
    if method in EASYFSL.values():
        return _easyfsl(method, torch.hstack(blocks), labels, ways, shots)
    solve, classes = (
        getattr(solvers, method, None) or getattr(comparisons, method),
        int(labels.max()) + 1,
    )

    def load():
        own = [block.to(DEVICE) for block in blocks]
        transform = {"head": torch.clone, "span": torch.clone, "ridge": solvers.compress}.get(
            method, solvers.unit
        )
        own = [transform(block) for block in own]
        return torch.hstack(own)[None] if method in ("head", "span", "ncc") else torch.stack(own)

    loading, table = min((timed(load) for _ in range(2)), key=lambda result: result[0])
    if not ways:
        return _variable(solve, table, labels, count)
    targets = torch.eye(ways, device=DEVICE).repeat_interleave(shots, 0)
    answers = torch.arange(ways, device=DEVICE).repeat_interleave(QUERIES)

    def run(size, solve=solve):
        per_class = len(labels) // classes
        chosen = torch.rand(size, classes, device=DEVICE).topk(ways).indices
        ranks = torch.rand(size, ways, per_class, device=DEVICE).topk(shots + QUERIES).indices
        rows = (chosen[..., None] * per_class + ranks).split([shots, QUERIES], 2)
        support, queries = (_gather(table, part.flatten(1)) for part in rows)
        scores = solve(support, targets.expand(size, -1, -1), queries)
        return (scores.argmax(2) == answers).float().mean()

    def trial(size):
        if COMPILES or method not in _SLOW:
            run(size)
        repeats = (
            2
            if method == "head"
            else max(min(count, 1024 if GPU else 64) // size, 1 + 2 * (method not in _SLOW))
        )
        seconds, accuracies = timed(lambda: [run(size) for _ in range(repeats)])
        return seconds / repeats / size, 100 * torch.stack(accuracies).mean().item()

    if method == "head":
        sizes, plain = [16 if GPU else 1], functools.partial(solve, whole=False)
    else:
        sizes, plain = [(4, 16), (64, 256), (256, 512), (1000, 3000)][2 * GPU + (ways < 10)], solve
    if method in _SLOW[1:] and not GPU:
        sizes = [4, 16] if ways > 10 or method == "url" else [16, 64]
    work = flops(lambda: run(1, plain))
    seconds, accuracy = min(
        map(trial, [1, *sizes] if ways > 10 and method not in _SLOW and not GPU else sizes)
    )
    seconds += loading / (count or 600)
    return {"seconds": seconds, "accuracy": accuracy, "flops": work, "narrow": method == "head"}


def _gather(table, rows):
    starts = torch.arange(len(table), device=DEVICE)[:, None] * table.shape[1]
    return F.embedding(rows[:, None] + starts, table.flatten(0, 1))


def _variable(solve, table, labels, count):
    """One at a time, unpadded. They are drawn beforehand, by our sampler."""
    from jfsl.data.readers.stored import from_arrays
    from jfsl.data.samplers.variable import Variable

    dataset = from_arrays("", np.ones((len(labels), 1)), [f"{n:04}" for n in labels.tolist()])
    drawn = Variable().within(dataset).sample(dataset.sizes, 0, range(min(count, 100)))

    def run(number):
        e = type(drawn)._make(
            torch.tensor(f.astype(int), device=DEVICE) for f in drawn.take(number)
        )
        own, asked = e.support_mask.sum(), e.query_mask.sum()
        targets = F.one_hot(e.support_labels[None, :own]).float()
        support, queries = (
            _gather(table, e.support[None, :own]),
            _gather(table, e.queries[None, :asked]),
        )
        return (solve(support, targets, queries).argmax(2) == e.query_labels[:asked]).float().mean()

    numbers = range(len(drawn.seeds))
    work = flops(lambda: [run(number) for number in numbers[:20]]) / 20
    seconds, accuracies = timed(lambda: torch.stack([run(number) for number in numbers]))
    return {
        "seconds": seconds / len(numbers),
        "accuracy": 100 * accuracies.mean().item(),
        "flops": work,
    }


def _easyfsl(method, features, labels, ways, shots):
    """As its documentation evaluates on stored features."""
    from easyfsl import methods, utils
    from easyfsl.datasets import FeaturesDataset
    from easyfsl.samplers import TaskSampler

    # Its sampler passes on an argument that PyTorch no longer takes.
    torch.utils.data.Sampler.__init__ = lambda self, data_source=None: None
    dataset = FeaturesDataset(labels.tolist(), features, list(map(str, labels.unique().tolist())))
    model = getattr(methods, method)()

    def run(count):
        sampler = TaskSampler(dataset, ways, shots, QUERIES, count)
        loader = torch.utils.data.DataLoader(
            dataset, batch_sampler=sampler, collate_fn=sampler.episodic_collate_fn
        )
        return 100 * utils.evaluate(model, loader, DEVICE, use_tqdm=False)

    work = flops(lambda: run(1))
    count = max(int(1 / timed(lambda: run(1))[0]), 10)
    seconds, accuracy = timed(lambda: run(count))
    return {"seconds": seconds / count, "accuracy": accuracy, "flops": work}
