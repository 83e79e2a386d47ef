"""Run a trial in a fresh process, and end that process if it hangs."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import cloudpickle
import psutil

from unstall.benchmarking.trials import failures, runner
from unstall.benchmarking.trials.job import TrialJob
from unstall.capture import session
from unstall.capture.launcher.resources.monitor_client import python_environment
from unstall.runfile import layout
from unstall.runfile.folder import write_trial
from unstall.runfile.reader import read_run

# Without --timeout, a silent trial is ended after the first time, or after the second if it computes or reads.
_IDLE_TIMEOUT_SECONDS = 30
_BUSY_TIMEOUT_SECONDS = 600  # loading a dataset or filling a shuffle buffer may take long
_BUSY_CORES = 0.1  # more than the recorder's own threads use
_BUSY_BYTES_PER_SECOND = 100_000
_POLL_SECONDS = 0.25
_EXIT_SECONDS = 5  # how long a process may take to exit once its trial is written
_CLEANUP_POLLS, _CLEANUP_POLL_SECONDS = 50, 0.01
_STILL_IMPORTING = -1  # the heartbeat before the first factory runs; a short --timeout is not meant for imports


class Activity(NamedTuple):
    """The work that a trial's processes have done so far."""

    cpu_seconds: float
    read_bytes: int


class Hang(NamedTuple):
    """How long a loader has yielded nothing, and after how many batches."""

    seconds: float
    batches: int


class HangDetector:
    """Decides from a trial's heartbeat and activity whether it hangs. All times are passed in."""

    def __init__(self, job: TrialJob, read_activity: Callable[[], Activity], now: float) -> None:
        self._timeout, self._step_seconds = job.timeout, job.trial.limits.step_time
        self._read_activity = read_activity
        self._heartbeat = _STILL_IMPORTING
        self._silent_since = self._activity_read_at = now
        self._activity: Activity | None = None

    def check(self, heartbeat: int, now: float) -> Hang | None:
        """Take note of the current heartbeat, and return the hang if the trial should be ended."""
        if heartbeat > self._heartbeat:
            self._heartbeat, self._activity = heartbeat, None
            # The step that `tune` simulates after each batch is not the loader's time.
            self._silent_since = self._activity_read_at = now + self._step_seconds if heartbeat > 0 else now
            return None
        timeout = None if heartbeat == _STILL_IMPORTING else self._timeout
        seconds = now - self._silent_since
        if seconds > (timeout or _BUSY_TIMEOUT_SECONDS) or (timeout is None and self._is_idle(now)):
            return Hang(seconds, max(heartbeat, 0))
        return None

    def _is_idle(self, now: float) -> bool:
        """Return whether the trial has neither computed nor read during the second half of the idle timeout."""
        seconds = now - self._activity_read_at
        if seconds <= _IDLE_TIMEOUT_SECONDS / 2:
            return False
        earlier, self._activity, self._activity_read_at = self._activity, self._read_activity(), now
        return (
            earlier is not None
            and self._activity.cpu_seconds - earlier.cpu_seconds < _BUSY_CORES * seconds
            and self._activity.read_bytes - earlier.read_bytes < _BUSY_BYTES_PER_SECOND * seconds
        )


def is_picklable(job: TrialJob) -> bool:
    """Return whether the job's functions and arguments can be sent to another process."""
    try:
        with open(os.devnull, "wb") as nowhere:
            cloudpickle.dump(job, nowhere)
    except Exception:  # noqa: BLE001 - pickling runs the code of the user's objects
        return False
    return True


