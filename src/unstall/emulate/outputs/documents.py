"""The content of DLIO's JSON result files, with DLIO's keys and units."""

from __future__ import annotations

import os
import platform
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from unstall.emulate.config.workload import Dataset, Workload
from unstall.emulate.data import layout
from unstall.emulate.outputs import metrics
from unstall.emulate.outputs.files import format_timestamp
from unstall.emulate.outputs.metrics import GB, MB, Block, CheckpointTransfer, Epoch, Metrics, Rates, TransferRate

EVALUATION_KEY = "eval"


@dataclass(frozen=True)
class Host:
    """What each rank tells the others about its machine."""

    name: str
    cores: int
    memory_bytes: int


def local_host(name: str) -> Host:
    return Host(name, os.cpu_count() or 1, psutil.virtual_memory().total)


def describe_machine() -> dict[str, object]:
    """Return the keys about this machine that summary.json and each rank's output share."""
    cpu_info = read_proc_table("cpuinfo")
    cpu_info.pop("processor", None)  # This is only the number of the last core.
    return {
        "host_processor_name": cpu_info.get("model name") or platform.machine(),
        "host_cpuinfo": cpu_info,
        "host_meminfo": read_proc_table("meminfo"),
    }


def read_proc_table(name: str) -> dict[str, str]:
    """Return the `key: value` lines of a file in /proc, or nothing on a system without it."""
    try:
        lines = Path("/proc", name).read_text(errors="replace").splitlines()
    except OSError:
        return {}
    return {key.strip(): value.strip() for key, colon, value in (line.partition(":") for line in lines) if colon}


def nominal_sample_bytes(dataset: Dataset) -> float:
    """Return the sample size from which DLIO derives I/O rates: `record_length_bytes`, unless a shape replaces it."""
    columns_replace_it = layout.has_columns(dataset) and dataset.record_length_bytes == Dataset().record_length_bytes
    if dataset.record_dims or columns_replace_it or not dataset.record_length_bytes:
        return layout.sample_bytes(dataset)
    return dataset.record_length_bytes


def mean_checkpoint_bytes(job: Metrics) -> int | None:
    size = metrics.mean(transfer.bytes for transfer in job.saves or job.loads)
    return None if size is None else round(size)


def summary_metric(job: Metrics, workload: Workload) -> dict[str, Any]:
    """Return the `metric` section of summary.json. A phase that did not run has no keys."""
    metric = _reading_keys("train", job.training, workload)
    if any(rate is not None for rate in job.read_bytes_per_second):
        metric |= _statistic_keys("train_read_{}_MB_per_second", job.read_bytes_per_second, 1 / MB)
    metric |= _reading_keys("eval", job.evaluation, workload)
    metric |= _checkpoint_keys("save", job.saves) | _checkpoint_keys("load", job.loads)
    if (size := mean_checkpoint_bytes(job)) is not None:
        metric["checkpoint_size_GB"] = size / GB
    return metric


