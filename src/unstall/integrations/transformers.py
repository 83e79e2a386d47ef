"""A callback that adds throughput figures to the logs of the Transformers `Trainer`."""

from __future__ import annotations

import contextlib
import sys
import traceback
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from unstall.common.masking.text import mask_text
from unstall.throughput.meter import ThroughputMeter, check_settings, count_samples
from unstall.throughput.peaks import peak_flops

try:
    from transformers import TrainerCallback
except ModuleNotFoundError as error:
    raise ImportError("unstall.integrations.transformers needs: pip install transformers") from error

__all__ = ["ThroughputCallback"]

Inputs = Mapping[str, Any]
Amount = float | Callable[[Inputs], float | None] | None
"""A number for each batch, or a function that computes it from the model's inputs."""


class _BatchAmounts(NamedTuple):
    samples: float | None = None
    items: float | None = None
    flops: float | None = None


class ThroughputCallback(TrainerCallback):  # type: ignore[misc]
    """Adds throughput, model FLOPs utilisation and the wait for input to what the trainer logs.

    The functions take the model's inputs by name. Without them, samples are counted by structure, and items are the
    elements of `input_ids`.
    """

    def __init__(
        self,
        batch_size_fn: Callable[[Inputs], int] | None = None,
        length_fn: Callable[[Inputs], int] | None = None,
        *,
        flops_per_batch: Amount = None,
        eval_flops_per_batch: Amount = None,
        window_size: int = 100,
        available_flops: float | None = None,
    ) -> None:
        check_settings(window_size, available_flops)
        self._count_samples = batch_size_fn or count_samples
        self._count_items = length_fn or _count_tokens
        self._train_flops, self._eval_flops = flops_per_batch, eval_flops_per_batch
        self._window_size = window_size
        self._available_flops = available_flops
        self._needs_peak = available_flops is None and (flops_per_batch is not None or eval_flops_per_batch is not None)
        self._train_meter: ThroughputMeter | None = None
        self._eval_meter: ThroughputMeter | None = None
        self._current_batch: _BatchAmounts | None = None
        self._last_logged: dict[str, float] = {}
        self._installed_hooks = contextlib.ExitStack()
        self._replicas = 1

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Move ahead of the loggers already here, because `evaluate` has no event at its start."""
        self._move_before_loggers(_find_calling_trainer())

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        """Hook the model and the trainer's fetch. The clock starts with the first fetch."""
        trainer = _find_calling_trainer()
        self._move_before_loggers(trainer)
        self._hook_model(model, args)
        self._train_meter = meter = ThroughputMeter(self._window_size)
        meter.pause()
        if (fetch := getattr(trainer, "get_batch_samples", None)) is None:
            return

        def timed_fetch(*fetch_args: Any, **fetch_kwargs: Any) -> Any:
            meter.begin_wait()
            try:
                return fetch(*fetch_args, **fetch_kwargs)
            finally:
                meter.end_wait()

        trainer.get_batch_samples = timed_fetch
        self._installed_hooks.callback(vars(trainer).pop, "get_batch_samples", None)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Start the clock again, and forget any call of the model since the last step, which was not training."""
        self._current_batch = None
        if self._train_meter is not None:
            self._train_meter.resume()

    def on_substep_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Count a batch whose gradients are accumulated."""
        self._finish_batch(self._train_meter, ends_step=False)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Count the step's last batch, and pause if the trainer is about to log, evaluate or save."""
        will_pause = control.should_log or control.should_evaluate or control.should_save
        ends_step = True
        if args.device.type == "cuda":
            # The host runs ahead of a GPU, so a window begins and ends only where the host has waited for it.
            ends_step = will_pause or (state.global_step - 1) % self._window_size == 0
            if ends_step:
                torch.cuda.synchronize(args.device)
        self._finish_batch(self._train_meter, ends_step=ends_step)
        if will_pause:
            self._pause_training()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Pause, because an evaluation or a checkpoint may follow."""
        self._pause_training()

    def on_prediction_step(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        """Count an evaluation batch. Outside training, the first has gone by before the model can be hooked."""
        self._pause_training()
        if self._eval_meter is None:
            self._eval_meter = ThroughputMeter(self._window_size)
            if self._train_meter is None:
                self._hook_model(model, args)
        self._finish_batch(self._eval_meter, ends_step=True)
        self._eval_meter.begin_wait()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        """Add the figures to the logs. The loggers put `train/` before a name, or `eval/` in place of `eval_`."""
        if "train_loss" in logs:  # this is the summary of the whole run
            return
        self._last_logged = self._metrics(args, _evaluation_prefix(logs))
        for entry in (logs, *state.log_history[-1:]):
            entry.update(self._last_logged)

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, Any], **_: Any) -> None:
        """Take the logged figures out of `metrics` again, or a hyperparameter search would add them to its goal."""
        for name in self._last_logged:
            metrics.pop(name, None)
        self._end_evaluation()

    def on_predict(self, args: Any, state: Any, control: Any, metrics: dict[str, Any], **_: Any) -> None:
        """Add the figures to the metrics that `predict` returns, because it logs nothing."""
        metrics.update(self._metrics(args, _evaluation_prefix(metrics) or "test_"))
        self._end_evaluation()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Leave the model and the trainer as they were."""
        self._train_meter = None
        self._installed_hooks.close()

    def _move_before_loggers(self, trainer: Any) -> None:
        """Become the trainer's second callback: loggers must find the figures, and the first decides when to log."""
        callbacks = trainer.callback_handler.callbacks if trainer else []
        if self in callbacks[1:]:
            callbacks.insert(1, callbacks.pop(callbacks.index(self)))

    def _hook_model(self, model: Any, args: Any) -> None:
        self._installed_hooks.close()
        handle = model.register_forward_pre_hook(_ForwardHook(self._on_forward), with_kwargs=True)
        self._installed_hooks.callback(handle.remove)
        self._replicas = max(args.n_gpu, 1)  # under DataParallel, the hook sees one replica's part of a batch
        if self._needs_peak:
            dtype = "bfloat16" if args.bf16 else "float16" if args.fp16 else getattr(model, "dtype", "float32")
            self._available_flops, self._needs_peak = peak_flops(args.device, dtype), False

    def _pause_training(self) -> None:
        if self._train_meter is not None:
            self._train_meter.pause()

    def _end_evaluation(self) -> None:
        self._eval_meter = None
        if self._train_meter is None:
            self._installed_hooks.close()

    def _on_forward(self, inputs: Inputs, *, training: bool) -> None:
        """Measure the batch that the model is about to be called with."""
        if self._eval_meter is not None:
            self._eval_meter.end_wait()
        if self._current_batch is not None:  # `generate` calls the model again for each token
            return
        flops = self._train_flops if training else self._eval_flops
        if flops is not None and not callable(flops):
            flops /= self._replicas
        self._current_batch = _BatchAmounts(
            samples=_compute_amount(self._count_samples, inputs),
            items=_compute_amount(self._count_items, inputs),
            flops=_compute_amount(flops, inputs),
        )

    def _finish_batch(self, meter: ThroughputMeter | None, *, ends_step: bool) -> None:
        batch, self._current_batch = self._current_batch or _BatchAmounts(), None
        if meter is not None:
            meter.add_batch(batch.samples, batch.items, batch.flops, ends_step=ends_step)

    def _metrics(self, args: Any, prefix: str) -> dict[str, float]:
        """Return the figures of the evaluation under `prefix`, or those of training if the prefix is empty."""
        if (meter := self._eval_meter if prefix else self._train_meter) is None:
            return {}
        metrics = meter.metrics(self._available_flops, args.world_size * self._replicas)
        return {prefix + name: value for name, value in metrics.items()}


