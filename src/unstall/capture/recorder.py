"""One process's stream, and the background thread that samples for it and writes it out."""

from __future__ import annotations

import atexit
import itertools
import os
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from time import monotonic_ns
from typing import TYPE_CHECKING

from unstall.capture import exiting, session, versions
from unstall.capture.background import BackgroundThread
from unstall.capture.backlog import Backlog
from unstall.capture.graph.forest import Forest
from unstall.capture.sampler import stuck
from unstall.capture.sampler.collector import Collections
from unstall.capture.sampler.lanes import Lanes
from unstall.capture.sampler.pace import Pace
from unstall.capture.sampler.watcher import Watcher
from unstall.runfile import layout
from unstall.runfile.writer import StreamWriter

if TYPE_CHECKING:
    from unstall.capture.epochs import Epoch

# A kill loses the last period. The first ones are shorter, so that a short run leaves something too.
_FIRST_FLUSH_NS, _FLUSH_NS = 100_000_000, 700_000_000
_FULL_BYTES = 1 << 20
_CLOSE_TIMEOUT_SECONDS = 5


class Recorder:
    """Owns the stream's writer and the stage probes."""

    def __init__(self, owner: session.Session, kind: str, pace: Pace | None = None, **process: object) -> None:
        self.session = owner
        self.closed = False
        self.started = monotonic_ns()
        self.writer = StreamWriter(owner.folder, kind, **process)
        self.lanes = Lanes(self.writer, pace or Pace())
        self.forest = Forest(self.writer, self.note, self.lanes.pace.age, in_trial=self.lanes.in_trial)
        self.ids = itertools.count(1)
        self.epochs: Counter[object] = Counter()
        """How many have begun, by the key of their source."""
        self.live_epochs: weakref.WeakValueDictionary[int, Epoch] = weakref.WeakValueDictionary()
        self.before_flush: Callable[[], None] | None = None
        self.backlogs: set[Backlog] = set()
        self._notes: set[str] = set()
        self._quiet_flushes = 0
        self._flushing = threading.RLock()
        if not versions.is_known_interpreter() and not owner.in_worker:
            self.note(versions.note_on_unknown_interpreter())
        self.writer.flush()
        self.collections = Collections()
        _close_on_exit()
        self._period = _FIRST_FLUSH_NS
        self._flush_due = monotonic_ns() + self._period
        self._thread = BackgroundThread(self._sample_and_flush)
        self._watcher = Watcher(self.lanes, self._thread.sleep)
        self._thread.start()

    def note(self, text: str) -> None:
        """Tell the reader of the report something, once."""
        if text not in self._notes:
            self._notes.add(text)
            self.writer.event("note", text=text)

    def open_epoch(self) -> Epoch | None:
        """The latest that has given a batch and is not over."""
        epochs = (reference() for reference in reversed(self.live_epochs.valuerefs()))
        return next((epoch for epoch in epochs if epoch is not None and epoch.is_open), None)

    @session.guarded
    def flush_if_full(self) -> None:
        """Keep memory flat when batches come faster than the background thread's period allows for."""
        if self.writer.packed_bytes > _FULL_BYTES:
            self._flush_if_open()

    def close(self, error: str | None = None) -> None:
        """Write the end of the stream; `error` names what stopped the program."""
        if not self.closed and self._flushing.acquire(timeout=_CLOSE_TIMEOUT_SECONDS):
            try:
                if not self.session.in_worker:
                    self.writer.event("versions", **session.optional(versions.imported) or {})
                self.forest.write(last=True)
                self.writer.event("end", time=monotonic_ns(), error=error)
                self._flush()
            except OSError as failure:
                self.session.fail(failure)
            finally:
                self._stop()
                self._flushing.release()

    def abandon(self, reason: str | None) -> None:
        """Stop after a failure, and leave its reason in the run if the file can still take it."""
        if self.closed:
            return
        self._stop()
        if reason is not None and self._flushing.acquire(timeout=_CLOSE_TIMEOUT_SECONDS):
            self.note(f"Recording stopped early in process {os.getpid()}: {reason}.")
            try:
                self.writer.flush()
            except OSError:
                pass  # the warning on stderr is all that is left
            finally:
                self._flushing.release()

    def disown(self) -> None:
        """In a forked child, let go of what belongs to the parent."""
        self._stop(forked=True)

    def _stop(self, *, forked: bool = False) -> None:
        self.closed = True
        self._thread.close()
        self.collections.close()
        self.lanes.stop(forked=forked)

    def _sample_and_flush(self) -> None:
        if not self._watcher.sample_until(self._flush_due):
            return
        self._flush_if_open()
        self._quiet_flushes += 1
        # At the second flush without a finished call, then the fourth, the eighth and so on.
        if self._quiet_flushes > 2 and (self._quiet_flushes - 1).bit_count() == 1:
            stuck.write(self.lanes, monotonic_ns(), is_worker=self.session.in_worker)
            self._flush_if_open()
        self._period = min(self._period + _FIRST_FLUSH_NS, _FLUSH_NS)
        self._flush_due = monotonic_ns() + self._period

    def _flush_if_open(self) -> None:
        with self._flushing:
            try:
                if not self.closed:
                    self.forest.write(last=False)
                    self._flush()
            except OSError as failure:
                self.session.fail(failure)

    def _flush(self) -> None:
        if self.before_flush is not None:
            self.before_flush()
        for backlog in self.backlogs.copy():
            last_row = backlog.last_row
            backlog.drain()
            if last_row is not None:
                self.backlogs.discard(backlog)
                self.writer.add(layout.CALLS, *last_row)
        if self.lanes.write_totals():
            self._quiet_flushes = 0
        self.collections.write(self.writer)
        self.writer.flush()


@session.guarded
def close_current(error: str | None = None) -> None:
    """End this process's stream, if it has one."""
    if session.current is not None and session.current.recorder is not None:
        session.current.recorder.close(error)


def _at_exit() -> None:
    # The interpreter leaves an uncaught exception here. So does a prompt, or a test runner, that went on after it.
    uncaught = getattr(sys, "last_traceback", None)
    stopped = uncaught is not None and uncaught.tb_frame.f_back is None and not hasattr(sys, "ps1")
    close_current(type(sys.last_value).__name__ if stopped else None)


def _close_on_exit() -> None:
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)
    exiting.before_exit(close_current)
