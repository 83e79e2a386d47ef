"""Find the arrays in a batch without running the batch's own code, and without changing them."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from unstall.capture import versions
from unstall.capture.inspection import objects
from unstall.capture.inspection.batches import MAX_NESTING
from unstall.capture.inspection.objects import SCALAR_TYPES, is_safe_to_read, members

_MAX_VISITS = 4096
_MAX_COLUMNS = 300
_NUMBER_BYTES = 8
_TENSOR_ATTRIBUTES = ("layout", "element_size", "shape", "dtype", "numel", "is_cpu", "untyped_storage", "stride")


@dataclass
class Parts:
    """`columns` are NumPy views of the arrays in main memory, and the lists of strings or numbers."""

    columns: list[Any] = field(default_factory=list)
    tensors: int = 0
    bytes: int = 0
    wide_bytes: int = 0
    """Those in elements of 4 bytes or more."""
    opaque: bool = False
    """Whether there is more in the batch than could be seen."""


def parts_of(batch: object) -> Parts:
    """Only the built-in containers and objects' own attributes are entered, so a lazy view stays unread."""
    torch: Any = sys.modules.get("torch")
    numpy: Any = sys.modules.get("numpy")
    tensor_class, array_class = getattr(torch, "Tensor", ()), getattr(numpy, "ndarray", ())
    parts = Parts()
    found: list[tuple[Any, int]] = [(batch, 0)]
    for value, depth in found:
        kind = type(value)
        column = None
        if issubclass(kind, tensor_class):
            with torch._C.DisableTorchFunction():  # or each attribute would run a subclass's code
                column = _add_tensor(parts, value, torch, numpy)
        elif issubclass(kind, array_class):
            value = value if kind is array_class else numpy.ndarray.view(value, numpy.ndarray)
            _add_bytes(parts, value.nbytes, value.itemsize)
            parts.opaque |= value.dtype.hasobject
            column = value if kind is array_class and value.ndim and value.size and not value.dtype.hasobject else None
        elif kind in SCALAR_TYPES:
            parts.bytes += _plain_bytes(value)
        elif kind in (list, tuple) and value and _is_uniform(value):
            parts.bytes += len(value) * _plain_bytes(value[0])
            column = value
        elif value is not None and not issubclass(kind, getattr(numpy, "generic", ())):
            inside = members(value, _MAX_VISITS - len(found)) if depth < MAX_NESTING else {}
            found += [(inner, depth + 1) for inner in inside.values()]
            is_record = issubclass(kind, (dict, list, tuple)) or Mapping in kind.__mro__
            is_record |= objects.class_attribute(kind, "__dataclass_fields__") is not None
            parts.opaque |= not is_record or depth >= MAX_NESTING or len(found) >= _MAX_VISITS
        if column is not None and len(parts.columns) < _MAX_COLUMNS:
            parts.columns.append(column)
    return parts


def by_sample(columns: list[Any], samples: int) -> list[Any]:
    """Those that have a row for each sample; time-major ones are turned."""
    turned = [c.swapaxes(0, 1) if len(c) != samples and getattr(c, "ndim", 0) > 1 else c for c in columns]
    return [column for column in turned if len(column) == samples]


def _add_bytes(parts: Parts, size: int, element: int) -> None:
    parts.bytes += size
    parts.wide_bytes += size if element >= 4 else 0


def _plain_bytes(value: Any) -> int:
    return len(value) if type(value) in (str, bytes) else _NUMBER_BYTES


def _is_uniform(values: Any) -> bool:
    return type(values[0]) in SCALAR_TYPES and len(set(map(type, (*values[:16], values[-1])))) == 1


def _has_one_plain_buffer(tensor: Any, torch: Any) -> bool:
    kind = type(tensor)
    if not is_safe_to_read(kind, *_TENSOR_ATTRIBUTES) or kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    return tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized


def _add_tensor(parts: Parts, tensor: Any, torch: Any, numpy: Any) -> Any:
    parts.tensors += 1
    if not _has_one_plain_buffer(tensor, torch):
        parts.opaque = True
        return None
    element, shape, dtype = tensor.element_size(), tuple(tensor.shape), tensor.dtype
    _add_bytes(parts, element * tensor.numel(), element)
    if not shape or 0 in shape:
        return None
    readable = numpy is not None and versions.is_known("torch") and tensor.is_cpu and not dtype.is_complex
    readable = readable and not tensor._is_zerotensor()
    storage = tensor.untyped_storage() if readable else None
    offset, strides = element * tensor.storage_offset(), tuple(element * step for step in tensor.stride())
    end = offset + element + sum(step * (size - 1) for step, size in zip(strides, shape, strict=True))
    if storage is None or end > storage.nbytes() or not (address := storage.data_ptr()):
        parts.opaque = True
        return None
    # Not `tensor.numpy()`, after which the program could no longer resize the tensor.
    code = ("f" if element > 1 else "u") if dtype.is_floating_point else "i"
    layout = {"data": (address + offset, True), "shape": shape, "strides": strides, "typestr": f"={code}{element}"}
    return numpy.asarray(SimpleNamespace(__array_interface__={"version": 3, **layout}, owner=tensor))
