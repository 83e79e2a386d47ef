"""Run a workload's phases on every rank."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path

from unstall.capture.recording import recorded_into
from unstall.common.errors import UnstallError
from unstall.emulate import cautions, dataset, folder, needs, schedule
from unstall.emulate.checkpoints import checkpointer
from unstall.emulate.checkpoints import sizes as checkpoint_sizes
from unstall.emulate.config.compose import Composed
from unstall.emulate.config.workload import Split, Workload
from unstall.emulate.data import generation, sizes
from unstall.emulate.data.listing import Files
from unstall.emulate.loaders.recording import Recorded
from unstall.emulate.loaders.share import Share, loader_for
from unstall.emulate.loop import Loop
from unstall.emulate.outputs import iostat, trace
from unstall.emulate.outputs.log import Log
from unstall.emulate.outputs.results import Results
from unstall.emulate.ranks import Ranks
from unstall.emulate.steps import Stepper
from unstall.runfile import layout
from unstall.runfile.folder import write_atomically


def check(workload: Workload, ranks: Ranks, fewest: int | None = None) -> None:
    """Collective: refuse what would fail, before any work. `fewest` is for a job that does not use all its ranks."""
    ranks.agree(lambda: needs.check_back_ends(workload))
    ranks.agree(lambda: needs.check_ranks(workload, fewest or ranks.size))
    if workload.workflow.generate_data:
        ranks.from_first(lambda: generation.check(workload))
    if workload.workflow.checkpoint:
        plan = schedule.saves(workload, ranks.size), schedule.loads(workload)
        ranks.from_first(lambda: checkpointer.check(workload, ranks.size, *plan))


def run(composed: Composed, ranks: Ranks, command: Sequence[str], now: datetime, *, force: bool) -> Path:
    """Collective. Returns the folder of the results."""
    workload = composed.workload
    check(workload, ranks)
    files = {} if workload.workflow.generate_data else dataset.find(workload, ranks)
    with contextlib.ExitStack() as stack:
        output = ranks.from_first(lambda: folder.create(composed, command, now, stack, force=force))
        _run_phases(composed, ranks, files, output)
    return output


def _run_phases(composed: Composed, ranks: Ranks, files: Mapping[Split, Files | None], output: Path) -> None:
    workload, workflow = composed.workload, composed.workload.workflow
    ranks.agree(lambda: _check_shared(output))
    log = Log(output / workload.output.log_file, ranks.rank)
    warnings = [*composed.notes, *cautions.of_workload(workload, ranks.size), *cautions.of(workload, ranks)]
    for warning in warnings if ranks.rank == 0 else ():
        log.warning(warning)
    if workflow.generate_data:
        with ranks.failing_together():
            dataset.generate(workload, ranks, log.output, log.warning)
        files = dataset.find(workload, ranks)
    for found in files.values() if ranks.rank == 0 else ():
        if found is not None and found.warning:
            log.warning(found.warning)
    if workflow.train or workflow.checkpoint:
        with ranks.failing_together():
            _measure(workload, ranks, files, output, log)
        if not workload.dataset.keep_files:
            ranks.from_first(lambda: generation.remove(workload))


def _check_shared(output: Path) -> None:
    if not os.path.isdir(output):
        raise UnstallError(f"{output} is not there. Put hydra.run.dir on a file system that all hosts share.")


def _measure(workload: Workload, ranks: Ranks, files: Mapping[Split, Files | None], output: Path, log: Log) -> None:
    items = trace.ItemTrace(output, ranks.rank, ranks.size) if trace.is_enabled() else None
    shares = [Share(workload, split, found, ranks.rank, ranks.size, items) for split, found in files.items()]
    loaders = [loader_for(share) for share in shares]
    with contextlib.ExitStack() as stack:
        stack.enter_context(recorded_into(output, _tree(ranks)))
        if needs.uses_iostat(workload) and ranks.rank == 0:
            stack.enter_context(iostat.recorded(output, workload.profiling.iostat_devices))
        steppers = {
            share.split: Stepper(share, stack.enter_context(contextlib.closing(Recorded(loader, share))), ranks)
            for share, loader in zip(shares, loaders, strict=True)
        }
        saved = checkpoint_sizes.total_bytes(workload, ranks.size) if workload.workflow.checkpoint else None
        results = Results(workload, ranks, output, log, sizes.sample_bytes(workload.dataset), saved)
        Loop(workload, ranks, steppers, results).run()
        ranks.barrier()
    emulation = results.finish()
    if ranks.rank == 0:
        write_atomically(output / layout.EMULATION, json.dumps(dataclasses.asdict(emulation), indent=2).encode())
    ranks.barrier()


def _tree(ranks: Ranks) -> int | None:
    """Collective: the process whose tree this rank measures. Those of one launcher leave that to the first."""
    parents = ranks.all_gather(os.getppid())
    if len(ranks.neighbours) == 1 or len({parents[rank] for rank in ranks.neighbours}) > 1:
        return os.getpid()
    return os.getppid() if ranks.rank == ranks.neighbours[0] else None
