"""Record inside a loader's worker processes, however they are started. The adapters say which processes those are."""

from __future__ import annotations

import contextlib
import os
import runpy
import threading
from collections.abc import Callable, Iterator
from importlib import import_module
from multiprocessing import reduction
from multiprocessing.process import BaseProcess
from time import monotonic_ns
from typing import Any

from unstall.capture import attach, concealing, functions, hooks, session
from unstall.capture.recorder import Recorder, close_current
from unstall.capture.sampler import kernel, threads
from unstall.capture.sampler.account import Account
from unstall.capture.sampler.pace import Pace
from unstall.capture.sampler.stacks import root
from unstall.capture.sampler.watcher import current_frames
from unstall.capture.snapshots.inspector import Inspector
from unstall.runfile import layout
from unstall.runfile.codes import UNKNOWN

Plan = Callable[[Any], "tuple[Account, dict[str, Any]] | None"]
"""For a process that is a worker: its loader's account, and what the worker needs to know.

That is `adapter`, the module whose `Worker` serves there, `worker` and `workers`, its number and their count, and
`path`, that of the node which it feeds. The rest is the adapter's own.
"""

# Timing a batch's hand-off costs about 20 microseconds, so it is done for every batch only if they are this far apart.
_TIMED_EVERY_NS = 2_000_000
_LOOPS = ("_worker_loop", "_put_dataset_elements_in_buffer", "_apply_udf")  # torch's, Grain's and torchdata's
_HOMES = ("torch", "grain.", "unstall.emulate.")


