"""Batches cost too much to move between processes."""

from __future__ import annotations

from dataclasses import replace

from unstall.analysis.findings.subject import Fault, Subject
from unstall.analysis.stages.totals import DEFAULT_COLLATE
from unstall.analysis.what_if.predictor import with_hand_off

_HEAVY_BYTES = 4_000_000
_NARROW_HEAVY_BYTES = 32_000_000  # of 1- and 2-byte elements, where the obvious remedy has been applied
_SMALLER = 0.25
_COPYING_SHARE = 0.3
_MANY_TENSORS, _FEW_TENSORS = 24, 4
_SMALL_BYTES = 1_000_000
_NEARLY_FULL = 0.8
_HELD_BY_TRAINER = 2  # the batch in use, and the next until the assignment


def heavy_hand_off(subject: Subject) -> Fault | None:
    """Copying large batches into shared memory or through a pipe, and freeing them, is much of the loader's time."""
    observed, batch, times = subject.observed, subject.observed.median_batch, subject.observed.loader.worker_times
    if batch is None or times is None or not subject.waits:
        return None
    piped = float(observed.worker_batches["size"].mean())
    size, wide = max(batch.bytes, piped), batch.wide_bytes > batch.bytes / 2
    if (
        size < (_HEAVY_BYTES if wide or 2 * piped > size else _NARROW_HEAVY_BYTES)
        or (predictor := subject.predictor) is None
    ):
        return None
    pipeline = predictor.pipeline
    # A collate function of the user's own may be slow for other reasons; just the usual cost of copying is counted.
    stage = subject.largest(lambda _, traits: traits.collating_share)
    copies = stage is not None and stage.function == DEFAULT_COLLATE
    collating = subject.share_of(lambda _, traits: traits.collating_share) * float(pipeline.work.mean())
    copying = collating if copies else min(collating, pipeline.sharing)
    moving = copying + pipeline.send + pipeline.receive + pipeline.freeing
    if moving < _COPYING_SHARE * (moving - copying + pipeline.work.mean()):
        return None
    lighter = replace(
        with_hand_off(pipeline, _SMALLER), work=pipeline.work * (1 - (1 - _SMALLER) * copying / pipeline.work.mean())
    )
    evidence = {
        "batch_bytes": round(size),
        "wide_bytes": batch.wide_bytes,
        "piped_bytes": round(piped),
        "seconds_per_batch": moving,
    }
    return Fault("heavy-hand-off", evidence, predictor.saved_seconds(lighter), stage if copies else None, explains=True)


def many_small_tensors(subject: Subject) -> Fault | None:
    """Each tensor takes a shared-memory file of its own, and a round trip to pass its descriptor."""
    batch, times = subject.observed.median_batch, subject.observed.loader.worker_times
    if batch is None or times is None or batch.tensors < _MANY_TENSORS or batch.bytes > _SMALL_BYTES * batch.tensors:
        return None
    if not subject.waits or (predictor := subject.predictor) is None:
        return None
    seconds = times.hand_off_seconds + (times.receive_seconds or 0)
    evidence = {"tensors": batch.tensors, "bytes_each": batch.bytes // batch.tensors, "seconds_per_batch": seconds}
    saved = predictor.saved_seconds(with_hand_off(predictor.pipeline, _FEW_TENSORS / batch.tensors))
    return Fault("many-small-tensors", evidence, saved)


def shared_memory_pressure(subject: Subject) -> Fault | None:
    """The batches on their way nearly fill /dev/shm, or would once the queue is full."""
    observed = subject.observed
    source, host, batch = observed.source, observed.host, observed.median_batch
    if not source.num_workers or host.shared_size is None or host.shared_free is None:
        return None
    queued = source.batches_ahead + _HELD_BY_TRAINER
    needed = batch.bytes * queued * host.ranks if batch and batch.tensors else 0
    used = (host.shared_peak or 0) - (host.shared_size - host.shared_free)
    if max(needed, used) < _NEARLY_FULL * host.shared_free:
        return None
    evidence = {
        "needed_bytes": max(needed, used),
        "free_bytes": host.shared_free,
        "size_bytes": host.shared_size,
        "batches_held": queued,
    }
    return Fault("shared-memory-pressure", evidence)
