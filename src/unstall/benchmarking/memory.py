"""Where one trial's memory went, and what would need less."""

from __future__ import annotations

import numpy as np

from unstall.analysis.loaders.profile import LoaderProfile
from unstall.analysis.system.resources import TREND_HORIZON
from unstall.benchmarking.gauges import Gauges
from unstall.benchmarking.result import MemoryAdvice, Saving
from unstall.common import units
from unstall.runfile.codes import CallKind
from unstall.runfile.trial import Narrowing, Trial

# Below this, a process's memory moves by itself: code is paged in, and allocators keep what they were given.
_NOTABLE_BYTES = 8 << 20
# Workers that are not forked leave Python's resource tracker and fork server behind, at about 10 MB each.
_NOTABLE_RETAINED_BYTES = 32 << 20
_MAX_READINGS, _MIN_READINGS = 200, 4


def advise(trial: Trial, observed: LoaderProfile, gauges: Gauges) -> MemoryAdvice:
    """For a trial that ran to its end."""
    assert trial.loader is not None and trial.settled is not None
    start, end = trial.epochs[0].start, trial.epochs[-1].end
    counts, source = observed.batch_times.samples, observed.source
    # The last batch was weighed, and it may be a short one.
    scale = float(np.median(counts) / counts[-1]) if counts.min() > 0 else 1
    size = None if trial.batch_bytes is None else round(trial.batch_bytes * scale)
    ahead = None if source.num_workers is None else source.batches_ahead
    growth, steady = _growth(observed, gauges, start, end)
    peak, during = gauges.peak((trial.dataset or trial.loader).start, end), gauges.peak(start, end)
    retained = gauges.gain(start, trial.settled)
    retained = None if retained is None else min(retained, peak or 0)  # weighing the last batch left a little too
    found = [_saving("dtype", one.saved_bytes * scale * (1 + (ahead or 0)), _narrower(one)) for one in trial.narrowings]
    if size and ahead and source.num_workers and ahead > source.num_workers:
        message = f"The workers hold up to {ahead} batches of {units.size(size)}. Try prefetch_factor=1."
        found.append(_saving("prefetch", (ahead - source.num_workers) * size, message))
    if growth and steady:
        length = min(trial.length or observed.loader.batches, TREND_HORIZON * observed.loader.batches)
        message = f"Memory grows by {units.size(growth)} a batch, here over {length:,} batches. Find what keeps it."
        found.append(_saving("growth", growth * length, message))
    elif len(readings := gauges.during(start, end)):
        # Making the next batches while the last is held is no waste.
        spike = _spike(readings, has_workers=bool(source.num_workers)) - (size or 0) * (1 + (ahead or 0))
        if retained and retained >= _NOTABLE_RETAINED_BYTES:
            message = "This stays after the last batch: caches, workers, or imports on first use."
            found.append(_saving("retained", retained, message))
        others = [
            ("peak", spike, "Short-lived copies raise the peak. Work in place, or on smaller pieces."),
            ("peak", (peak or 0) - (during or 0), "Building takes more than iterating does. Load the data in pieces."),
        ]
        found += [_saving(*other) for other in others if other[1] >= _NOTABLE_BYTES]
    return MemoryAdvice(
        peak_bytes=peak,
        retained_bytes=retained,
        growth_bytes_per_batch=growth,
        batch_bytes=size,
        prefetched_bytes=None if size is None or ahead is None else ahead * size,
        savings=tuple(sorted(found, key=lambda saving: -saving.saved_bytes)),
    )


def _saving(kind: str, saved: float, message: str) -> Saving:
    return Saving(kind=kind, message=message, saved_bytes=round(saved))


def _narrower(one: Narrowing) -> str:
    fit = "its values in the last batch fit" if one.lossless else "rounded to 7 digits, it would fit"
    return f"{one.field} is {one.dtype}, and {fit} {one.narrower}. Widen it on the device if need be."


def _spike(readings: np.ndarray, *, has_workers: bool) -> float:
    """Workers come and go and grow as they run, so with them only what rose and fell between two readings counts."""
    if not has_workers and readings["processes"].max() == 1:
        return float(readings["peak"].max() - np.median(readings["memory"]))
    full = readings[(readings["processes"] == readings["processes"].max()) & (readings["processes"] > 1)]
    return float((full["peak"] - full["memory"]).max(initial=0))


def _growth(observed: LoaderProfile, gauges: Gauges, start: int, end: int) -> tuple[int | None, bool]:
    """The median slope between readings, and whether it is notable and holds in both halves."""
    readings = gauges.during(start, end)
    made = np.searchsorted(np.sort(observed.recording.call_times(CallKind.BATCH)[1]), readings["time"])
    # While workers start, and once they have gone, the level says nothing of growth.
    usable = (
        (made >= 2) & (readings["processes"] == np.median(readings["processes"]).round()) if len(made) else made > 0
    )
    made, memory = made[usable], readings["memory"][usable].astype(float)
    if len(np.unique(made)) < _MIN_READINGS:
        return None, False
    some = np.unique(np.linspace(0, len(made) - 1, _MAX_READINGS).astype(int))
    whole, early, late = (
        _slope(made[part], memory[part]) for part in (some, some[: len(some) // 2 + 1], some[len(some) // 2 - 1 :])
    )
    return max(round(whole), 0), whole * (made[-1] - made[0]) >= _NOTABLE_BYTES and min(early, late) > whole / 4


def _slope(batches: np.ndarray, memory: np.ndarray) -> float:
    across, up = np.subtract.outer(batches, batches), np.subtract.outer(memory, memory)
    return float(np.median(up[across > 0] / across[across > 0])) if across.any() else 0.0
