"""Count the samples in a batch from its structure. None of the batch's own code runs, and no sample is read."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from types import CoroutineType
from typing import Any, NamedTuple

from unstall.capture import peeking, versions
from unstall.capture.peeking import MAX_DEPTH, SCALARS, members
from unstall.runfile.codes import UNKNOWN, CallFlag

Step = tuple[type, Callable[[Any], Any]]
"""The class of a part of the batch, and the way on from an object of exactly that class."""

MAX_COLUMNS = 16
_MAX_VISITS = 256
_PATIENCE = 32
_MAX_FIELDS = 3  # a list of more look-alike arrays than this is a list of samples


class _Column(NamedTuple):
    """A part of the batch that may have one entry for each sample."""

    path: tuple[Step, ...]  # which ends at its sizes
    sizes: tuple[int, ...]  # its first two dimensions
    is_sure: bool = True

    def counter(self, axis: int) -> Callable[[Any], int]:
        """A quick function that reads this column's size from batches like the one surveyed, and raises for others."""
        path = self.path

        def count(part: Any) -> int:
            for kind, get in path:
                if type(part) is not kind:
                    raise LookupError
                part = get(part)
            if type(size := part[axis]) is not int:
                raise LookupError
            return size

        return count


class SampleCounter:
    """Learns where one loader's batches keep their size.

    The caller tries `quick(batch)`, and turns to `survey` if that raises or differs from the count it expected.
    """

    def __init__(self) -> None:
        self.quick: Callable[[Any], int] = _unlearned
        self.flags = 0
        """What the rows of these batches are to say: `Seen.GUESSED` and `Seen.UNTIMED`."""
        self._confirmed = False
        self._fruitless = 0
        """The surveys in a row that have not changed a count."""

    def survey(self, batch: object, expected: int, usual: int = UNKNOWN, *, collated: bool) -> int:
        """Count by looking through the batch.

        `expected` is how many items went in, or UNKNOWN. If `collated`, they went into this very batch, and only
        a collate function that drops some can make the count differ. `usual` is the loader's setting, if it has one.
        """
        self._fruitless += 1
        if collated and not self._confirmed and self._fruitless > _PATIENCE and self._fruitless % _PATIENCE:
            return expected  # these batches do not show their size, as when samples are packed
        count, guessed = self._count(batch, expected, usual, collated)
        if count != expected:
            self._fruitless = 0
        self.flags = CallFlag.GUESSED * guessed | CallFlag.UNTIMED * _is_unfinished(batch)
        return count

    def _count(self, batch: object, expected: int, usual: int, collated: bool) -> tuple[int, bool]:
        columns = list(itertools.islice(_columns(batch, (), itertools.count()), MAX_COLUMNS))
        for axis in (0, 1):
            for column in columns:
                if column.sizes[axis : axis + 1] == (expected,):
                    self.quick, self._confirmed = column.counter(axis), True
                    return expected, False
        if not columns:
            if expected != UNKNOWN:
                return expected, False
            if usual != UNKNOWN:
                return usual, True  # the last one may be shorter
            if _is_one_sample(batch):
                self.quick = lambda _: 1
                return 1, False
            return UNKNOWN, False
        votes = Counter(column.sizes[0] for column in columns)
        if collated:
            size = columns[0].sizes[0]
            dropped_some = len(votes) == 1 and size < expected and (self._confirmed or 2 * size >= expected > 2)
            return size if dropped_some else expected, False
        # Time-major sequences beside their labels tie on the first axis; the second one settles it.
        second = {size for column in columns for size in column.sizes[1:]}
        best = max(columns, key=lambda c: (votes[c.sizes[0]], c.sizes[0] in second, len(c.sizes) == 1, -c.sizes[0]))
        self.quick = best.counter(0)
        return best.sizes[0], len(votes) > 1 or not best.is_sure


def _unlearned(batch: object) -> int:
    raise LookupError


def _is_unfinished(batch: object) -> bool:
    """Whether the loop has yet to wait for its data, in a way that is not timed."""
    bases = {(peeking.package_of(base), base.__name__) for base in type(batch).__mro__}
    if any(package == "anndata" for package, _ in bases):
        return not versions.is_known("anndata") and members(batch).get("_is_view", True) is True
    futures = {("concurrent", "Future"), ("_asyncio", "Future"), ("asyncio", "Future")}
    return type(batch) is CoroutineType or not bases.isdisjoint(futures)


