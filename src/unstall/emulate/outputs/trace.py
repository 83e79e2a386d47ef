"""A rank's spans in DFTracer's format: one Chrome trace event a line, appended by all of the rank's processes."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import json
import os
import socket
import threading
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal

from unstall.emulate.outputs import json_file, names
from unstall.runfile.emulation import Block, Epoch

_LINES_PER_WRITE = 1024
_ids = itertools.count(1)  # DFTracer's are unique within a process


def is_enabled() -> bool:
    """Whether the user asked for a trace, in the way that DLIO is asked."""
    return os.environ.get("DFTRACER_ENABLE") == "1"


class ItemTrace:
    """The spans of single samples. Threads may share one; a pickled or forked copy starts empty."""

    def __init__(self, folder: Path, rank: int, ranks: int) -> None:
        self._place = folder.absolute(), rank, ranks
        # By process, so that a forked worker does not write its parent's lines again. A lock would not survive a fork.
        self._pending: dict[int, collections.deque[str]] = {}

    def __reduce__(self) -> tuple[type[ItemTrace], tuple[Path, int, int]]:
        return ItemTrace, self._place

    def add(
        self, name: Literal["item", "preprocess"], start: float, seconds: float, epoch: int, sample: int, size: int
    ) -> None:
        """`start` is in seconds since 1970. The span may wait in memory until `flush`."""
        pid = os.getpid()
        pending = self._pending.setdefault(pid, collections.deque())
        arguments = f',"epoch":{epoch},"image_idx":{sample},"image_size":{size}'
        pending.append(_span(_origin(pid, threading.get_native_id()), "data", name, start, seconds, arguments))
        if len(pending) >= _LINES_PER_WRITE:
            self.flush()

    def flush(self) -> None:
        """Write what this process has added."""
        pending, lines = self._pending.get(os.getpid(), collections.deque()), []
        with contextlib.suppress(IndexError):  # another thread is flushing too
            for _ in range(len(pending)):
                lines.append(pending.popleft())
        if lines:
            _append(*self._place, lines)


def write_epochs(folder: Path, rank: int, ranks: int, epochs: Sequence[Epoch]) -> None:
    """Add the spans of the training loop, and the record that names the host."""
    _append(folder, rank, ranks, _run(epochs, os.getpid(), threading.get_native_id()))


def _run(epochs: Sequence[Epoch], pid: int, tid: int) -> Iterator[str]:
    name, key = _host()
    host = {"name": "HH", "cat": "dftracer", "pid": pid, "tid": tid, "ph": "M"}
    yield json.dumps({**host, "args": {"hhash": key, "name": name, "value": key}}, separators=(",", ":")) + "\n"
    origin = _origin(pid, tid)
    for epoch in epochs:
        yield from _epoch(origin, epoch)
    yield _span(origin, "ai_root", "ai_root", epochs[0].start, epochs[-1].end - epochs[0].start, "")


def _epoch(origin: str, epoch: Epoch) -> Iterator[str]:
    which = f',"epoch":{epoch.number}'
    for block in epoch.blocks:
        yield from _steps(origin, block, which)
    last_steps = {number: block.first_step + len(block.proc) for number, block in enumerate(epoch.blocks, 1)}
    for name, transfers in (("capture", epoch.saves), ("restart", epoch.loads)):
        for one in transfers:
            arguments = f'{which},"step":{last_steps.get(one.number, one.number)}'
            yield _span(origin, "checkpoint", name, one.start, one.seconds, arguments)
    if epoch.blocks:
        yield _span(origin, "pipeline", "train", epoch.start, epoch.seconds, which)
        if epoch.evaluation:
            yield from _steps(origin, epoch.evaluation, which)
            yield _span(origin, "pipeline", "evaluate", epoch.evaluation.start, epoch.evaluation.seconds, which)
        yield _span(origin, "pipeline", "epoch.block", epoch.start, epoch.end - epoch.start, which)


def _steps(origin: str, block: Block, epoch: str) -> Iterator[str]:
    times = zip(block.began, block.load, block.compute, block.proc, strict=True)
    for step, (began, load, compute, proc) in enumerate(times, block.first_step + 1):
        start, arguments = block.start + began, f'{epoch},"step":{step}'
        yield _span(origin, "dataloader", "fetch.iter", start, load, arguments)
        yield _span(origin, "dataloader", "fetch.block", start + load, proc - load, arguments)
        yield _span(origin, "compute", "compute", start + proc - compute, compute, arguments)


def _span(origin: str, category: str, name: str, start: float, seconds: float, arguments: str) -> str:
    return (
        f'{{"id":{next(_ids)},"name":"{name}","cat":"{category}","ts":{round(start * 1e6)},'
        f'"dur":{round(seconds * 1e6)},{origin}{arguments}}}}}\n'
    )


def _origin(pid: int, tid: int) -> str:
    return f'"pid":{pid},"tid":{tid},"ph":"X","args":{{"hhash":"{_host()[1]}"'


@functools.cache
def _host() -> tuple[str, str]:
    name = socket.gethostname()
    return name, f"{zlib.crc32(os.fsencode(name)):016x}"


def _append(folder: Path, rank: int, ranks: int, lines: Iterable[str]) -> None:
    path, rest = folder / names.trace(rank, ranks), iter(lines)
    try:
        with path.open("ab") as file:
            # Each write ends at the end of a line, so that those of other processes fall between lines.
            while piece := "".join(itertools.islice(rest, _LINES_PER_WRITE)):
                file.write(piece.encode())
                file.flush()
    except OSError as error:
        raise json_file.cannot_write(path, error) from error
