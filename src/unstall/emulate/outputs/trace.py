"""A rank's trace in DFTracer's format: one Chrome trace event on each line, appended by all the rank's processes."""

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

from unstall.emulate.outputs import files
from unstall.emulate.outputs.metrics import Block, Epoch

_LINES_PER_WRITE = 1024
_event_ids = itertools.count(1)  # DFTracer's ids are unique within a process.


def is_enabled() -> bool:
    """Return whether the user asked for a trace, with the variable that DLIO reads."""
    return os.environ.get("DFTRACER_ENABLE") == "1"


class SampleTrace:
    """Collects the spans of single samples. Threads may share it, and a pickled or forked copy starts empty."""

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        # Each process has its own queue, so a forked worker does not write its parent's lines again. Queues need
        # no lock, which would not survive a fork.
        self._lines_by_pid: dict[int, collections.deque[str]] = {}

    def __reduce__(self) -> tuple[type[SampleTrace], tuple[Path]]:
        return SampleTrace, (self._path,)

    def add(
        self, name: Literal["item", "preprocess"], start: float, seconds: float, epoch: int, sample: int, size: int
    ) -> None:
        """Add a span that began at `start`, in seconds since 1970. It may wait in memory until `flush`."""
        lines = self._lines_by_pid.setdefault(os.getpid(), collections.deque())
        arguments = f',"epoch":{epoch},"image_idx":{sample},"image_size":{size}'
        lines.append(_format_span("data", name, start, seconds, arguments))
        if len(lines) >= _LINES_PER_WRITE:
            self.flush()

    def flush(self) -> None:
        """Write the spans that this process has added."""
        queue, lines = self._lines_by_pid.get(os.getpid(), collections.deque()), []
        with contextlib.suppress(IndexError):  # Another thread may be flushing too.
            for _ in range(len(queue)):
                lines.append(queue.popleft())
        if lines:
            _append_lines(self._path, lines)


def write_loop_spans(path: Path, epochs: Sequence[Epoch]) -> None:
    """Append the record that names the host, and the spans of the training loop."""
    hostname, host_hash = _hostname_and_hash()
    host_record = {"name": "HH", "cat": "dftracer", "pid": os.getpid(), "tid": threading.get_native_id(), "ph": "M"}
    host_record["args"] = {"hhash": host_hash, "name": hostname, "value": host_hash}
    _append_lines(path, [json.dumps(host_record, separators=(",", ":")) + "\n"])
    _append_lines(path, itertools.chain.from_iterable(map(_epoch_spans, epochs)))
    _append_lines(path, [_format_span("ai_root", "ai_root", epochs[0].start, epochs[-1].end - epochs[0].start, "")])


def _epoch_spans(epoch: Epoch) -> Iterator[str]:
    arguments = f',"epoch":{epoch.number}'
    for block in epoch.blocks:
        yield from _step_spans(block, arguments)
    last_steps = {number: block.first_step + len(block.proc) for number, block in enumerate(epoch.blocks, 1)}
    for name, transfers in (("capture", epoch.saves), ("restart", epoch.loads)):
        for transfer in transfers:
            step = last_steps.get(transfer.number, transfer.number)
            yield _format_span("checkpoint", name, transfer.start, transfer.seconds, f'{arguments},"step":{step}')
    if epoch.blocks:
        yield _format_span("pipeline", "train", epoch.start, epoch.seconds, arguments)
        if epoch.evaluation:
            yield from _step_spans(epoch.evaluation, arguments)
            yield _format_span("pipeline", "evaluate", epoch.evaluation.start, epoch.evaluation.seconds, arguments)
        yield _format_span("pipeline", "epoch.block", epoch.start, epoch.end - epoch.start, arguments)


def _step_spans(block: Block, epoch_arguments: str) -> Iterator[str]:
    times = zip(block.step_offsets, block.load, block.compute, block.proc, strict=True)
    for step, (offset, load, compute, proc) in enumerate(times, block.first_step + 1):
        start, arguments = block.start + offset, f'{epoch_arguments},"step":{step}'
        yield _format_span("dataloader", "fetch.iter", start, load, arguments)
        yield _format_span("dataloader", "fetch.block", start + load, proc - load, arguments)
        yield _format_span("compute", "compute", start + proc - compute, compute, arguments)


def _format_span(category: str, name: str, start: float, seconds: float, arguments: str) -> str:
    """Return the line of one of this thread's spans. A JSON encoder would take longer than reading a sample does."""
    _, host_hash = _hostname_and_hash()
    return (
        f'{{"id":{next(_event_ids)},"name":"{name}","cat":"{category}","ts":{round(start * 1e6)},'
        f'"dur":{round(seconds * 1e6)},"pid":{os.getpid()},"tid":{threading.get_native_id()},"ph":"X",'
        f'"args":{{"hhash":"{host_hash}"{arguments}}}}}\n'
    )


@functools.cache
def _hostname_and_hash() -> tuple[str, str]:
    name = socket.gethostname()
    return name, f"{zlib.crc32(os.fsencode(name)):016x}"


def _append_lines(path: Path, lines: Iterable[str]) -> None:
    remaining = iter(lines)
    try:
        with path.open("ab") as file:
            # Each write ends with a whole line, so that the writes of other processes fall between lines.
            while text := "".join(itertools.islice(remaining, _LINES_PER_WRITE)):
                file.write(text.encode())
                file.flush()
    except OSError as error:
        raise files.write_error(path, error) from error