class _ForwardHook:
    """Passes a model's inputs to `on_forward`. A copy or a pickle of the model gets a hook that does nothing."""

    def __init__(self, on_forward: Callable[..., None] | None = None) -> None:
        self._on_forward = on_forward

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, module: Any, args: tuple[Any, ...], kwargs: Inputs) -> None:
        if self._on_forward is not None:
            inputs = kwargs or {str(position): value for position, value in enumerate(args)}
            self._on_forward(inputs, training=module.training)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _ForwardHook, ()


def _find_calling_trainer() -> Any:
    """Return the trainer that is on the stack, or None. Callbacks are not given their trainer."""
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((caller for caller in callers if "callback_handler" in getattr(caller, "__dict__", ())), None)


def _evaluation_prefix(logs: Mapping[str, Any]) -> str:
    """Return the prefix of an evaluation's keys, such as `eval_`, or an empty string for training's logs."""
    runtimes = (key for key in logs if key.endswith("_runtime") and key != "train_runtime")
    return next(runtimes, "").removesuffix("runtime")


def _compute_amount(amount: Amount, inputs: Inputs) -> float | None:
    """Return an amount for these inputs. If its function raises, warn and return None."""
    try:
        with torch.no_grad():
            return amount(inputs) if callable(amount) else amount
    except Exception as error:  # noqa: BLE001 - the model is also called with other inputs, as by `generate`
        cause = mask_text(repr(error))
        warnings.warn(f"unstall cannot count a batch ({cause}), and leaves its figure out.", stacklevel=1)
        return None


def _count_tokens(inputs: Inputs) -> int | None:
    return int(inputs["input_ids"].numel()) if isinstance(inputs.get("input_ids"), torch.Tensor) else None
