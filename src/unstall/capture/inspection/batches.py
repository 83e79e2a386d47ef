"""Walk through a nested batch, and count its samples from its structure.

None of the batch's own code runs, so a lazy view stays unread.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from types import CoroutineType
from typing import Any, NamedTuple

from unstall.capture.inspection import objects
from unstall.capture.inspection.objects import CONTAINER_TYPES, SCALAR_TYPES, members, safe_length, safe_shape
from unstall.capture.inspection.versions import is_known_version
from unstall.libraries import find_library
from unstall.runfile.codes import UNKNOWN, CallFlag

MAX_NESTING = 6
_MAX_PARTS = 4096

# Counting may happen for every batch, so it looks at less of one than other walks do.
_MAX_COUNTING_PARTS, _MAX_COLUMNS = 512, 16
# After this many surveys in a row that only confirmed the collated count, only one batch in this many is surveyed.
_SURVEY_PATIENCE = 32
# A list of more look-alike arrays than this is a list of samples, and not a batch's fields.
_MAX_FIELDS = 3


class BatchPart(NamedTuple):
    """A value inside a batch."""

    value: Any
    path: tuple[tuple[type, Any], ...] = ()
    """The way from the batch to the value: each container's class, and the key or attribute name within it."""

    @property
    def label(self) -> str:
        """Return the path as Python code, such as `batch['image'].data`. It is not masked."""
        steps = (f"[{key!r}]" if issubclass(cls, CONTAINER_TYPES) else f".{key}" for cls, key in self.path)
        return "batch" + "".join(steps)


class BatchWalk:
    """One walk through a batch, which ends at `MAX_NESTING` levels and at `max_parts` parts.

    Iterating yields the batch, and then, level by level, the members of each part for which `enter` was called. A
    recursive walk starts at `root` and calls `children` instead.
    """

    def __init__(self, batch: object, max_parts: int = _MAX_PARTS) -> None:
        self.root = BatchPart(batch)
        self.is_cut = False
        """Whether a limit has been reached, so that some of the batch may have been left out."""
        self._queue = [self.root]
        self._parts_left = max_parts - 1

    def __iter__(self) -> Iterator[BatchPart]:
        return iter(self._queue)

    def enter(self, part: BatchPart) -> None:
        """Have the iteration yield the members of this part too."""
        self._queue += self.children(part)

    def children(self, part: BatchPart, read: Callable[[Any, int], dict[Any, Any]] = members) -> list[BatchPart]:
        """Return the members of a part, as far as the limits allow. `read(value, limit)` lists them by key."""
        if len(part.path) >= MAX_NESTING:
            self.is_cut = True
            return []
        cls, inside = type(part.value), read(part.value, self._parts_left)
        self._parts_left -= len(inside)
        self.is_cut |= self._parts_left <= 0
        return [BatchPart(value, (*part.path, (cls, key))) for key, value in inside.items()]


class _Column(NamedTuple):
    """A part of a batch that may have one entry for each sample."""

    path: tuple[tuple[type, Any], ...]
    cls: type
    read_shape: Callable[[Any], Any]
    shape: tuple[int, ...]
    """Its first two dimensions."""
    is_certain: bool = True

    def size_reader(self, axis: int) -> Callable[[Any], int]:
        """Return a quick function that reads this column's size from batches of the same structure, or raises."""
        steps = (*((cls, objects.member_reader(cls, key)) for cls, key in self.path), (self.cls, self.read_shape))

        def read_size(part: Any) -> int:
            for cls, read in steps:
                if type(part) is not cls:
                    raise LookupError
                part = read(part)
            if type(size := part[axis]) is not int:
                raise LookupError
            return size

        return read_size


