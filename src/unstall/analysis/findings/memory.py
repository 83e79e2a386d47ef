"""Memory that climbs."""

from __future__ import annotations

from statistics import median_high

import numpy as np

from unstall.analysis.findings.subject import Fault, Subject
from unstall.analysis.loaders.instant_events import long_gc_pauses
from unstall.analysis.loaders.profile import LoaderProfile
from unstall.analysis.system import resources
from unstall.analysis.system.resources import growth_towards_limit
from unstall.runfile.codes import Call
from unstall.runfile.run import Stream
from unstall.runfile.snapshots import Look

_NOTABLE_BYTES = 40 << 20
_NOTABLE_COPY_BYTES = 45 << 20  # a worker copies some 20 MB just by running
_LIBRARIES_BYTES = 100 << 20
_SETTLING_BATCHES = 3


def copy_on_write_growth(subject: Subject) -> Fault | None:
    """Forked workers copy their parent's pages one by one, because reading a Python object writes its count."""
    observed = subject.observed
    copied = [_copied(worker) for worker in observed.recording.workers if worker.looks]
    if not copied or median_high([beyond_usual for _, beyond_usual in copied]) < _NOTABLE_COPY_BYTES:
        return None
    evidence = {"bytes_each": max(copied)[0], "num_workers": observed.source.num_workers}
    return Fault("copy-on-write-growth", evidence, stage=subject.top)


def _copied(worker: Stream) -> tuple[int, int]:
    """All that it copied, and the same without what a full collection copies once in any worker."""
    first_full = long_gc_pauses(worker)["time"][:1]
    readings = [(look.time, look.copied or 0) for look in worker.looks]
    total = max(copied for _, copied in readings)
    if not len(first_full):
        return total, total
    before = max((copied for time, copied in readings if time < first_full[0]), default=0)
    jump = next((copied - before for _, copied in readings if copied > before), 0)
    return total, total - min(jump, _LIBRARIES_BYTES)


def memory_growth(subject: Subject) -> Fault | None:
    """A process's own memory rises all through the run."""
    observed = subject.observed
    series = [("trainer", looks) for looks in observed.trainer_snapshots]
    series += [("worker", list(worker.looks)) for worker in observed.recording.workers]
    # An allocator takes a while to settle on room for a few batches.
    least = max(_NOTABLE_BYTES, _SETTLING_BATCHES * observed.median_batch.bytes if observed.median_batch else 0)
    found = [(*growth, where) for where, looks in series if (growth := _growth(looks)) and growth[0] >= least]
    if not found or observed.loader.verdict == "inconclusive":
        return None
    gain, seconds, where = max(found)
    evidence = {
        "process": where,
        "bytes": gain,
        "bytes_per_second": gain / seconds,
        "seconds": seconds,
        "memory_bytes": observed.host.memory_bytes,
        "seconds_left": _seconds_left(observed),
    }
    return Fault("memory-growth", evidence)


def _seconds_left(observed: LoaderProfile) -> float | None:
    """Return the time from the last batch until memory is full, going by all the host's processes together."""
    usage, limit, ends = observed.host.usage, observed.host.memory_bytes, observed.recording.call_times(Call.BATCH)[1]
    if usage is None or not limit:
        return None
    usage = usage[(usage["memory"] >= 0) & (usage["time"] >= ends.min()) & (usage["time"] <= ends.max())]
    growth = growth_towards_limit(usage, limit)
    return max(limit - int(usage["memory"][-1]), 0) / growth if growth else None


def _growth(looks: list[Look]) -> tuple[int, float] | None:
    readings = np.array([(look.time, look.memory) for look in looks[1:] if look.memory is not None]).reshape(-1, 2)
    return resources.steady_rise(readings[:, 0], readings[:, 1])
