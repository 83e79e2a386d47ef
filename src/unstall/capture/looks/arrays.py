"""Find the arrays in a batch without running the batch's own code, and without changing them."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from unstall.capture.counting import MAX_DEPTH

_MAX_VISITS = 4096
_MAX_COLUMNS = 300
_NUMBER_BYTES = 8
_PLAIN = (str, bytes, int, float, bool)


@dataclass
class Parts:
    """`columns` are NumPy views of the arrays in main memory, and the lists of strings or numbers."""

    columns: list[Any] = field(default_factory=list)
    tensors: int = 0
    bytes: int = 0
    wide_bytes: int = 0
    """Those in elements of 4 bytes or more."""


def parts_of(batch: object) -> Parts:
    """Only the built-in containers and objects' own attributes are entered, so a lazy view stays unread."""
    tensor_class = getattr(sys.modules.get("torch"), "Tensor", ())
    numpy: Any = sys.modules.get("numpy")
    array_class = getattr(numpy, "ndarray", ())
    parts = Parts()
    found: list[tuple[Any, int]] = [(batch, 0)]
    for value, depth in found:
        kind = type(value)
        column = None
        if issubclass(kind, tensor_class):
            column = _add_tensor(parts, value, numpy)
        elif issubclass(kind, array_class):
            _add_bytes(parts, value.nbytes, value.itemsize)
            column = value if kind is array_class and value.ndim and value.size and not value.dtype.hasobject else None
        elif kind in (str, bytes):
            parts.bytes += len(value)
        elif kind in (list, tuple) and value and type(value[0]) in _PLAIN:
            parts.bytes += len(value) * (len(value[0]) if type(value[0]) in (str, bytes) else _NUMBER_BYTES)
            column = value if type(value[-1]) is type(value[0]) else None
        elif depth < MAX_DEPTH:
            found += [(inner, depth + 1) for inner in members(value, _MAX_VISITS - len(found)).values()]
        if column is not None and len(parts.columns) < _MAX_COLUMNS:
            parts.columns.append(column)
    return parts


def by_sample(columns: list[Any], samples: int) -> list[Any]:
    """Those that have a row for each sample; time-major ones are turned."""
    turned = [c.swapaxes(0, 1) if len(c) != samples and getattr(c, "ndim", 0) > 1 else c for c in columns]
    return [column for column in turned if len(column) == samples]


def members(value: object, limit: int) -> dict[Any, Any]:
    """The first `limit` items of a container, or attributes of another object, by key."""
    kind = type(value)
    if issubclass(kind, dict):
        pairs: Any = dict.items(value)  # type: ignore[arg-type]
    elif issubclass(kind, (list, tuple)):
        pairs = enumerate((list if issubclass(kind, list) else tuple).__iter__(value))  # type: ignore[arg-type]
    elif kind.__dictoffset__ and not issubclass(kind, (type, ModuleType, FunctionType)):
        try:
            pairs = object.__getattribute__(value, "__dict__").items()
        except AttributeError:  # as for some extension types
            return {}
    else:
        return {}
    try:
        return dict(pair for _, pair in zip(range(limit), pairs, strict=False))
    except RuntimeError:  # another thread has changed it
        return {}


def _add_bytes(parts: Parts, size: int, element: int) -> None:
    parts.bytes += size
    parts.wide_bytes += size if element >= 4 else 0


def _add_tensor(parts: Parts, tensor: Any, numpy: Any) -> Any:
    parts.tensors += 1
    try:
        element, shape, dtype = tensor.itemsize, tuple(tensor.shape), tensor.dtype
        _add_bytes(parts, tensor.nbytes, element)
        if numpy is None or not shape or not tensor.is_cpu or element > 8 or not (address := tensor.data_ptr()):
            return None
        strides = tuple(element * step for step in tensor.stride())
    except (RuntimeError, TypeError, AttributeError):  # sparse, nested and wrapped tensors have no one buffer
        return None
    # Not `tensor.numpy()`, after which the program could no longer resize the tensor.
    code = ("f" if element > 1 else "u") if dtype.is_floating_point else "i" if dtype.is_signed else "u"
    layout = {"version": 3, "data": (address, True), "shape": shape, "strides": strides, "typestr": f"={code}{element}"}
    return numpy.asarray(SimpleNamespace(__array_interface__=layout)) if 0 not in shape else None
