"""A DataLoader's nodes: its datasets, and its collate function.

The datasets are the user's, and stay untouched. For the length of a timed batch, the fetcher has stand-ins instead.
"""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any

from unstall.capture.graph import describing
from unstall.capture.graph.nodes import MAX_APART, Node, budget, local
from unstall.capture.inspection.objects import members, safe_length
from unstall.capture.sources.iterators import time_as_node

# Each container, and its attribute for the dataset or datasets inside.
_CONTAINERS = {"Subset": "dataset", "ConcatDataset": "datasets", "StackDataset": "datasets"}
_SWAPPING_CALLS = 20  # putting the stand-ins in costs as much as timing so many calls
_SETTINGS = ("batch_size", "num_workers", "prefetch_factor", "pin_memory", "drop_last")


def adapt() -> None:
    """Note where torch's own datasets are made."""
    module = sys.modules["torch.utils.data.dataset"]
    for kind in (*_containers(), module.TensorDataset, module.ChainDataset):
        describing.note_sites(kind)


def loader_node(loader: Any, consumer: Node, slot: str, location: str | None) -> Node | None:
    """The node for the loader itself, with its inputs described."""
    fields = members(loader)
    settings = describing.settings({name: fields.get(name) or None for name in _SETTINGS})
    collate = fields.get("collate_fn")
    # A loader that the same line builds again with other settings is drawn beside the first.
    slot = f"{slot}.{describing.fingerprint((settings, describing.name(collate)))}"
    if consumer.path[-1:] == (slot,):  # a subclass's `__iter__` has called its base's
        return consumer
    workers = int(fields.get("num_workers") or 0) or None
    node = consumer.input(slot, type(loader).__name__, settings, location, waits=workers)
    if collate is not None:
        place = describing.location(collate, location)
        node.input("collate", describing.name(collate), describing.parameters(collate), place, processes=workers)
    return node


