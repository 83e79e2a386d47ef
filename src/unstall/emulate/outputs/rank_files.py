"""What one rank's two JSON files say of its epochs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from unstall.emulate.config.workload import Workload
from unstall.emulate.outputs import figures, names
from unstall.emulate.outputs.json_file import Series
from unstall.emulate.outputs.log import timestamp
from unstall.runfile.emulation import Block, Epoch, Transfer


def stats(epochs: Sequence[Epoch], job: figures.Figures, save_key: str = "save_ckpt") -> dict[str, Any]:
    """The times of each epoch and its parts. A checkpoint's throughput is the job's bytes over this rank's time."""
    saved, loaded = iter(job.saves), iter(job.loads)
    found = {}
    for epoch in epochs:
        parts: dict[str, dict[str, Any]] = {
            key: _span(block.start, block.start + block.seconds, f"{block.seconds:.2f}")
            for key, block in _blocks(epoch).items()
        }
        parts |= {f"{save_key}{one.number}": _transfer(one, saved) for one in epoch.saves}
        parts |= {f"load_ckpt{one.number}": _transfer(one, loaded) for one in epoch.loads}
        in_order = dict(sorted(parts.items(), key=lambda part: part[1]["start"]))
        found[str(epoch.number)] = _span(epoch.start, epoch.end, f"{epoch.seconds:.2f}") | in_order
    return found


def steps(epoch: Epoch, workload: Workload, ranks: int, memory: Mapping[str, str]) -> dict[str, Any]:
    """The times of every step, and this rank's own figures."""
    blocks = _blocks(epoch)
    rates = {
        key: (figures.of_evaluation if key == names.EVALUATION else figures.of_training)(block, workload, ranks)
        for key, block in blocks.items()
    }
    return {
        "start": timestamp(epoch.start),
        "load": {key: Series(block.load) for key, block in blocks.items()},
        "proc": {key: Series(block.proc) for key, block in blocks.items()},
        "compute": {key: Series(block.compute) for key, block in blocks.items()},
        "au": {key: None if one.utilisation is None else 100 * one.utilisation for key, one in rates.items()},
        "throughput": {key: one.samples_per_second for key, one in rates.items()},
        "host_meminfo": memory,
        "end": timestamp(epoch.end),
    }


def _blocks(epoch: Epoch) -> dict[str, Block]:
    blocks = {f"block{number}": block for number, block in enumerate(epoch.blocks, 1)}
    return blocks | ({names.EVALUATION: epoch.evaluation} if epoch.evaluation else {})


def _span(start: float, end: float, duration: str | float) -> dict[str, Any]:
    return {"start": timestamp(start), "end": timestamp(end), "duration": duration}


def _transfer(own: Transfer, of_job: Iterator[figures.Moved]) -> dict[str, Any]:
    rate = figures.Moved(next(of_job).bytes, own.seconds).bytes_per_second
    throughput = None if rate is None else rate / figures.GB
    return _span(own.start, own.start + own.seconds, own.seconds) | {"throughput": throughput}
