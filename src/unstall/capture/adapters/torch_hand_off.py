"""Time a batch's way from a worker to the consumer, and send its number and item count along with it.

They travel as a trailer behind the pickled batch, where `pickle.loads` ignores them. Of batches that come too
quickly to pay for this, only some are timed; one without a trailer has the loader's `batch_size` of items.
"""

from __future__ import annotations

import io
import struct
import threading
import weakref
from collections import deque
from collections.abc import Callable
from multiprocessing import queues
from multiprocessing.reduction import ForkingPickler
from time import monotonic_ns
from types import SimpleNamespace
from typing import Any

from unstall.capture import session
from unstall.capture.inspection.objects import members
from unstall.capture.recorder.process import ProcessRecorder
from unstall.capture.sampler.loader_state import LoaderState
from unstall.runfile import layout
from unstall.runfile.codes import UNKNOWN

_MAGIC = b"\0unstall"
_TRAILER = struct.Struct("<qii8s")  # inbox, ticket, items, magic
_TICKET_MASK = 2**31 - 1
_MAX_ARRIVALS = 4096

Fetch = tuple[int, int, int, int]  # items, start, fetched, collated


class _Inbox:
    """What has arrived on one loader's queue, on whichever thread reads it."""

    def __init__(self, usual_items: int | None) -> None:
        self.usual_items = usual_items
        self.arrivals: dict[int, tuple[int, int]] = {}  # by ticket: items, and microseconds spent receiving
        self.began = 0


_inboxes: weakref.WeakValueDictionary[int, _Inbox] = weakref.WeakValueDictionary()


def time_sending(queue: Any, inbox: int, fetches: deque[Fetch | None], recorder: ProcessRecorder) -> None:
    """In a worker, write a row for each of `fetches` as the queue's feeder thread pickles its batch."""
    rows, plain_dumps = recorder.writer.rows[layout.WORK], ForkingPickler.dumps

    def dumps(message: Any, protocol: int | None = None) -> Any:
        is_batch = fetches and threading.get_ident() == queue._thread.ident and type(message[0]) is int
        if not is_batch or (fetch := fetches.popleft()) is None:
            return plain_dumps(message, protocol)
        ticket, buffer = message[0] & _TICKET_MASK, io.BytesIO()
        start = monotonic_ns()
        ForkingPickler(buffer, protocol).dump(message)
        if not recorder.closed:
            rows.extend((ticket, *fetch, start, monotonic_ns(), buffer.tell()))
        buffer.write(_TRAILER.pack(inbox, ticket, fetch[0], _MAGIC))
        return buffer.getbuffer()

    queues._ForkingPickler = SimpleNamespace(dumps=dumps, loads=ForkingPickler.loads)  # type: ignore[attr-defined]


def time_receiving(queue: Any, usual_items: int | None) -> int:
    """In the consumer, collect what arrives on a loader's queue. Returns the number of its inbox."""
    if not hasattr(queue, "_unstall_inbox"):
        inbox, receive = _Inbox(usual_items), queue._recv_bytes

        def recv_bytes() -> Any:
            inbox.began = monotonic_ns()
            return receive()

        _inboxes[id(inbox)] = inbox
        queue._unstall_inbox, queue._recv_bytes = inbox, recv_bytes
        queues._ForkingPickler = SimpleNamespace(dumps=ForkingPickler.dumps, loads=_loads)  # type: ignore[attr-defined]
    return id(queue._unstall_inbox)


def _loads(data: bytes) -> Any:
    message = ForkingPickler.loads(data)
    if data[-len(_MAGIC) :] == _MAGIC:
        number, ticket, items, _ = _TRAILER.unpack_from(data, len(data) - _TRAILER.size)
        if (inbox := _inboxes.get(number)) is not None:
            if len(inbox.arrivals) > _MAX_ARRIVALS:  # nothing takes them once the recording has ended
                inbox.arrivals.clear()
            inbox.arrivals[ticket] = (items, min((monotonic_ns() - inbox.began) // 1000, _TICKET_MASK))
    return message


def usual_items(loader: Any) -> int | None:
    """The items in a batch without a trailer; None if each needs one, because its place in the order is not known."""
    settings = members(loader)
    if not settings.get("in_order", True):
        return None
    return settings["batch_size"] if type(settings.get("batch_size")) is int else UNKNOWN


@session.guarded
def receiving(advance: Callable[[Any], Any], iterator: Any, account: LoaderState) -> Callable[[Any], Any] | None:
    """`advance`, made to tell `account` about each batch that it returns; None if `iterator` has no timed workers."""
    queue = getattr(iterator, "_worker_result_queue", None)
    if queue is None or not hasattr(queue, "_unstall_inbox") or not hasattr(iterator, "_rcvd_idx"):
        return None
    arrivals, usual = queue._unstall_inbox.arrivals, queue._unstall_inbox.usual_items
    if iterator._persistent_workers:
        arrivals.clear()  # what an unfinished epoch left
    untimed = (UNKNOWN if usual is None else usual, UNKNOWN)

    def advance_and_tell(iterator: Any) -> Any:
        batch = advance(iterator)
        ticket = min([*arrivals][:1], default=UNKNOWN) if usual is None else (iterator._rcvd_idx - 1) & _TICKET_MASK
        account.ticket = ticket
        account.items, account.receive_us = arrivals.pop(ticket) if ticket in arrivals else untimed
        return batch

    return advance_and_tell