class _Assignment:
    """Travels to the worker on its Process object. Unpickling it loads unstall there, whatever the environment."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self.fields = fields
        self.launch = {"source": fields["source"], "start": monotonic_ns()}

    def __reduce__(self) -> Any:
        return runpy.run_path, (session.BOOT_FILE, {"WORKER": self.fields})


class _Starting(threading.local):
    plan: Plan | None = None


_starting = _Starting()
_spawned_with: dict[str, Any] | None = None
_worker: Worker | None = None


@contextlib.contextmanager
def planned(plan: Plan) -> Iterator[None]:
    """The processes that this thread starts within the block may be workers."""
    outer, _starting.plan = _starting.plan, plan
    try:
        yield
    finally:
        _starting.plan = outer


def this_worker() -> Worker | None:
    """The one that this process is."""
    return _worker if _worker is not None and _worker.pid == os.getpid() else None


def hook_processes() -> None:
    """Hook the start of processes."""
    hooks.hook(BaseProcess.start, _assigning_start)
    hooks.hook(BaseProcess.run, _recording_run)
    hooks.hook(reduction.dump, _measuring_dump)


def _assigning_start(start: Callable[[Any], None], process: Any) -> None:
    launch = _assign(process) if _is_worker(process) else None
    start(process)
    if launch is not None:
        _write_launch(launch)


def _measuring_dump(dump: Callable[..., None], process: Any, file: Any, /, *args: Any, **kwargs: Any) -> None:
    began = monotonic_ns()
    dump(process, file, *args, **kwargs)
    if issubclass(type(process), BaseProcess) and isinstance(assigned := vars(process).get("_unstall"), _Assignment):
        assigned.launch.update(pickled_bytes=file.tell(), pickling=monotonic_ns() - began)


def _recording_run(run: Callable[[Any], None], process: Any) -> None:
    if not _is_worker(process):
        # Under spawn, the main script was run again in a namespace that no import hook saw.
        functions.search(getattr(process._target, "__globals__", {}))
        run(process)
    elif (worker := _begin_worker(process)) is None:
        run(process)
    else:
        worker.run(run, process)


def prepare_spawned(fields: dict[str, Any]) -> None:
    """Take the assignment in a fresh interpreter."""
    global _spawned_with
    _spawned_with = fields
    attach.join(fields["folder"], fields["lease"])


def _is_worker(process: Any) -> bool:
    target = getattr(process, "_target", None)
    return getattr(target, "__name__", "") in _LOOPS and str(target.__module__).startswith(_HOMES)


@session.guarded
def _assign(process: Any) -> dict[str, int] | None:
    # Without a plan, the iterator was made in some other way, and cannot be told about its workers.
    if (recorder := session.recorder()) is None or _starting.plan is None or not (found := _starting.plan(process)):
        return None
    account, fields = found
    account.has_workers = True
    process._unstall = assignment = _Assignment(
        {
            "folder": recorder.session.folder,
            "lease": recorder.session.lease,
            "consumer": recorder.writer.name,
            "source": account.source,
            "epoch": account.epoch,
            "age": (monotonic_ns() - recorder.started) / 1e9,
            **fields,
        }
    )
    return assignment.launch


@session.guarded
def _write_launch(launch: dict[str, int]) -> None:
    if (recorder := session.recorder()) is not None:
        recorder.writer.event("launch", end=monotonic_ns(), **launch)


@session.guarded
def _begin_worker(process: Any) -> Worker | None:
    global _worker
    _worker = _starting.plan = None
    assignment = getattr(process, "_unstall", None)
    forked = isinstance(assignment, _Assignment)
    fields = assignment.fields if isinstance(assignment, _Assignment) else _spawned_with
    if (current := session.current) is None:
        return None
    current.in_worker = True
    if assignment is None or fields is None:
        return None
    place = {name: fields[name] for name in ("consumer", "source", "worker")}
    current.recorder = Recorder(current, "worker", Pace(fields["age"], fields["workers"]), **place)
    kind: type[Worker] = import_module(fields["adapter"]).Worker
    _worker = kind(current.recorder, fields, process, forked=forked)
    concealing.conceal_modules()
    return _worker


class Worker:
    """The recording side of one worker process."""

    def __init__(self, recorder: Recorder, fields: dict[str, Any], process: Any, *, forked: bool) -> None:
        self.pid = os.getpid()
        self.recorder = recorder
        self.account = Account(fields["source"])
        self.account.anchor = self.consumer = recorder.forest.tree(None, fields["source"], tuple(fields["path"])).root
        """The node in the trainer that this process feeds."""
        self.apart = {"processes": fields["workers"]}
        """For the description of that node's input."""
        self.shows_batches = self.is_starting = True
        self.epoch = fields["epoch"] - 1
        self.made = self._epoch_began = self._quick_until = 0
        self._inspector = Inspector(recorder.writer, self.account, fields["age"], forked=forked)
        self._lane = recorder.lanes.local.lane
        self._started: int | None = None
        self._sender_cpu: dict[int | None, int] = {}
        self._leased = recorder.session.has_lease() and session.ENVIRONMENT_FOLDER not in os.environ
        recorder.before_flush = self._before_flush

    @property
    def is_producing(self) -> bool:
        """Whether it is in the middle of a batch."""
        return self._lane.account is not None and not self.is_starting

    @root
    def run(self, run: Callable[[Any], None], process: Any) -> None:
        """Run the worker's loop. Until `begin_epoch`, its start-up counts as producing the first batch."""
        if self.is_starting:
            self._started = monotonic_ns()
            self._lane.account = self.account
            self._lane.begin(self.account)
        try:
            run(process)
        finally:
            self._lane.account = None
            close_current()

    def begin_epoch(self) -> None:
        """Call this when the pipeline is ready to be read."""
        if (started := self._started) is not None:
            self._started = self._lane.account = None
            self._lane.end(self.account, started, monotonic_ns())
        self.is_starting, self._epoch_began = False, self.made
        self.epoch += 1
        self._inspector.begin_epoch(self.epoch)

    @root
    def produce(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Make one batch."""
        lane, account = self._lane, self.account
        done = 0
        start = monotonic_ns()
        try:
            lane.account = account
            if start >= lane.due and not self.recorder.closed:
                lane.begin(account)
            batch = function(*arguments)
            done = monotonic_ns()
            return batch
        finally:
            lane.account = None
            end = done or monotonic_ns()
            probed = end >= lane.due
            self.hand_off(start, done, probed or end >= self._quick_until)
            self._quick_until = end + _TIMED_EVERY_NS
            if self.recorder.lanes.in_trial and not self.recorder.closed:
                self.recorder.lanes.gauge_speed()
            if probed and not self.recorder.closed:
                lane.end(account, start, end)
                if done:
                    self.look(batch)
            else:
                account.unmetered += end - start
            self.made += 1

    def hand_off(self, start: int, done: int, notable: bool) -> None:
        """Write a batch's row; an adapter may follow it further. `done` is 0 if the call raised."""
        if done and notable and not self.recorder.closed:
            self.recorder.writer.add(layout.WORK, UNKNOWN, UNKNOWN, start, done, done, done, done, UNKNOWN)

    def look(self, batch: object) -> None:
        """After a probed batch."""
        position = {"made": self.made, "place": self.made - self._epoch_began}
        self._inspector.after_batch(self._lane, batch if self.shows_batches else None, self.account.items, **position)

    def _before_flush(self) -> None:
        if self._leased and not self.recorder.session.has_lease():
            self.recorder.before_flush = None
            self.recorder.close()  # a persistent worker has outlived its `record()` block
            return
        native_ids = threads.native_ids()
        for thread, frame in current_frames().items():
            if threads.sends_batches(frame) and (cpu := kernel.cpu_ns(native_ids.get(thread))) is not None:
                self._sender_cpu[native_ids[thread]] = cpu
        self.account.hand_off = sum(self._sender_cpu.values())
        self.recorder.lanes.accounts[self.account.source] = self.account
