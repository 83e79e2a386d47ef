"""Read the memory use of one trial from its readings, and find what would need less."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from unstall.analysis.loaders.profile import LoaderProfile
from unstall.analysis.system import resources
from unstall.benchmarking.result import CacheState, FactoryCost, MemoryAdvice, MemorySaving
from unstall.common import units
from unstall.runfile.codes import CallKind
from unstall.runfile.trial import NarrowerDtype, Trial, TrialPhase

if TYPE_CHECKING:
    from unstall.runfile.run import RowArray

# Data is warm or cold if all but a tenth of it is, since the kernel keeps or drops a few pages by itself.
_WARM_FRACTION, _COLD_FRACTION = 0.9, 0.1
_STRAY_READ_BYTES = 1 << 20  # a library's own code is read from storage as it first runs
# Below this, a process's memory moves by itself: code is paged in, and allocators keep what they were given.
_NOTABLE_BYTES = 8 << 20
# Workers that are not forked leave Python's resource tracker and fork server behind, at about 10 MB each.
_NOTABLE_RETAINED_BYTES = 32 << 20
_MIN_SLOPE_READINGS = 4
_MAX_SLOPE_READINGS = 200  # the slope is the median over all pairs of readings
_LASTING_SLOPE_SHARE = 0.25  # growth that keeps this much of its slope in both halves is no cache that fills up


class TrialMemory:
    """The readings of a trial's process tree. Sizes are counted from the reading before the first factory."""

    def __init__(self, usage: RowArray, trial: Trial) -> None:
        self._readings = usage[usage["memory"] >= 0]
        first_phase = trial.dataset or trial.loader
        self._baseline = self._level_at(first_phase.start) if first_phase else None

    def readings_during(self, start: int, end: int) -> RowArray:
        """Return the readings after `start`, up to and including `end`."""
        first, last = np.searchsorted(self._readings["time"], [start, end], "right")
        return self._readings[first:last]

    def peak(self, start: int, end: int) -> int | None:
        """Return the highest memory use in this time, including spikes between readings."""
        readings = self.readings_during(start, end)
        return self._above_baseline(int(readings["peak"].max()) if len(readings) else None)

    def average(self, start: int, end: int) -> int | None:
        """Return the time-weighted average of the memory use."""
        return self._above_baseline(resources.average_memory(self._readings_spanning(start, end)))

    def increase(self, start: int, end: int) -> int | None:
        """Return by how much memory use rose between two times, or 0 if it fell."""
        before, after = self._level_at(start), self._level_at(end)
        return None if before is None or after is None else max(after - before, 0)

    def factory_cost(self, phase: TrialPhase | None) -> FactoryCost | None:
        """Return the time and memory that one factory call took."""
        if phase is None:
            return None
        peak, before = self.peak(phase.start, phase.end), self._above_baseline(self._level_at(phase.start))
        return FactoryCost(
            seconds=phase.seconds,
            peak_memory_bytes=None if peak is None or before is None else max(peak - before, 0),
            kept_memory_bytes=self.increase(phase.start, phase.end),
        )

    def cache_state(self, first: TrialPhase, last: TrialPhase) -> CacheState | None:
        """Classify the phases by what the page cache held at their start, or else by where their bytes came from."""
        cached = first.cached
        if cached is None:
            readings = self._readings_spanning(first.start, last.end)
            if len(readings) < 2 or readings["storage_read"].min() < 0:
                return None
            read, from_storage = (int(readings[name].max() - readings[name][0]) for name in ("read", "storage_read"))
            # Reads through pipes count too, so half from storage is as cold as it gets.
            cached = 1 if from_storage < _STRAY_READ_BYTES else 1 - 2 * from_storage / max(read, 1)
        return "warm" if cached >= _WARM_FRACTION else "cold" if cached <= _COLD_FRACTION else "mixed"

    def _readings_spanning(self, start: int, end: int) -> RowArray:
        """Return the readings during this time, and the last one before it."""
        first, last = np.searchsorted(self._readings["time"], [start, end], "right")
        return self._readings[max(first - 1, 0) : last]

    def _level_at(self, time: int) -> int | None:
        readings = self._readings_spanning(time, time)
        return int(readings["memory"][0]) if len(readings) else None

    def _above_baseline(self, size: int | None) -> int | None:
        return None if size is None or self._baseline is None else max(size - self._baseline, 0)


class _Growth(NamedTuple):
    bytes_per_batch: int | None
    is_lasting: bool


