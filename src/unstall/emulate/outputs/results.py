"""Follow one rank's run: log its milestones in the words that scripts match, and write its files at the end."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any, Literal

from unstall.common.units import NOT_MEASURED
from unstall.emulate.config.workload import Dataset, Workload
from unstall.emulate.outputs import figures, host, json_file, names, rank_files, summary, trace
from unstall.emulate.outputs.log import Log, timestamp
from unstall.emulate.ranks import Ranks
from unstall.runfile.emulation import Block, Emulation, Epoch, Transfer

Kind = Literal["save", "load"]
_DOING = {"save": "saving", "load": "loading"}


class Results:
    """Only `finish` is collective. `checkpoint_bytes`, the job's planned size, is for the lines logged before it."""

    def __init__(
        self,
        workload: Workload,
        ranks: Ranks,
        folder: Path,
        log: Log,
        sample_bytes: float,
        checkpoint_bytes: int | None = None,
    ) -> None:
        self._workload, self._ranks, self._folder, self._log = workload, ranks, folder, log
        self._sample_bytes = _record_length(workload.dataset) or sample_bytes
        self._checkpoint_bytes = checkpoint_bytes
        self._start = time.time()
        self._description = host.description()
        self._epochs: list[Epoch] = []
        self._memory: dict[int, dict[str, str]] = {}

    def epoch_started(self, epoch: int) -> None:
        """Epochs count from 1."""
        self._memory[epoch] = host.memory_info()
        if not self._workload.only_checkpoints:
            steps = self._workload.planned_steps("train", self._ranks.size)
            self._log.output(f"Starting epoch {epoch}: {steps} steps expected")

    def block_started(self, epoch: int, number: int) -> None:
        """Blocks count from 1 in each epoch."""
        self._log.output(f"Starting block {number}")

    def block_ended(self, epoch: int, number: int, block: Block) -> None:
        """As in DLIO, the figures are rank 0's, with its samples/s multiplied by the ranks."""
        self._log.output(f"Ending block {number} - {len(block.proc)} steps completed in {block.seconds:.2f} s")
        title = f"Epoch {epoch} - Block {number} [Training]"
        self._log_rates(title, figures.of_training(block, self._workload, self._ranks.size))
        step = figures.step_time(block, self._workload, self._ranks.size)
        measured = f"{step.mean:.4f}+/-{step.stdev:.4f}" if step else NOT_MEASURED
        asked = self._workload.train.computation_time.expected
        self._log.output(f"{title} Computation time per step (second): {measured} (set value: {asked:g})")

    def training_ended(self, epoch: int, steps: int, seconds: float) -> None:
        """Before the epoch's evaluation."""
        self._log.output(f"Ending epoch {epoch} - {steps} steps completed in {seconds:.2f} s")

    def evaluation_started(self, epoch: int) -> None:
        """After the epoch's training."""
        self._log.output(f"Starting eval - {self._workload.planned_steps('valid', self._ranks.size)} steps expected")

    def evaluation_ended(self, epoch: int, block: Block) -> None:
        """The figures are rank 0's, as for a block."""
        self._log.output(f"Ending eval - {len(block.proc)} steps completed in {block.seconds:.2f} s")
        self._log_rates(f"Epoch {epoch} [Eval]", figures.of_evaluation(block, self._workload, self._ranks.size))

    def transfer_started(self, kind: Kind, epoch: int, step: int, number: int) -> None:
        """`step` is the last one finished."""
        if self._workload.only_checkpoints and number == 1:
            self._log.output(f"Checkpointing {'write' if kind == 'save' else 'read'} started")
        self._log.output(f"Starting {_DOING[kind]} checkpoint {number} after total step {step} for epoch {epoch}")

    def transfer_ended(self, kind: Kind, epoch: int, step: int, transfer: Transfer) -> None:
        """The time is rank 0's."""
        rate = figures.Moved(self._checkpoint_bytes or transfer.bytes, transfer.seconds).bytes_per_second
        whose = "" if self._checkpoint_bytes or self._ranks.size == 1 else " (rank 0 alone)"
        self._log.output(
            f"Finished {_DOING[kind]} checkpoint {transfer.number} for epoch {epoch} in {transfer.seconds:.4f} s; "
            f"Throughput: {_figure(rate, 1 / figures.GB)} GB/s{whose}"
        )
        asked = self._workload.checkpoint
        last = asked.num_checkpoints_write if kind == "save" else asked.num_checkpoints_read
        if self._workload.only_checkpoints and transfer.number == last:
            self._log.output(f"Checkpointing {'write' if kind == 'save' else 'read'} finished")

    def epoch_ended(self, epoch: Epoch) -> None:
        """The files are made from these records alone."""
        self._epochs.append(epoch)

    def finish(self) -> Emulation:
        """Collective. A run without epochs, which only generated data, leaves no file."""
        workload, ranks = self._workload, self._ranks
        own = host.here(ranks.hosts[ranks.rank]), figures.of_rank(self._epochs, workload, ranks.size)
        everyone = ranks.all_gather(own)
        job = figures.of_job([found for _, found in everyone])
        if self._epochs:
            metric = summary.metric(job, workload.metric.au, self._sample_bytes)
            hosts = summary.hosts([one for one, _ in everyone], workload, self._sample_bytes)
            self._log_closing(metric)  # first, so that a full disk does not lose the result
            ranks.agree(lambda: self._write(job, metric, hosts))
            self._log.output(f"Saved outputs in {self._folder}")
        return summary.emulation(job, workload, ranks.size, self._sample_bytes)

    def _log_rates(self, title: str, rates: figures.Rates) -> None:
        self._log.output(f"{title} Accelerator Utilization [AU] (%): {_figure(rates.utilisation, 100)}")
        self._log.output(f"{title} Throughput (samples/second): {_figure(rates.samples_per_second, self._ranks.size)}")

    def _log_closing(self, metric: dict[str, Any]) -> None:
        for phase, name in (("train", "training"), ("eval", "evaluation")):
            if self._ranks.rank == 0 and metric.get(f"{phase}_au_percentage") == []:
                self._log.warning(
                    f"Every {name} step was excluded, so its utilisation is {NOT_MEASURED}. Run more steps in each "
                    "block, or lower output.metric.exclude_start_steps and exclude_end_steps."
                )
        lines = summary.closing_lines(metric, self._ranks.size)
        self._log.output("\n".join(["Averaged metric over all steps/epochs", *lines]))

    def _write(self, job: figures.Figures, metric: dict[str, Any], hosts: dict[str, Any]) -> None:
        workload, ranks, folder = self._workload, self._ranks, self._folder
        hostname = ranks.hosts[ranks.rank]
        if ranks.rank == 0:
            run = {
                "start": timestamp(self._start),
                "end": timestamp(time.time()),
                "num_accelerators": ranks.size,
                "hostname": hostname,
                "epochs": len(job.training),
                "num_files_train": workload.dataset.num_files_train,
                "num_files_eval": workload.dataset.num_files_eval,
                "num_samples_per_file": workload.dataset.num_samples_per_file,
            }
            json_file.write(folder / names.SUMMARY, {**run, "metric": metric, **hosts, **self._description})
            json_file.write(folder / names.OLD_STATS, rank_files.stats(self._epochs, job, save_key="ckpt"))
        json_file.write(folder / names.stats(ranks.rank), rank_files.stats(self._epochs, job))
        position = list(dict.fromkeys(ranks.hosts)).index(hostname)
        machine = {key: hosts[key][position] for key in ("host_memory_GB", "host_cpu_count", "potential_caching")}
        epochs = {
            str(epoch.number): rank_files.steps(epoch, workload, ranks.size, self._memory.get(epoch.number, {}))
            for epoch in self._epochs
        }
        json_file.write(folder / names.steps(ranks.rank), {"hostname": hostname} | machine | self._description | epochs)
        if trace.is_enabled():
            trace.write_epochs(folder, ranks.rank, ranks.size, self._epochs)


def _record_length(dataset: Dataset) -> float | None:
    """None when a shape or a list of columns stands in its place."""
    by_columns = dataset.format == "parquet" and dataset.parquet.columns
    if dataset.record_dims or (by_columns and dataset.record_length_bytes == Dataset.record_length_bytes):
        return None
    return dataset.record_length_bytes


def _figure(value: float | None, scale: float) -> str:
    return NOT_MEASURED if value is None else f"{value * scale:.4f}"
