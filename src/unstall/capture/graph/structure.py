"""Describe the types, shapes and size of an element, without running its code or reading its values."""

from __future__ import annotations

import json
import math
import sys
from collections import UserDict
from collections.abc import Callable
from typing import Any, NamedTuple

from unstall.capture.inspection import objects
from unstall.capture.inspection.batches import MAX_NESTING, BatchPart, BatchWalk
from unstall.capture.inspection.objects import cache_by_class, class_package, is_safe_to_read, is_tensor_class, members
from unstall.common.masking.text import mask_label
from unstall.libraries import LIBRARIES

# The description is a label in a drawing, so it is kept short.
_MAX_FIELDS, _MAX_KEY_LENGTH, _MAX_TEXT_LENGTH = 12, 32, 400
# These bound the time for one element.
_MAX_PARTS, _MAX_SIZED_FIELDS = 512, 200
# A longer list of like things is a sequence. This many of its items stand for its size, if it is near the top.
_MAX_LISTED_ITEMS, _MAX_SAMPLED_DEPTH = 4, 1
_DIMENSION = "\0"  # the place in a pattern for a size that may differ between elements
_SCALAR_BYTES = {int: 8, float: 8, complex: 16, bool: 1, type(None): 0}
_ARRAY_CLASSES = {(library.name, name) for library in LIBRARIES for name in library.array_classes}
_ATTRIBUTES_READ = (
    "dtype", "shape", "layout", "is_nested", "mode", "size", "getbands", "nbytes", "data", "indices", "indptr",
)  # fmt: skip


class ElementStructure:
    """What the examined elements of one node have in common, and how large they are."""

    def __init__(self) -> None:
        self.sized_elements = self.sized_bytes = 0
        self._pattern: str | None = None
        self._dimensions: list[int | None] = []

    def add(self, element: object, unwrap: Callable[[Any], Any] | None = None) -> None:
        """Examine one element, or `unwrap(element)`. The first element fixes the pattern."""
        describer = _Describer()
        pattern, size_bytes = describer.describe(BatchPart(unwrap(element) if unwrap else element))
        if size_bytes is not None:
            self.sized_elements += 1
            self.sized_bytes += size_bytes
        if self._pattern is None:
            self._dimensions, self._pattern = [*describer.dimensions], pattern
        elif self._pattern == pattern:
            pairs = zip(self._dimensions, describer.dimensions, strict=True)
            self._dimensions = [before if before == size else None for before, size in pairs]

    @property
    def text(self) -> str | None:
        """The structure as text, such as `{"image": uint8[?,3,224,224]}`, where `?` is a size that varies."""
        if self._pattern is None:
            return None
        sizes = ["?" if size is None else str(size) for size in self._dimensions]
        text = "".join(piece + size for piece, size in zip(self._pattern.split(_DIMENSION), [*sizes, ""], strict=False))
        return text if len(text) <= _MAX_TEXT_LENGTH else text[: _MAX_TEXT_LENGTH - 3] + "..."


def holds_arrays(element: object) -> bool:
    """Return whether an element holds an array with at least one axis, other than a random key of JAX."""
    describer = _Describer()
    describer.describe(BatchPart(element))
    return any(
        shape and not dtype.startswith("key") and (dtype, shape) != ("uint32", (2,))
        for dtype, shape in describer.arrays
    )


class _Description(NamedTuple):
    pattern: str
    size_bytes: int | None


_CUT_SHORT = _Description("...", None)


