"""What a reading of a growing run is made from."""

from __future__ import annotations

from collections.abc import Mapping, Set
from dataclasses import dataclass

from unstall.live.status import Totals
from unstall.runfile.run import Run

# How many windows are kept for the stages, which need more samples than a rate, and for the trend of memory.
STAGE_WINDOWS, MEMORY_WINDOWS = 3, 30


@dataclass(frozen=True, kw_only=True)
class Moment:
    """Times are nanoseconds on each host's own clock, by the host's name."""

    run: Run
    """Its recent rows. A trainer's calls have a column `batches`, since one row may stand for many."""
    window: float
    now: Mapping[str, int]
    started: Mapping[str, int]
    first_batch: Mapping[str, int]
    totals: Mapping[tuple[int, str], Totals]
    """By rank and `series.tally_key`."""
    gone: Set[str]
    """The streams whose processes ended without a word."""
    memory_limit: int | None
    is_running: bool
    in_detail: bool
    """Whether to work out the stages and the graph anew, which costs most."""
