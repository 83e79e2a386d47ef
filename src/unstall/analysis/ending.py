"""How a run ended."""

from __future__ import annotations

import numpy as np

from unstall.analysis import attempts
from unstall.common import units
from unstall.runfile.codes import Call
from unstall.runfile.run import Run, Stream


def exit_status(run: Run) -> int | None:
    """The program's exit code, or minus its signal; None if it is still running or was recorded from within."""
    streams = attempts.of_run(run)[-1].streams
    statuses = [s.end.status for s in streams if s.end is not None and s.end.status is not None]
    return max(statuses, key=abs, default=None)


def cut_off(run: Run) -> str | None:
    """Why the run is not complete, or None if it is. Of a job that was restarted, the last attempt decides."""
    # Workers have no say: torch ends persistent ones with SIGTERM, and a killed one fails its trainer.
    *earlier, last = attempts.of_run(run)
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


def notes(run: Run) -> list[str]:
    """On restarts, and on a manifest that was lost."""
    found = []
    if (count := len(attempts.of_run(run))) > 1:
        found.append(
            f"The job was started {count} times. The figures cover all of them, without the time in between, and "
            "batches that were trained on again count again."
        )
    if changed := changed_command(run):
        found.append(changed)
    if not run.manifest.created:
        found.append(
            "The run's manifest is empty, damaged or missing, so its command and the machine's limits are not known."
        )
    return found


def changed_command(run: Run) -> str | None:
    """Return a sentence that names the commands which a restart ran, and the job's first start did not."""
    starts = [sorted({s.task.command for s in attempt.streams if s.task}) for attempt in attempts.of_run(run)]
    first, *later = list(filter(None, starts)) or [[]]
    if not (changed := [command for commands in later for command in commands if command not in first]):
        return None
    others = f" and {units.count(count, 'other')}" if (count := len(set(changed)) - 1) else ""
    return f"The command changed at a restart: the figures mix `{first[0]}` with `{changed[-1]}`{others}."


def _stopped_mid_epoch(stream: Stream) -> bool:
    kinds = stream.calls["kind"][stream.calls["epoch"] != 0]
    return bool(np.any(kinds[-1:] != Call.EXHAUSTED))
