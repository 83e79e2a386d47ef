"""What the benchmark's loop does with a batch: wait for it, fingerprint it, and weigh its types."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

from unstall.capture.inspection.batches import MAX_NESTING
from unstall.capture.inspection.objects import SCALAR_TYPES, members
from unstall.capture.snapshots import arrays, prints
from unstall.common.masking.text import mask_keys
from unstall.runfile.trial import Narrowing

_MAX_VISITS = 4096
_MAX_NARROWINGS = 16
_FLOAT32_MAX = 3.4e38
_INTEGERS = ("uint8", "int8", "int16", "int32")


def _arrays_in(batch: object) -> Iterator[tuple[str, Any]]:
    """Each with its path, such as `batch['image']`. Lazy views stay unread."""
    torch, jax, numpy = (sys.modules.get(name) for name in ("torch", "jax", "numpy"))
    classes = (getattr(torch, "Tensor", ()), getattr(numpy, "ndarray", ()), getattr(jax, "Array", ()))
    found: list[tuple[str, Any, int]] = [("batch", batch, 0)]
    for path, value, depth in found:
        if isinstance(value, classes):
            yield path, value
        elif depth < MAX_NESTING and not isinstance(value, SCALAR_TYPES):
            form = "{}[{!r}]" if isinstance(value, (dict, list, tuple)) else "{}.{}"
            inside = members(value, _MAX_VISITS - len(found))
            found += [(form.format(path, key), inner, depth + 1) for key, inner in inside.items()]


def device_sync(first: object) -> Callable[[Any], None] | None:
    """What makes batches like this one wait for their device's queued work; None if they are in main memory."""
    found = [array for _, array in _arrays_in(first)]
    devices = {array.device for array in found if getattr(array, "is_cuda", False)}
    is_jax = any(hasattr(array, "block_until_ready") for array in found)

    def sync(batch: object) -> None:
        for device in devices:
            sys.modules["torch"].cuda.synchronize(device)
        for _, array in _arrays_in(batch) if is_jax else ():
            if hasattr(array, "block_until_ready"):
                array.block_until_ready()

    return sync if devices or is_jax else None


def fingerprints(batch: object) -> list[int]:
    """One for each sample, or none if the batch cannot be read."""
    columns = arrays.parts_of(batch).columns
    return prints.of_samples(arrays.by_sample(columns, len(columns[0])))[0] if columns else []


def weigh(batch: object) -> tuple[int | None, tuple[Narrowing, ...]]:
    """The bytes in its arrays, and those arrays whose values need fewer."""
    total, found = 0, []
    for path, array in _arrays_in(batch):
        try:
            values = sys.modules["numpy"].asarray(array.detach().cpu() if hasattr(array, "detach") else array)
        except (TypeError, RuntimeError, KeyError):  # sparse, or of a type that NumPy lacks
            total += arrays.parts_of(array).bytes
            continue
        total += values.nbytes
        if values.size and (narrower := _narrower(values)):
            saved = values.nbytes - values.size * sys.modules["numpy"].dtype(narrower[0]).itemsize
            found.append(Narrowing(mask_keys(path)[:200], values.dtype.name, narrower[0], saved, narrower[1]))
    found = sorted((one for one in found if one.saved_bytes > 0), key=lambda one: -one.saved_bytes)
    return total or None, tuple(found[:_MAX_NARROWINGS])


def _narrower(values: Any) -> tuple[str, bool] | None:
    """The type, and whether it holds these values exactly."""
    numpy = sys.modules["numpy"]
    if values.dtype.kind not in "iuf" or values.itemsize == 1:
        return None
    least, most = values.min().item(), values.max().item()
    # A constant says nothing of the values that other batches will hold.
    candidates = _INTEGERS if least < most else _INTEGERS[-1:] * (values.dtype.kind != "f")
    with numpy.errstate(all="ignore"):
        if values.dtype.kind != "f" or (values == numpy.rint(values)).all():
            for name in candidates:
                room = numpy.iinfo(name)
                if room.min <= least and most <= room.max and room.bits < 8 * values.itemsize:
                    return name, True
        elif 0 <= least < most <= 1 and numpy.abs(values * 255 - numpy.rint(values * 255)).max() < 1e-3:
            return "uint8", True  # pixels that were divided by 255
        if values.dtype.kind == "f" and values.itemsize > 4 and not max(-least, most) > _FLOAT32_MAX:
            return "float32", bool((values.astype("float32") == values).all())
    return None
