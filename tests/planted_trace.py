"""Plant runs whose batches have known makers, in memory. Times are in milliseconds."""

import itertools
from dataclasses import replace

import numpy as np

from unstall.runfile import layout
from unstall.runfile.codes import OPERATIONS, UNKNOWN, CallKind
from unstall.runfile.events import BatchSource, ProcessInfo, StreamEnd
from unstall.runfile.run import IoLog, Manifest, Run, Stream

MS = 1_000_000
TABLES = dict(
    zip(("calls", "work", "weights", "usage", "machine", "flow", "device", "gpu"), layout.TABLES, strict=True)
)
FILE_CALL = [(name, "<i8") for name in ("start", "end", "file", "offset", "size", "thread", "operation")]
_numbers = itertools.count()


def table(name, rows):
    """From a list of rows, or for so many rows of zeros."""
    dtype = [(column, "<" + code) for column, code in TABLES[name].columns.items()]
    return np.zeros(rows, dtype) if isinstance(rows, int) else np.array(rows, dtype)


def stream(kind="consumer", pid=100, host="a", offset=0, of=None, worker=None, source=1, **fields):
    """`of` is a worker's trainer. A table may be a list of rows."""
    process = ProcessInfo(kind, host, pid, "3.11", 0, offset * MS)
    if of is not None:
        process = replace(of.process, kind="worker", pid=pid, consumer=of.name, source=source, worker=worker)
    empty = {
        "sources": {},
        "stacks": {},
        "operations": {},
        "cards": {},
        "versions": {},
        "setup": None,
        "end": StreamEnd(0),
    }
    empty |= dict.fromkeys(("links", "notes", "looks", "launches"), ())
    tables = {name: table(name, fields.pop(name, [])) for name in TABLES}
    return Stream(f"stream-{next(_numbers)}", process, **{**empty, **fields, **tables})


def loader(name="Images", id=1, **fields):
    return {id: BatchSource(id, **{"key": name, "name": name, "rank": 0, "role": "train", **fields})}


def call(start, end, kind=CallKind.BATCH, *, epoch=1, source=1, ticket=UNKNOWN, timed=True, samples=4, flags=0):
    receive, samples = 5 if timed and ticket != UNKNOWN else UNKNOWN, samples if kind == CallKind.BATCH else UNKNOWN
    return round(start * MS), round(end * MS), source, epoch, kind, flags, samples, ticket, receive


def made(start, end, ticket=UNKNOWN):
    """With a ticket, its last tenth is collating, and a hand-off of 0.25 ms follows."""
    times = (
        (start, end, end, end, end) if ticket == UNKNOWN else (start, end - (end - start) / 10, end, end, end + 0.25)
    )
    return ticket, 4, *(round(time * MS) for time in times), 100


def file_calls(pid, rows, host="a", paths=None, **fields):
    """A row is an operation, start, end, file, offset, size and thread."""
    rows = [(round(a * MS), round(b * MS), *rest, OPERATIONS.index(name) + 1) for name, a, b, *rest in rows]
    return IoLog(host, pid, np.array(rows, FILE_CALL), paths or {}, {}, **{"is_cut_short": False, **fields})


def run_of(*streams, io=()):
    manifest = Manifest("unstall-run", 1, "0", "", ("python", "train.py"), "3.11", "", None, 8, None, None, None, ())
    return Run(manifest, streams, (), attached=True, io=tuple(io))


def long_run(batches, stalls=(), workers=4):
    """Each batch takes 1 ms and a little, but one of the `stalls` waits 50 ms."""
    numbers = np.arange(batches)
    waits = np.random.default_rng(0).integers(100_000, 200_000, batches)
    waits[list(stalls)] = 50 * MS
    calls, work = table("calls", batches), table("work", batches)
    calls["end"] = np.cumsum(waits + MS) + MS
    calls["start"] = calls["end"] - waits
    calls["source"], calls["epoch"], calls["kind"], calls["samples"], calls["receive"] = 1, 1, CallKind.BATCH, 4, 5
    calls["ticket"] = work["ticket"] = numbers
    work["start"] = calls["start"] - MS
    for column, before in (("fetched", 90_000), ("collated", 60_000), ("sending", 50_000), ("sent", 10_000)):
        work[column] = calls["end"] - before
    trainer = stream(sources=loader(num_workers=workers), calls=calls)
    return run_of(trainer, *(stream(of=trainer, pid=200 + n, worker=n, work=work[n::workers]) for n in range(workers)))
