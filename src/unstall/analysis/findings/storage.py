"""Storage that is slow, misused, or flattered by the cache."""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from unstall.analysis.findings.subject import Fault, Subject
from unstall.analysis.loaders.profile import LoaderProfile
from unstall.analysis.result import FileCalls, Stage
from unstall.runfile.snapshots import Files

_MOSTLY_BLOCKED = 0.5
_CONCURRENT_COST = 0.25
_MIN_REOPENINGS, _OPENING_SHARE, _SURE_OPENING_SHARE = 3, 0.2, 0.35
_AMPLIFIED, _FAR_AMPLIFIED, _REREAD = 4, 30, 2
_MIN_READ_RATE = 10e6  # bytes for each second of loading; less takes no time to speak of
_COLD, _CACHED, _COLD_SLOWDOWN = 0.5, 0.1, 1.25
_MIN_READ_BYTES = 4 << 20


class Reads(NamedTuple):
    """Bytes, over so many batches."""

    batches: int
    read: int
    from_storage: int


def storage_latency(subject: Subject) -> Fault | None:
    """Making a batch is mostly waiting, for one thing at a time."""
    observed = subject.observed
    blocked = subject.share_of(lambda stage, _: stage.blocked_seconds / stage.seconds)
    stage = subject.largest(lambda stage, _: stage.blocked_seconds / stage.seconds)
    if (
        stage is None
        or blocked < _MOSTLY_BLOCKED
        or observed.has_thread_pool
        or not subject.starves
        or (predictor := subject.predictor) is None
    ):
        return None
    reads, faults = (
        reads_of(observed),
        sum(looks[-1].major_faults - looks[0].major_faults for looks in observed.producer_snapshots),
    )
    calls = _calls_of(observed, stage)
    in_calls = calls is not None and calls.seconds > stage.blocked_seconds / 2
    seen = (
        in_calls
        or dict(observed.stages)[stage].reading_share > 0.5
        or faults > observed.loader.batches
        or bool(reads and reads.from_storage > reads.read / 2)
    )
    evidence = {
        "blocked_share": blocked,
        "seconds_per_sample": stage.blocked_seconds / (observed.loader.samples or observed.loader.batches),
        "reads_seen": seen,
        "request_bytes": calls.request_bytes.p50 if in_calls and calls and calls.request_bytes else None,
        "read_seconds": calls.latency.p50 if in_calls and calls and calls.latency else None,
        "indexed": observed.source.iterable is False,
    }
    return Fault(
        "storage-latency",
        evidence,
        predictor.saved_seconds(predictor.with_stage(stage, _CONCURRENT_COST)),
        stage,
        explains=seen,
    )


def reopened_files(subject: Subject) -> Fault | None:
    """The same files are opened and closed batch after batch, and that is much of the time."""
    observed = subject.observed
    opening = subject.share_of(lambda _, traits: traits.opening_share)
    is_seen = opening >= _OPENING_SHARE
    stage = subject.largest(lambda _, traits: traits.opening_share) if is_seen else subject.top
    if stage is None or not subject.starves:
        return None
    found = _counted_reopenings(observed, stage) if observed.loader.io else _glimpsed_reopenings(observed)
    if found is None or (predictor := subject.predictor) is None:
        return None
    evidence, is_plain = found
    if not is_seen:
        in_calls = sum(one.seconds for one in observed.reopenings.values())
        opening = min(max(opening, in_calls / sum(one.seconds for one, _ in subject.making)), 1)
        # A native `open` leaves no frame to tell it from the reading, so the case must be plain: few files, often open.
        if not (opening >= _OPENING_SHARE or (is_plain and dict(subject.making)[stage].native_share >= 0.5)):
            return None
    evidence["opening_share"] = opening if opening >= _OPENING_SHARE else None
    # An open handle also keeps its caches, so more goes than the time in `open` itself.
    saved = predictor.saved_seconds(predictor.with_stage(stage, min(1 - opening, 0.5)))
    return Fault("reopened-files", evidence, saved, stage, explains=opening >= _SURE_OPENING_SHARE)


def _counted_reopenings(observed: LoaderProfile, stage: Stage) -> tuple[dict[str, object], bool] | None:
    if (found := observed.reopenings.get((stage.name, stage.location))) is None:
        return None
    evidence: dict[str, object] = {"file": found.name, "files": found.files, "opens": found.times}
    # What a stage does while no file is open is none of the cost of opening one.
    is_long = found.open_seconds >= _OPENING_SHARE * stage.seconds
    return evidence, is_long and 3 * found.files <= found.times >= observed.loader.batches


def _glimpsed_reopenings(observed: LoaderProfile) -> tuple[dict[str, object], bool] | None:
    files = files_of(observed)
    reopened, glances = sum(f.reopened for f in files), sum(f.glances for f in files)
    if reopened < _MIN_REOPENINGS:
        return None
    name, count = max(files, key=lambda f: f.reopened).name, max(f.reopened_files for f in files)
    evidence: dict[str, object] = {"file": name, "files": count, "opens": None, "open_share": reopened / glances}
    return evidence, 3 * sum(f.reopened_files for f in files) <= reopened and 3 * reopened >= glances


