"""What rules need to have been recorded, and which of it a run lacks."""

from __future__ import annotations

import enum

from unstall.analysis.loaders.profile import LoaderProfile
from unstall.analysis.stages.totals import NOT_SAMPLED


class Need(enum.Enum):
    """Something that a run may lack. The value completes the report's note "Not checked, because ..."."""

    SNAPSHOTS = "no batch was looked at"
    PYTHON_CODE = "its batches are made in native code"
    SAMPLED_WORKERS = "its worker processes were not sampled"
    STACKS = "no stacks were sampled"
    BATCH_CONTENTS = "no batch could be read as arrays in main memory"
    BATCH_BYTES = "the size of the batches is not known"
    READ_COUNTS = "the system counts no reads"
    OPEN_FILES = "the system lists no open files"
    PROCESS_MEMORY = "the system gives no process's memory"
    CORE_WAITS = "the system counts no waits for a core"
    WAKE_UPS = "the system counts no thread's wake-ups"
    THROTTLING = "the control group counts no throttling"
    SHARED_MEMORY_SIZE = "the size of /dev/shm is not known"


def unmet_needs(profile: LoaderProfile) -> list[Need]:
    """Return what was not recorded of this loader."""
    if not profile.loader.batches:
        return []
    first_snapshots = [snapshots[0] for snapshots in profile.producer_snapshots]
    if not first_snapshots:
        return [Need.SNAPSHOTS]  # the counters come with the snapshots, so nothing more can be said of them
    host, has_workers = profile.host, bool(profile.source.num_workers)
    is_sampled_code = not profile.has_native_pipeline and not profile.has_unsampled_workers
    is_missing = {
        Need.PYTHON_CODE: profile.has_native_pipeline,
        Need.SAMPLED_WORKERS: profile.has_unsampled_workers and not profile.has_native_pipeline,
        Need.STACKS: is_sampled_code and any(stage.name == NOT_SAMPLED for stage in profile.loader.stages),
        Need.BATCH_CONTENTS: not any(batch.contents or batch.keys for batch in profile.sampled_batches),
        Need.BATCH_BYTES: profile.median_batch is not None
        and profile.median_batch.opaque
        and not len(profile.worker_batches),
        Need.READ_COUNTS: all(snapshot.read is None for snapshot in first_snapshots),
        Need.OPEN_FILES: not any(snapshot.files for snapshot in first_snapshots),
        Need.PROCESS_MEMORY: all(snapshot.memory is None for snapshot in first_snapshots),
        Need.CORE_WAITS: all(snapshot.queued is None for snapshot in first_snapshots),
        Need.WAKE_UPS: bool(profile.loader.background_seconds) and not has_workers and not profile.gil.beside,
        Need.THROTTLING: host.quota is not None and host.throttled is None,
        Need.SHARED_MEMORY_SIZE: has_workers and host.shared_size is None,
    }
    return [need for need, missing in is_missing.items() if missing]
