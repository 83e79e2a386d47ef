"""The loaders' part of a run's screen: stages, epochs and ranks."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from unstall.analysis.result import DeviceTimes, Loader, Report, Span, Stage
from unstall.common import units
from unstall.report.terminal_parts import indented, new_table, text

_ROLES = {"train": "Training loader", "eval": "Evaluation loader", "unknown": "Other loader"}
_MAX_STAGES = 5
_MAX_EPOCHS = 4
_MAX_RANKS = 16
_MIN_SHARE = 0.01
_NOTABLE_GAP = 0.03


def leading(report: Report) -> Loader | None:
    """The loader that the verdict is about. With several ranks, the one that waits most holds up the rest."""
    return max(first_of_each_rank(report), key=_steady_wait, default=None)


def first_place(loader: Loader, report: Report) -> str | None:
    """Where to look first, in words that follow "Look first at"."""
    # The stages divide the host's time, and so say nothing of work that the loader queued on the device.
    if loader.steady and (_device_loss(loader) or 0) > 2 * (loader.steady.wait_fraction or 0):
        return "the copies and kernels that the loader gives the GPU: they are most of the loss"
    # The largest stage may be hidden behind the step in all but a few batches.
    costliest = next((f for f in report.findings if f.saved_seconds and f.loader == loader.name), None)
    if costliest and costliest.code == "slow-outliers":
        rare = (s for s in loader.stages[1:] if (s.function, s.location) == (costliest.function, costliest.location))
        if (stage := next(rare, None)) and stage.location:
            return f"{stage.name} ({stage.location}): it holds up a few batches, and the others queue behind them"
    if loader.stages and (stage := loader.stages[0]).location and not stage.location.startswith("tensorflow/"):
        return f"{stage.name} ({stage.location}): {units.percent(stage.share)} of the loading time"
    return None


def first_of_each_rank(report: Report) -> list[Loader]:
    """Of those in the report's first role, which is training if any loader trains."""
    alike = [loader for loader in report.loaders if loader.role == report.loaders[0].role]
    return [next(loaders) for _, loaders in groupby(alike, key=lambda loader: loader.rank)]


def _device_loss(loader: Loader) -> float | None:
    return loader.device.lost_fraction if loader.device else None


def _steady_wait(loader: Loader) -> float:
    if (lost := _device_loss(loader)) is not None:
        return lost
    return (loader.steady.wait_fraction if loader.steady else None) or 0


def _heading(loader: Loader, report: Report) -> Text:
    facts = [loader.location] if loader.location else []
    if any(other.rank for other in report.loaders):
        facts.append(f"rank {loader.rank}")
    if loader.num_workers is not None:
        facts.append(units.count(loader.num_workers, "worker"))
    if loader.batch_size is not None:
        facts.append(f"batch size {loader.batch_size}")
    return text(f"{_ROLES[loader.role]}: {loader.name}", "bold") + text(f" ({', '.join(facts)})" if facts else "")


def in_full(loader: Loader, report: Report, *, wide: bool) -> Iterator[RenderableType]:
    """Its heading, its stages, its epochs and the times of a batch."""
    yield Text()
    yield _heading(loader, report)
    if loader.stages:
        yield indented(_stage_table(loader.stages, wide=wide))
        yield Text()
    yield indented(_span_table(loader, wide=wide))
    yield Text()
    for line in _details(loader):
        yield indented(text(line))


def in_brief(loader: Loader, report: Report) -> Iterator[RenderableType]:
    """Its heading and one line."""
    yield Text()
    yield _heading(loader, report)
    line = f"{units.count(loader.batches, 'batch', 'batches')} in {units.duration(loader.seconds)}"
    if loader.samples_per_second is not None:
        line += f", {units.number(loader.samples_per_second)} samples/s"
    line += f"; waiting: {_wait(loader)}."
    if (lost := _device_loss(loader)) is not None:
        line += f" The GPU lost {units.percent(lost)} of its time."
    if loader.verdict == "input-bound" and loader.stages:
        top = loader.stages[0]
        line += f" Input-bound: {units.percent(top.share)} in {top.name}{f' ({top.location})' if top.location else ''}."
    yield indented(text(line))


def _stage_table(stages: tuple[Stage, ...], *, wide: bool) -> Table:
    table = new_table("share", "stage", "line", *(("on CPU", "blocked") if wide else ()), left=(1, 2))
    listed = [stage for stage in stages[:_MAX_STAGES] if stage.share >= _MIN_SHARE]
    for stage in listed:
        name = text(stage.name, "bold" if stage is stages[0] else "")
        if stage.detail and wide:
            name += text(f" > {stage.detail}", "dim not bold")
        times = (units.duration(stage.cpu_seconds), units.duration(stage.blocked_seconds)) if wide else ()
        table.add_row(units.percent(stage.share), name, text(stage.location or ""), *times)
    if (rest := sum(stage.share for stage in stages[len(listed) :])) >= _MIN_SHARE:
        table.add_row(units.percent(rest), units.count(len(stages) - len(listed), "other"))
    return table


