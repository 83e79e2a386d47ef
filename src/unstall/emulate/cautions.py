"""Warn of a workload or a machine with which the figures would say little about the storage."""

from __future__ import annotations

from collections.abc import Iterator

from unstall.capture.launcher import limits
from unstall.common import units
from unstall.emulate import schedule
from unstall.emulate.config.workload import Workload
from unstall.emulate.data import reading, sizes
from unstall.emulate.ranks import Ranks
from unstall.emulate.stores import store_of

_AMPLIFIED, _INFLATED = 2, 1.5


def of_workload(workload: Workload, ranks: int) -> Iterator[str]:
    """Those that hold on any machine."""
    dataset, workflow = workload.dataset, workload.workflow
    reads = workflow.train and workload.reader.data_loader != "synthetic"
    if (reads or workflow.generate_data) and sizes.drawn_bytes(dataset) >= _INFLATED * sizes.sample_bytes(dataset):
        drawn, asked = (units.size(round(size(dataset))) for size in (sizes.drawn_bytes, sizes.sample_bytes))
        yield (
            f"dataset.record_length_bytes_stdev is so large that samples average {drawn}, not {asked}. "
            "Scale it together with record_length_bytes."
        )
    if reads and (factor := reading.amplification(workload)) >= _AMPLIFIED:
        yield (
            f"Reading one sample of these {dataset.format} files reads {factor:,.0f} times its size, which "
            "the I/O throughput in summary.json leaves out. unstall's report gives what was really read."
        )
    saves = (schedule.saves_in(workload, epoch, ranks) for epoch in schedule.epochs(workload))
    if workflow.checkpoint and not any(saves) and not schedule.loads(workload):
        remedy = (
            "Check checkpoint.checkpoint_after_epoch and steps_between_checkpoints."
            if workflow.train
            else "Set checkpoint.num_checkpoints_write or num_checkpoints_read."
        )
        yield f"workflow.checkpoint is on, but no checkpoint falls due. {remedy}"


def of(workload: Workload, ranks: Ranks) -> list[str]:
    """Collective: the first rank's of each kind."""
    cores = ranks.all_gather(frozenset(limits.cores()))
    own = dict(_own(workload, ranks, cores)) if workload.workflow.train else {}
    return list({kind: text for found in reversed(ranks.all_gather(own)) for kind, text in found.items()}.values())


def _own(workload: Workload, ranks: Ranks, cores: list[frozenset[int]]) -> Iterator[tuple[str, str]]:
    reader, mine = workload.reader, cores[ranks.rank]
    if reader.data_loader == "synthetic":
        return
    quota = limits.cpu_quota()
    available = len(mine) / sum(bool(mine & cores[rank]) or rank == ranks.rank for rank in ranks.neighbours)
    available = min(available, quota[0] / len(ranks.neighbours)) if quota else available
    if 0 < available < reader.read_threads:
        remedy = "Lower reader.read_threads" if reader.read_threads > 1 else "Run fewer ranks on a host"
        yield (
            "cores",
            f"Rank {ranks.rank} has {available:.2g} cores for {units.count(reader.read_threads, 'reader')}, so the CPU "
            f"may limit it before the storage does. {remedy}, or give each rank more cores.",
        )
    size = sizes.dataset_bytes(workload.dataset, "train") * len(ranks.neighbours) // ranks.size
    is_cached = store_of(workload.storage, workload.dataset.data_folder, under_root=True).is_local
    if is_cached and not reader.odirect and (memory := limits.memory_bytes()) and size < memory:
        yield (
            "cache",
            f"The {units.size(size)} that {ranks.hosts[ranks.rank]} reads fit in its {units.size(memory)} of memory, "
            "so they may come from the page cache and not from the storage. MLPerf asks for 5 times the memory.",
        )
