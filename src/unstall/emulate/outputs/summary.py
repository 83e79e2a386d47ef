"""The job's figures under DLIO's keys, and as the lines that close its log."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from unstall.common.units import NOT_MEASURED
from unstall.emulate.config.workload import Workload
from unstall.emulate.outputs.figures import GB, MB, Figures, Moved, Rates, mean, spread
from unstall.emulate.outputs.host import Host
from unstall.runfile.emulation import Emulation

_RULE = "=" * 58
# A key with {} has a mean and a standard deviation.
_LABELS = {
    "train_au_{}_percentage": "Training Accelerator Utilization [AU] (%)",
    "train_throughput_{}_samples_per_second": "Training Throughput (samples/second)",
    "train_io_{}_MB_per_second": "Training I/O Throughput (MB/second)",
    "train_read_{}_MB_per_second": "Really read in training (MB/second)",
    "train_au_meet_expectation": "train_au_meet_expectation",
    "save_checkpoint_duration_{}_seconds": "Checkpoint save duration (seconds)",
    "save_checkpoint_io_{}_GB_per_second": "Checkpoint save I/O Throughput (GB/second)",
    "load_checkpoint_duration_{}_seconds": "Checkpoint load duration (seconds)",
    "load_checkpoint_io_{}_GB_per_second": "Checkpoint load I/O Throughput (GB/second)",
    "eval_au_{}_percentage": "Eval Accelerator Utilization [AU] (%)",
    "eval_throughput_{}_samples_per_second": "Eval Throughput (samples/second)",
    "eval_io_{}_MB_per_second": "Eval Throughput (MB/second)",
    "eval_au_meet_expectation": "eval_au_meet_expectation",
}


def metric(job: Figures, required: float, sample_bytes: float) -> dict[str, Any]:
    """The `metric` of summary.json. A phase that did not run has no keys."""
    found = _reading("train", job.training, required, sample_bytes)
    if any(rate is not None for rate in job.read_bytes_per_second):
        found |= _pair("train_read_{}_MB_per_second", job.read_bytes_per_second, 1 / MB)
    found |= _reading("eval", job.evaluation, required, sample_bytes)
    found |= _moving("save", job.saves) | _moving("load", job.loads)
    if (size := _checkpoint_bytes(job)) is not None:
        found["checkpoint_size_GB"] = size / GB
    return found


def hosts(of_ranks: Sequence[Host], workload: Workload, sample_bytes: float) -> dict[str, Any]:
    """The keys of summary.json about the machines. Lists have the hosts in the order of their first ranks."""
    ranks_on = Counter(host.name for host in of_ranks)
    each = list({host.name: host for host in of_ranks}.values())
    samples = workload.dataset.num_files_train * workload.dataset.num_samples_per_file
    data = [ranks_on[host.name] * samples // len(of_ranks) * sample_bytes for host in each]
    return {
        "num_hosts": len(each),
        "data_size_per_host_GB": data[0] / GB,
        "host_cpu_count": [host.cores for host in each],
        "host_memory_GB": [host.memory_bytes / GB for host in each],
        "potential_caching": [int(host.memory_bytes > size) for host, size in zip(each, data, strict=True)],
    }


def closing_lines(found: Mapping[str, Any], ranks: int) -> list[str]:
    """From what `metric` gave."""
    lines = [_RULE, f"Number of Simulated Accelerators: {ranks}"]
    for key, label in _LABELS.items():
        if key in found:
            lines.append(f"{label}: {found[key]}")
        elif key.format("mean") in found:
            centre, stdev = found[key.format("mean")], found[key.format("stdev")]
            lines.append(f"{label}: {NOT_MEASURED}" if centre is None else f"{label}: {centre:.4f} ({stdev:.4f})")
    return [f"[METRIC] {line}" for line in [*lines, _RULE]]


def emulation(job: Figures, workload: Workload, ranks: int, sample_bytes: float) -> Emulation:
    """The same figures in unstall's own units."""
    samples = [rates.samples_per_second for rates in job.training]
    return Emulation(
        workload=workload.model.name,
        accelerators=ranks,
        utilisation=mean(rates.utilisation for rates in job.training),
        required_utilisation=workload.metric.au if job.training else None,
        samples_per_second=mean(samples),
        bytes_per_second=mean(samples, sample_bytes),
        read_bytes_per_second=mean(job.read_bytes_per_second),
        checkpoint_bytes=_checkpoint_bytes(job),
        save_bytes_per_second=mean(one.bytes_per_second for one in job.saves),
        load_bytes_per_second=mean(one.bytes_per_second for one in job.loads),
    )


def _reading(phase: str, epochs: Sequence[Rates], required: float, sample_bytes: float) -> dict[str, Any]:
    if not epochs:
        return {}
    # MLPerf's report formats every entry of a list as a number, so the lists hold no null.
    busy = [rates.utilisation for rates in epochs if rates.utilisation is not None]
    samples = [rates.samples_per_second for rates in epochs if rates.samples_per_second is not None]
    reached = mean(busy)
    return {
        f"{phase}_au_percentage": [100 * one for one in busy],
        **_pair(phase + "_au_{}_percentage", busy, 100),
        f"{phase}_au_meet_expectation": "success" if reached is not None and reached >= required else "fail",
        f"{phase}_throughput_samples_per_second": samples,
        **_pair(phase + "_throughput_{}_samples_per_second", samples),
        **_pair(phase + "_io_{}_MB_per_second", samples, sample_bytes / MB),
    }


def _moving(kind: str, checkpoints: Sequence[Moved]) -> dict[str, Any]:
    if not checkpoints:
        return {}
    return {
        **_pair(kind + "_checkpoint_io_{}_GB_per_second", [one.bytes_per_second for one in checkpoints], 1 / GB),
        **_pair(kind + "_checkpoint_duration_{}_seconds", [one.seconds for one in checkpoints]),
    }


def _pair(key: str, values: Sequence[float | None], scale: float = 1) -> dict[str, float | None]:
    found = spread(values, scale)
    return {key.format("mean"): found.mean if found else None, key.format("stdev"): found.stdev if found else None}


def _checkpoint_bytes(job: Figures) -> int | None:
    size = mean(one.bytes for one in job.saves or job.loads)
    return None if size is None else round(size)
