"""Count the samples in a batch from its structure. Nothing here reads a sample, or advances an iterator."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

from unstall.model.codes import UNKNOWN

Getter = Callable[[Any], Any]

MAX_DEPTH = 6
MAX_COLUMNS = 16
_MAX_VISITS = 256
_MAX_FIELDS = 3  # a list of more look-alike arrays than this is a list of samples
SCALARS = (str, bytes, int, float, bool)


class _Column(NamedTuple):
    """A part of the batch that may have one entry for each sample."""

    path: tuple[Getter, ...]
    sizes: tuple[int, ...]  # its first two dimensions
    is_array: bool
    is_sure: bool = True

    def counter(self, axis: int) -> Callable[[Any], int]:
        """A quick function that reads this column's size from batches like the one surveyed."""
        path = self.path
        if self.is_array and len(path) == 1:  # the usual case, without a loop
            (get,) = path
            return lambda batch: get(batch).shape[axis]
        size: Getter = (lambda array: array.shape[axis]) if self.is_array else len

        def count(batch: Any) -> int:
            for get in path:
                batch = get(batch)
            return size(batch)  # type: ignore[no-any-return]

        return count if path else size


class SampleCounter:
    """Learns where one loader's batches keep their size.

    The caller tries `quick(batch)`, and turns to `survey` if that raises or differs from the count it expected.
    """

    def __init__(self) -> None:
        self.quick: Callable[[Any], int] = _unlearned
        self.guessed = False
        self._confirmed = False

    def survey(self, batch: object, expected: int, *, collated: bool) -> int:
        """Count by looking through the batch.

        `expected` is how many items went in, or UNKNOWN. If `collated`, they went into this very batch, and only
        a collate function that drops some can make the count differ.
        """
        columns = list(itertools.islice(_columns(batch, (), itertools.count()), MAX_COLUMNS))
        for axis in (0, 1):
            for column in columns:
                if column.sizes[axis : axis + 1] == (expected,):
                    self.quick, self.guessed, self._confirmed = column.counter(axis), False, True
                    return expected
        if not columns:
            if expected == UNKNOWN and _is_one_sample(batch):
                self.quick = lambda _: 1
                return 1
            return expected
        votes = Counter(column.sizes[0] for column in columns)
        if collated:
            size = columns[0].sizes[0]
            dropped_some = len(votes) == 1 and size < expected and (self._confirmed or 2 * size >= expected > 2)
            return size if dropped_some else expected
        # Time-major sequences beside their labels tie on the first axis; the second one settles it.
        second = {size for column in columns for size in column.sizes[1:]}
        best = max(columns, key=lambda c: (votes[c.sizes[0]], c.sizes[0] in second, len(c.sizes) == 1, -c.sizes[0]))
        self.quick = best.counter(0)
        self.guessed = len(votes) > 1 or not best.is_sure
        return best.sizes[0]


def _unlearned(batch: object) -> int:
    raise LookupError


def _is_one_sample(value: object) -> bool:
    parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, (tuple, list)) else [value]
    return all(isinstance(part, SCALARS) or _shape(part) == () for part in itertools.islice(parts, MAX_COLUMNS))


def _shape(value: object) -> tuple[int, ...] | None:
    try:
        shape = value.shape  # type: ignore[attr-defined]
        return tuple(int(shape[axis]) for axis in range(len(shape)))
    except (AttributeError, KeyError, TypeError, ValueError, RuntimeError):  # as nested and ragged tensors raise
        return None


def _columns(value: Any, path: tuple[Getter, ...], visits: Iterator[int]) -> Iterator[_Column]:
    if value is None or isinstance(value, SCALARS) or len(path) > MAX_DEPTH or next(visits) > _MAX_VISITS:
        return
    if (shape := _shape(value)) is not None:
        if shape:
            yield _Column(path, shape[:2], is_array=True)
        return
    if isinstance(value, (list, tuple)) and (sure := _holds_samples(value, nested=bool(path))) is not None:
        yield _Column(path, (len(value),), is_array=False, is_sure=sure)
        return
    found = False
    for get in itertools.islice(_parts(value), _MAX_VISITS):
        for column in _columns(get(value), (*path, get), visits):
            found = True
            yield column
    if not found and not isinstance(value, (Mapping, list, tuple)) and hasattr(type(value), "__len__"):
        yield _Column(path, (len(value),), is_array=False, is_sure=False)


def _parts(value: Any) -> Iterator[Getter]:
    if isinstance(value, Mapping):
        return map(itemgetter, value)
    if isinstance(value, (list, tuple)):
        return map(itemgetter, range(len(value)))
    names = [*getattr(value, "__dict__", ()), *getattr(value, "__dataclass_fields__", ())]
    if "X" in names or hasattr(type(value), "X"):  # the matrix of a single-cell batch, beside per-gene tables
        return iter([attrgetter("X")])
    return (attrgetter(name) for name in dict.fromkeys(names) if name.isidentifier() and name[0] != "_")


def _holds_samples(items: list[Any] | tuple[Any, ...], *, nested: bool) -> bool | None:
    """None if the items are the fields of a batch. Otherwise they are its samples: whether that is certain."""
    head = items[:MAX_COLUMNS]
    if hasattr(items, "_fields") or len({type(item) for item in head} - {list, tuple}) > 1:
        return None
    if not head or isinstance(head[0], SCALARS):
        return True
    shapes = [_shape(item) for item in head]
    if None in shapes:  # records or rows: columns of one length, or else samples
        lengths = {len(item) if isinstance(item, (list, tuple)) else None for item in head}
        if isinstance(items, tuple) and not nested:
            return None
        if len(items) > _MAX_FIELDS:
            return True
        holds_arrays = any(_shape(part) for item in head if isinstance(item, (list, tuple)) for part in item[:1])
        return None if None not in lengths and len(lengths) == 1 and not holds_arrays and not nested else False
    if len({(len(shape or ()), str(getattr(item, "dtype", ""))) for shape, item in zip(shapes, head, strict=True)}) > 1:
        return None
    if len({(shape or ())[:1] for shape in shapes}) > 1 or shapes[0] == ():
        return nested or isinstance(items, list) or None  # ragged
    if isinstance(items, tuple) and not nested:
        return None
    return False if len(items) > _MAX_FIELDS else None