class Tap:
    """Times the batches of one epoch that the budget pays for, and counts the others."""

    def __init__(self, loader: Node, dataset: object, apart: dict[str, int]) -> None:
        self._loader = loader
        # A worker has no name for it, and the analysis takes the trainer's.
        self._collate = loader.input("collate", "", "", None, **apart)
        self._dataset: _Dataset | None = _Dataset(dataset, self._collate, "0")
        self._source = self._dataset.node
        # A stream may be another library's pipeline, which must find its consumer also in an untimed batch.
        self._streams = (
            not loader.waits and sys.modules["torch.utils.data.dataset"].IterableDataset in type(dataset).__mro__
        )

    def open(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call what makes the iterator or the fetcher."""
        return self._loader.run(*[self._source.run] * self._streams, function, *arguments)

    def attach(self, fetcher: Any) -> None:
        """Leave the stand-ins with the fetcher, if any. Kept here, a dataset that has its iterator would never go."""
        stand_in, self._dataset = self._dataset, None
        if fetcher is not None:
            fetcher._unstall_dataset = stand_in

    def in_trainer(self, advance: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """`advance`, for an iterator with or without workers."""
        loader, collate = self._loader, self._collate
        untimed = functools.partial(self._source.enclose, advance) if self._streams else advance

        def tapped(iterator: Any) -> Any:
            state = local.state
            if budget.calls > 0 or state.inside >= 0:
                return loader.call(self._swapped, getattr(iterator, "_dataset_fetcher", None), advance, iterator)
            batch = untimed(iterator)
            loader.elements += state.node is not loader
            collate.elements += 1
            return batch

        return functools.partial(loader.call, advance) if loader.waits else tapped

    def untimed(self, advance: Callable[[Any], Any]) -> tuple[Callable[[Any], Any], Node, Node] | None:
        """For `Epoch.untimed`, if that can do all that `in_trainer` does for an untimed batch."""
        return None if self._loader.waits or self._streams else (advance, self._loader, self._collate)

    def in_worker(self, fetch: Callable[[Any, Any], Any], fetcher: Any, index: Any) -> Any:
        """`fetch(fetcher, index)`."""
        if budget.calls > 0:
            return self._loader.run(self._swapped, fetcher, fetch, fetcher, index)
        batch = self._source.enclose(fetch, fetcher, index) if self._streams else fetch(fetcher, index)
        self._collate.elements += 1
        return batch

    def _swapped(self, fetcher: Any, function: Callable[..., Any], *arguments: Any) -> Any:
        # Not through `vars`, after which Python would read all of the object's attributes more slowly.
        dataset = getattr(fetcher, "_unstall_dataset", None)
        if dataset is None or fetcher.dataset is not dataset.dataset:
            return function(*arguments)
        budget.calls -= _SWAPPING_CALLS
        name = "dataset_iter" if hasattr(fetcher, "dataset_iter") else "dataset"
        source, collate = getattr(fetcher, name), fetcher.collate_fn
        try:
            setattr(fetcher, name, dataset if name == "dataset" else time_as_node(source, self._source))
            fetcher.collate_fn = functools.partial(self._collate.call, collate)
            return function(*arguments)
        finally:
            setattr(fetcher, name, source)
            fetcher.collate_fn = collate


class _Dataset:
    """Stands in for a dataset that is read by index."""

    def __init__(self, dataset: Any, consumer: Node, slot: str, copies: str = "") -> None:
        self.dataset = dataset
        kind, name = type(dataset), describing.name(dataset)
        container = next((base for base in _containers() if _reads_like(kind, base)), None)
        if container and not _holds_plainly(dataset, _CONTAINERS[container.__name__]):
            container = None
        settings = _size(dataset, container) if container else describing.parameters(dataset)
        place = describing.location(dataset, consumer.description.get("location") if kind in (list, tuple) else None)
        self.node = consumer.input(slot, name, describing.listed(copies, settings), place, counted=False)
        self._reader: Any = _View(dataset, _CONTAINERS[container.__name__], self.node) if container else dataset
        self._kind = kind if container else None

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        if self._kind is None:
            return self.node.call(_index, self.dataset, index)
        return self.node.call(self._kind.__getitem__, self._reader, index)

    @property
    def __getitems__(self) -> Any:
        many = self.dataset.__getitems__
        if not callable(many):
            return many
        return functools.partial(self.node.call_many, *((many.__func__, self._reader) if self._kind else (many,)))


def _index(dataset: Any, index: Any) -> Any:
    return dataset[index]


class _View:
    """A container as its own methods see it, with stand-ins for the datasets that it holds at that moment."""

    def __init__(self, container: Any, field: str, node: Node) -> None:
        self._container, self._field, self._node = container, field, node
        self._inside: dict[object, _Dataset] = {}
        self._held = object.__getattribute__(container, "__dict__")
        held = self._held[field]
        keys = [0] if field == "dataset" else held if isinstance(held, dict) else range(len(held))
        for key in itertools.islice(keys, MAX_APART):
            self._stand_in(key)

    def __len__(self) -> int:
        return len(self._container)

    def __getattr__(self, name: str) -> Any:
        held = getattr(self._container, name)
        if name != self._field:
            return held
        if name == "dataset":
            return self._stand_in(0)
        if isinstance(held, dict):
            return {key: self._stand_in(key) for key in held}
        return tuple(map(self._stand_in, range(len(held)))) if isinstance(held, tuple) else _Members(self._stand_in)

    def _stand_in(self, key: Any) -> _Dataset:
        held = self._held[self._field]
        dataset = held if self._field == "dataset" else held[key]
        if key not in self._inside or self._inside[key].dataset is not dataset:
            many = self._field != "dataset" and len(held) > MAX_APART
            slot, copies = (describing.name(dataset), f"among {len(held):,}") if many else (str(key), "")
            self._inside[key] = _Dataset(dataset, self._node, slot, copies)
        return self._inside[key]


class _Members:
    """A ConcatDataset's list, which may be long, and is only indexed."""

    def __init__(self, stand_in: Callable[[int], _Dataset]) -> None:
        self._stand_in = stand_in

    def __getitem__(self, index: int) -> _Dataset:
        return self._stand_in(index)


def _containers() -> list[Any]:
    module = sys.modules["torch.utils.data.dataset"]
    return [getattr(module, name) for name in _CONTAINERS if hasattr(module, name)]


def _reads_like(kind: type, container: type) -> bool:
    methods = ("__getitem__", "__getitems__", "__getattribute__")
    return issubclass(kind, container) and all(getattr(kind, m, None) is getattr(container, m, None) for m in methods)


def _holds_plainly(container: object, field: str) -> bool:
    """Whether its datasets are in a field of its own, and if they are several, in a built-in collection."""
    held = members(container).get(field)
    return held is not None and (field == "dataset" or type(held) in (list, tuple, dict))


def _size(dataset: Any, container: type) -> str:
    """From its fields, since `len()` may run the program's code."""
    fields = members(dataset)
    if container.__name__ == "ConcatDataset":
        return describing.settings({"length": fields["cumulative_sizes"][-1]})
    return describing.settings(
        {"length": fields["_length"] if "_length" in fields else safe_length(fields.get("indices"))}
    )
