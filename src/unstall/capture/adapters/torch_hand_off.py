"""Time a batch's way from a worker to the consumer, and send its number and item count along with it.

They travel as a trailer behind the pickled batch, where `pickle.loads` ignores them.
"""

from __future__ import annotations

import io
import struct
import threading
from collections import deque
from collections.abc import Callable
from multiprocessing import queues
from multiprocessing.reduction import ForkingPickler
from time import monotonic_ns
from types import SimpleNamespace
from typing import Any

from unstall.capture import session
from unstall.capture.recorder import Recorder
from unstall.model.codes import UNKNOWN
from unstall.runfile import layout

_MAGIC = b"\0unstall"
_TRAILER = struct.Struct("<ii8s")
_TICKET_MASK = 2**31 - 1
_MAX_ARRIVALS = 4096

Fetch = tuple[int, int, int, int]  # items, start, fetched, collated
Arrivals = dict[int, tuple[int, int]]  # by ticket: items, and microseconds spent receiving

_receiving = threading.local()


def time_sending(queue: Any, fetches: deque[Fetch], recorder: Recorder) -> None:
    """In a worker, write a row for each of `fetches` as the queue's feeder thread pickles its batch."""
    add_row, pack = recorder.writer.rows[layout.WORK].extend, layout.WORK.row.pack

    def dumps(message: Any, protocol: int | None = None) -> Any:
        if not (fetches and threading.get_ident() == queue._thread.ident and type(message[0]) is int):
            return ForkingPickler.dumps(message, protocol)
        fetch, ticket, buffer = fetches.popleft(), message[0] & _TICKET_MASK, io.BytesIO()
        start = monotonic_ns()
        ForkingPickler(buffer, protocol).dump(message)
        if fetch[3]:  # or else the fetch raised
            if not recorder.closed:
                add_row(pack(ticket, *fetch, start, monotonic_ns(), buffer.tell()))
            buffer.write(_TRAILER.pack(ticket, fetch[0], _MAGIC))
        return buffer.getbuffer()

    queues._ForkingPickler = SimpleNamespace(dumps=dumps, loads=ForkingPickler.loads)  # type: ignore[attr-defined]


def time_receiving(queue: Any) -> None:
    """In the consumer, collect what arrives on a loader's queue, on whichever thread reads it."""
    if hasattr(queue, "_unstall_arrivals"):
        return
    arrivals: Arrivals = {}
    receive = queue._recv_bytes

    def recv_bytes() -> Any:
        _receiving.began = (arrivals, monotonic_ns())
        return receive()

    queue._unstall_arrivals, queue._recv_bytes = arrivals, recv_bytes
    queues._ForkingPickler = SimpleNamespace(dumps=ForkingPickler.dumps, loads=_loads)  # type: ignore[attr-defined]


def _loads(data: bytes) -> Any:
    began = _receiving.__dict__.pop("began", None)
    message = ForkingPickler.loads(data)
    if began is not None and data.endswith(_MAGIC):
        arrivals, start = began
        if len(arrivals) > _MAX_ARRIVALS:  # nothing takes them once the recording has ended
            arrivals.clear()
        ticket, items, _ = _TRAILER.unpack_from(data, len(data) - _TRAILER.size)
        arrivals[ticket] = (items, min((monotonic_ns() - start) // 1000, _TICKET_MASK))
    return message


@session.guarded
def receiving(advance: Callable[[Any], Any], iterator: Any, recorder: Recorder) -> Callable[[Any], Any] | None:
    """`advance`, made to tell the lane about each batch that it returns; None if `iterator` has no timed workers."""
    arrivals: Arrivals | None = getattr(getattr(iterator, "_worker_result_queue", None), "_unstall_arrivals", None)
    if arrivals is None:
        return None
    arrivals.clear()  # what an unfinished epoch of persistent workers left
    in_order = getattr(iterator, "_in_order", True) and hasattr(iterator, "_rcvd_idx")
    local = recorder.lanes.local

    def advance_and_tell(iterator: Any) -> Any:
        batch = advance(iterator)
        ticket = (iterator._rcvd_idx - 1) & _TICKET_MASK if in_order else min([*arrivals][:1], default=UNKNOWN)
        lane = local.lane
        lane.ticket = ticket
        lane.items, lane.receive = arrivals.pop(ticket, (UNKNOWN, UNKNOWN))
        return batch

    return advance_and_tell
