"""Tracks of what happens now and then: epochs, worker launches, garbage collections and stuck threads."""

from __future__ import annotations

import numpy as np

from unstall.analysis.timeline.tracks import journeys
from unstall.analysis.timeline.tracks.loaders import Reading
from unstall.analysis.timeline.tracks.records import Slices
from unstall.runfile.codes import CallKind, TimeKind
from unstall.runfile.run import Stream


def epochs(reading: Reading) -> Slices:
    """From `iter()` to the end, or to the last call that was recorded."""
    calls = reading.part.calls
    firsts, _ = journeys.epoch_bounds(calls)
    batches = np.add.reduceat(calls["kind"] == CallKind.BATCH, firsts)
    details = {"epoch": np.arange(len(firsts)) + 1, "batches": batches}
    return Slices("epoch", calls["start"][firsts], np.maximum.reduceat(calls["end"], firsts), details)


def of_process(stream: Stream) -> dict[str, Slices]:
    """By the name of their track."""
    launches = np.array([(one.start, one.end, one.pickled_bytes) for one in stream.launches], np.int64).reshape(-1, 3)
    pauses = stream.weights[stream.weights["kind"] == TimeKind.COLLECTING]
    stuck = stream.weights[stream.weights["kind"] == TimeKind.STUCK]
    texts = {id_: _stack_text(stream, id_) for id_ in np.unique(stuck["stack"]).tolist()}
    stacks = np.array([texts[id_] for id_ in stuck["stack"].tolist()], object)
    return {
        "worker launches": Slices("launch", launches[:, 0], launches[:, 1], {"pickled_bytes": launches[:, 2]}),
        "garbage collector": Slices("garbage collection", pauses["time"] - pauses["nanoseconds"], pauses["time"]),
        "stuck threads": Slices("stuck", stuck["time"], stuck["time"], {"stack": stacks}, are_instants=True),
    }


def _stack_text(stream: Stream, id_: int) -> str:
    """On one line, since Perfetto shows a line break in a slice's details as its escape."""
    return " > ".join(f"{frame.function} ({frame.short_file}:{frame.line})" for frame in stream.stacks.get(id_, ()))