def rank_table(loaders: list[Loader], report: Report, *, wide: bool) -> Table:
    """Of many ranks, those that wait most."""
    stragglers = {finding.rank for finding in report.findings if finding.code == "straggler-rank"}
    listed = sorted(sorted(loaders, key=_steady_wait)[-_MAX_RANKS:], key=lambda loader: loader.rank)
    on_device = all(_device_loss(loader) is not None for loader in listed)
    waiting = "GPU waits" if on_device else "waits for data"
    columns = ("rank", waiting, "for other ranks", *(("computes", "samples/s", "host") if wide else ()), "")
    table = new_table(*columns, left=(5, 6) if wide else (3,))
    for loader in listed:
        span: Span = loader
        own, shown = loader.wait_seconds, _wait(loader)
        if on_device and loader.device and loader.steady:
            span, own, shown = loader.steady, loader.device.lost_seconds, _loss(loader.device)
        waited = None if own is None else own + (span.peer_wait_seconds or 0)
        more = (
            units.duration(None if waited is None else max(span.seconds - waited, 0)),
            units.number(span.samples_per_second),
        )
        table.add_row(
            *(str(loader.rank), shown, units.duration(span.peer_wait_seconds)),
            *((*more, text(loader.host)) if wide else ()),
            text("straggler" * (loader.rank in stragglers), "bold red"),
        )
    if len(loaders) > len(listed):
        table.caption = f"{units.count(len(loaders) - len(listed), 'more rank')} in --json."
    return table


def _wait(span: Span) -> str:
    if span.wait_fraction is None:
        return units.NOT_MEASURED
    return f"{units.duration(span.wait_seconds)} ({units.percent(span.wait_fraction)})"


def _loss(device: DeviceTimes) -> str:
    return f"{units.duration(device.lost_seconds)} ({units.percent(device.lost_fraction)})"


def _span_table(loader: Loader, *, wide: bool) -> Table:
    rows: list[tuple[str, Span | None]] = [("all", loader), ("warm-up", loader.warmup), ("steady", loader.steady)]
    epochs = [(f"epoch {number}", span) for number, span in enumerate(loader.epochs, 1)]
    if loader.epoch_count > 1:
        rows += epochs if len(epochs) <= _MAX_EPOCHS + 1 else [*epochs[: _MAX_EPOCHS - 1], ("...", None), epochs[-1]]
    waiting = "waiting" if _device_loss(loader) is None else "host waiting"
    columns = ("", "batches", "samples", "time", waiting, "samples/s", "batches/s")
    kept = range(len(columns)) if wide else (0, 1, 4, 5)
    table = new_table(*(columns[at] for at in kept), left=(0,))
    for title, span in rows:
        if span is not None:
            counts = (units.number(span.batches), units.number(span.samples))
            rates = (units.number(span.samples_per_second), units.number(span.batches_per_second))
            cells = (title, *counts, units.duration(span.seconds), _wait(span), *rates)
            table.add_row(*(cells[at] for at in kept))
        elif title == "...":
            table.add_row(title)
    return table


def _details(loader: Loader) -> Iterator[str]:
    show = units.duration
    line = f"First batch: {show(loader.first_batch_seconds)}."
    if (wait := loader.wait_percentiles) is not None and (step := loader.step_percentiles) is not None:
        yield f"{line} Median step: {show(step.p50)}."
        tail = f"p90 {show(wait.p90)}, p99 {show(wait.p99)}, max {show(wait.max)}"
        yield f"Wait per batch: median {show(wait.p50)}, {tail}."
    else:
        yield line
    if (times := loader.worker_times) is not None:
        yield (
            f"Per batch: fetch {show(times.fetch_seconds)}, collate {show(times.collate_seconds)}, "
            f"hand-off {show(times.hand_off_seconds)}, receive {show(times.receive_seconds)}."
        )
    if (device := loader.device) is not None:
        yield from _on_device(device, loader)
    if loader.freeing_seconds and loader.freeing_seconds >= _MIN_SHARE * loader.seconds:
        yield f"Of the waiting, {show(loader.freeing_seconds)} went on freeing used batches."
    if loader.duplicate_fraction:
        yield f"Without duplicates: {units.number(loader.unique_samples_per_second)} samples/s."
    if loader.padding_fraction is not None:
        padding = units.percent(loader.padding_fraction)
        yield f"Without padding ({padding}): {units.number(loader.tokens_per_second)} tokens/s."
    if loader.background_seconds is not None:
        yield f"A background thread spent {show(loader.background_seconds)} in next(); that is not the trainer's wait."


def _on_device(device: DeviceTimes, loader: Loader) -> Iterator[str]:
    if device.lost_fraction is not None and loader.steady is not None:
        line = f"Once warmed up, the GPU lost {_loss(device)} to this loader."
        hidden = (loader.steady.wait_fraction or 0) - device.lost_fraction
        if hidden >= _NOTABLE_GAP:
            line += " It had queued work for the rest of the host's wait."
        elif hidden <= -_NOTABLE_GAP:
            line += " That includes the work that the loader itself gave it."
        yield line
    if device.copy_seconds is not None:
        size, pinned = units.size(device.copy_bytes), units.percent(device.pinned_fraction)
        yield f"Copy to the GPU: {units.duration(device.copy_seconds)} for {size} a batch, {pinned} from pinned memory."
    if device.pinned_bytes:
        yield f"Pinned memory: {units.size(device.pinned_bytes)}."
