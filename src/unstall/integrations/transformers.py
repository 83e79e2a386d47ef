"""Throughput for the Transformers `Trainer`."""

from __future__ import annotations

import contextlib
import sys
import traceback
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

from unstall.common.masking.text import mask_text
from unstall.throughput.meter import Meter, check_settings, samples_in
from unstall.throughput.peaks import peak_flops

try:
    from transformers import TrainerCallback
except ModuleNotFoundError as error:
    raise ImportError("unstall.integrations.transformers needs: pip install transformers") from error

__all__ = ["ThroughputCallback"]

Inputs = Mapping[str, Any]
Flops = float | Callable[[Inputs], float | None] | None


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
        flops_per_batch: Flops = None,
        eval_flops_per_batch: Flops = None,
        window_size: int = 100,
        available_flops: float | None = None,
    ) -> None:
        check_settings(window_size, available_flops)
        self._counters = (batch_size_fn or samples_in, length_fn or _tokens)
        self._flops = {True: flops_per_batch, False: eval_flops_per_batch}
        self._window_size, self._available_flops = window_size, available_flops
        self._looked_up = available_flops is not None
        self._training: Meter | None = None
        self._evaluating: Meter | None = None
        self._amounts: list[Any] | None = None
        self._added: dict[str, float] = {}
        self._undo = contextlib.ExitStack()
        self._replicas = 1

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """`evaluate` has no event at its start."""
        self._go_first(_calling_trainer())

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        """The clock starts with the first fetch."""
        self._go_first(trainer := _calling_trainer())
        self._attach(model, args)
        self._training = meter = Meter(self._window_size)
        meter.pause()
        if (fetch := getattr(trainer, "get_batch_samples", None)) is None:
            return

        def timed_fetch(*arguments: Any, **named: Any) -> Any:
            meter.begin_wait()
            try:
                return fetch(*arguments, **named)
            finally:
                meter.end_wait()

        trainer.get_batch_samples = timed_fetch
        self._undo.callback(vars(trainer).pop, "get_batch_samples", None)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """A call of the model since the last step was none of training's."""
        self._amounts = None
        if self._training is not None:
            self._training.resume()

    def on_substep_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """A batch whose gradients are accumulated."""
        self._add(self._training, ends_step=False)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Logging, evaluating and saving are no training."""
        # The host runs ahead of a GPU, so there a window begins and ends only where this has waited for it.
        stops = control.should_log or control.should_evaluate or control.should_save
        waits = stops or (state.global_step - 1) % self._window_size == 0
        if (is_queued := args.device.type == "cuda") and waits:
            torch.cuda.synchronize(args.device)
        self._add(self._training, ends_step=waits or not is_queued)
        if stops:
            self._pause()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """An evaluation or a checkpoint may follow."""
        self._pause()

    def on_prediction_step(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        """Outside training, the first batch has gone by before the model can be hooked, and is not counted."""
        self._pause()
        if self._evaluating is None:
            self._evaluating = Meter(self._window_size)
            if self._training is None:
                self._attach(model, args)
        self._add(self._evaluating, ends_step=True)
        self._evaluating.begin_wait()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        """The trainer's loggers put `train/` before a name, or `eval/` in place of `eval_`."""
        if "train_loss" not in logs:  # the summary of the whole run
            self._added = self._metrics(args, _prefix(logs))
            for entry in (logs, *state.log_history[-1:]):
                entry.update(self._added)

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, Any], **_: Any) -> None:
        """These are the logs of just now. A hyperparameter search would add our figures to its objective."""
        for name in self._added:
            metrics.pop(name, None)
        self._end_pass()

    def on_predict(self, args: Any, state: Any, control: Any, metrics: dict[str, Any], **_: Any) -> None:
        """`predict` logs nothing, so its figures go with the metrics that it returns."""
        metrics.update(self._metrics(args, _prefix(metrics) or "test_"))
        self._end_pass()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Leave the model and the trainer as they were."""
        self._training = None
        self._undo.close()

    def _go_first(self, trainer: Any) -> None:
        """Loggers are callbacks too, and must find our figures. Only the one that decides when to log stays ahead."""
        callbacks = trainer.callback_handler.callbacks if trainer else []
        if self in callbacks[1:]:
            callbacks.insert(1, callbacks.pop(callbacks.index(self)))

    def _attach(self, model: Any, args: Any) -> None:
        self._undo.close()
        self._undo.callback(model.register_forward_pre_hook(_Hook(self._see), with_kwargs=True).remove)
        self._replicas = max(args.n_gpu, 1)  # under DataParallel, the hook sees one replica's part of a batch
        if not self._looked_up and any(flops is not None for flops in self._flops.values()):
            dtype = "bfloat16" if args.bf16 else "float16" if args.fp16 else getattr(model, "dtype", "float32")
            self._available_flops, self._looked_up = peak_flops(args.device, dtype), True

    def _pause(self) -> None:
        if self._training is not None:
            self._training.pause()

    def _end_pass(self) -> None:
        self._evaluating = None
        if self._training is None:
            self._undo.close()

    def _see(self, inputs: Inputs, *, training: bool) -> None:
        if self._evaluating is not None:
            self._evaluating.end_wait()
        if self._amounts is None:  # `generate` calls the model again for each token
            flops = self._flops[training]
            flops = flops if flops is None or callable(flops) else flops / self._replicas
            self._amounts = [_count(counter, inputs) for counter in (*self._counters, flops)]

    def _add(self, meter: Meter | None, *, ends_step: bool) -> None:
        (samples, items, flops), self._amounts = self._amounts or (None, None, None), None
        if meter is not None:
            meter.add(samples, items, flops, ends_step=ends_step)

    def _metrics(self, args: Any, prefix: str) -> dict[str, float]:
        if (meter := self._evaluating if prefix else self._training) is None:
            return {}
        found = meter.window.metrics(self._available_flops, args.world_size * self._replicas)
        return {prefix + name: value for name, value in found.items()}


def _calling_trainer() -> Any:
    """Callbacks are not given their trainer."""
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((one for one in callers if "callback_handler" in getattr(one, "__dict__", ())), None)


def _prefix(logs: Mapping[str, Any]) -> str:
    """That of an evaluation's names, or none for training's."""
    return next(
        (key.removesuffix("runtime") for key in logs if key.endswith("_runtime") and key != "train_runtime"), ""
    )


def _count(counter: Flops, inputs: Inputs) -> float | None:
    try:
        with torch.no_grad():
            return counter(inputs) if callable(counter) else counter
    except Exception as error:  # noqa: BLE001 - the model is also called with other inputs, as by `generate`
        cause = mask_text(repr(error))
        warnings.warn(f"unstall cannot count a batch ({cause}), and leaves its figure out.", stacklevel=1)
        return None


class _Hook:
    """A copy or a pickle of the model gets one that does nothing."""

    def __init__(self, see: Callable[..., None] | None = None) -> None:
        self._see = see

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, module: Any, positional: tuple[Any, ...], named: Inputs) -> None:
        if self._see is not None:
            self._see(
                named or dict(zip(map(str, range(len(positional))), positional, strict=True)), training=module.training
            )

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Hook, ()


def _tokens(inputs: Inputs) -> int | None:
    return int(inputs["input_ids"].numel()) if isinstance(inputs.get("input_ids"), torch.Tensor) else None
