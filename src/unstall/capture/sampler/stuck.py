"""Say where a process stands that has stopped finishing calls, for the alert that follows."""

from __future__ import annotations

import threading

from unstall.capture.sampler import threads
from unstall.capture.sampler.lanes import Lanes
from unstall.capture.sampler.watcher import current_frames
from unstall.runfile import layout
from unstall.runfile.codes import TimeKind

_MAX_HELPERS = 4


def write(lanes: Lanes, now: int, *, is_worker: bool) -> None:
    """The threads that are in a loader's call, or those that they wait for. Without any, a trainer's main thread."""
    frames = current_frames()
    frames.pop(threading.get_ident(), None)
    inside = {lane.thread: account.source for lane in lanes.all() if (account := lane.account) is not None}
    for thread, source in (inside or ({} if is_worker else {threading.main_thread().ident or 0: 0})).items():
        if (frame := frames.pop(thread, None)) is not None:
            helpers = threads.helpers(frame, frames, frozenset()) if source and threads.waits_for_threads(frame) else []
            for seen in helpers[:_MAX_HELPERS] or [thread]:
                stack = lanes.stacks.number(frames.get(seen, frame), seen)
                lanes.writer.add(layout.WEIGHTS, now, source, TimeKind.STUCK, stack.id, 0, 0)