def summary_hosts(host_by_rank: Sequence[Host], dataset: Dataset) -> dict[str, Any]:
    """Return the keys of summary.json about the machines. Each list has the hosts in the order of their first ranks."""
    rank_counts = Counter(host.name for host in host_by_rank)
    hosts = list({host.name: host for host in host_by_rank}.values())
    samples, sample_bytes = dataset.num_files_train * dataset.num_samples_per_file, nominal_sample_bytes(dataset)
    data_bytes = [rank_counts[host.name] * samples // len(host_by_rank) * sample_bytes for host in hosts]
    return {
        "num_hosts": len(hosts),
        "data_size_per_host_GB": data_bytes[0] / GB,
        "host_cpu_count": [host.cores for host in hosts],
        "host_memory_GB": [host.memory_bytes / GB for host in hosts],
        "potential_caching": [int(host.memory_bytes > size) for host, size in zip(hosts, data_bytes, strict=True)],
    }


def epoch_stats(epochs: Sequence[Epoch], job: Metrics, save_key: str = "save_ckpt") -> dict[str, Any]:
    """Return the content of a rank's per_epoch_stats.json: when each epoch and each of its parts began and ended."""
    job_saves, job_loads = iter(job.saves), iter(job.loads)
    stats = {}
    for epoch in epochs:
        parts = {
            key: _span(block.start, block.start + block.seconds, f"{block.seconds:.2f}")
            for key, block in _blocks_by_key(epoch).items()
        }
        parts |= {f"{save_key}{save.number}": _transfer_span(save, next(job_saves)) for save in epoch.saves}
        parts |= {f"load_ckpt{load.number}": _transfer_span(load, next(job_loads)) for load in epoch.loads}
        parts_in_order = {key: parts[key] for key in sorted(parts, key=lambda key: parts[key]["start"])}
        stats[str(epoch.number)] = _span(epoch.start, epoch.end, f"{epoch.seconds:.2f}") | parts_in_order
    return stats


def step_times(epoch: Epoch, workload: Workload, ranks: int, memory_info: Mapping[str, str]) -> dict[str, Any]:
    """Return an epoch's entry in a rank's output.json: the times of every step, and the rank's own figures."""
    blocks = _blocks_by_key(epoch)
    rates_by_key = {
        key: (metrics.evaluation_rates if key == EVALUATION_KEY else metrics.training_rates)(block, workload, ranks)
        for key, block in blocks.items()
    }
    return {
        "start": format_timestamp(epoch.start),
        "load": {key: block.load for key, block in blocks.items()},
        "proc": {key: block.proc for key, block in blocks.items()},
        "compute": {key: block.compute for key, block in blocks.items()},
        "au": {key: _scale(rates.utilisation, 100) for key, rates in rates_by_key.items()},
        "throughput": {key: rates.samples_per_second for key, rates in rates_by_key.items()},
        "host_meminfo": memory_info,
        "end": format_timestamp(epoch.end),
    }


def _reading_keys(phase: str, epochs: Sequence[Rates], workload: Workload) -> dict[str, Any]:
    if not epochs:
        return {}
    # MLPerf's report formats every entry of a list as a number, so the lists hold no null.
    utilisations = [rates.utilisation for rates in epochs if rates.utilisation is not None]
    throughputs = [rates.samples_per_second for rates in epochs if rates.samples_per_second is not None]
    mean_utilisation = metrics.mean(utilisations)
    passes = mean_utilisation is not None and mean_utilisation >= workload.metric.au
    return {
        f"{phase}_au_percentage": [100 * utilisation for utilisation in utilisations],
        **_statistic_keys(phase + "_au_{}_percentage", utilisations, 100),
        f"{phase}_au_meet_expectation": "success" if passes else "fail",
        f"{phase}_throughput_samples_per_second": throughputs,
        **_statistic_keys(phase + "_throughput_{}_samples_per_second", throughputs),
        **_statistic_keys(phase + "_io_{}_MB_per_second", throughputs, nominal_sample_bytes(workload.dataset) / MB),
    }


def _checkpoint_keys(direction: str, transfers: Sequence[TransferRate]) -> dict[str, Any]:
    if not transfers:
        return {}
    rates = [transfer.bytes_per_second for transfer in transfers]
    return {
        **_statistic_keys(direction + "_checkpoint_io_{}_GB_per_second", rates, 1 / GB),
        **_statistic_keys(direction + "_checkpoint_duration_{}_seconds", [transfer.seconds for transfer in transfers]),
    }


def _statistic_keys(template: str, values: Sequence[float | None], scale: float = 1) -> dict[str, float | None]:
    """Return the mean and the standard deviation, under the template with "mean" and "stdev" filled in."""
    summary = metrics.mean_and_stdev(values, scale)
    return {
        template.format("mean"): summary.mean if summary else None,
        template.format("stdev"): summary.stdev if summary else None,
    }


def _blocks_by_key(epoch: Epoch) -> dict[str, Block]:
    blocks = {f"block{number}": block for number, block in enumerate(epoch.blocks, 1)}
    return blocks | ({EVALUATION_KEY: epoch.evaluation} if epoch.evaluation else {})


def _span(start: float, end: float, duration: str | float) -> dict[str, Any]:
    return {"start": format_timestamp(start), "end": format_timestamp(end), "duration": duration}


def _transfer_span(own: CheckpointTransfer, job: TransferRate) -> dict[str, Any]:
    """Describe a rank's save or load. As in DLIO, the throughput is the job's bytes over this rank's time."""
    throughput = _scale(TransferRate(job.bytes, own.seconds).bytes_per_second, 1 / GB)
    return _span(own.start, own.start + own.seconds, own.seconds) | {"throughput": throughput}


def _scale(value: float | None, factor: float) -> float | None:
    return None if value is None else value * factor
