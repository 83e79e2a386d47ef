"""A replacement for Lightning's `ThroughputMonitor` that also logs the wait for input."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch

from unstall.throughput.meter import ThroughputMeter, check_settings, count_samples
from unstall.throughput.peaks import peak_flops

# The same code is published under two names, and a trainer takes callbacks of its own package only.
if ("pytorch_lightning" in sys.modules and "lightning" not in sys.modules) or not find_spec("lightning"):
    if not find_spec("pytorch_lightning"):
        raise ImportError("unstall.integrations.lightning needs Lightning. Install it with: pip install lightning")
    from pytorch_lightning import Callback
else:
    from lightning.pytorch import Callback

__all__ = ["ThroughputMonitor"]

# The first key that occurs in the trainer's precision, such as "bf16-mixed", gives the dtype.
_DTYPE_BY_PRECISION = {"bf16": "bfloat16", "16": "float16", "32": "float32", "64": "float64"}


class ThroughputMonitor(Callback):  # type: ignore[misc]
    """Logs throughput, model FLOPs utilisation and the wait for input, under Lightning's names.

    `batch_size_fn(batch)` gives the samples, if the batch's structure does not, and `length_fn(batch)` all its items.
    FLOPs come from the module's `flops_per_batch`.
    """

    def __init__(
        self,
        batch_size_fn: Callable[[Any], int] | None = None,
        length_fn: Callable[[Any], int] | None = None,
        *,
        window_size: int = 100,
        available_flops: float | None = None,
        separator: str = "/",
    ) -> None:
        check_settings(window_size, available_flops)
        self.batch_size_fn = batch_size_fn
        self.length_fn = length_fn
        self.available_flops = available_flops
        self._window_size = window_size
        self._separator = separator
        self._meters: dict[str, ThroughputMeter] = {}  # by stage
        self._fetching_meter: ThroughputMeter | None = None  # of the stage that the next fetch is for
        self._needs_peak = available_flops is None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Listen to the trainer's profiler, because Lightning has no hook around a fetch but tells that of each."""
        self._meters = {}
        profiler = trainer.profiler
        profiler.start = functools.partial(self._on_profiler_action, profiler.start, ThroughputMeter.begin_wait)
        profiler.stop = functools.partial(self._on_profiler_action, profiler.stop, ThroughputMeter.end_wait)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Give the profiler its own methods back."""
        for name in ("start", "stop"):
            vars(trainer.profiler).pop(name, None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        """Tear down, which Lightning does not do after an exception."""
        self.teardown(trainer, pl_module, "")

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        """Start the clock here, because a run that resumes in mid-epoch has no start of an epoch."""
        self._start_stage("train")

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        """Count the start of the loader's workers as waiting."""
        self._fetching_meter = self._meters["train"]
        self._fetching_meter.begin_wait()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        """Count a training batch."""
        accumulating = trainer.fit_loop._should_accumulate()  # Lightning has no public way to tell
        self._add_batch("train", trainer, pl_module, batch, step=None, accumulating=accumulating)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        """Pause training's clock until it next asks for data, and measure the pass unless it is the sanity check."""
        if "train" in self._meters:
            if trainer.strategy.root_device.type == "cuda":
                torch.cuda.synchronize(trainer.strategy.root_device)
            self._meters["train"].pause()
        if trainer.sanity_checking:
            self._fetching_meter = None
        else:
            self._start_stage("validate")

    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, *_: Any, **__: Any
    ) -> None:
        """Count a validation batch, unless it belongs to the sanity check."""
        if not trainer.sanity_checking:
            self._add_batch("validate", trainer, pl_module, batch, trainer._evaluation_loop.batch_progress.total.ready)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        """Charge the next fetch to training."""
        self._fetching_meter = self._meters.get("train")

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        """Give this test pass a window of its own."""
        self._start_stage("test")

    def on_test_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, *_: Any, **__: Any) -> None:
        """Count a test batch, and log against the batch's number as Lightning's own monitor does."""
        self._add_batch("test", trainer, pl_module, batch, trainer._evaluation_loop.batch_progress.total.ready)

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        """Give this prediction pass a window of its own."""
        self._start_stage("predict")

    def on_predict_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, *_: Any, **__: Any) -> None:
        """Count a prediction batch, and log against the batch's number."""
        self._add_batch("predict", trainer, pl_module, batch, trainer.predict_loop.batch_progress.total.ready)

    def _on_profiler_action(
        self, tell_profiler: Callable[[str], None], tell_meter: Callable[[ThroughputMeter], None], action: str
    ) -> None:
        if action.endswith("_next") and self._fetching_meter is not None:
            tell_meter(self._fetching_meter)
        tell_profiler(action)

    def _start_stage(self, stage: str) -> None:
        self._fetching_meter = self._meters[stage] = ThroughputMeter(self._window_size)

    def _add_batch(
        self, stage: str, trainer: Any, module: Any, batch: Any, step: int | None, *, accumulating: bool = False
    ) -> None:
        """Count a batch in its stage's meter, and log the figures if the trainer logs at this step."""
        meter = self._meters.setdefault(stage, ThroughputMeter(self._window_size))
        device = trainer.strategy.root_device
        should_log = not accumulating and trainer._logger_connector.should_update_logs
        ends_step = not accumulating
        if device.type == "cuda":
            # The host runs ahead of a GPU, so a window begins and ends only where the host has waited for it.
            ends_step = should_log or (not accumulating and not meter.has_steps)
            if ends_step:
                torch.cuda.synchronize(device)
        with torch.inference_mode():
            samples = (self.batch_size_fn or count_samples)(batch)
            items = self.length_fn(batch) if self.length_fn else None
        flops = getattr(module, "flops_per_batch", None)
        meter.resume()
        meter.add_batch(samples, items, flops, ends_step=ends_step)
        if not should_log:
            return
        if flops is not None and self._needs_peak and trainer.is_global_zero:
            self.available_flops, self._needs_peak = peak_flops(device, _compute_dtype(trainer.precision)), False
        can_sum = stage == "train" and _all_ranks_log_now(trainer)
        sum_over_ranks = functools.partial(_sum_over_ranks, trainer.strategy) if can_sum else None
        metrics = meter.metrics(self.available_flops, trainer.world_size, self._separator, sum_over_ranks)
        prefixed = {f"{stage}{self._separator}{name}": value for name, value in metrics.items()}
        trainer._logger_connector.log_metrics(prefixed, step=step)


def _compute_dtype(precision: object) -> object:
    """Return the name of the dtype that a trainer with this precision computes in."""
    return next((dtype for part, dtype in _DTYPE_BY_PRECISION.items() if part in str(precision)), precision)


def _all_ranks_log_now(trainer: Any) -> bool:
    """Return whether several ranks are sure to log this training step. One that is told to stop logs alone."""
    interval, steps = trainer.log_every_n_steps, trainer.fit_loop.epoch_loop._batches_that_stepped + 1
    return bool(trainer.world_size > 1 and interval and steps % interval == 0)


def _sum_over_ranks(strategy: Any, rates: list[float]) -> list[float]:
    sums: list[float] = strategy.reduce(torch.tensor(rates, device=strategy.root_device), reduce_op="sum").tolist()
    return sums
