"""A status as named numbers, for Prometheus and TensorBoard alike."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from unstall.live.status import Alert, LoaderNow, Status
from unstall.live.thresholds import NAMES

_MAX_STAGES = 10

MEANINGS = {
    "running": "Whether the run goes on.",
    "seconds_since_batch": "Seconds since any loader gave a batch.",
    "missing_ranks": "How many of the job's ranks have given no batch here.",
    "alert_active": "Whether the alert has fired and not cleared.",
    "batches_total": "Batches so far.",
    "samples_total": "Samples so far.",
    "wait_seconds_total": "Seconds in iter() and next() so far.",
    "samples_per_second": "Samples a second over the window.",
    "batches_per_second": "Batches a second over the window.",
    "wait_ratio": "The part of the window that the loop waited for data.",
    "device_wait_ratio": "The part of the window that the GPU waited for data.",
    "stage_ratio": "The stage's part of the time spent producing batches.",
    "worker_busy_ratio": "The part of the time that the worker made batches.",
    "worker_memory_bytes": "The worker's resident memory, without mapped files.",
    "cores_used": "Cores that the process tree keeps busy.",
    "memory_bytes": "Memory of the process tree, with shared pages counted once.",
    "memory_limit_bytes": "The limit of that memory.",
    "memory_left_seconds": "Seconds until memory reaches its limit, if it is heading there.",
    "gpu_utilisation_ratio": "The part of the time that the GPU ran a kernel.",
    "gpu_memory_bytes": "The GPU's memory in use, by any program.",
}


@dataclass(frozen=True)
class Metric:
    """`name` is a key of MEANINGS."""

    name: str
    labels: dict[str, str]
    value: float


def of(status: Status, active: Sequence[Alert]) -> Iterator[Metric]:
    """What was not measured is left out."""
    yield from _known({}, running=status.is_running, seconds_since_batch=status.quiet_seconds)
    if status.loaders and (status.missing_ranks or status.world_size):
        yield from _known({}, missing_ranks=len(status.missing_ranks))
    for name in NAMES:
        yield from _known({"alert": name}, alert_active=any(alert.name == name for alert in active))
    for loader in status.loaders:
        yield from _of_loader(loader)
    for host in status.hosts:
        yield from _known(
            {"host": host.name},
            cores_used=host.cores_used,
            memory_bytes=host.memory_bytes,
            memory_limit_bytes=host.limit_bytes,
            memory_left_seconds=host.seconds_left,
        )
        for gpu in host.gpus:
            labels = {"host": host.name, "gpu": str(gpu.index)}
            yield from _known(labels, gpu_utilisation_ratio=gpu.utilisation, gpu_memory_bytes=gpu.memory_bytes)


def _of_loader(loader: LoaderNow) -> Iterator[Metric]:
    labels = {"loader": loader.name, "rank": str(loader.rank)}
    yield from _known(
        labels,
        batches_total=loader.totals.batches,
        samples_total=loader.totals.samples,
        wait_seconds_total=loader.totals.wait_seconds,
        samples_per_second=loader.rates.samples_per_second,
        batches_per_second=loader.rates.batches_per_second,
        wait_ratio=loader.rates.wait_fraction,
        device_wait_ratio=loader.rates.lost_fraction,
    )
    shares: dict[str, float] = {}
    for stage in () if loader.is_idle else loader.stages[:_MAX_STAGES]:
        shares[stage.name] = shares.get(stage.name, 0) + stage.share  # two files may each have one of a name
    for name, share in shares.items():
        yield from _known({**labels, "stage": name}, stage_ratio=share)
    for worker in loader.workers:
        figures = {"worker_busy_ratio": worker.busy_fraction, "worker_memory_bytes": worker.memory_bytes}
        yield from _known({**labels, "worker": str(worker.number)}, **figures)


def _known(labels: dict[str, str], **figures: float | None) -> Iterator[Metric]:
    return (Metric(name, labels, float(value)) for name, value in figures.items() if value is not None)