class _Describer:
    """Describes one element, and gathers the sizes that belong in the pattern, in order."""

    def __init__(self) -> None:
        self.dimensions: list[int] = []
        self.arrays: list[tuple[str, tuple[int, ...]]] = []  # the dtype and shape of each
        self._walk = BatchWalk(None, _MAX_PARTS)

    def describe(self, part: BatchPart) -> _Description:
        value, cls = part.value, type(part.value)
        if cls in _SCALAR_BYTES:
            return _Description("None" if value is None else cls.__name__, _SCALAR_BYTES[cls])
        if cls in (str, bytes, bytearray):
            return _Description("str" if cls is str else self._with_shape(cls.__name__, [len(value)]), len(value))
        if len(part.path) >= MAX_NESTING or self._walk.is_cut:
            return _CUT_SHORT
        if issubclass(cls, (list, tuple)) and objects.class_attribute(cls, "_fields") is None:
            return self._describe_sequence(part)
        if issubclass(cls, dict):
            return self._describe_fields(part, "{}")
        if UserDict in cls.__mro__ and issubclass(type(store := members(value).get("data")), dict):
            return self._describe_fields(BatchPart(store, part.path), "{}")
        if description := self._describe_library_object(value):
            return description
        if issubclass(cls, tuple) or objects.class_attribute(cls, "__dataclass_fields__") is not None:
            fields = members(value, _MAX_FIELDS + 1)
            by_name = dict(zip(objects.class_attribute(cls, "_fields") or fields, fields.values(), strict=False))
            pattern, size_bytes = self._describe_fields(BatchPart(by_name, part.path), "()")
            return _Description(cls.__name__ + pattern, size_bytes if by_name else None)
        return _Description(cls.__name__, None)

    def _with_shape(self, name: str, shape: Any) -> str:
        self.dimensions += map(int, shape)
        return f"{name}[{','.join(_DIMENSION * len(shape))}]"

    def _describe_library_object(self, value: Any) -> _Description | None:
        """Describe an array, an image or a table, or return None for anything else."""
        bases = _readable_bases(type(value))
        if ("torch", "Tensor") in bases:
            with sys.modules["torch"]._C.DisableTorchFunction():  # or each attribute would run a subclass's code
                return _Description("nested tensor", None) if value.is_nested else self._describe_array(value)
        if not _ARRAY_CLASSES.isdisjoint(bases):
            return self._describe_array(value)
        if ("PIL", "Image") in bases:
            size_bytes = math.prod(value.size) * len(value.getbands())
            return _Description(self._with_shape(f"Image {value.mode}", value.size[::-1]), size_bytes)
        if ("pyarrow", "Table") in bases:
            return _Description(self._with_shape("Table", value.shape), value.nbytes)
        if ("scipy", "_cs_matrix") in bases:
            size_bytes = value.data.nbytes + value.indices.nbytes + value.indptr.nbytes
            return _Description(self._with_shape(f"sparse {value.dtype}", value.shape), size_bytes)
        return None

    def _describe_array(self, array: Any) -> _Description:
        dtype, shape = array.dtype, tuple(map(int, array.shape))
        dtype_name = str(getattr(dtype, "name", dtype)).removeprefix("torch.")
        self.arrays.append((dtype_name, shape))
        item_bytes = getattr(dtype, "itemsize", None) or getattr(dtype, "size", None)
        is_dense = not is_tensor_class(type(array)) or "strided" in str(array.layout)
        is_flat = is_dense and dtype_name not in ("object", "string")
        size_bytes = math.prod(shape) * item_bytes if item_bytes and is_flat else None
        return _Description(self._with_shape(dtype_name, shape) if shape else dtype_name, size_bytes)

    def _describe_sequence(self, part: BatchPart) -> _Description:
        is_list = issubclass(type(part.value), list)
        length = (list if is_list else tuple).__len__(part.value)
        items = self._walk.children(part, _first_members)
        if self._walk.is_cut:
            return _CUT_SHORT
        is_uniform_list = is_list and len({type(item.value) for item in items}) == 1
        if length > _MAX_FIELDS or (length > _MAX_LISTED_ITEMS and is_uniform_list):
            self.dimensions.append(length)
            first = self.describe(items[0])
            others = items[1:_MAX_LISTED_ITEMS] if len(part.path) <= _MAX_SAMPLED_DEPTH else []
            sampled = [first, *(_Describer().describe(item) for item in others)]
            total = _total_bytes(sampled)
            size_bytes = None if total is None else total * length // len(sampled)
            return _Description(f"[{_DIMENSION} x {first.pattern}]", size_bytes)
        described = [self.describe(item) for item in items]
        inside = ", ".join(item.pattern for item in described)
        pattern = f"[{inside}]" if is_list else f"({inside},)" if length == 1 else f"({inside})"
        return _Description(pattern, _total_bytes(described))

    def _describe_fields(self, part: BatchPart, brackets: str) -> _Description:
        """Describe a dictionary between `{}`, or the fields of a record between `()`."""
        count = dict.__len__(part.value)
        if count > _MAX_FIELDS:  # so many keys may be data, as in a bag of words
            self.dimensions.append(count)
            return _Description(f"{{{_DIMENSION} fields}}", _shallow_bytes(part.value))
        fields = self._walk.children(part)
        if self._walk.is_cut:
            return _CUT_SHORT
        described = [self.describe(field) for field in fields]
        labels = [_format_key(key, brackets) for key in members(part.value, _MAX_FIELDS)]
        inside = ", ".join(label + field.pattern for label, field in zip(labels, described, strict=False))
        return _Description(brackets[0] + inside + brackets[1], _total_bytes(described))


def _first_members(value: object, limit: int) -> dict[Any, Any]:
    return members(value, min(limit, _MAX_FIELDS))


def _shallow_bytes(fields: dict[Any, Any]) -> int | None:
    """Return the size of a large dictionary's values, or None if they are very many or nested more than one level."""
    if dict.__len__(fields) > _MAX_SIZED_FIELDS:
        return None
    last_level = ((dict, None),) * (MAX_NESTING - 1)
    return _total_bytes([_Describer().describe(BatchPart(value, last_level)) for value in members(fields).values()])


def _total_bytes(parts: list[_Description]) -> int | None:
    sizes = [part.size_bytes for part in parts if part.size_bytes is not None]
    return sum(sizes) if len(sizes) == len(parts) else None


@cache_by_class
def _readable_bases(cls: type) -> set[tuple[str, str]]:
    """Return the package and name of each base of a class, or none if reading its objects would run user code."""
    is_safe = is_safe_to_read(cls, *(name for name in _ATTRIBUTES_READ if objects.class_attribute(cls, name)))
    return {(class_package(base), base.__name__) for base in cls.__mro__} if is_safe else set()


def _format_key(key: object, brackets: str) -> str:
    """Return the masked label of a field. Of a key that is no string, only the class is shown."""
    if type(key) is not str:
        # `members` gives any key but a string or an integer as its class and its position.
        return f"{(key[0] if type(key) is tuple else type(key)).__name__}: "
    label = mask_label(key[:_MAX_TEXT_LENGTH])[:_MAX_KEY_LENGTH]
    return f"{json.dumps(label, ensure_ascii=False)}: " if brackets == "{}" else f"{label}="
