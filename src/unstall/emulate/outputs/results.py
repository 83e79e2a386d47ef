"""Follow one rank's run: log its milestones in DLIO's words, which scripts match, and write its files at the end."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from unstall.common.units import NOT_MEASURED
from unstall.emulate.config.workload import Workload
from unstall.emulate.outputs import documents, files, metrics, trace
from unstall.emulate.outputs.files import Log, format_timestamp, write_json
from unstall.emulate.outputs.metrics import Block, CheckpointTransfer, Epoch, Metrics, Rates, mean
from unstall.emulate.ranks import Ranks
from unstall.emulate.schedule import CheckpointId
from unstall.runfile.emulation import Emulation

Direction = Literal["save", "load"]

_ACTIVITIES = {"save": "saving", "load": "loading"}
_PHASES = {"save": "write", "load": "read"}
_RULE = "=" * 58
# A key with {} stands for a mean and a standard deviation.
_METRIC_LABELS = {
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


class Results:
    """Receives the events of one rank's training loop. Only `finish` waits for the other ranks.

    So, as in DLIO, the lines logged before it give rank 0's times. Its samples/s are multiplied by the number of ranks,
    and a checkpoint's throughput is based on `checkpoint_bytes`, the planned size for the whole job.
    """

    def __init__(self, workload: Workload, ranks: Ranks, folder: Path, log: Log, checkpoint_bytes: int | None) -> None:
        self._workload, self._ranks, self._folder, self._log = workload, ranks, folder, log
        self._checkpoint_bytes = checkpoint_bytes
        self._start = time.time()
        self._machine = documents.describe_machine()
        self._epochs: list[Epoch] = []
        self._memory_by_epoch: dict[int, dict[str, str]] = {}

    def epoch_started(self, epoch: int) -> None:
        self._memory_by_epoch[epoch] = documents.read_proc_table("meminfo")
        if not self._workload.only_checkpoints:
            steps = self._workload.planned_steps("train", self._ranks.size)
            self._log.output(f"Starting epoch {epoch}: {steps} steps expected")

    def block_started(self, number: int) -> None:
        self._log.output(f"Starting block {number}")

    def block_ended(self, epoch: int, number: int, block: Block) -> None:
        self._log.output(f"Ending block {number} - {len(block.proc)} steps completed in {block.seconds:.2f} s")
        title = f"Epoch {epoch} - Block {number} [Training]"
        self._log_rates(title, metrics.training_rates(block, self._workload, self._ranks.size))
        step_time = metrics.measured_step_time(block, self._workload, self._ranks.size)
        measured = f"{step_time.mean:.4f}+/-{step_time.stdev:.4f}" if step_time else NOT_MEASURED
        configured = self._workload.train.computation_time.expected
        self._log.output(f"{title} Computation time per step (second): {measured} (set value: {configured:g})")

    def training_ended(self, epoch: int, steps: int, seconds: float) -> None:
        self._log.output(f"Ending epoch {epoch} - {steps} steps completed in {seconds:.2f} s")

    def evaluation_started(self) -> None:
        self._log.output(f"Starting eval - {self._workload.planned_steps('valid', self._ranks.size)} steps expected")

    def evaluation_ended(self, epoch: int, block: Block) -> None:
        self._log.output(f"Ending eval - {len(block.proc)} steps completed in {block.seconds:.2f} s")
        self._log_rates(f"Epoch {epoch} [Eval]", metrics.evaluation_rates(block, self._workload, self._ranks.size))

    def transfer_started(self, direction: Direction, checkpoint: CheckpointId, number: int) -> None:
        if self._workload.only_checkpoints and number == 1:
            self._log.output(f"Checkpointing {_PHASES[direction]} started")
        self._log.output(
            f"Starting {_ACTIVITIES[direction]} checkpoint {number} after total step {checkpoint.step} "
            f"for epoch {checkpoint.epoch}"
        )

    def transfer_ended(self, direction: Direction, checkpoint: CheckpointId, transfer: CheckpointTransfer) -> None:
        rate = metrics.TransferRate(self._checkpoint_bytes or transfer.bytes, transfer.seconds).bytes_per_second
        self._log.output(
            f"Finished {_ACTIVITIES[direction]} checkpoint {transfer.number} for epoch {checkpoint.epoch} in "
            f"{transfer.seconds:.4f} s; Throughput: {_format_figure(rate, 1 / metrics.GB)} GB/s"
        )
        settings = self._workload.checkpoint
        count = settings.num_checkpoints_write if direction == "save" else settings.num_checkpoints_read
        if self._workload.only_checkpoints and transfer.number == count:
            self._log.output(f"Checkpointing {_PHASES[direction]} finished")

    def epoch_ended(self, epoch: Epoch) -> None:
        self._epochs.append(epoch)

    def finish(self) -> Emulation:
        """Combine the figures of all ranks, log them, write the files, and return them in unstall's own units."""
        workload, ranks = self._workload, self._ranks
        hosts = ranks.all_gather(documents.local_host(ranks.hosts[ranks.rank]))
        job = metrics.job_metrics(ranks.all_gather(metrics.rank_metrics(self._epochs, workload, ranks.size)))
        if self._epochs:
            metric = documents.summary_metric(job, workload)
            self._log_summary(metric)  # This comes first, so that a full disk does not lose the result.
            ranks.run_on_all(lambda: self._write_files(job, metric, documents.summary_hosts(hosts, workload.dataset)))
            self._log.output(f"Saved outputs in {self._folder}")
        throughputs = [rates.samples_per_second for rates in job.training]
        return Emulation(
            workload=workload.model.name,
            accelerators=ranks.size,
            utilisation=mean(rates.utilisation for rates in job.training),
            required_utilisation=workload.metric.au if job.training else None,
            samples_per_second=mean(throughputs),
            bytes_per_second=mean(throughputs, documents.nominal_sample_bytes(workload.dataset)),
            read_bytes_per_second=mean(job.read_bytes_per_second),
            checkpoint_bytes=documents.mean_checkpoint_bytes(job),
            save_bytes_per_second=mean(save.bytes_per_second for save in job.saves),
            load_bytes_per_second=mean(load.bytes_per_second for load in job.loads),
        )

    def _log_rates(self, title: str, rates: Rates) -> None:
        throughput = _format_figure(rates.samples_per_second, self._ranks.size)
        self._log.output(f"{title} Accelerator Utilization [AU] (%): {_format_figure(rates.utilisation, 100)}")
        self._log.output(f"{title} Throughput (samples/second): {throughput}")

    def _log_summary(self, metric: Mapping[str, Any]) -> None:
        for key, phase in (("train_au_percentage", "training"), ("eval_au_percentage", "evaluation")):
            if metric.get(key) == []:
                self._log.shared_warning(
                    f"Every {phase} step was excluded, so its utilisation is {NOT_MEASURED}. Run more steps in each "
                    "block, or lower output.metric.exclude_start_steps and exclude_end_steps."
                )
        lines = [_RULE, f"Number of Simulated Accelerators: {self._ranks.size}", *_format_metric(metric), _RULE]
        self._log.output("\n[METRIC] ".join(["Averaged metric over all steps/epochs", *lines]))

    def _write_files(self, job: Metrics, metric: dict[str, Any], host_keys: dict[str, Any]) -> None:
        workload, ranks, folder, epochs = self._workload, self._ranks, self._folder, self._epochs
        hostname = ranks.hosts[ranks.rank]
        if ranks.rank == 0:
            summary = {
                "start": format_timestamp(self._start),
                "end": format_timestamp(time.time()),
                "num_accelerators": ranks.size,
                "hostname": hostname,
                "epochs": len(job.training),
                "num_files_train": workload.dataset.num_files_train,
                "num_files_eval": workload.dataset.num_files_eval,
                "num_samples_per_file": workload.dataset.num_samples_per_file,
                "metric": metric,
            }
            write_json(folder / files.SUMMARY, summary | host_keys | self._machine)
            write_json(folder / files.DLIO_2_EPOCH_STATS, documents.epoch_stats(epochs, job, save_key="ckpt"))
        write_json(folder / files.epoch_stats_name(ranks.rank), documents.epoch_stats(epochs, job))
        host_index = list(dict.fromkeys(ranks.hosts)).index(hostname)
        output: dict[str, object] = {"hostname": hostname}
        output |= {key: host_keys[key][host_index] for key in ("host_memory_GB", "host_cpu_count", "potential_caching")}
        output |= self._machine
        for epoch in epochs:
            memory_info = self._memory_by_epoch[epoch.number]
            output[str(epoch.number)] = documents.step_times(epoch, workload, ranks.size, memory_info)
        write_json(folder / files.step_times_name(ranks.rank), output)
        if trace.is_enabled():
            trace.write_loop_spans(folder / files.trace_name(ranks.rank, ranks.size), epochs)


def _format_metric(metric: Mapping[str, Any]) -> Iterator[str]:
    for key, label in _METRIC_LABELS.items():
        if key in metric:
            yield f"{label}: {metric[key]}"
        elif key.format("mean") in metric:
            average, stdev = metric[key.format("mean")], metric[key.format("stdev")]
            yield f"{label}: {NOT_MEASURED}" if average is None else f"{label}: {average:.4f} ({stdev:.4f})"


def _format_figure(value: float | None, scale: float) -> str:
    return NOT_MEASURED if value is None else f"{value * scale:.4f}"
