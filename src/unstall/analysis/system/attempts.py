"""Sort the streams of a job that was restarted into attempts, and add up the tasks that shared a host.

Each `unstall run` or `record` that joined the run has written a system stream about its own process tree.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from unstall.common import units
from unstall.runfile.codes import UNKNOWN, CallKind
from unstall.runfile.events import GpuCard, WorkerSetup
from unstall.runfile.hosts import loader_ranks, start_unix_ns, stop_unix_ns, system_stream_by_consumer
from unstall.runfile.run import Run, Stream

if TYPE_CHECKING:
    from unstall.runfile.run import RowArray


@dataclass(eq=False)
class Attempt:
    """The job from one of its starts until all its tasks had stopped."""

    streams: list[Stream] = field(default_factory=list)
    """The system streams and the consumers."""

    @cached_property
    def systems(self) -> dict[str, Stream]:
        """One system stream for each host, which covers all the tasks there."""
        on_host = defaultdict(list)
        for stream in self.streams:
            if stream.process.kind == "system":
                on_host[stream.process.host].append(stream)
        return {host: _merged(tasks) for host, tasks in on_host.items()}


def split_attempts(run: Run) -> list[Attempt]:
    """In order; at least one.

    A task opens the next if it starts after all others have stopped, with their rank or another count of restarts.
    """
    systems = sorted((stream for stream in run.streams if stream.process.kind == "system"), key=start_unix_ns)
    if len(systems) < 2:
        return [Attempt([stream for stream in run.streams if stream.process.kind != "worker"])]
    consumers, system_of = defaultdict(list), system_stream_by_consumer(run.streams)
    for stream in (stream for stream in run.streams if stream.name in system_of):
        consumers[system_of[stream.name].name].append(stream)
    attempts, until, ranks, restarts = [Attempt()], start_unix_ns(systems[0]), set[int](), set[str | None]()
    for system in systems:
        own, restart = loader_ranks(consumers[system.name]), system.task.restart if system.task else None
        # Other ranks may only seem to come later, since the clocks of their hosts need not agree.
        if start_unix_ns(system) > until and (not own or not ranks or own & ranks or restart not in restarts):
            attempts.append(Attempt())
            ranks, restarts = set(), set()
        attempts[-1].streams += [system, *consumers[system.name]]
        ranks |= own
        restarts.add(restart)
        until = max(until, stop_unix_ns(system))
    return attempts


def longest_attempt_by_host(run: Run) -> dict[str, Attempt]:
    """For each host with a system stream, the attempt that ran there for the longest time."""
    found = [(_duration(system), host, one) for one in split_attempts(run) for host, system in one.systems.items()]
    longest = {host: attempt for _, host, attempt in sorted(found, key=lambda entry: entry[0])}
    return dict(sorted(longest.items()))


def system_streams_by_host(run: Run) -> dict[str, Stream]:
    """For each host, the system stream of its longest attempt."""
    return {host: attempt.systems[host] for host, attempt in longest_attempt_by_host(run).items()}


def _duration(system: Stream) -> int:
    return int(system.usage["time"][-1]) - int(system.usage["time"][0]) if len(system.usage) else 0


def _merged(tasks: list[Stream]) -> Stream:
    longest = max(tasks, key=_duration)
    if len(tasks) == 1:
        return longest
    # Each task counts the load on its own cores, so those that have the same cores count the same load.
    by_cores = {task.setup.cores if task.setup else None: task for task in sorted(tasks, key=_duration)}
    machine = longest.machine.copy()
    machine["busy"] = _total([task.machine for task in by_cores.values()], "busy", machine["time"])
    cards, gpu = _gpus(tasks)
    return replace(
        longest,
        setup=WorkerSetup(cores=tuple(sorted({core for cores in by_cores for core in cores or ()}))),
        usage=_usage([task.usage for task in tasks]),
        machine=machine,
        cards=cards,
        gpu=gpu,
    )


def _usage(tables: list[RowArray]) -> RowArray:
    """A row for each reading of any task, with what the other tasks had at that time added."""
    usage = np.concatenate(tables)
    usage = usage[np.argsort(usage["time"], kind="stable")]
    times, own = usage["time"], np.maximum(usage["memory"], 0)
    memory, processes = (_level(tables, column, times) for column in ("memory", "processes"))
    usage["peak"] = np.where(usage["peak"] > 0, usage["peak"] + memory - own, UNKNOWN)
    usage["memory"] = np.where(usage["memory"] >= 0, memory, UNKNOWN)
    usage["processes"] = processes
    for column in ("cpu", "read", "storage_read"):
        usage[column] = _total(tables, column, times)
    return usage


def _level(tables: list[RowArray], column: str, times: RowArray) -> RowArray:
    """The sum of a quantity that is 0 before a task's first reading and after its last."""
    known = (table[table[column] >= 0] for table in tables)
    levels = (np.interp(times, rows["time"], rows[column], 0, 0) for rows in known if len(rows))
    return np.rint(sum(levels, np.zeros(len(times))))


