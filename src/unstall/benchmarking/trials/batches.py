"""What a trial does with a batch: wait until it is ready, fingerprint its samples, and measure its arrays."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from unstall.capture.inspection.batches import BatchPart, BatchWalk
from unstall.capture.inspection.objects import SCALAR_TYPES
from unstall.capture.snapshots.contents import fingerprint_samples, select_sample_columns, survey_batch
from unstall.common.masking.text import mask_keys
from unstall.runfile.trial import NarrowerDtype

_MAX_LISTED_ARRAYS = 16
_MAX_LABEL_CHARACTERS = 200
_FLOAT32_MAX = 3.4e38
_INTEGER_DTYPES = ("uint8", "int8", "int16", "int32")
_PIXEL_TOLERANCE = 1e-3  # in grey levels; far above float32's rounding error, and far below one level


class BatchSize(NamedTuple):
    """The bytes in a batch's arrays, and the arrays whose values need fewer, with the largest saving first."""

    total_bytes: int | None = None
    narrower_dtypes: tuple[NarrowerDtype, ...] = ()


class _Fit(NamedTuple):
    dtype: str
    lossless: bool


def make_device_sync(first_batch: object) -> Callable[[Any], None] | None:
    """Return a function that waits for the device work behind batches like this one, or None if they have none."""
    first_arrays = [part.value for part in _find_arrays(first_batch)]
    cuda_devices = {array.device for array in first_arrays if getattr(array, "is_cuda", False)}
    is_jax = any(hasattr(array, "block_until_ready") for array in first_arrays)

    def sync(batch: object) -> None:
        for device in cuda_devices:
            sys.modules["torch"].cuda.synchronize(device)
        for part in _find_arrays(batch) if is_jax else ():
            if hasattr(part.value, "block_until_ready"):
                part.value.block_until_ready()

    return sync if cuda_devices or is_jax else None


def fingerprint_batch(batch: object) -> list[int]:
    """Return a checksum for each sample, or an empty list if the batch cannot be read."""
    columns = survey_batch(batch).columns
    return fingerprint_samples(select_sample_columns(columns, len(columns[0]))).contents if columns else []


def measure_batch(batch: object) -> BatchSize:
    """Add up the bytes of a batch's arrays, and find those that would fit a smaller type."""
    total_bytes, narrower = 0, []
    for part in _find_arrays(batch):
        array = part.value
        try:
            values = sys.modules["numpy"].asarray(array.detach().cpu() if hasattr(array, "detach") else array)
        except (TypeError, RuntimeError, KeyError):  # sparse, or of a type that NumPy lacks
            total_bytes += survey_batch(array).bytes
            continue
        total_bytes += values.nbytes
        if values.size and (fit := _find_narrower_dtype(values)):
            saved_bytes = values.nbytes - values.size * sys.modules["numpy"].dtype(fit.dtype).itemsize
            label = mask_keys(part.label)[:_MAX_LABEL_CHARACTERS]
            narrower.append(NarrowerDtype(label, values.dtype.name, fit.dtype, saved_bytes, fit.lossless))
    narrower.sort(key=lambda array: -array.saved_bytes)
    return BatchSize(total_bytes or None, tuple(narrower[:_MAX_LISTED_ARRAYS]))


def _find_arrays(batch: object) -> Iterator[BatchPart]:
    """Yield the torch, NumPy and JAX arrays in a batch. Lazy views stay unread."""
    torch, jax, numpy = (sys.modules.get(name) for name in ("torch", "jax", "numpy"))
    array_classes = (getattr(torch, "Tensor", ()), getattr(numpy, "ndarray", ()), getattr(jax, "Array", ()))
    walk = BatchWalk(batch)
    for part in walk:
        if isinstance(part.value, array_classes):
            yield part
        elif not isinstance(part.value, SCALAR_TYPES):
            walk.enter(part)


def _find_narrower_dtype(values: Any) -> _Fit | None:
    """Return the smallest type that holds the values of a NumPy array, if it is smaller than their own."""
    numpy = sys.modules["numpy"]
    if values.dtype.kind not in "iuf" or values.itemsize == 1:
        return None
    is_float = values.dtype.kind == "f"
    lowest, highest = values.min().item(), values.max().item()
    integer_dtypes: tuple[str, ...] = _INTEGER_DTYPES
    if not lowest < highest:  # a constant says nothing of the values that other batches will hold
        integer_dtypes = () if is_float else ("int32",)
    with numpy.errstate(all="ignore"):
        if not is_float or (values == numpy.rint(values)).all():
            for dtype in integer_dtypes:
                limits = numpy.iinfo(dtype)
                if limits.min <= lowest and highest <= limits.max and limits.bits < 8 * values.itemsize:
                    return _Fit(dtype, lossless=True)
        elif 0 <= lowest < highest <= 1 and numpy.abs(values * 255 - numpy.rint(values * 255)).max() < _PIXEL_TOLERANCE:
            return _Fit("uint8", lossless=True)  # pixels that were divided by 255
        if is_float and values.itemsize > 4 and not max(-lowest, highest) > _FLOAT32_MAX:  # NaN fits too
            return _Fit("float32", lossless=bool((values.astype("float32") == values).all()))
    return None
