"""Turn a growing run into one status after another."""

from __future__ import annotations

import time
from pathlib import Path

import psutil

from unstall.analysis.system.attempts import split_attempts
from unstall.capture.launcher import liveness
from unstall.live import reading
from unstall.live.moment import Moment
from unstall.live.recent import Recent
from unstall.live.status import Status
from unstall.runfile.run import Run, Stream
from unstall.runfile.tail import RunTail
from unstall.runfile.writer import host_name

# A live run writes every few seconds. A process id alone proves nothing: it may be another container's.
_GONE_SECONDS, _SILENT_SECONDS = 5, 900
_PIECES_PER_RETIREMENT = 256


class Follower:
    """`window` is the seconds that rates cover. Raises UnstallError if the run cannot be read."""

    def __init__(self, folder: Path, window: float, memory_limit: int | None = None) -> None:
        self._tail = RunTail(folder)
        self._recent = Recent(window)
        self._window = window
        self._memory_limit = memory_limit or self._tail.manifest.memory_limit_bytes
        self._last: Status | None = None
        self._offsets: dict[str, int] = {}
        """For each host, its clock less ours. It errs on the early side, by the time that a row takes to get here."""
        self._heard: float | None = None
        self._started: dict[str, int] = {}

    def read(self, *, has_ended: bool = False, in_detail: bool = True) -> Status:
        """Read what is new. `has_ended` is for a caller that knows. Without `in_detail`, the stages stay."""
        recent = self._recent
        for count, piece in enumerate(self._tail.read(), 1):
            recent.add(piece)
            host, offset = piece.process.host, recent.newest[piece.name] - time.monotonic_ns()
            self._offsets[host] = max(self._offsets.get(host, offset), offset)
            self._started[host] = min(self._started.get(host, piece.process.started), piece.process.started)
            self._heard = time.monotonic() if self._last else None
            if piece.end is not None:
                self._tail.close(piece.name)
            if not count % _PIECES_PER_RETIREMENT:
                self._retire(set())
        gone = {name for name, stream in recent.streams.items() if _is_gone(stream)}
        self._retire(gone)
        is_running = not has_ended and self._is_running(gone)
        by_time = sorted(recent.newest.items(), key=lambda item: item[1])
        newest = {recent.streams[name].process.host: at for name, at in by_time}
        now = {host: time.monotonic_ns() + self._offsets[host] for host in newest} if is_running else newest
        streams = tuple(recent.streams.values())
        moment = Moment(
            run=Run(self._tail.manifest, streams, (), attached=True),
            window=self._window,
            now=now,
            started=self._started,
            first_batch=recent.first_batch,
            totals=recent.totals,
            gone=gone,
            memory_limit=self._memory_limit,
            is_running=is_running,
            in_detail=in_detail or not is_running,
        )
        self._last = reading.status(moment, self._last)
        return self._last

    def _retire(self, gone: set[str]) -> None:
        for name in self._recent.retire(gone):
            self._tail.close(name)

    def _is_running(self, gone: set[str]) -> bool:
        # The processes of a job's earlier attempts may have been killed, and so never end their streams.
        streams = split_attempts(Run(self._tail.manifest, tuple(self._recent.streams.values()), (), True))[-1].streams
        if not streams:
            return time.time() - (self._tail.modified or self._tail.folder.stat().st_mtime) < _SILENT_SECONDS
        systems = [stream for stream in streams if stream.process.kind == "system"]
        if all(stream.end is not None for stream in systems or streams):
            return liveness.recorder_of(self._tail.folder) is not None  # a restart that has yet to write
        silence = time.time() - self._tail.modified if self._heard is None else time.monotonic() - self._heard
        all_gone = all(stream.end is not None or stream.name in gone for stream in streams)
        return silence < (_GONE_SECONDS if all_gone else _SILENT_SECONDS)


def _is_gone(stream: Stream) -> bool:
    process = stream.process
    return stream.end is None and process.host == host_name() and not psutil.pid_exists(process.pid)