def run_in_fresh_process(job: TrialJob, folder: Path, show_batches: Callable[[int], None]) -> None:
    """Run the job in a new process. Afterwards the folder holds the trial, with an error if the process left none."""
    trial_file = folder / layout.TRIAL
    with contextlib.ExitStack() as cleanup:
        job_file, heartbeat_file, stacks_file = (cleanup.enter_context(tempfile.TemporaryFile()) for _ in range(3))
        pickle.dump(job.trial, job_file)  # by itself first, so that a job that cannot be loaded can still be reported
        cloudpickle.dump(job, job_file)
        job_file.seek(0)
        heartbeat = _STILL_IMPORTING.to_bytes(runner.HEARTBEAT_BYTES, sys.byteorder, signed=True)
        os.pwrite(heartbeat_file.fileno(), heartbeat, 0)
        lifeline, our_end = os.pipe()
        cleanup.callback(os.close, lifeline)
        cleanup.callback(os.close, our_end)
        descriptors = (job_file.fileno(), heartbeat_file.fileno(), stacks_file.fileno(), lifeline)
        process = subprocess.Popen(
            [sys.executable, "-m", runner.__name__, str(folder), *map(str, descriptors)],
            stdin=subprocess.DEVNULL,
            stdout=2,  # what the loader prints goes to stderr, since it is no part of the results
            pass_fds=descriptors,
            env={**python_environment(), **job.environment, session.ENVIRONMENT_TRIAL: "1"},
            start_new_session=True,
        )
        try:
            if hang := _wait_for_trial(process, job, heartbeat_file.fileno(), trial_file, show_batches):
                failures.request_stack_dumps(_list_forks(process.pid), stacks_file.fileno())
        finally:
            _end_process_group(process)
        if not trial_file.exists():
            stacks = failures.read_stack_dumps(stacks_file.fileno())
            if hang:
                error = failures.describe_hang(hang.seconds, hang.batches, stacks)
            else:
                error = failures.describe_death(process.returncode, _recorded_peak_bytes(folder), stacks)
            write_trial(folder, replace(job.trial, error=error))


def _wait_for_trial(
    process: subprocess.Popen[bytes], job: TrialJob, heartbeat_file: int, trial_file: Path, show: Callable[[int], None]
) -> Hang | None:
    """Wait until the process ends, has written its trial, or hangs."""
    detector = HangDetector(job, lambda: _read_activity(process.pid), time.monotonic())
    while not _ends_within(process, _POLL_SECONDS):
        heartbeat = int.from_bytes(os.pread(heartbeat_file, runner.HEARTBEAT_BYTES, 0), sys.byteorder, signed=True)
        show(max(heartbeat, 0))
        if trial_file.exists():
            _ends_within(process, _EXIT_SECONDS)
            break
        if hang := detector.check(heartbeat, time.monotonic()):
            return hang
    return None


def _ends_within(process: subprocess.Popen[bytes], seconds: float) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    return process.returncode is not None


def _end_process_group(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()
    with contextlib.suppress(ProcessLookupError, PermissionError):
        # multiprocessing's resource tracker ignores SIGTERM, and so gets a moment to free the others' shared memory.
        os.killpg(process.pid, signal.SIGTERM)
        for _ in range(_CLEANUP_POLLS):
            time.sleep(_CLEANUP_POLL_SECONDS)
            os.killpg(process.pid, 0)
        os.killpg(process.pid, signal.SIGKILL)


def _list_process_group(pid: int) -> list[psutil.Process]:
    """List the trial's workers and then the trial itself. The monitor has left the group, and so is not among them."""
    members = []
    with contextlib.suppress(psutil.Error):
        leader = psutil.Process(pid)
        for process in [*leader.children(recursive=True), leader]:
            with contextlib.suppress(OSError):
                if os.getpgid(process.pid) == pid:
                    members.append(process)
    return members


def _list_forks(pid: int) -> list[psutil.Process]:
    """List the processes that can dump their stacks: the trial's forks, and then the trial itself."""
    members, forks = _list_process_group(pid), []
    for process in members:
        with contextlib.suppress(psutil.Error):
            if process.cmdline() == members[-1].cmdline():
                forks.append(process)
    return forks


def _read_activity(pid: int) -> Activity:
    cpu_seconds, read_bytes = 0.0, 0
    for process in _list_process_group(pid):
        with contextlib.suppress(psutil.Error, AttributeError):  # macOS has no io_counters
            times = process.cpu_times()
            cpu_seconds += times.user + times.system + times.children_user + times.children_system
            read_bytes += process.io_counters().read_chars
    return Activity(cpu_seconds, read_bytes)


def _recorded_peak_bytes(folder: Path) -> int | None:
    streams = read_run(folder).streams
    return max((int(stream.usage["peak"].max()) for stream in streams if len(stream.usage)), default=None)
