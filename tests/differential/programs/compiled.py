"""The graphs that torch.compile makes in and around a loader."""

import observing
import torch
from torch.utils.data import DataLoader, Dataset

observing.merge_output()
torch.set_num_threads(1)


def showing(graph, inputs):
    observing.say("graph", [str(node.target) for node in graph.graph.nodes if node.op.startswith("call")])
    return graph.forward


@torch.compile(fullgraph=True, backend=showing)
def normalise(row):
    return (row - 1) / 2


class Rows(Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 3000

    def __getitem__(self, index):
        return self.transform(torch.full((4,), 3.0))


def get_batch():
    return torch.ones(4, 2) * 3


def batches():
    for _ in range(3):
        yield torch.ones(4, 2) * 5


class Shards:
    def __iter__(self):
        return map(torch.ones, [4] * 9)


class Counter:
    def __iter__(self):
        return self

    def __next__(self):
        return torch.ones(4) * 7


@torch.compile(backend=showing)
def step(iterator, weight):
    weight = weight * 2
    return (next(iterator) * weight).sum()


@torch.compile(backend=showing)
def epoch(loader, weight):
    weight = weight + 1
    for batch in loader:
        weight = weight + batch.sum()
    return weight


@torch.compile(fullgraph=True, backend=showing)
def whole_step(weight):
    return (get_batch() * weight).sum() + sum(batch.sum() for batch in batches())


observing.say(sum(float(batch.sum()) for batch in DataLoader(Rows(normalise), 100)))
for workers in (0, 1):
    loader = DataLoader(range(200), 4, num_workers=workers, multiprocessing_context="fork" if workers else None)
    iterator = iter(loader)
    observing.say([float(step(iterator, torch.ones(()))) for _ in range(40)], epoch(loader, torch.ones(())))
for iterator in (iter(Shards()), iter(Counter()), batches()):
    observing.say([float(step(iterator, torch.ones(()))) for _ in range(3)])
observing.say([float(whole_step(torch.ones(()))) for _ in range(3)], get_batch().shape)
observing.say(torch.compile(get_batch, fullgraph=True, backend=showing)().sum())
