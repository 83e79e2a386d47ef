"""Read one process's stream: whole, or piece by piece as it grows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO
from zlib import crc32

import msgspec
import numpy as np

from unstall.common.errors import RunFileError
from unstall.runfile import layout, masked
from unstall.runfile.codes import UNKNOWN, Call
from unstall.runfile.graph import Operation
from unstall.runfile.run import Card, End, Frame, Launch, Link, Process, Setup, Source, Stream, Task
from unstall.runfile.snapshots import Look

_DTYPES = {
    table.block: np.dtype([(name, "<" + code) for name, code in table.columns.items()]) for table in layout.TABLES
}


class _Frame(msgspec.Struct):
    id: int
    at: Frame


class _Stack(msgspec.Struct):
    id: int
    frames: list[int]


class _Note(msgspec.Struct):
    text: str


class _Event(msgspec.Struct):
    process: Process | None = None
    source: Source | None = None
    link: Link | None = None
    frame: _Frame | None = None
    stack: _Stack | None = None
    note: _Note | None = None
    look: Look | None = None
    launch: Launch | None = None
    operation: Operation | None = None
    card: Card | None = None
    setup: Setup | None = None
    task: Task | None = None
    versions: dict[str, str] | None = None
    end: End | None = None


_EVENTS = msgspec.json.Decoder(list[_Event])


def check_version(path: Path, version: object) -> None:
    """Raises RunFileError unless this unstall reads that format."""
    if not isinstance(version, int) or version < 1:
        raise RunFileError(f"{path} is damaged: it has no format version. Restore it from a copy.")
    if version > layout.FORMAT_VERSION:
        raise RunFileError(
            f"{path} uses run format version {version}, but this unstall reads up to version "
            f"{layout.FORMAT_VERSION}. Upgrade unstall to open it."
        )


def _as_calls(quick: bytes) -> bytes:
    values = np.frombuffer(quick, "<i8")
    calls = np.zeros(len(values) // 3, _DTYPES[layout.CALLS.block])
    calls["source"], calls["epoch"] = values[:2].astype(np.uint32)
    calls["start"], calls["end"], calls["samples"] = values[2:].reshape(-1, 3).T
    calls["kind"], calls["ticket"], calls["receive"] = Call.BATCH, UNKNOWN, UNKNOWN
    return calls.tobytes()


class StreamFile:
    """One file being read; it knows the place for error messages."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.torn = False
        self.offset = 0
        """How far it has been read."""
        self._process: Process | None = None
        self._frames: dict[int, Frame] = {}

    def read(self, until: float = math.inf) -> Stream | None:
        """What follows the last reading, up to the block that passes the byte `until`. None if that is no block."""
        if not self.path.is_file():
            raise RunFileError(f"{self.path} is not a plain file. Move it out of the run folder.")
        events: list[_Event] = []
        rows = {block: bytearray() for block in _DTYPES}
        self.torn = False
        with self.path.open("rb") as file:
            for kind, payload in self._blocks(file, until):
                if kind == layout.EVENTS_BLOCK:
                    events += self._decode(payload)
                elif kind in rows and len(payload) % _DTYPES[kind].itemsize == 0:
                    rows[kind] += payload
                elif kind == layout.QUICK_BLOCK and len(payload) % 24 == 16:
                    rows[layout.CALLS.block] += _as_calls(payload)
                else:
                    raise self._damaged("a block is of no known kind")
        if not events and not (self._process and any(rows.values())):
            self.torn |= self._process is None
            return None
        return masked.stream(self._assemble(events, rows))

    def _blocks(self, file: BinaryIO, until: float) -> Iterator[tuple[int, bytes]]:
        size = layout.FILE_HEADER.size
        start = file.read(size)
        if not layout.MAGIC.startswith(start[: len(layout.MAGIC)]):
            return self._stop(file, start, "it does not start as a stream does")
        if len(start) < size:
            return None
        check_version(self.path, layout.FILE_HEADER.unpack(start)[1])
        self.offset = file.seek(self.offset or size)
        fields = layout.BLOCK_HEADER.size
        while self.offset < until and (header := file.read(fields + layout.CHECKSUM.size)):
            if len(header) < fields + layout.CHECKSUM.size:
                self.torn = True
                return None
            if layout.CHECKSUM.pack(crc32(header[:fields])) != header[fields:]:
                return self._stop(file, header, "a block's header fails its checksum")
            kind, length, checksum = layout.BLOCK_HEADER.unpack_from(header)
            if length > layout.MAX_BLOCK_BYTES:
                raise self._damaged(f"a block is over {layout.MAX_BLOCK_BYTES >> 20} MiB")
            payload = file.read(length)
            if len(payload) < length:
                self.torn = True
                return None
            if crc32(payload) != checksum:
                raise self._damaged("a block fails its checksum")
            yield kind, payload
            self.offset += len(header) + length
        return None

    def _stop(self, file: BinaryIO, seen: bytes, problem: str) -> None:
        """A crash of the machine can leave zeros in place of the tail; anything else is damage."""
        while seen:
            if seen.strip(b"\0"):
                raise self._damaged(problem)
            seen = file.read(1 << 20)
        self.torn = True

    def _decode(self, payload: bytes) -> list[_Event]:
        try:
            return _EVENTS.decode(payload)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise self._damaged(f"an event is malformed ({error})") from error

    def _assemble(self, events: list[_Event], rows: dict[int, bytearray]) -> Stream:
        self._process, frames = self._process or events[0].process, self._frames
        if self._process is None:
            raise self._damaged("it does not name its process", layout.FILE_HEADER.size)
        frames.update((event.frame.id, masked.frame(event.frame.at)) for event in events if event.frame)
        try:
            stacks = {e.stack.id: tuple(frames[id_] for id_ in e.stack.frames) for e in events if e.stack}
        except KeyError:
            raise self._damaged("a stack names a frame that is not there", layout.FILE_HEADER.size) from None
        tables = (np.frombuffer(rows[table.block], _DTYPES[table.block]) for table in layout.TABLES)
        calls, work, weights, usage, machine, flow, device, gpu = tables
        return Stream(
            name=self.path.stem,
            process=self._process,
            sources={event.source.id: event.source for event in events if event.source},
            links=tuple(event.link for event in events if event.link),
            stacks=stacks,
            notes=tuple(event.note.text for event in events if event.note),
            looks=tuple(event.look for event in events if event.look),
            launches=tuple(event.launch for event in events if event.launch),
            operations={event.operation.id: event.operation for event in events if event.operation},
            cards={event.card.index: event.card for event in events if event.card},
            setup=next((event.setup for event in reversed(events) if event.setup), None),
            versions=next((event.versions for event in events if event.versions), {}),
            end=next((event.end for event in reversed(events) if event.end), None),
            calls=calls,
            work=work,
            weights=weights,
            usage=usage,
            machine=machine,
            flow=flow,
            device=device,
            gpu=gpu,
            task=next((event.task for event in events if event.task), None),
        )

    def _damaged(self, problem: str, at: int = 0) -> RunFileError:
        return RunFileError(
            f"{self.path} is damaged at byte {at or self.offset}: {problem}. "
            "Restore it from a copy, or move it out of the folder to read the rest of the run."
        )
