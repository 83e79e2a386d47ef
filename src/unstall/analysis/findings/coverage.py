"""Say which rules could not be checked, because what they need was not recorded."""

from __future__ import annotations

from collections.abc import Iterator

from unstall.analysis.loaders.profile import LoaderProfile
from unstall.analysis.stages.totals import NOT_SAMPLED

_NEED_LOOKS = (
    *("duplicate-samples", "duplicate-randomness", "padding-waste", "memory-growth", "copy-on-write-growth"),
    *("read-amplification", "page-cache-illusion", "reopened-files", "gil-contention", "thread-oversubscription"),
    *("heavy-hand-off", "many-small-tensors", "workers-pinned"),
)
_NEED_STACKS = ("too-few-workers", "storage-latency", "slow-stage")


def gaps(observed: LoaderProfile) -> Iterator[tuple[str, tuple[str, ...]]]:
    """What is missing, and the codes that stay silent for it."""
    looks = [look for series in observed.producer_snapshots for look in series[:1]]
    host, has_workers = observed.host, bool(observed.source.num_workers)
    if not observed.loader.batches:
        return
    if not looks:
        yield "no batch was looked at", _NEED_LOOKS
        return
    if observed.has_native_pipeline:
        yield "its batches are made in native code", _NEED_STACKS
    elif observed.has_unsampled_workers:
        yield "its worker processes were not sampled", _NEED_STACKS
    elif any(stage.name == NOT_SAMPLED for stage in observed.loader.stages):
        # A loader without a number of workers may have a pool, which only stacks would show.
        on_workers = ("too-few-workers",) if observed.source.num_workers is None else ()
        yield "no stacks were sampled", (*on_workers, "slow-stage", "slow-collate", "storage-latency", "gil-contention")
    if not any(batch.contents or batch.keys for batch in observed.sampled_batches):
        yield "no batch could be read as arrays in main memory", ("duplicate-samples", "padding-waste")
    if observed.median_batch is not None and observed.median_batch.opaque and not len(observed.worker_batches):
        yield "the size of the batches is not known", ("read-amplification",)
    if not any(look.read is not None for look in looks):
        yield "the system counts no reads", ("read-amplification", "page-cache-illusion")
    if not any(look.files for look in looks):
        yield "the system lists no open files", ("reopened-files",)
    if not any(look.memory is not None for look in looks):
        yield "the system gives no process's memory", ("memory-growth", *["copy-on-write-growth"] * has_workers)
    if not any(look.queued is not None for look in looks):
        # Waiting for a core then looks like being blocked.
        codes = ("thread-oversubscription", "workers-pinned") * has_workers
        yield "the system counts no waits for a core", ("storage-latency", *codes)
    if observed.loader.background_seconds and not has_workers and not observed.gil.beside:
        yield "the system counts no thread's wake-ups", ("gil-contention",)
    if host.quota is not None and host.throttled is None:
        yield "the control group counts no throttling", ("cpu-quota",)
    if has_workers and host.shared_size is None:
        yield "the size of /dev/shm is not known", ("shared-memory-pressure",)
