"""What the HTML report draws besides a report's figures. Times are microseconds since the run began."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Lane:
    """One thread of work as stretches in order of time. A stretch is one call, or several that were merged."""

    title: str
    kind: Literal["wait", "work"]
    """What its busy time is."""
    after: list[int]
    """From the start of the stretch before; that takes fewer digits than the start itself."""
    length: list[int]
    busy: list[int]
    calls: list[int]
    batches: list[int]


@dataclass(frozen=True, kw_only=True)
class Curve:
    """A figure over time."""

    title: str
    unit: Literal["", "s", "B", "%"]
    times: list[int]
    values: list[float]


@dataclass(frozen=True, kw_only=True)
class Stall:
    """One long wait."""

    start: int
    length: int
    cause: str


@dataclass(frozen=True, kw_only=True)
class Track:
    """One loader on one rank."""

    host: str
    loop: Lane
    workers: list[Lane]
    curves: list[Curve]
    stalls: list[Stall]
    note: str


@dataclass(frozen=True, kw_only=True)
class Flame:
    """A tree of functions, as its nodes in depth-first order. The first is the root."""

    title: str
    depths: list[int]
    names: list[str]
    places: list[str]
    own: list[bool]
    """Whether it is the user's code."""
    seconds: list[float]
    blocked: list[float]


@dataclass(frozen=True, kw_only=True)
class View:
    """Of one run."""

    tracks: list[Track]
    first: int
    """The track to show at first."""
    hosts: dict[str, list[Curve]]
    flames: list[Flame]
    note: str


@dataclass(frozen=True, kw_only=True)
class Excerpt:
    """Lines of a source file, from the number `first`. `caution` says why they may be wrong, or why there are none."""

    first: int = 1
    lines: tuple[str, ...] = ()
    caution: str = ""


@dataclass(frozen=True, kw_only=True)
class Extras:
    """All that is read from disk for a page."""

    views: dict[str, View] = field(default_factory=dict)
    """By the name of a benchmark's configuration; a run's is under the empty name."""
    excerpts: dict[tuple[str, int], Excerpt] = field(default_factory=dict)
    """By file and line."""
    about: str = ""
    missing: str = ""
    """Why there are no views."""