def _calls_of(observed: LoaderProfile, stage: Stage) -> FileCalls | None:
    stages = observed.loader.io.stages if observed.loader.io else ()
    return next((calls for calls in stages if (calls.name, calls.location) == (stage.name, stage.location)), None)


def _read_by(observed: LoaderProfile, stage: Stage) -> int:
    return calls.read_bytes if (calls := _calls_of(observed, stage)) else 0


def read_amplification(subject: Subject) -> Fault | None:
    """Far more is read than the batches hold: the same bytes again and again, or large files for small samples."""
    observed, reads = subject.observed, reads_of(subject.observed)
    if reads is None or not observed.sampled_batches or not subject.starves:
        return None
    delivered = float(np.mean([batch.bytes for batch in observed.sampled_batches]))
    delivered = max(delivered, float(observed.worker_batches["size"].mean()) if len(observed.worker_batches) else 0)
    io, files = observed.loader.io, files_of(observed)
    each = io.read_bytes / observed.loader.batches if io else reads.read / reads.batches
    if not delivered or each < max(_AMPLIFIED * delivered, _MIN_READ_RATE * float(observed.fetch_times.mean())):
        return None
    # The glances see only a few of many small files, so their size says nothing then.
    stored = 0 if any(f.passing > 2 * f.reopened for f in files) else max((f.bytes for f in files), default=0)
    passes = each * max(epoch.batches for epoch in observed.loader.epochs) / stored if stored else None
    rereads = passes is not None and passes >= _REREAD
    stage = subject.largest(lambda one, _: _read_by(observed, one) / max(one.seconds, 1e-9)) if io else None
    stage = stage or subject.largest(lambda _, traits: traits.reading_share) or subject.top
    if stage is None or not (rereads or each >= _FAR_AMPLIFIED * delivered) or (predictor := subject.predictor) is None:
        return None
    # Where the reading cannot be told from the rest of the stage, half of it is a guess, as for any slow stage.
    reading = dict(subject.making)[stage].reading_share
    kept = 1 - reading * (1 - delivered / each) if reading else 0.5
    evidence = {"read_bytes": round(each), "batch_bytes": round(delivered), "passes_per_epoch": passes}
    return Fault(
        "read-amplification",
        evidence,
        predictor.saved_seconds(predictor.with_stage(stage, kept)),
        stage,
        explains=rereads and reading > 0.5,
    )


def page_cache_illusion(subject: Subject) -> Fault | None:
    """The speed comes from the page cache: the first epoch was slower from storage, or the files cannot all fit."""
    observed = subject.observed
    first, later = reads_of(observed, range(1)), reads_of(observed, range(1, observed.loader.epoch_count))
    if first and later and first.from_storage > _COLD * first.read and later.from_storage < _CACHED * later.read:
        timeline, warm = observed.batch_times, observed.loader.warmup
        second = int(timeline.epoch_starts[1])
        cold, cached = timeline.cycle[warm.batches if warm else 0 : second], timeline.cycle[second:]
        if (
            first.from_storage / first.batches * second >= _MIN_READ_BYTES
            and len(cold)
            and cold.mean() > _COLD_SLOWDOWN * cached.mean()
        ):
            return Fault(
                "page-cache-illusion", {"cold_slowdown": float(cold.mean() / cached.mean()), "stored_bytes": None}
            )
    reads, memory = reads_of(observed), observed.host.memory_bytes
    stored = max((files.bytes for files in files_of(observed)), default=0)
    if (
        reads
        and memory
        and stored > memory
        and reads.read >= _MIN_READ_BYTES
        and reads.from_storage < _CACHED * reads.read
    ):
        return Fault("page-cache-illusion", {"cold_slowdown": None, "stored_bytes": stored, "memory_bytes": memory})
    return None


def reads_of(observed: LoaderProfile, epochs: range | None = None) -> Reads | None:
    """Between successive looks, which leaves out what a process reads as it starts."""
    batches = read = from_storage = 0
    for before, after in (pair for looks in observed.producer_snapshots for pair in pairwise(looks)):
        epoch = observed.epoch_at(before.time)
        if epoch != observed.epoch_at(after.time) or (epochs is not None and epoch not in epochs):
            continue
        if before.read is not None and after.read is not None:
            batches += observed.batches_before(after) - observed.batches_before(before)
            read += after.read - before.read
            from_storage += (after.storage_read or 0) - (before.storage_read or 0)
    return Reads(batches, read, from_storage) if batches > 0 else None


def files_of(observed: LoaderProfile) -> list[Files]:
    """What each process saw open."""
    return [look.files for look in observed.last_snapshots if look.files]
