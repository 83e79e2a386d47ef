"""Read how much GPU memory torch and JAX hold in this process: `unstall.gpu_memory`."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import dataclass

from unstall.capture.device import device_bytes


@dataclass(frozen=True, kw_only=True)
class GpuMemory:
    """The memory that one framework holds on one GPU in this process. A figure that it does not keep is None."""

    framework: str
    index: int
    name: str
    used_bytes: int | None
    peak_bytes: int | None
    reserved_bytes: int | None
    limit_bytes: int | None


def gpu_memory() -> tuple[GpuMemory, ...]:
    """Return one reading for each GPU of torch, and then of JAX.

    A framework that has not started on a GPU gives none. This imports and starts no framework, and waits for no device.
    """
    return (*_read_torch_memory(), *_read_jax_memory())


def _read_torch_memory() -> Iterator[GpuMemory]:
    cuda = sys.modules.get("torch.cuda")
    if cuda is None or not cuda.is_initialized():
        return
    for index in range(cuda.device_count()):
        card = cuda.get_device_properties(index)
        yield GpuMemory(
            framework="torch",
            index=index,
            name=card.name,
            used_bytes=device_bytes(cuda, index),
            peak_bytes=device_bytes(cuda, index, statistic="peak"),
            reserved_bytes=device_bytes(cuda, index, "reserved_bytes"),
            limit_bytes=card.total_memory,
        )


def _read_jax_memory() -> Iterator[GpuMemory]:
    jax = sys.modules.get("jax")
    # Asking for the devices would start the backends, after which `jax.distributed.initialize` fails.
    has_started = getattr(sys.modules.get("jax._src.xla_bridge"), "backends_are_initialized", None)
    if jax is None or (has_started is not None and not has_started()):
        return
    try:
        devices = jax.local_devices(backend="gpu")
    except RuntimeError:  # there is no such backend
        return
    for device in devices:
        counters = device.memory_stats() or {}
        yield GpuMemory(
            framework="jax",
            index=device.local_hardware_id,
            name=device.device_kind,
            used_bytes=counters.get("bytes_in_use"),
            peak_bytes=counters.get("peak_bytes_in_use"),
            reserved_bytes=counters.get("pool_bytes"),
            limit_bytes=counters.get("bytes_limit"),
        )
