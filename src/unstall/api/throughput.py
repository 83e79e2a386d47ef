"""Measure a training loop's throughput and a model's FLOPs: `unstall.Throughput` and `unstall.measure_flops`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar, overload

from unstall.common.arguments import argument_error
from unstall.throughput.meter import ThroughputMeter, check_settings, count_samples

T = TypeVar("T")


class Throughput:
    """Measures rates over the last `window_size` batches of any loop. `available_flops` is one device's peak."""

    def __init__(self, *, window_size: int = 100, available_flops: float | None = None, world_size: int = 1) -> None:
        check_settings(window_size, available_flops, world_size)
        self._available_flops = None if available_flops is None else float(available_flops)
        self._world_size = int(world_size)
        self._meter = ThroughputMeter(window_size)
        self._pause_depth = 0

    @overload
    def watch(self, loader: Iterator[T]) -> Iterator[T]: ...
    @overload
    def watch(self, loader: Iterable[T]) -> Iterable[T]: ...
    def watch(self, loader: Iterable[T]) -> Iterable[T]:
        """Wrap a loader so that the wait for each batch is measured. The wrapper serves for as many epochs as it."""
        if not hasattr(type(loader), "__iter__") and not hasattr(type(loader), "__getitem__"):
            raise argument_error("loader", "something to iterate over", loader)
        return (
            self._timed_batches(loader) if isinstance(loader, Iterator) else _WatchedLoader(loader, self._timed_batches)
        )

    def _timed_batches(self, loader: Iterable[T]) -> Iterator[T]:
        try:
            self._begin_wait()
            for batch in loader:
                self._meter.end_wait()
                yield batch
                self._begin_wait()
        finally:
            self._meter.end_wait()

    def _begin_wait(self) -> None:
        if not self._pause_depth:  # to the meter, asking for data ends a pause
            self._meter.begin_wait()

    def update(
        self,
        batch: object = None,
        *,
        samples: int | None = None,
        items: int | None = None,
        flops: float | None = None,
        accumulating: bool = False,
    ) -> None:
        """Count a finished batch. Its samples are counted from its structure unless `samples` is given.

        Pass `accumulating=True` if no optimiser step followed the batch.
        """
        count = count_samples(batch) if samples is None and batch is not None else samples
        self._meter.add_batch(count, items, flops, ends_step=not accumulating)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leave a block, such as a validation pass or a checkpoint, out of the time."""
        self._meter.pause()
        self._pause_depth += 1
        try:
            yield
        finally:
            self._pause_depth -= 1
            if not self._pause_depth:
                self._meter.resume()

    def compute(self) -> dict[str, float]:
        """Return the figures under Lightning's names, ready for a logger. What was not measured is left out."""
        return self._meter.metrics(self._available_flops, self._world_size)


class _WatchedLoader(Generic[T]):
    """A loader whose every epoch is timed, and which keeps the loader's `len()`."""

    def __init__(self, loader: Iterable[T], timed_batches: Callable[[Iterable[T]], Iterator[T]]) -> None:
        self._loader = loader
        self._timed_batches = timed_batches

    def __iter__(self) -> Iterator[T]:
        return self._timed_batches(self._loader)

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return bool(self._loader)


def measure_flops(model: Any, forward_fn: Callable[[], Any], loss_fn: Callable[[Any], Any] | None = None) -> int:
    """Count the FLOPs of `forward_fn()`, and with `loss_fn` of the backward pass too. The meta device will do.

    The model's gradients and buffers, and torch's random state, are left as they were.
    """
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    if not isinstance(model, torch.nn.Module):
        raise argument_error("model", "a torch.nn.Module", model)
    if not callable(forward_fn):
        raise argument_error("forward_fn", "a function, as in `lambda: model(batch)`", forward_fn)
    gradients = [(parameter, parameter.grad) for parameter in model.parameters()]
    buffers = [
        (owner, name, buffer, buffer.clone())
        for owner in model.modules()
        for name, buffer in owner.named_buffers(recurse=False)
    ]
    devices = {parameter.device for parameter, _ in gradients if parameter.is_cuda}
    try:
        for parameter, _ in gradients:
            parameter.grad = None
        # Lightning sets up validation and tests in inference mode, where there is no backward pass to count.
        mode = contextlib.nullcontext() if loss_fn is None else torch.inference_mode(False)
        with torch.random.fork_rng(devices), mode, FlopCounterMode(display=False) as counter:
            output = forward_fn()
            if loss_fn is not None:
                loss_fn(output).backward()
    finally:
        with torch.inference_mode():
            for owner, name, buffer, saved in buffers:
                setattr(owner, name, buffer.copy_(saved))
        for parameter, gradient in gradients:
            parameter.grad = gradient
    return int(counter.get_total_flops())
