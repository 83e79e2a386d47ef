"""Find the arrays and lists in a batch, without running the batch's own code and without changing it."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from unstall.capture import versions
from unstall.capture.inspection import objects
from unstall.capture.inspection.batches import BatchWalk
from unstall.capture.inspection.objects import SCALAR_TYPES, is_safe_to_read

# These bound the time for one batch.
_MAX_COLUMNS, _MAX_CHECKED_ITEMS = 300, 16
_PYTHON_NUMBER_BYTES = 8
_WIDE_ELEMENT_BYTES = 4
_TENSOR_ATTRIBUTES = ("layout", "element_size", "shape", "dtype", "numel", "is_cpu", "untyped_storage", "stride")


@dataclass
class BatchContents:
    """What could be seen inside one batch."""

    columns: list[Any] = field(default_factory=list)
    """Read-only NumPy views of its arrays in main memory, and its lists of strings or numbers."""
    tensors: int = 0
    bytes: int = 0
    wide_bytes: int = 0
    """The part of `bytes` that is in array elements of 4 bytes or more, which a narrower dtype might hold."""
    opaque: bool = False
    """Whether the batch holds more than could be seen."""

    def add_array_bytes(self, size_bytes: int, element_bytes: int) -> None:
        self.bytes += size_bytes
        if element_bytes >= _WIDE_ELEMENT_BYTES:
            self.wide_bytes += size_bytes


def survey_batch(batch: object) -> BatchContents:
    """Return what a batch holds. Only built-in containers and objects' own fields are read, so a lazy view is not."""
    torch: Any = sys.modules.get("torch")
    numpy: Any = sys.modules.get("numpy")
    contents, walk = BatchContents(), BatchWalk(batch)
    for part in walk:
        value, cls, column = part.value, type(part.value), None
        if issubclass(cls, getattr(torch, "Tensor", ())):
            with torch._C.DisableTorchFunction():  # or each attribute would run a subclass's code
                column = _add_tensor(contents, value)
        elif issubclass(cls, getattr(numpy, "ndarray", ())):
            column = _add_array(contents, value)
        elif cls in SCALAR_TYPES:
            contents.bytes += _scalar_bytes(value)
        elif cls in (list, tuple) and value and _holds_like_scalars(value):
            contents.bytes += len(value) * _scalar_bytes(value[0])
            column = value
        elif value is not None and not issubclass(cls, getattr(numpy, "generic", ())):
            walk.enter(part)
            contents.opaque |= not _is_container(cls)
        if column is not None and len(contents.columns) < _MAX_COLUMNS:
            contents.columns.append(column)
    contents.opaque |= walk.is_cut
    return contents


def select_sample_columns(columns: list[Any], samples: int) -> list[Any]:
    """Return the columns that have one row for each sample. Time-major arrays are turned so that they do."""
    turned = (
        column.swapaxes(0, 1) if len(column) != samples and getattr(column, "ndim", 0) > 1 else column
        for column in columns
    )
    return [column for column in turned if len(column) == samples]


def _is_container(cls: type) -> bool:
    """Return whether such an object holds nothing but its members."""
    is_dataclass = objects.class_attribute(cls, "__dataclass_fields__") is not None
    return issubclass(cls, (dict, list, tuple)) or Mapping in cls.__mro__ or is_dataclass


def _scalar_bytes(value: Any) -> int:
    return len(value) if type(value) in (str, bytes) else _PYTHON_NUMBER_BYTES


def _holds_like_scalars(items: Any) -> bool:
    """Return whether the first items and the last are all strings or numbers of one type."""
    return type(items[0]) in SCALAR_TYPES and len(set(map(type, (*items[:_MAX_CHECKED_ITEMS], items[-1])))) == 1


def _add_array(contents: BatchContents, array: Any) -> Any:
    """Count a NumPy array's bytes. Return it if its values can serve as a column, and otherwise None."""
    ndarray = sys.modules["numpy"].ndarray
    is_subclass = type(array) is not ndarray
    if is_subclass:
        array = ndarray.view(array, ndarray)
    contents.add_array_bytes(array.nbytes, array.itemsize)
    contents.opaque |= array.dtype.hasobject
    return array if not is_subclass and array.ndim and array.size and not array.dtype.hasobject else None


def _add_tensor(contents: BatchContents, tensor: Any) -> Any:
    """Count a tensor and its bytes. Return a NumPy view of its values if they can serve as a column, or else None."""
    contents.tensors += 1
    if not _has_one_plain_buffer(tensor):
        contents.opaque = True
        return None
    contents.add_array_bytes(tensor.element_size() * tensor.numel(), tensor.element_size())
    if not tensor.shape or 0 in tensor.shape:
        return None
    view = _view_tensor_memory(tensor)
    contents.opaque |= view is None
    return view


def _has_one_plain_buffer(tensor: Any) -> bool:
    cls, torch = type(tensor), sys.modules["torch"]
    if not is_safe_to_read(cls, *_TENSOR_ATTRIBUTES) or cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    return tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized


def _view_tensor_memory(tensor: Any) -> Any:
    """Return a read-only NumPy array over a tensor's memory, or None if that cannot safely be read.

    After `tensor.numpy()`, the program could not resize the tensor any more.
    """
    numpy, dtype = sys.modules.get("numpy"), tensor.dtype
    if numpy is None or not versions.is_known_version("torch"):
        return None
    if not tensor.is_cpu or dtype.is_complex or tensor._is_zerotensor():
        return None
    storage, element_bytes, shape = tensor.untyped_storage(), tensor.element_size(), tuple(tensor.shape)
    offset = element_bytes * tensor.storage_offset()
    strides = tuple(element_bytes * stride for stride in tensor.stride())
    end = offset + element_bytes + sum(stride * (size - 1) for stride, size in zip(strides, shape, strict=True))
    if end > storage.nbytes() or not (address := storage.data_ptr()):
        return None
    # NumPy has no float of one byte.
    kind = ("f" if element_bytes > 1 else "u") if dtype.is_floating_point else "i"
    interface = {
        "version": 3,
        "data": (address + offset, True),
        "shape": shape,
        "strides": strides,
        "typestr": f"={kind}{element_bytes}",
    }
    return numpy.asarray(SimpleNamespace(__array_interface__=interface, owner=tensor))
