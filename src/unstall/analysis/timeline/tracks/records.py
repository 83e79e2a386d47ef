"""What a trace is made of. Slices are kept as columns, and times are nanoseconds on their host's monotonic clock."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from unstall.runfile.run import RowArray


@dataclass(frozen=True)
class Slices:
    """Spans of one name."""

    name: str
    start: RowArray
    end: RowArray
    details: dict[str, RowArray] = field(default_factory=dict)
    """Numbers, of which a negative one is unknown, or text."""
    arrow: RowArray | None = None
    """An arrow joins the two slices that have its number. 0 is none."""
    sends: bool = False
    """Whether their arrows start here."""
    are_instants: bool = False

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, chosen: RowArray | slice) -> Slices:
        details = {name: column[chosen] for name, column in self.details.items()}
        arrow = None if self.arrow is None else self.arrow[chosen]
        return replace(self, start=self.start[chosen], end=self.end[chosen], details=details, arrow=arrow)


@dataclass(frozen=True)
class Track:
    """One row of the viewer. Each layer's slices are drawn under those of the layers before it."""

    name: str
    layers: list[list[Slices]]
    is_main: bool = False
    """Whether it shows the process's main thread, and so takes that thread's file calls."""


@dataclass(frozen=True)
class Counter:
    """Each value holds until the next."""

    name: str
    unit: str
    times: RowArray
    values: RowArray


@dataclass
class Section:
    """The tracks of one process, or the counters of one host."""

    name: str
    pid: int | None
    shift: int
    """Added to its times, it gives nanoseconds since the trace's start."""
    tracks: list[Track] = field(default_factory=list)
    counters: list[Counter] = field(default_factory=list)
