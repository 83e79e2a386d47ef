"""The types and shapes in an element, and its size, without running the element's own code or reading its values."""

from __future__ import annotations

import json
import math
import sys
from collections import UserDict
from collections.abc import Callable
from typing import Any

from unstall.capture.inspection import objects
from unstall.capture.inspection.objects import cache_by_class, class_package, is_safe_to_read, is_tensor_class, members
from unstall.common.masking.text import mask_label

_MAX_DEPTH, _MAX_FIELDS, _MAX_VISITS, _MAX_KEY, _MAX_TEXT = 5, 12, 200, 32, 400
_MAX_LISTED = 4  # a longer list is a sequence of like things, and its first few stand for it
_SIZE = "\0"  # where a size goes in a pattern
_SCALAR_BYTES = {int: 8, float: 8, complex: 16, bool: 1, type(None): 0}
_ARRAYS = {
    ("numpy", "ndarray"), ("numpy", "generic"), ("torch", "Tensor"), ("jaxlib", "ArrayImpl"), ("jax", "Array"),
    ("tensorflow", "EagerTensor"), ("grain", "SharedMemoryArrayMetadata"),
}  # fmt: skip
_ASKED = ("dtype", "shape", "layout", "is_nested", "mode", "size", "getbands", "nbytes", "data", "indices", "indptr")


class Structure:
    """What the elements that were looked at have in common. A size in which they differ is shown as `?`."""

    def __init__(self) -> None:
        self.sized = self.bytes = 0
        self._seen: tuple[str, list[int | None]] | None = None

    def add(self, element: object, shown: Callable[[Any], Any] | None = None) -> None:
        """Take in one element."""
        walk = _Walk()
        pattern, size = walk.visit(shown(element) if shown else element, 0)
        if size is not None:
            self.sized, self.bytes = self.sized + 1, self.bytes + size
        if self._seen is None:
            self._seen = (pattern, walk.sizes)
        elif self._seen[0] == pattern:
            self._seen = (pattern, [a if a == b else None for a, b in zip(self._seen[1], walk.sizes, strict=True)])

    @property
    def text(self) -> str | None:
        """Such as `{"image": uint8[32,3,224,224]}`."""
        if self._seen is None:
            return None
        pattern, sizes = self._seen
        words = ["?" if size is None else str(size) for size in sizes]
        text = "".join(part + word for part, word in zip(pattern.split(_SIZE), [*words, ""], strict=False))
        return text if len(text) <= _MAX_TEXT else text[: _MAX_TEXT - 3] + "..."


def holds_arrays(element: object) -> bool:
    """Whether it has an array with an axis, other than a random key of JAX."""
    walk = _Walk()
    walk.visit(element, 0)
    return any(
        shape and not dtype.startswith("key") and (dtype, shape) != ("uint32", (2,)) for dtype, shape in walk.arrays
    )


