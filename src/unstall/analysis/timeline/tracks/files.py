"""Put a process's file calls on the tracks of its threads."""

from __future__ import annotations

import errno
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from unstall.analysis.timeline.tracks import lanes, thinning
from unstall.analysis.timeline.tracks.records import Slices, Track
from unstall.runfile.codes import OPERATIONS
from unstall.runfile.run import IoLog

if TYPE_CHECKING:
    from unstall.runfile.run import RowArray

_WAITING = ("wait", "iter()")


def add(tracks: list[Track], log: IoLog, most: int) -> None:
    """Add at most so many of the calls to `tracks`."""
    calls = log.calls[thinning.notable(log.calls["end"] - log.calls["start"], most)]
    calls = calls[np.argsort(calls["thread"], kind="stable")]
    threads, firsts = np.unique(calls["thread"], return_index=True)
    for thread, own in zip(threads.tolist(), np.split(calls, firsts[1:]), strict=False):
        if thread == log.pid:
            _add_to_main(tracks, own, log)
        else:
            tracks.append(Track(f"thread {thread}", [_slices(own, log)]))


def _add_to_main(tracks: list[Track], calls: RowArray, log: IoLog) -> None:
    """A trainer has a track for each loader. A call goes under the wait that it is in, or else under the step."""
    mains = [track for track in tracks if track.is_main]
    if not mains:
        tracks.append(Track("main thread", [_slices(calls, log)], is_main=True))
        return
    home = np.zeros(len(calls), int)
    for names in (("step",), _WAITING):
        for number, track in enumerate(mains):
            layer = [slices for slices in track.layers[0] if slices.name in names]
            home[lanes.inside(calls["start"], calls["end"], layer)] = number
    for number, track in enumerate(mains):
        track.layers.append(_slices(calls[home == number], log))


def _slices(calls: RowArray, log: IoLog) -> list[Slices]:
    files = np.array([log.paths.get(file) for file in calls["file"].tolist()], object)
    errors = np.array([errno.errorcode.get(-n, str(-n)) if n < 0 else None for n in calls["size"].tolist()], object)
    details = {"file": files, "size": calls["size"], "offset": calls["offset"], "error": errors}
    every = Slices("", calls["start"], calls["end"], details)
    names = dict(enumerate(OPERATIONS, 1))
    present = np.unique(calls["operation"]).tolist()
    return [replace(every[calls["operation"] == number], name=names.get(number, "file call")) for number in present]