class SampleCounter:
    """Learns where the batches of one loader show their size.

    Try `quick(batch)` first, and call `survey` if that raises or differs from the expected count.
    """

    def __init__(self) -> None:
        self.quick: Callable[[Any], int] = _not_learned_yet
        self.flags = 0
        """The flags for the rows of these batches: `CallFlag.GUESSED` and `CallFlag.UNTIMED`."""
        self._has_matched = False  # whether some column has had the expected size
        self._idle_surveys = 0  # the surveys in a row that have not changed a count

    def survey(self, batch: object, expected: int, usual: int = UNKNOWN, *, collated: bool) -> int:
        """Count the samples by walking through the batch, and teach `quick` the way. Return UNKNOWN if nothing tells.

        `expected` is how many items went in, or UNKNOWN. If `collated`, they went into this very batch, and only
        a collate function that drops some can make the count differ. `usual` is the loader's setting, if it has one.
        """
        self._idle_surveys += 1
        hides_size = collated and not self._has_matched and self._idle_surveys > _SURVEY_PATIENCE  # as packed ones do
        if hides_size and self._idle_surveys % _SURVEY_PATIENCE:
            return expected
        count, is_guess = self._count(batch, expected, usual, collated)
        if count != expected:
            self._idle_surveys = 0
        self.flags = (CallFlag.GUESSED if is_guess else 0) | (CallFlag.UNTIMED if _is_unfinished(batch) else 0)
        return count

    def _count(self, batch: object, expected: int, usual: int, collated: bool) -> tuple[int, bool]:
        """Return the number of samples, and whether it is a guess."""
        walk = BatchWalk(batch, _MAX_COUNTING_PARTS)
        columns = list(itertools.islice(_find_columns(walk, walk.root), _MAX_COLUMNS))
        for axis in (0, 1):
            for column in columns:
                if column.shape[axis : axis + 1] == (expected,):
                    self.quick, self._has_matched = column.size_reader(axis), True
                    return expected, False
        if not columns:
            return self._count_without_columns(batch, expected, usual)
        votes = Counter(column.shape[0] for column in columns)
        if collated:
            size = columns[0].shape[0]
            dropped_some = len(votes) == 1 and size < expected and (self._has_matched or 2 * size >= expected > 2)
            return size if dropped_some else expected, False
        # Time-major sequences beside their labels tie on the first axis, and the second axis settles it.
        second_sizes = {size for column in columns for size in column.shape[1:]}

        def likelihood(column: _Column) -> tuple[int, ...]:
            size = column.shape[0]
            return votes[size], size in second_sizes, len(column.shape) == 1, -size

        best = max(columns, key=likelihood)
        self.quick = best.size_reader(0)
        return best.shape[0], len(votes) > 1 or not best.is_certain

    def _count_without_columns(self, batch: object, expected: int, usual: int) -> tuple[int, bool]:
        if expected != UNKNOWN:
            return expected, False
        if usual != UNKNOWN:
            return usual, True  # the last batch may be shorter
        if _is_one_sample(batch):
            self.quick = lambda _: 1
            return 1, False
        return UNKNOWN, False


def _not_learned_yet(batch: object) -> int:
    raise LookupError


def _is_unfinished(batch: object) -> bool:
    """Return whether the loop has yet to wait for the batch's data, in a way that is not timed."""
    bases = {(objects.class_package(base), base.__name__) for base in type(batch).__mro__}
    for library in (find_library(package) for package, _ in bases):
        if library.lazy_batch_field is not None:  # in a known version, the adapter times the batch's reads
            return not is_known_version(library.name) and members(batch).get(library.lazy_batch_field, True) is True
    futures = {("concurrent", "Future"), ("_asyncio", "Future"), ("asyncio", "Future")}
    return type(batch) is CoroutineType or not bases.isdisjoint(futures)


def _is_one_sample(value: object) -> bool:
    """Return whether the value is a scalar, or a flat record of scalars."""
    if issubclass(type(value), CONTAINER_TYPES):
        return all(map(_is_scalar, members(value, _MAX_COLUMNS).values()))
    stores = _backing_dicts(value) if Mapping in type(value).__mro__ else {}
    return all(map(_is_one_sample, stores.values())) if stores else _is_scalar(value)


def _is_scalar(value: object) -> bool:
    return issubclass(type(value), SCALAR_TYPES) or safe_shape(value) == ()


