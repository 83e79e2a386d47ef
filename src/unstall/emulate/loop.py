"""One rank's epochs, with their evaluations and checkpoints."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Literal

from unstall.emulate import schedule
from unstall.emulate.checkpoints.checkpointer import Checkpointer
from unstall.emulate.config.workload import Split, Workload
from unstall.emulate.outputs.results import Results
from unstall.emulate.ranks import Ranks
from unstall.emulate.steps import Stepper
from unstall.runfile.emulation import Block, Epoch, Transfer


class Loop:
    """Every rank runs one. `steppers` has those of the splits that are read."""

    def __init__(self, workload: Workload, ranks: Ranks, steppers: Mapping[Split, Stepper], results: Results) -> None:
        self._workload, self._ranks, self._steppers, self._results = workload, ranks, steppers, results
        self._checkpointer = Checkpointer(workload, ranks) if workload.workflow.checkpoint else None

    def run(self) -> None:
        """Collective."""
        for number in schedule.epochs(self._workload):
            self._ranks.barrier()
            self._results.epoch_started(number)
            self._results.epoch_ended(self._checkpoints() if self._workload.only_checkpoints else self._epoch(number))

    def _epoch(self, number: int) -> Epoch:
        stepper, results = self._steppers["train"], self._results
        start, began = time.time(), time.perf_counter()
        blocks: list[Block] = []
        saves = []
        names = schedule.saves_in(self._workload, number, self._ranks.size)
        ends = sorted({*(min(step, stepper.steps) for step in names), stepper.steps})
        for at, (first, last) in enumerate(zip([0, *ends], ends, strict=False)):
            results.block_started(number, at + 1)
            blocks.append(stepper.block(number, first, last))
            results.block_ended(number, at + 1, blocks[-1])
            if at < len(names):
                saves.append(self._transfer("save", number, names[at], at + 1))
        self._ranks.barrier()
        seconds = time.perf_counter() - began
        results.training_ended(number, stepper.steps, seconds)
        evaluation = None
        if schedule.evaluates(self._workload, number):
            results.evaluation_started(number)
            evaluation = self._steppers["valid"].block(number, 0, self._steppers["valid"].steps)
            results.evaluation_ended(number, evaluation)
        return Epoch(
            number=number,
            start=start,
            seconds=seconds,
            end=time.time(),
            blocks=tuple(blocks),
            evaluation=evaluation,
            saves=tuple(saves),
            read_bytes=stepper.read_bytes,
        )

    def _checkpoints(self) -> Epoch:
        start, began = time.time(), time.perf_counter()
        pause = max(self._workload.checkpoint.time_between_checkpoints, 0)
        saves = [self._transfer("save", *at, at[1], pause) for at in schedule.saves(self._workload, self._ranks.size)]
        loads = [self._transfer("load", *at, at[1], pause) for at in schedule.loads(self._workload)]
        seconds = time.perf_counter() - began
        return Epoch(number=1, start=start, seconds=seconds, end=time.time(), saves=tuple(saves), loads=tuple(loads))

    def _transfer(
        self, kind: Literal["save", "load"], epoch: int, step: int, number: int, pause: float = 0
    ) -> Transfer:
        assert self._checkpointer is not None
        time.sleep(pause)
        if kind == "save":
            self._checkpointer.prepare(epoch, step)
        self._ranks.barrier()
        self._results.transfer_started(kind, epoch, step, number)
        start, began = time.time(), time.perf_counter()
        size = (self._checkpointer.save if kind == "save" else self._checkpointer.load)(epoch, step)
        if self._workload.checkpoint.rank_sync:
            self._ranks.barrier()
        transfer = Transfer(number=number, start=start, seconds=time.perf_counter() - began, bytes=size)
        self._results.transfer_ended(kind, epoch, step, transfer)
        return transfer
