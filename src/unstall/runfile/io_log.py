"""The file calls of one process, as `--io` recorded them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from unstall.runfile.run import Rows

# By their numbers on disk, from 1. Each stands for its relatives too, as `pread` for `pread64` and `preadv`.
OPERATIONS = (
    "open", "close", "read", "pread", "write", "pwrite", "seek", "stat", "fsync", "mmap",
    "fopen", "fclose", "fread", "fwrite", "fseek", "fflush",
)  # fmt: skip


def numbers(*names: str) -> tuple[int, ...]:
    """Of these operations."""
    return tuple(OPERATIONS.index(name) + 1 for name in names)


OPENS, READS, WRITES = numbers("open", "fopen"), numbers("read", "pread", "fread"), numbers("write", "pwrite", "fwrite")
MAPS = numbers("mmap")


@dataclass(frozen=True)
class IoLog:
    """Times are nanoseconds on the host's monotonic clock, as in its streams."""

    host: str
    pid: int
    calls: Rows
    """`start`, `end`, `file`, `offset` (-1 if none), `size` (bytes moved, or minus errno), `thread` and `operation`."""
    paths: dict[int, str]
    """By `file`. A forked process may use its parent's."""
    stacks: dict[int, tuple[tuple[str, int, str], ...]]
    """For a few rows of `calls`, by position: the file, line and function of Python's frames, innermost first."""
    is_cut_short: bool
