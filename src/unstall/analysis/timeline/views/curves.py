"""Throughput, wait and memory over time."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

import numpy as np

from unstall.analysis.loaders.profile import LoaderProfile
from unstall.analysis.timeline.tracks.clocks import Clock
from unstall.analysis.timeline.views import thinning
from unstall.analysis.timeline.views.records import Curve
from unstall.runfile.codes import CallKind
from unstall.runfile.run import Stream

if TYPE_CHECKING:
    from unstall.runfile.run import RowArray

_WINDOWS = 500


def of_loader(observed: LoaderProfile, clock: Clock, limit: int) -> list[Curve]:
    """A wait stands where its batch arrived, and a rate in the middle of its batches."""
    timeline, counted = observed.batch_times, observed.loader.samples is not None
    parts = observed.recording.consumers
    times = np.concatenate(
        [p.calls["end"][p.calls["kind"] == CallKind.BATCH] + clock.of_stream[p.stream.name] for p in parts]
    )
    # Workers deliver in bursts, so a rate is taken over whole rounds of them.
    burst = max(observed.loader.num_workers or 0, 1)
    window = min(burst * max(len(times) // (_WINDOWS * burst), 2), len(times))
    amounts = _rolling(timeline.samples if counted else np.ones(len(times)), window)
    seconds = _rolling(timeline.cycle, window)
    timed = seconds > 0
    title = "samples/s" if counted else "batches/s"
    rate = _curve(title, "", times[window // 2 :][: len(seconds)][timed], amounts[timed] / seconds[timed], limit)
    return rate + (_curve("wait for a batch", "s", times, timeline.wait, limit) if timeline.wait_is_known else [])


def of_host(stream: Stream, clock: Clock, limit: int) -> list[Curve]:
    """From its system stream. A new peak of memory counts even if it fell between two readings."""
    usage, gpu = stream.usage[stream.usage["memory"] >= 0], stream.gpu[stream.gpu["utilisation"] >= 0]
    shift = clock.of_stream[stream.name]
    risen = np.diff(np.maximum.accumulate(usage["peak"]), prepend=0) > 0
    memory = np.maximum(usage["memory"], usage["peak"] * risen)
    moments, index = np.unique(gpu["time"], return_inverse=True)
    busy = np.bincount(index, gpu["utilisation"]) / np.bincount(index)
    return [
        *_curve("memory", "B", usage["time"] + shift, memory, limit),
        *_curve("GPUs busy", "%", moments + shift, busy, limit),
    ]


def _rolling(values: RowArray, window: int) -> RowArray:
    sums: RowArray = np.append(0, np.cumsum(values, dtype=float))
    return sums[window:] - sums[:-window]


def _curve(title: str, unit: Literal["", "s", "B", "%"], times: RowArray, values: RowArray, limit: int) -> list[Curve]:
    """None if nothing was measured."""
    kept = thinning.extremes(values, limit)
    kept = kept[np.argsort(times[kept], kind="stable")]
    moments = [round(time / 1e3) for time in times[kept].tolist()]
    rounded = [float(f"{value:.4g}") for value in values[kept].tolist()]
    return [Curve(title=title, unit=unit, times=moments, values=rounded)] if moments else []