def _total(tables: list[RowArray], column: str, times: RowArray) -> RowArray:
    """The sum of what counters have gained since their first readings; unknown if no task has read its own."""
    known = [rows for table in tables if len(rows := table[table[column] >= 0])]
    gains = (np.interp(times, rows["time"], np.maximum.accumulate(rows[column]) - rows[column][0]) for rows in known)
    return np.rint(sum(gains, np.zeros(len(times)))) if known else np.full(len(times), UNKNOWN)


def _gpus(tasks: list[Stream]) -> tuple[dict[int, GpuCard], RowArray]:
    """Each GPU once. A task that sees only its own calls it 0, so a number that is taken gives way to the next."""
    cards: dict[int, GpuCard] = {}
    tables, seen = [tasks[0].gpu[:0]], set()
    for task in tasks:
        for card in task.cards.values():
            if (card.uuid or card.index) not in seen:
                seen.add(card.uuid or card.index)
                index = max(cards) + 1 if card.index in cards else card.index
                cards[index] = replace(card, index=index)
                tables.append(task.gpu[task.gpu["gpu"] == card.index])
                tables[-1]["gpu"] = index
    return cards, np.concatenate(tables)


def exit_status(run: Run) -> int | None:
    """The program's exit code, or minus its signal; None if it is still running or was recorded from within."""
    streams = split_attempts(run)[-1].streams
    statuses = [s.end.status for s in streams if s.end is not None and s.end.status is not None]
    return max(statuses, key=abs, default=None)


def incomplete_reason(run: Run) -> str | None:
    """Why the run is not complete, or None if it is. Of a job that was restarted, the last attempt decides."""
    # Workers have no say: torch ends persistent ones with SIGTERM, and a killed one fails its trainer.
    *earlier, last = split_attempts(run)
    streams = last.streams
    ends = [stream.end for stream in streams if stream.end is not None]
    if errors := [end.error for end in ends if end.error]:
        return f"The program was stopped by {errors[0]}."
    if any(stream.end and stream.end.recording_failed for stream in run.streams):
        return "Recording stopped before the program did."
    if len(ends) < len(streams) or not streams:
        return "A process was killed, is still running, or could not write its record to the end."
    killed = {stream.name for attempt in earlier for stream in attempt.streams}
    killed |= {stream.name for stream in run.streams if stream.process.consumer in killed}
    if torn := [name for name in run.torn if name.rpartition(".")[0] not in killed]:
        return f"The end of {torn[0]} is missing."
    if (status := exit_status(run)) and any(map(_stopped_mid_epoch, streams)):
        return f"The program exited with status {status} in the middle of an epoch."
    return None


def restart_notes(run: Run) -> list[str]:
    """On restarts, and on a manifest that was lost."""
    found = []
    if (count := len(split_attempts(run))) > 1:
        found.append(
            f"The job was started {count} times. The figures cover all of them, without the time in between, and "
            "batches that were trained on again count again."
        )
    if changed := changed_command_note(run):
        found.append(changed)
    if not run.manifest.created:
        found.append(
            "The run's manifest is empty, damaged or missing, so its command and the machine's limits are not known."
        )
    return found


def changed_command_note(run: Run) -> str | None:
    """Return a sentence that names the commands which a restart ran, and the job's first start did not."""
    starts = [sorted({s.task.command for s in attempt.streams if s.task}) for attempt in split_attempts(run)]
    first, *later = list(filter(None, starts)) or [[]]
    if not (changed := [command for commands in later for command in commands if command not in first]):
        return None
    others = f" and {units.count(count, 'other')}" if (count := len(set(changed)) - 1) else ""
    return f"The command changed at a restart: the figures mix `{first[0]}` with `{changed[-1]}`{others}."


def _stopped_mid_epoch(stream: Stream) -> bool:
    kinds = stream.calls["kind"][stream.calls["epoch"] != 0]
    return bool(np.any(kinds[-1:] != CallKind.EXHAUSTED))