def _is_one_sample(value: object) -> bool:
    if not issubclass(type(value), (dict, list, tuple)):
        inside = _mapped(value) if Mapping in type(value).__mro__ else {}
        return all(map(_is_one_sample, inside.values())) if inside else _is_scalar(value)
    return all(map(_is_scalar, members(value, MAX_COLUMNS).values()))


def _is_scalar(value: object) -> bool:
    return issubclass(type(value), SCALARS) or peeking.shape(value) == ()


def _sizes_of_sequence(value: object) -> tuple[int | None]:
    return (peeking.length(value),)


def _columns(value: Any, path: tuple[Step, ...], visits: Iterator[int]) -> Iterator[_Column]:
    kind = type(value)
    if value is None or issubclass(kind, SCALARS) or len(path) > MAX_DEPTH or next(visits) > _MAX_VISITS:
        return
    if (shape := peeking.shape(value)) is not None and (read := peeking.shape_reader(kind)) is not None:
        if shape:
            yield _Column((*path, (kind, read)), shape[:2])
        return
    as_sequence = (*path, (kind, (lambda items: (len(items),)) if kind in (list, tuple) else _sizes_of_sequence))
    if issubclass(kind, (list, tuple)) and (sure := _holds_samples(value, nested=bool(path))) is not None:
        yield _Column(as_sequence, (peeking.length(value) or 0,), is_sure=sure)
        return
    found = False
    for key, part in _parts(value).items():
        for column in _columns(part, (*path, (kind, peeking.member_reader(kind, key))), visits):
            found = True
            yield column
    is_record = issubclass(kind, (dict, list, tuple)) or Mapping in kind.__mro__
    if not found and not is_record and (length := peeking.length(value)) is not None:
        yield _Column(as_sequence, (length,), is_sure=False)


def _parts(value: Any) -> dict[Any, Any]:
    inside = members(value, _MAX_VISITS)
    if issubclass(type(value), (dict, list, tuple)):
        return inside
    if Mapping in type(value).__mro__:
        return _mapped(value)
    if "X" in inside or peeking.class_attribute(type(value), "X") is not None:
        return {"X": inside.get("X")}  # the matrix of a single-cell batch, beside per-gene tables
    public = {name: part for name, part in inside.items() if type(name) is str and not name.startswith("_")}
    # A graph of PyTorch Geometric, for one, keeps all its fields in a mapping of its own.
    return public or {name: part for name, part in inside.items() if Mapping in type(part).__mro__}


def _mapped(mapping: object) -> dict[Any, Any]:
    """A mapping of the program's or a library's own keeps its items in a dictionary, unless it makes them on demand."""
    return {
        name: part for name, part in members(mapping).items() if issubclass(type(part), dict) and dict.__len__(part)
    }


def _holds_samples(items: list[Any] | tuple[Any, ...], *, nested: bool) -> bool | None:
    """None if the items are the fields of a batch. Otherwise they are its samples: whether that is certain."""
    head, count = list(members(items, MAX_COLUMNS).values()), peeking.length(items) or 0
    is_tuple = issubclass(type(items), tuple)
    if peeking.class_attribute(type(items), "_fields") is not None or len(set(map(type, head)) - {list, tuple}) > 1:
        return None
    if not head or issubclass(type(head[0]), SCALARS):
        return True
    shapes = list(map(peeking.shape, head))
    if None in shapes:  # records or rows: columns of one length, or else samples
        rows = [item for item in head if issubclass(type(item), (list, tuple))]
        if is_tuple and not nested:
            return None
        if count > _MAX_FIELDS:
            return True
        holds_arrays = any(peeking.shape(part) for row in rows for part in members(row, 1).values())
        are_columns = len(rows) == len(head) and len(set(map(peeking.length, rows))) == 1
        return None if are_columns and not holds_arrays and not nested else False
    if len({(len(shape or ()), peeking.dtype_name(item)) for shape, item in zip(shapes, head, strict=True)}) > 1:
        return None
    if len({(shape or ())[:1] for shape in shapes}) > 1 or shapes[0] == ():
        return nested or not is_tuple or None  # ragged
    if is_tuple and not nested:
        return None
    return False if count > _MAX_FIELDS else None
