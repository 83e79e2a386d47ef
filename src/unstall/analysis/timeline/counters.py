"""Figures over time: a loader's rate and wait, and a host's memory, CPU, reads and GPUs."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from unstall.analysis.batches.grouping import ConsumerRecording
from unstall.analysis.loaders.profile import LoaderProfile
from unstall.analysis.timeline.tracks import Clock, keep_extremes
from unstall.runfile.codes import CallKind
from unstall.runfile.run import Stream

if TYPE_CHECKING:
    from unstall.runfile.run import RowArray

# Workers deliver in bursts, so the rate of fewer batches than this says little.
_BATCHES_PER_WINDOW = 8
# A rolling rate is taken over this part of a long run, which is about two pixels of the page.
_ROLLING_SHARE = 1 / 500


@dataclass(frozen=True)
class Counter:
    """The values of one figure, at times in nanoseconds."""

    name: str
    unit: str
    times: RowArray
    values: RowArray

    def thin(self, limit: int) -> Counter:
        """Return at most `limit` points. Both highs and lows are kept, because a stall may show as either."""
        kept = keep_extremes(self.values, limit)
        return replace(self, times=self.times[kept], values=self.values[kept])


def window_counters(name: str, consumer: ConsumerRecording, waits: RowArray, limit: int) -> list[Counter]:
    """Return a loader's rate and waiting share in at most `limit` windows. Each value holds until the next.

    A window runs from one request for a batch to a later one. `waits` are the calls in which the trainer waited.
    """
    calls = consumer.calls
    is_batch = calls["kind"] == CallKind.BATCH
    if not is_batch.any():
        return []
    requests, first, last = np.sort(calls["start"][is_batch]), calls["start"].min(), calls["end"].max()
    windows = min(max(len(requests) // _BATCHES_PER_WINDOW, 1), limit)
    even_edges = first + (last - first) // windows * np.arange(1, windows)
    edges = np.unique([first, *np.append(requests, last)[np.searchsorted(requests, even_edges)], last])
    if len(edges) < 2:
        return []

    def per_second(times: RowArray, amounts: RowArray) -> RowArray:
        sums = np.bincount(np.searchsorted(edges[1:-1], times, "right"), amounts, len(edges) - 1)
        return np.append(sums / np.diff(edges) * 1e9, 0)

    counters, samples = [], calls["samples"][is_batch]
    if (samples >= 0).all():
        counters.append(Counter(name, "samples/s", edges, per_second(calls["start"][is_batch], samples)))
    if len(waits):
        wait_shares = per_second(waits["start"], (waits["end"] - waits["start"]) / 1e9)
        counters.append(Counter(name, "wait %", edges, 100 * np.clip(wait_shares, 0, 1)))
    return counters


def batch_counters(profile: LoaderProfile, clock: Clock) -> list[Counter]:
    """Return a loader's rolling rate and, if known, its wait at each batch's arrival, on the run's clock."""
    arrivals = np.concatenate(
        [
            consumer.calls["end"][consumer.calls["kind"] == CallKind.BATCH] + clock.stream_shifts[consumer.stream.name]
            for consumer in profile.recording.consumers
        ]
    )
    batch_times, has_samples = profile.batch_times, profile.loader.samples is not None
    # Workers deliver in bursts, so the rate is taken over whole rounds of them, and over at least two.
    workers = max(profile.loader.num_workers or 0, 1)
    window = min(workers * max(int(_ROLLING_SHARE * len(arrivals)) // workers, 2), len(arrivals))
    amounts = _rolling_sums(batch_times.samples if has_samples else np.ones(len(arrivals)), window)
    seconds = _rolling_sums(batch_times.cycle, window)
    middles, is_timed = arrivals[window // 2 :][: len(seconds)], seconds > 0
    rate = Counter(
        "samples/s" if has_samples else "batches/s", "", middles[is_timed], amounts[is_timed] / seconds[is_timed]
    )
    return [rate, Counter("wait for a batch", "s", arrivals, batch_times.wait)] if batch_times.wait_is_known else [rate]


def _rolling_sums(values: RowArray, window: int) -> RowArray:
    sums: RowArray = np.append(0, np.cumsum(values, dtype=float))
    return sums[window:] - sums[:-window]


def memory_counter(system: Stream) -> Counter:
    """Return the program's memory on one host. A new peak counts even if it fell between two readings."""
    usage = system.usage[system.usage["memory"] >= 0]
    is_new_peak = np.diff(np.maximum.accumulate(usage["peak"]), prepend=0) > 0
    memory = np.where(is_new_peak, np.maximum(usage["memory"], usage["peak"]), usage["memory"])
    return Counter("memory", "bytes", usage["time"], memory)


def usage_counters(system: Stream) -> list[Counter]:
    """Return the program's use of the CPU and its rates of reading on one host."""

    def rate(name: str, unit: str, column: str, per_second: float) -> Counter:
        known = system.usage[system.usage[column] >= 0]
        # A total falls back when a process is orphaned, which is no negative rate.
        growth = np.maximum(np.diff(known[column]), 0)
        return Counter(name, unit, known["time"][:-1], growth / np.maximum(np.diff(known["time"]), 1) * per_second)

    return [
        rate("CPU", "cores", "cpu", 1),
        rate("reads", "bytes/s", "read", 1e9),
        rate("disk reads", "bytes/s", "storage_read", 1e9),
    ]


def gpu_counters(system: Stream) -> list[Counter]:
    """Return the utilisation and the memory of each of a host's GPUs."""
    counters = []
    for index in sorted(system.cards):
        readings = system.gpu[system.gpu["gpu"] == index]
        for column, unit in (("utilisation", "utilisation %"), ("memory", "memory bytes")):
            known = readings[readings[column] >= 0]
            counters.append(Counter(f"GPU {index}", unit, known["time"], known[column]))
    return counters


def mean_gpu_counter(system: Stream) -> Counter:
    """Return the mean utilisation of a host's GPUs."""
    known = system.gpu[system.gpu["utilisation"] >= 0]
    times, time_index = np.unique(known["time"], return_inverse=True)
    return Counter("GPUs busy", "%", times, np.bincount(time_index, known["utilisation"]) / np.bincount(time_index))
