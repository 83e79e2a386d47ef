"""Hold the recent part of a run, and totals of the rest, in memory that does not grow with its length."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from unstall.analysis.batches import grouping
from unstall.live import dense
from unstall.live.moment import MEMORY_WINDOWS, STAGE_WINDOWS
from unstall.live.status import Totals
from unstall.runfile.codes import CallKind, TimeKind
from unstall.runfile.run import Stream

if TYPE_CHECKING:
    from unstall.runfile.run import RowArray

_TIMED = ("weights", "usage", "flow", "device", "gpu")
_MIN_CALLS, _MAX_ROWS = 24, 50_000
_MAX_SOURCES = 1024
_MAX_LOADERS = 4096
_MAX_STUCK = 64


class Recent:
    """Each stream's last few windows. `calls` gains a column `batches`; see `dense`."""

    def __init__(self, window: float) -> None:
        self.streams: dict[str, Stream] = {}
        self.newest: dict[str, int] = {}
        """The time of each stream's last row."""
        self.first_batch: dict[str, int] = {}
        """Its time on each host."""
        self.totals: dict[tuple[int, str], Totals] = {}
        """By rank and `series.tally_key`."""
        self._window = round(window * 1e9)
        self._cutoffs: dict[str, int] = {}

    def add(self, piece: Stream) -> None:
        """Take in what a stream has gained."""
        name, process = piece.name, piece.process
        times = [table["time"] for table in (piece.weights, piece.usage, piece.flow)] + [piece.calls["end"]]
        known = self.newest.get(name, process.started if not any(map(len, times)) else 0)
        self.newest[name] = max([known, *(int(column.max()) for column in times if len(column))])
        if process.kind == "consumer":
            piece = replace(piece, calls=dense.counted(piece.calls, may_merge=not len(piece.device)))
        stream = _joined(self.streams[name], piece) if name in self.streams else piece
        if len(piece.calls):
            self._count(stream, piece.calls)
            starts = stream.calls["start"]
            recent = int(stream.calls["end"].max()) - STAGE_WINDOWS * self._window
            self._cutoffs[name] = min(recent, int(starts[-_MIN_CALLS:].min()))
        self.streams[name] = _with_few_sources(_since(stream, self._cutoff(stream)))

    def retire(self, gone: set[str]) -> list[str]:
        """Forget the streams that no window reaches any more. `gone` names processes that ended without a word."""
        latest: dict[object, int] = {}
        for stream in self.streams.values():
            place = self._place(stream)
            latest[place] = max(latest.get(place, 0), stream.process.started)
        hosts = {self.streams[name].process.host: at for name, at in sorted(self._cutoffs.items(), key=lambda x: x[1])}
        retired = []
        for name, stream in list(self.streams.items()):
            process, is_over = stream.process, stream.end is not None or name in gone
            if process.kind == "consumer":
                is_old = is_over and self.newest[name] < hosts.get(process.host, 0)
            elif process.kind == "worker":
                # Workers that are ended by a signal write no end, but others take their place.
                is_over |= process.started < latest[self._place(stream)]
                cutoff = self._cutoff(stream) if process.consumer in self.streams else hosts.get(process.host, 0)
                is_old = (is_over or process.consumer not in self.streams) and self.newest[name] < cutoff
                if not is_old and len(stream.weights) and stream.weights["time"][0] < cutoff:
                    self.streams[name] = _since(stream, cutoff)
            if process.kind != "system" and is_old:
                retired.append(name)
        for name in retired:
            del self.streams[name], self.newest[name]
            self._cutoffs.pop(name, None)
        return retired

    def _place(self, stream: Stream) -> object:
        process = stream.process
        trainer = self.streams.get(process.consumer or "")
        source = trainer.sources.get(process.source or 0) if trainer else None
        return process.consumer, source and source.key, process.worker

    def _cutoff(self, stream: Stream) -> int:
        if stream.process.kind == "system":
            return self.newest[stream.name] - MEMORY_WINDOWS * self._window
        return self._cutoffs.get(stream.process.consumer or stream.name, 0)

    def _count(self, stream: Stream, calls: RowArray) -> None:
        calls = calls[calls["kind"] != CallKind.RELAYED]
        ids, index = np.unique(calls["source"], return_inverse=True)
        batches = calls["batches"]
        samples = np.where(batches > 0, np.where(calls["samples"] < 0, np.nan, calls["samples"]), 0)
        columns = (batches, samples, np.maximum(calls["end"] - calls["start"], 0) / 1e9)
        sums = (np.bincount(index, column).tolist() for column in columns)
        for id_, count, sample_count, wait in zip(ids.tolist(), *sums, strict=True):
            if (source := stream.sources.get(id_)) is not None:
                place = source.rank, grouping.tally_key(source.key)
                old = self.totals.pop(place, Totals())
                total = None if old.samples is None or math.isnan(sample_count) else old.samples + int(sample_count)
                waited = (old.wait_seconds or 0) + wait
                self.totals[place] = Totals(old.batches + int(count), total, waited)
        while len(self.totals) > _MAX_LOADERS:
            del self.totals[next(iter(self.totals))]
        if batches.any():
            self.first_batch.setdefault(stream.process.host, int(calls["end"][batches > 0].min()))


def _joined(old: Stream, new: Stream) -> Stream:
    for name in ("sources", "stacks", "operations", "cards"):
        getattr(old, name).update(getattr(new, name))
    tables: dict[str, Any] = {
        name: np.concatenate([getattr(old, name), rows], dtype=rows.dtype)
        for name in ("calls", *_TIMED)
        if len(rows := getattr(new, name))
    }
    return replace(
        old, links=old.links + new.links, snapshots=new.snapshots or old.snapshots, end=new.end or old.end, **tables
    )


def _since(stream: Stream, cutoff: int) -> Stream:
    """Only what a reading uses. Masks copy, so no piece is kept alive by a view of it."""
    timed = {name: getattr(stream, name) for name in _TIMED}
    tables = {name: rows[rows["time"] >= cutoff][-_MAX_ROWS:] for name, rows in timed.items() if len(rows)}
    tables["calls"] = stream.calls[stream.calls["end"] >= cutoff][-_MAX_ROWS:]
    tables.update(work=stream.work[:0].copy(), machine=stream.machine[:0].copy())
    weights = tables.get("weights", stream.weights)
    if len(stuck := np.flatnonzero(weights["kind"] == TimeKind.STUCK)) > _MAX_STUCK:
        tables["weights"] = np.delete(weights, stuck[:-_MAX_STUCK])
    return replace(stream, snapshots=stream.snapshots[-1:], launches=(), notes=(), **tables)


def _with_few_sources(stream: Stream) -> Stream:
    """A loader that is rebuilt all the time has ever more. Its first one stays, since its graph names that."""
    if len(stream.sources) <= _MAX_SOURCES:
        return stream
    firsts = {source.key: id_ for id_, source in reversed(stream.sources.items())}
    kept = {*sorted(firsts.values())[: _MAX_SOURCES // 4], *list(stream.sources)[-_MAX_SOURCES // 2 :]}
    sources = {id_: source for id_, source in stream.sources.items() if id_ in kept}
    return replace(stream, sources=sources, links=tuple(link for link in stream.links if link.outer in kept))
