"""A run as it was recorded. Times are nanoseconds on the recording host's monotonic clock."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from unstall.runfile.emulation import Emulation
from unstall.runfile.graph import Operation
from unstall.runfile.io_log import IoLog
from unstall.runfile.snapshots import Look

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Rows = NDArray[Any]

EMULATED = "emulated."  # how the key of a source begins that `unstall emulate` made
USUAL_PREFETCH = 2

Role = Literal["train", "eval", "unknown"]
ROLES: tuple[Role, ...] = ("train", "eval", "unknown")  # in the order in which loaders are shown


@dataclass(frozen=True)
class Manifest:
    """What was run, and where."""

    format: str
    version: int
    unstall: str
    created: str
    command: tuple[str, ...]
    python: str
    platform: str
    cpu: str | None
    cores: int | None
    cpu_limit: float | None
    memory_limit_bytes: int | None
    """The machine's memory, or a control group's limit below that."""
    git_commit: str | None
    sources: tuple[str, ...]
    kind: Literal["run", "benchmark"] = "run"
    scenario: str | None = None
    tags: dict[str, str] = field(default_factory=dict)
    io: bool = False
    started: int = 0
    """When the folder got this run, in nanoseconds since 1970. Format 1 does not say."""


@dataclass(frozen=True)
class Process:
    """The first event of every stream."""

    kind: Literal["consumer", "worker", "system"]
    host: str
    pid: int
    python: str
    started: int
    unix_offset: int
    """Added to a time of this stream, it gives nanoseconds since 1970."""
    consumer: str | None = None
    """For a worker, the name of the stream that takes its batches."""
    source: int | None = None
    worker: int | None = None


@dataclass(frozen=True)
class Source:
    """One loader object, watched iterable or function. Those that share a `key` are one loader, rebuilt."""

    id: int
    key: str
    name: str
    rank: int
    location: str | None = None
    role: Role | None = None
    library: str | None = None
    shuffled: bool | None = None
    batch_size: int | None = None
    num_workers: int | None = None
    prefetch_factor: int | None = None
    persistent_workers: bool | None = None
    pin_memory: bool | None = None
    in_order: bool | None = None
    iterable: bool | None = None
    """Whether the dataset chooses its own items, with no sampler."""
    collates: bool | None = None
    """Whether the loader puts single items together."""
    world_size: int | None = None
    """How many ranks its job has, if torch or a launcher told."""

    @property
    def prefetch(self) -> int:
        """The batches that each worker makes ahead; torch's default where the library does not tell."""
        return self.prefetch_factor or USUAL_PREFETCH

    @property
    def batches_ahead(self) -> int:
        """Those of all its workers."""
        return (self.num_workers or 0) * self.prefetch

    @property
    def is_emulated(self) -> bool:
        """Whether it reads for an emulation, and so hands on no real data."""
        return self.key.startswith(EMULATED)


@dataclass(frozen=True)
class Link:
    """The source `outer` takes its batches from the source `inner`."""

    inner: int
    outer: int


@dataclass(frozen=True)
class Frame:
    """One line of one function."""

    function: str
    module: str
    file: str
    short_file: str
    line: int
    origin: Literal["user", "library", "stdlib", "label"]
    collating: bool = False
    """Whether it ran in a loader's collate function."""

    def __hash__(self) -> int:
        return hash(self.function) + self.line  # stacks are keys all through the analysis, so this shows


@dataclass(frozen=True)
class Launch:
    """The start of one worker process, as its consumer saw it."""

    source: int
    start: int
    end: int
    pickled_bytes: int = 0
    """What was sent to it, the dataset included; a forked worker is sent nothing."""
    pickling: int = 0


@dataclass(frozen=True)
class Generator:
    """A random generator that a worker draws from, with fingerprints of its state after the first batch."""

    name: str
    state: int
    lineage: int
    """Equal in two generators that were seeded alike, even if one has given a few numbers more."""


@dataclass(frozen=True)
class Setup:
    """How a worker stood once it had begun to work."""

    cores: tuple[int, ...] | None = None
    generators: tuple[Generator, ...] = ()


@dataclass(frozen=True)
class Task:
    """Which start of which job a system stream belongs to."""

    job: str
    """A digest of the job's name and of the program that this task runs."""
    restart: str
    """The counts of restarts that the scheduler and the launcher gave."""
    counts_restarts: bool
    """Whether the scheduler gives such a count."""
    command: str
    """Masked."""


@dataclass(frozen=True)
class Card:
    """A GPU that a trainer uses, or that the system stream reads. `index` is its number in CUDA."""

    index: int
    name: str
    uuid: str | None = None
    memory_bytes: int | None = None


@dataclass(frozen=True)
class End:
    """The last event of a stream that was closed in order."""

    time: int
    error: str | None = None
    """The type of the exception, or the name of the signal, that stopped the program."""
    status: int | None = None
    recording_failed: bool = False


@dataclass(frozen=True)
class Stream:
    """All that one process wrote. runfile/layout.py gives the columns of the tables."""

    name: str
    process: Process
    sources: dict[int, Source]
    links: tuple[Link, ...]
    stacks: dict[int, tuple[Frame, ...]]
    """Outermost frame first."""
    notes: tuple[str, ...]
    looks: tuple[Look, ...]
    launches: tuple[Launch, ...]
    operations: dict[int, Operation]
    cards: dict[int, Card]
    setup: Setup | None
    versions: dict[str, str]
    """Of the libraries that a consumer had imported by its end."""
    end: End | None
    calls: Rows
    work: Rows
    weights: Rows
    usage: Rows
    machine: Rows
    flow: Rows
    device: Rows
    gpu: Rows
    task: Task | None = None


@dataclass(frozen=True)
class Run:
    """A whole run folder."""

    manifest: Manifest
    streams: tuple[Stream, ...]
    torn: tuple[str, ...]
    """The files that stop in the middle of a block."""
    attached: bool
    """Whether any Python process loaded the recorder."""
    emulation: Emulation | None = None
    io: tuple[IoLog, ...] = ()
