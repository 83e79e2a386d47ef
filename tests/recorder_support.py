"""Record without the launcher, in this process on a fake clock or in a fresh one, and read the raw stream."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from support import write

from unstall.capture import session
from unstall.runfile.codes import CallKind
from unstall.runfile.stream_reader import StreamReader

MS = 1_000_000


class FakeClock:
    """Stands in for the wall clock and for a thread's CPU and run-queue clocks. It moves only when it is told to."""

    def __init__(self):
        self.now = self.started = 10**15
        self.cpu = self.queued = 0

    def work(self, milliseconds):
        self.now += round(milliseconds * MS)
        self.cpu += round(milliseconds * MS)

    def sleep(self, milliseconds):
        self.now += round(milliseconds * MS)

    def wait_for_core(self, milliseconds):
        self.now += round(milliseconds * MS)
        self.queued += round(milliseconds * MS)

    def install(self, monkeypatch):
        """Replace the clocks in every loaded module of `capture`."""
        for name, module in list(sys.modules.items()):
            if name.startswith("unstall.capture."):
                for function, fake in (("monotonic_ns", lambda: self.now), ("thread_time_ns", lambda: self.cpu)):
                    if function in vars(module):
                        monkeypatch.setattr(module, function, fake)


def read_streams(folder, kind="consumer"):
    return [StreamReader(path).read() for path in sorted(Path(folder).glob(f"{kind}-*"))]


def calls_of_kind(stream, kind=CallKind.BATCH):
    return stream.calls[stream.calls["kind"] == kind]


def durations_ms(stream, kind=CallKind.BATCH):
    rows = calls_of_kind(stream, kind)
    return ((rows["end"] - rows["start"]) / MS).tolist()


def total_ms(stream, kind):
    """Return the sum of one kind of row in the `weights` table."""
    return int(stream.weights["nanoseconds"][stream.weights["kind"] == kind].sum()) / MS


def innermost_functions(stream, kind):
    """Return the innermost function of the stack of each such row in the `weights` table."""
    stacks = (stream.stacks[stack] for stack in stream.weights["stack"][stream.weights["kind"] == kind].tolist())
    return [frames[-1].function.rpartition(".")[2] for frames in stacks if frames]


@dataclass
class RecordedProgram:
    folder: Path
    stdout: str
    stderr: str

    @property
    def stream(self):
        (stream,) = read_streams(self.folder)
        return stream

    @property
    def batches(self):
        return len(calls_of_kind(self.stream))


def record_program(folder, source, *arguments, sources=(), status=0, warnings=0, env=None):
    """Run `source` as train.py in a process that joins a run as it starts, as it would under `unstall run`.

    A recording that has failed leaves the program alone too, so the number of unstall's warnings is checked.
    """
    write(folder / "train.py", source)
    (run := folder / "run").mkdir()
    joining = {"PYTHONPATH": os.path.dirname(session.BOOT_FILE), session.ENVIRONMENT_FOLDER: str(run)}
    if sources:
        joining[session.ENVIRONMENT_SOURCES] = "\n".join(sources)
    command = [sys.executable, *(arguments or ["train.py"])]
    done = subprocess.run(command, cwd=folder, env=os.environ | joining | (env or {}), capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("unstall: warning")) == (status, warnings), done.stderr
    return RecordedProgram(run, done.stdout, done.stderr)
