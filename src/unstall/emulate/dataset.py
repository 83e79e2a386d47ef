"""Have the files that a workload reads: generated if it says so, and checked."""

from __future__ import annotations

import time
from collections.abc import Callable

from unstall.common import units
from unstall.emulate.config.workload import Split, Workload
from unstall.emulate.data import generation, listing
from unstall.emulate.data.listing import Files
from unstall.emulate.ranks import Ranks

_PROGRESS_SECONDS = 2, 30  # the first gap between two lines, and the longest


def generate(workload: Workload, ranks: Ranks, say: Callable[[str], None], warn: Callable[[str], None]) -> None:
    """Collective. The lines that scripts match are DLIO's."""
    began, gap = time.monotonic(), float(_PROGRESS_SECONDS[0])
    due = began + gap

    def progress(done: int, files: int, size: int) -> None:
        nonlocal due, gap
        if (now := time.monotonic()) >= due:
            gap = min(1.5 * gap, _PROGRESS_SECONDS[1])
            due, who = now + gap, " on this rank" * (ranks.size > 1)
            say(f"Generating data: {done:,} of {files:,} files{who}, at {units.size(round(size / (now - began)))}/s")

    say("Starting data generation")
    size = sum(ranks.all_gather(generation.generate(workload, ranks, progress, warn)))
    seconds = time.monotonic() - began
    rate = f"{units.size(size)} in {units.duration(seconds)}, at {units.size(round(size / seconds))}/s"
    say(f"Generation done: {rate if size else 'the files were there already'}")
    time.sleep(workload.storage.post_generation_settle_seconds * bool(size))


def find(workload: Workload, ranks: Ranks) -> dict[Split, Files | None]:
    """Collective. Only one rank lists the folders."""
    if workload.reader.data_loader == "synthetic":
        return dict.fromkeys(workload.read_splits)
    return ranks.from_first(lambda: {split: listing.find(workload, split) for split in workload.read_splits})