def advise_on_memory(trial: Trial, profile: LoaderProfile, memory: TrialMemory) -> MemoryAdvice:
    """Say where the memory of a successful trial went, and what would save some."""
    assert trial.loader is not None and trial.settled is not None
    start, end = trial.epochs[0].start, trial.epochs[-1].end
    readings, sample_counts = memory.readings_during(start, end), profile.batch_times.samples
    # The last batch was measured, and it may be a short one.
    scale = float(np.median(sample_counts) / sample_counts[-1]) if sample_counts.min() > 0 else 1
    batch_bytes = None if trial.batch_bytes is None else round(trial.batch_bytes * scale)
    workers = profile.source.num_workers
    prefetched = None if workers is None else profile.source.batches_ahead
    batches_in_memory = 1 + (prefetched or 0)
    peak = memory.peak((trial.dataset or trial.loader).start, end)
    retained = memory.increase(start, trial.settled)
    retained = None if retained is None else min(retained, peak or 0)  # measuring the last batch left a little too
    growth = _measure_growth(readings, profile)
    savings = [_dtype_saving(array, scale * batches_in_memory) for array in trial.narrowings]
    if batch_bytes and workers and prefetched and prefetched > workers:
        message = f"The workers hold up to {prefetched} batches of {units.size(batch_bytes)}. Try prefetch_factor=1."
        savings.append(MemorySaving(kind="prefetch", message=message, saved_bytes=(prefetched - workers) * batch_bytes))
    if growth.bytes_per_batch and growth.is_lasting:
        savings.append(_growth_saving(growth.bytes_per_batch, profile.loader.batches, trial.length))
    elif len(readings):
        # Making the next batches while the last one is held is no waste.
        spike = _largest_spike(readings, has_workers=bool(workers)) - (batch_bytes or 0) * batches_in_memory
        savings += _level_savings(retained or 0, round(spike), (peak or 0) - (memory.peak(start, end) or 0))
    return MemoryAdvice(
        peak_bytes=peak,
        retained_bytes=retained,
        growth_bytes_per_batch=growth.bytes_per_batch,
        batch_bytes=batch_bytes,
        prefetched_bytes=None if batch_bytes is None or prefetched is None else prefetched * batch_bytes,
        savings=tuple(sorted(savings, key=lambda saving: -saving.saved_bytes)),
    )


def _dtype_saving(array: NarrowerDtype, batches: float) -> MemorySaving:
    fit = "its values in the last batch fit" if array.lossless else "rounded to 7 digits, it would fit"
    message = f"{array.field} is {array.dtype}, and {fit} {array.narrower}. Widen it on the device if need be."
    return MemorySaving(kind="dtype", message=message, saved_bytes=round(array.saved_bytes * batches))


def _growth_saving(bytes_per_batch: int, measured_batches: int, epoch_batches: int | None) -> MemorySaving:
    batches = min(epoch_batches or measured_batches, resources.TREND_HORIZON * measured_batches)
    message = (
        f"Memory grows by {units.size(bytes_per_batch)} a batch, here over {batches:,} batches. Find what keeps it."
    )
    return MemorySaving(kind="growth", message=message, saved_bytes=round(bytes_per_batch * batches))


def _level_savings(retained: int, spike: int, building_excess: int) -> Iterator[MemorySaving]:
    """Yield the savings of a loader whose memory does not keep growing."""
    if retained >= _NOTABLE_RETAINED_BYTES:
        message = "This stays after the last batch: caches, workers, or imports on first use."
        yield MemorySaving(kind="retained", message=message, saved_bytes=retained)
    if spike >= _NOTABLE_BYTES:
        message = "Short-lived copies raise the peak. Work in place, or on smaller pieces."
        yield MemorySaving(kind="peak", message=message, saved_bytes=spike)
    if building_excess >= _NOTABLE_BYTES:
        message = "Building takes more than iterating does. Load the data in pieces."
        yield MemorySaving(kind="peak", message=message, saved_bytes=building_excess)


def _largest_spike(readings: RowArray, *, has_workers: bool) -> float:
    """Return how far the peak rose above the usual level."""
    processes = readings["processes"]
    if not has_workers and processes.max() == 1:
        return float(readings["peak"].max() - np.median(readings["memory"]))
    # Workers come and go and grow as they run, so only what rose and fell between two readings counts.
    with_all_workers = readings[(processes == processes.max()) & (processes > 1)]
    return float((with_all_workers["peak"] - with_all_workers["memory"]).max(initial=0))


def _measure_growth(readings: RowArray, profile: LoaderProfile) -> _Growth:
    """Return the median slope of memory over batches, and whether it is notable and holds in both halves."""
    if not len(readings):
        return _Growth(None, is_lasting=False)
    _, batch_ends = profile.recording.call_times(CallKind.BATCH)
    batches = np.searchsorted(np.sort(batch_ends), readings["time"])
    # While workers start, and once they have gone, the level says nothing of growth.
    usable = (batches >= 2) & (readings["processes"] == np.median(readings["processes"]).round())
    batches, levels = batches[usable], readings["memory"][usable].astype(float)
    if len(np.unique(batches)) < _MIN_SLOPE_READINGS:
        return _Growth(None, is_lasting=False)
    sample = np.unique(np.linspace(0, len(batches) - 1, _MAX_SLOPE_READINGS).astype(int))
    middle = len(sample) // 2
    slope, early_slope, late_slope = (
        _median_slope(batches[part], levels[part]) for part in (sample, sample[: middle + 1], sample[middle - 1 :])
    )
    is_notable = slope * (batches[-1] - batches[0]) >= _NOTABLE_BYTES
    return _Growth(max(round(slope), 0), is_notable and min(early_slope, late_slope) > _LASTING_SLOPE_SHARE * slope)


def _median_slope(x: np.ndarray, y: np.ndarray) -> float:
    runs, rises = np.subtract.outer(x, x), np.subtract.outer(y, y)
    return float(np.median(rises[runs > 0] / runs[runs > 0])) if runs.any() else 0.0
