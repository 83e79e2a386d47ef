"""The emulated training loop of one rank: its steps, evaluations and checkpoints."""

from __future__ import annotations

import itertools
import time
from array import array
from collections.abc import Iterator, Mapping
from time import perf_counter

from unstall.common.errors import UnstallError
from unstall.emulate import delays, schedule
from unstall.emulate.checkpoints.checkpointer import Checkpointer
from unstall.emulate.config.workload import Split, Workload
from unstall.emulate.loaders.shard import Loader, Shard
from unstall.emulate.outputs.metrics import Block, CheckpointTransfer, Epoch
from unstall.emulate.outputs.results import Direction, Results
from unstall.emulate.ranks import Ranks
from unstall.emulate.schedule import CheckpointId


class StepRunner:
    """Takes the steps of one split: it waits for a batch, computes, and in training meets the other ranks."""

    def __init__(self, shard: Shard, loader: Loader, ranks: Ranks) -> None:
        workload, is_training = shard.workload, shard.split == "train"
        self.steps = shard.steps
        self.read_bytes = 0
        """The bytes read so far in this epoch."""
        self._shard, self._loader = shard, loader
        self._barrier = ranks.barrier if is_training and ranks.size > 1 else None
        self._accelerator = delays.Accelerator(workload.train.computation_cores if is_training else 0)
        self._step_seconds = delays.draw_seconds(workload.step_time(shard.split), workload.train.seed, shard.rank, 0)
        self._batches: Iterator[int] = iter(())

    def run_block(self, epoch: int, first_step: int, end_step: int) -> Block:
        """Take and time the steps in `range(first_step, end_step)`. Step 0's wait includes starting the epoch."""
        offsets, load, compute, proc = (array("d") for _ in range(4))
        barrier, accelerator_compute, read_bytes = self._barrier, self._accelerator.compute, 0
        start, started = time.time(), perf_counter()
        if first_step == 0:
            self._batches, self.read_bytes = self._loader.epoch(epoch), 0
        requested = started
        batches = itertools.islice(self._batches, end_step - first_step)
        for batch_bytes, seconds in zip(batches, self._step_seconds, strict=False):
            loaded = perf_counter()
            finished = accelerator_compute(loaded, seconds) if seconds else loaded
            read_bytes += batch_bytes
            offsets.append(requested - started)
            load.append(loaded - requested)
            compute.append(finished - loaded)
            proc.append(finished - requested)
            if barrier is not None:
                barrier()
                finished = perf_counter()
            requested = finished
        self.read_bytes += read_bytes
        if (steps_done := first_step + len(load)) < end_step:
            raise UnstallError(
                f"The files in {self._shard.workload.dataset.data_folder} ran out after {steps_done:,} of "
                f"{self.steps:,} steps. Check dataset.num_samples_per_file, or generate them again."
            )
        if end_step == self.steps:
            next(self._batches, None)  # This lets the loader see the end of its epoch.
        times = {"step_offsets": offsets, "load": load, "compute": compute, "proc": proc}
        return Block(start=start, seconds=requested - started, first_step=first_step, **times)


class TrainingLoop:
    """Runs the epochs of a workload in step with the other ranks, and reports each part to `results`."""

    def __init__(self, workload: Workload, ranks: Ranks, runners: Mapping[Split, StepRunner], results: Results) -> None:
        self._workload, self._ranks, self._runners, self._results = workload, ranks, runners, results
        self._checkpointer = Checkpointer(workload, ranks) if workload.workflow.checkpoint else None

    def run(self) -> None:
        for number in schedule.epoch_numbers(self._workload):
            self._ranks.barrier()
            self._results.epoch_started(number)
            epoch = self._run_checkpoints_only() if self._workload.only_checkpoints else self._run_epoch(number)
            self._results.epoch_ended(epoch)

    def _run_epoch(self, number: int) -> Epoch:
        runner, results = self._runners["train"], self._results
        start, started = time.time(), perf_counter()
        save_steps = schedule.checkpoint_steps(self._workload, number, self._ranks.size)
        block_edges = sorted({0, *(min(step, runner.steps) for step in save_steps), runner.steps})
        blocks, saves = [], []
        for block_number, (first_step, end_step) in enumerate(itertools.pairwise(block_edges), 1):
            results.block_started(block_number)
            blocks.append(block := runner.run_block(number, first_step, end_step))
            results.block_ended(number, block_number, block)
            if block_number <= len(save_steps):
                saves.append(self._transfer("save", CheckpointId(number, save_steps[block_number - 1]), block_number))
        self._ranks.barrier()
        training_seconds = perf_counter() - started
        results.training_ended(number, runner.steps, training_seconds)
        evaluation = None
        if schedule.evaluates_after(self._workload, number):
            results.evaluation_started()
            evaluation = self._runners["valid"].run_block(number, 0, self._runners["valid"].steps)
            results.evaluation_ended(number, evaluation)
        return Epoch(
            number=number,
            start=start,
            seconds=training_seconds,
            end=time.time(),
            blocks=tuple(blocks),
            evaluation=evaluation,
            saves=tuple(saves),
            read_bytes=runner.read_bytes,
        )

    def _run_checkpoints_only(self) -> Epoch:
        def transfer_after_pause(direction: Direction, checkpoint: CheckpointId) -> CheckpointTransfer:
            time.sleep(max(self._workload.checkpoint.time_between_checkpoints, 0))
            return self._transfer(direction, checkpoint, checkpoint.step)

        start, started = time.time(), perf_counter()
        to_save = schedule.planned_saves(self._workload, self._ranks.size)
        saves = tuple(transfer_after_pause("save", checkpoint) for checkpoint in to_save)
        loads = tuple(transfer_after_pause("load", checkpoint) for checkpoint in schedule.planned_loads(self._workload))
        return Epoch(number=1, start=start, seconds=perf_counter() - started, end=time.time(), saves=saves, loads=loads)

    def _transfer(self, direction: Direction, checkpoint: CheckpointId, number: int) -> CheckpointTransfer:
        """Save or load a checkpoint, and time it from the moment when all ranks are ready."""
        assert self._checkpointer is not None
        if direction == "save":
            self._checkpointer.prepare(checkpoint)
        self._ranks.barrier()
        self._results.transfer_started(direction, checkpoint, number)
        start, started = time.time(), perf_counter()
        size = self._checkpointer.save(checkpoint) if direction == "save" else self._checkpointer.load(checkpoint)
        if self._workload.checkpoint.rank_sync:
            self._ranks.barrier()
        transfer = CheckpointTransfer(number=number, start=start, seconds=perf_counter() - started, bytes=size)
        self._results.transfer_ended(direction, checkpoint, transfer)
        return transfer
