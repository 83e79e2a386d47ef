"""Seeded odd batches and datasets. Whatever runs their code is counted, and moves the random state."""

import random
import sys
from collections import Counter, OrderedDict, UserDict, UserList, defaultdict, deque, namedtuple
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

calls = Counter()
Pair = namedtuple("Pair", "inputs labels")
METHODS = ("__len__", "__getitem__", "__iter__", "__contains__", "__repr__", "__bool__", "keys", "values", "items")
PROPERTIES = ("shape", "dtype", "size", "nbytes", "ndim", "X", "__dict__", "__class__")


def notice(what):
    calls[what] += 1
    random.random()


def spying(chance, base):
    """A subclass of `base` that notices the use of some of its methods and attributes."""

    def method(name):
        def call(self, *arguments):
            notice(name)
            return getattr(base, name)(self, *arguments)

        return call

    def attribute(name):
        def get(self):
            notice(name)
            return base if name == "__class__" else (4,)

        return property(get)

    def missing(self, name):
        notice(f"missing {name}")
        raise AttributeError(name)

    def any_attribute(self, name):
        notice(f"attribute {name}")
        return base.__getattribute__(self, name)

    fields = {name: method(name) for name in METHODS if hasattr(base, name) and chance.random() < 0.7}
    fields |= {name: attribute(name) for name in PROPERTIES if chance.random() < 0.25}
    if chance.random() < 0.4:
        fields |= {"__getattr__": missing, "__missing__": missing}
    if chance.random() < 0.3:
        fields["__getattribute__"] = any_attribute
    return type(f"Spying{base.__name__}", (base,), fields)


class Lazy:
    def __init__(self, parts):
        self.parts = parts

    def __len__(self):
        notice("lazy length")
        return len(self.parts)

    def __getitem__(self, key):
        notice("lazy item")
        return self.parts[key]

    def __iter__(self):
        notice("lazy iteration")
        return iter(self.parts)


class LazyMapping(Lazy, Mapping):
    pass


class LazySequence(Lazy, Sequence):
    pass


class Key:
    def __hash__(self):
        notice("hash")
        return 1


@dataclass(slots=True)
class Slotted:
    first: object
    second: object


def _tensors(chance):
    if (torch := sys.modules.get("torch")) is None:
        return []

    class Noticing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            notice("torch function")
            return super().__torch_function__(function, types, args, kwargs)

    spy = spying(chance, torch.Tensor)
    return [
        lambda size: torch.zeros(size, 9),
        lambda size: torch.zeros(size, 9).as_subclass(Noticing),
        lambda size: torch.zeros(size, 9).as_subclass(spy),
        lambda size: torch.eye(size).to_sparse(),
    ]


def batch_maker(chance, depth=0):
    """A function from a number of samples to a batch, always of one structure."""
    if depth > 2 or chance.random() < 0.15 * (depth + 1):
        array, text = spying(chance, np.ndarray), spying(chance, str)
        leaves = [
            lambda size: np.zeros((size, 9), int),
            lambda size: np.zeros((size, 9), int).view(array),
            lambda size: [text("word")] * size,
            lambda size: (notice("generator") for _ in range(size)),
            lambda size: deque(range(size)),
            lambda size: None,
        ]
        return chance.choice(leaves + _tensors(chance))
    parts = [batch_maker(chance, depth + 1) for _ in range(2)]
    mapping = chance.choice([dict, OrderedDict, UserDict, LazyMapping])
    sequence = chance.choice([list, tuple, UserList, LazySequence, Lazy])
    mapping, sequence = (spying(chance, kind) if chance.random() < 0.6 else kind for kind in (mapping, sequence))
    containers = [
        lambda values: mapping(dict(zip("xy", values, strict=True))),
        lambda values: {Key(): value for value in values},
        lambda values: defaultdict(lambda: notice("default"), {random.choice("ab"): values[0]}),
        sequence,
        lambda values: Pair(*values),
        lambda values: Slotted(*values),
    ]
    contain = chance.choice(containers)
    return lambda size: contain([part(size) for part in parts])


def changing_batches(chance):
    """Now and then, one of another structure."""
    usual, other = batch_maker(chance), batch_maker(chance)
    return lambda size: (usual if random.random() < 0.8 else other)(size)


def dataset(chance):
    """For a DataLoader."""
    from torch.utils import data

    class Rows(data.Dataset):
        def __len__(self):
            return 24

        def __getitem__(self, index):
            return index + random.random()

    class ManyRows(Rows):
        def __getitems__(self, indices):
            return [index + np.random.rand() for index in indices]

    class Stream(data.IterableDataset):
        def __iter__(self):
            return (index + random.random() for index in range(24))

    class OwnIterator(data.IterableDataset):
        def __iter__(self):
            self.left = 24
            return self

        def __next__(self):
            self.left -= 1
            if self.left < 0:
                raise StopIteration
            return random.random()

    kind = chance.choice([Rows, ManyRows, Rows, Stream, OwnIterator])
    made = spying(chance, kind)()
    for _ in range(0 if issubclass(kind, data.IterableDataset) else chance.randrange(3)):
        indices = chance.choice([list, LazySequence])(list(range(20)))
        subset = spying(chance, data.Subset) if chance.random() < 0.2 else data.Subset
        made = subset(made, indices) if chance.random() < 0.5 else data.ConcatDataset([made, Rows()])
    return made, not issubclass(kind, data.IterableDataset)