class _Walk:
    """Each visit gives a pattern, and the bytes if they can be known."""

    def __init__(self) -> None:
        self.sizes: list[int | None] = []
        self.arrays: list[tuple[str, tuple[int, ...]]] = []
        self._visits = 0

    def visit(self, value: Any, depth: int) -> tuple[str, int | None]:
        kind = type(value)
        self._visits += 1
        if kind in _SCALAR_BYTES:
            return "None" if value is None else kind.__name__, _SCALAR_BYTES[kind]
        if kind in (str, bytes, bytearray):
            return "str" if kind is str else self._shaped(kind.__name__, [len(value)]), len(value)
        if depth > _MAX_DEPTH or self._visits > _MAX_VISITS:
            return "...", None
        if issubclass(kind, (list, tuple)) and objects.class_attribute(kind, "_fields") is None:
            return self._sequence(value, depth)
        if issubclass(kind, dict):
            return self._record(value, "{}", depth)
        if UserDict in kind.__mro__ and issubclass(type(members(value).get("data")), dict):
            return self._record(members(value)["data"], "{}", depth)
        if found := self._of_library(value):
            return found
        if issubclass(kind, tuple) or objects.class_attribute(kind, "__dataclass_fields__") is not None:
            fields = members(value, _MAX_FIELDS + 1)
            named = dict(zip(objects.class_attribute(kind, "_fields") or fields, fields.values(), strict=False))
            pattern, size = self._record(named, "()", depth)
            return kind.__name__ + pattern, size if named else None
        return kind.__name__, None

    def _shaped(self, name: str, shape: Any) -> str:
        self.sizes += map(int, shape)
        return f"{name}[{','.join(_SIZE * len(shape))}]"

    def _of_library(self, value: Any) -> tuple[str, int | None] | None:
        bases = _readable_bases(type(value))
        if ("torch", "Tensor") in bases:
            with sys.modules["torch"]._C.DisableTorchFunction():  # or each attribute would run a subclass's code
                return ("nested tensor", None) if value.is_nested else self._array(value)
        if not _ARRAYS.isdisjoint(bases):
            return self._array(value)
        if ("PIL", "Image") in bases:
            return self._shaped(f"Image {value.mode}", value.size[::-1]), math.prod(value.size) * len(value.getbands())
        if ("pyarrow", "Table") in bases:
            return self._shaped("Table", value.shape), value.nbytes
        if ("scipy", "_cs_matrix") in bases:
            size = value.data.nbytes + value.indices.nbytes + value.indptr.nbytes
            return self._shaped(f"sparse {value.dtype}", value.shape), size
        return None

    def _array(self, value: Any) -> tuple[str, int | None]:
        dtype, shape = value.dtype, tuple(map(int, value.shape))
        name = str(getattr(dtype, "name", dtype)).removeprefix("torch.")
        self.arrays.append((name, shape))
        width = getattr(dtype, "itemsize", None) or getattr(dtype, "size", None)
        is_dense = "strided" in str(value.layout) if is_tensor_class(type(value)) else True
        size = math.prod(shape) * width if width and is_dense and name not in ("object", "string") else None
        return self._shaped(name, shape) if shape else name, size

    def _sequence(self, value: Any, depth: int) -> tuple[str, int | None]:
        is_list = issubclass(type(value), list)
        length, items = (list if is_list else tuple).__len__(value), list(members(value, _MAX_FIELDS).values())
        if length > _MAX_FIELDS or (length > _MAX_LISTED and is_list and len(set(map(type, items))) == 1):
            self.sizes.append(length)
            pattern, size = self.visit(items[0], depth + 1)
            sizes = [size, *(_Walk().visit(item, depth + 1)[1] for item in items[1 : _MAX_LISTED * (depth < 2)])]
            total = _total(sizes)
            return f"[{_SIZE} x {pattern}]", None if total is None else total * length // len(sizes)
        parts = [self.visit(item, depth + 1) for item in items]
        opening, closing = "[]" if is_list else ("(", ",)") if length == 1 else "()"
        return opening + ", ".join(pattern for pattern, _ in parts) + closing, _total([size for _, size in parts])

    def _record(self, value: dict[Any, Any], brackets: str, depth: int) -> tuple[str, int | None]:
        if dict.__len__(value) > _MAX_FIELDS:  # so many keys may be data, as in a bag of words
            sizes = [_Walk().visit(item, _MAX_DEPTH)[1] for item in members(value, _MAX_VISITS + 1).values()]
            self.sizes.append(dict.__len__(value))
            return f"{{{_SIZE} fields}}", _total(sizes) if len(sizes) <= _MAX_VISITS else None
        parts = [(key, *self.visit(item, depth + 1)) for key, item in members(value, _MAX_FIELDS).items()]
        text = ", ".join(_label(key, brackets) + pattern for key, pattern, _ in parts)
        return brackets[0] + text + brackets[1], _total([size for *_, size in parts])


@cache_by_class
def _readable_bases(kind: type) -> set[tuple[str, str]]:
    """Each by its package and name. None at all if asking such an object would run the program's code."""
    is_plain = is_safe_to_read(kind, *(name for name in _ASKED if objects.class_attribute(kind, name)))
    return {(class_package(base), base.__name__) for base in kind.__mro__} if is_plain else set()


def _label(key: object, brackets: str) -> str:
    if type(key) is not str:
        return f"{(key[0] if type(key) is tuple else type(key)).__name__}: "
    shown = mask_label(key[:_MAX_TEXT])[:_MAX_KEY]
    return f"{json.dumps(shown, ensure_ascii=False)}: " if brackets == "{}" else f"{shown}="


def _total(sizes: list[int | None]) -> int | None:
    return None if None in sizes else sum(filter(None, sizes))