def _find_columns(walk: BatchWalk, part: BatchPart) -> Iterator[_Column]:
    value, cls = part.value, type(part.value)
    if value is None or issubclass(cls, SCALAR_TYPES):
        return
    if (shape := safe_shape(value)) is not None and (read_shape := objects.shape_reader(cls)) is not None:
        if shape:
            yield _Column(part.path, cls, read_shape, shape[:2])
        return
    read_shape = (lambda items: (len(items),)) if cls in (list, tuple) else (lambda items: (safe_length(items),))
    if issubclass(cls, (list, tuple)) and (is_certain := _holds_samples(value, nested=bool(part.path))) is not None:
        yield _Column(part.path, cls, read_shape, (safe_length(value) or 0,), is_certain)
        return
    has_columns = False
    for child in walk.children(part, _data_members):
        for column in _find_columns(walk, child):
            has_columns = True
            yield column
    is_record = issubclass(cls, CONTAINER_TYPES) or Mapping in cls.__mro__
    if not has_columns and not is_record and (length := safe_length(value)) is not None:
        yield _Column(part.path, cls, read_shape, (length,), is_certain=False)


def _data_members(value: Any, limit: int) -> dict[Any, Any]:
    """Return those members of an object that may hold its samples."""
    cls = type(value)
    if Mapping in cls.__mro__ and not issubclass(cls, CONTAINER_TYPES):
        return _backing_dicts(value) if limit > 0 else {}
    # Half of the limit is left for what is inside the members.
    inside = members(value, min(limit, _MAX_COUNTING_PARTS // 2))
    if issubclass(cls, CONTAINER_TYPES):  # scalars are left out, so that wide metadata does not use up the limit
        return {key: item for key, item in inside.items() if not (item is None or issubclass(type(item), SCALAR_TYPES))}
    if "X" in inside or objects.class_attribute(cls, "X") is not None:
        return {"X": inside.get("X")}  # the matrix of a single-cell batch, which also has tables with a row per gene
    public = {name: member for name, member in inside.items() if type(name) is str and not name.startswith("_")}
    # A graph of PyTorch Geometric, for one, keeps all its fields in a private mapping.
    return public or {name: member for name, member in inside.items() if Mapping in type(member).__mro__}


def _backing_dicts(mapping: object) -> dict[Any, Any]:
    """Return the dictionaries in which a custom mapping keeps its items. One that makes them on demand has none."""
    attributes = members(mapping).items()
    return {name: store for name, store in attributes if issubclass(type(store), dict) and dict.__len__(store)}


def _holds_samples(items: list[Any] | tuple[Any, ...], *, nested: bool) -> bool | None:
    """Return True if the items are a batch's samples, False if they probably are, and None if they are its fields.

    `nested` says that the items are inside the batch, and are not the batch itself.
    """
    head, count = list(members(items, _MAX_COLUMNS).values()), safe_length(items) or 0
    is_named_tuple = objects.class_attribute(type(items), "_fields") is not None
    if is_named_tuple or len(set(map(type, head)) - {list, tuple}) > 1:
        return None
    if not head or issubclass(type(head[0]), SCALAR_TYPES):
        return True
    if issubclass(type(items), tuple) and not nested:
        return None
    shapes = [shape for shape in map(safe_shape, head) if shape is not None]
    if len(shapes) < len(head):  # records or rows, which are columns if they are few and of one length
        if count > _MAX_FIELDS:
            return True
        rows = [item for item in head if issubclass(type(item), (list, tuple))]
        holds_arrays = any(safe_shape(first) for row in rows for first in members(row, 1).values())
        are_columns = len(rows) == len(head) and len(set(map(safe_length, rows))) == 1
        return None if are_columns and not holds_arrays and not nested else False
    if len({(len(shape), objects.dtype_name(item)) for shape, item in zip(shapes, head, strict=True)}) > 1:
        return None
    if len({shape[:1] for shape in shapes}) > 1 or shapes[0] == ():  # ragged arrays, or scalars
        return True
    return False if count > _MAX_FIELDS else None
