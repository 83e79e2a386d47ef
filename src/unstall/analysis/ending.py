"""How a run ended."""

from __future__ import annotations

import numpy as np

from unstall.model.codes import Call
from unstall.model.run import Run, Stream


def exit_status(run: Run) -> int | None:
    """The program's exit code, or minus its signal; None if it is still running or was recorded from within."""
    statuses = [s.end.status for s in run.streams if s.end is not None and s.end.status is not None]
    return max(statuses, key=abs, default=None)


def cut_off(run: Run) -> str | None:
    """Why the run is not complete, or None if it is."""
    # Workers have no say: torch ends persistent ones with SIGTERM, and a killed one fails its trainer.
    streams = [stream for stream in run.streams if stream.process.kind != "worker"]
    ends = [stream.end for stream in streams if stream.end is not None]
    if errors := [end.error for end in ends if end.error]:
        return f"The program was stopped by {errors[0]}."
    if any(end.recording_failed for end in ends):
        return "Recording stopped before the program did."
    if len(ends) < len(streams) or not streams:
        return "A process was killed, is still running, or could not write its record to the end."
    if run.torn:
        return f"The end of {run.torn[0]} is missing."
    if (status := exit_status(run)) and any(map(_stopped_mid_epoch, streams)):
        return f"The program exited with status {status} in the middle of an epoch."
    return None


def _stopped_mid_epoch(stream: Stream) -> bool:
    kinds = stream.calls["kind"][stream.calls["epoch"] != 0]
    return bool(np.any(kinds[-1:] != Call.EXHAUSTED))
