"""What one process has measured of one loader: its time in total, and the files that it opens."""

from __future__ import annotations

import os
import stat
from collections import Counter, deque
from typing import TYPE_CHECKING

from unstall.capture.sampler.clocks import ThreadTimes
from unstall.capture.sampler.stacks import Stack
from unstall.common.masking.words import mask_file_name
from unstall.runfile.codes import UNKNOWN, TimeKind

if TYPE_CHECKING:
    from unstall.capture.graph.nodes import Node

_TOTAL_KINDS = (
    TimeKind.TOTAL_WALL,
    TimeKind.TOTAL_CPU,
    TimeKind.TOTAL_QUEUED,
    TimeKind.TOTAL_WAKING,
    TimeKind.TOTAL_HAND_OFF,
)
# Time that is assumed to lie elsewhere, so that a few samples from one long call do not look like a clear lead.
_PRIOR_NS = 40_000_000
_MAX_SAMPLE_WORTH = 5

_DESCRIPTOR_FOLDER = "/proc/self/fd"
_NON_DATA_FOLDERS = ("/dev/", "/proc/", "/sys/", "/memfd:")
_NON_DATA_SUFFIXES = (".py", ".pyc", ".so", ".events")
_MAX_LISTED_DESCRIPTORS = 256
# A listing costs a system call for each descriptor, so more of them are made only as the evidence of reopening grows.
_LISTINGS_AT_FIRST, _LISTINGS_ONCE_CLOSED, _LISTINGS_ONCE_REOPENED = 6, 10, 16


class LoaderState:
    """The running totals of one loader in one process, and what is known so far of the batch that is being made.

    The producing thread adds to the totals, and the background thread writes them out. Times are in nanoseconds.
    """

    def __init__(self, source_id: int) -> None:
        self.source_id = source_id
        self.has_workers = False
        self.epoch = 0
        self.root_node: Node | None = None
        """The node fed by a pipeline that begins within one of this loader's calls, but outside any node."""
        self.inner_counts: deque[int] = deque(maxlen=2)
        """For a wrapper, the sizes of the batches that it took from the loader inside. It may read one ahead."""

        # The hooks deeper in the present call leave here what they have learned about its batch.
        self.items = UNKNOWN
        self.ticket = UNKNOWN
        """The number that joins the batch to its row in the stream of the worker that made it."""
        self.receive_us = UNKNOWN

        self.measured = ThreadTimes()
        """The sum of the calls around which the thread's clocks were read."""
        self.measured_calls = 0
        self.unmeasured_ns = 0
        """The wall time of all other calls."""
        self.hand_off_ns = 0
        self.item_ns = 0
        """The time for one item in the latest measured call."""
        self.open_files = OpenFileSampler()
        self.gil = GilContention()

        # What the samplers have seen tells when an exact trace is worth its cost.
        self.sampled_cpu_ns = self.sampled_dispatch_ns = self.sampled_blocked_ns = 0
        self.sample_worth = 1.0
        """How many samples of an even split one sample here is worth. A share near 1 has little variance."""
        self._cpu_ns_by_stage: dict[int, int] = {}
        self._top_stage_ns = 0
        self._short_calls = ThreadTimes()
        self._written_totals = (0,) * len(_TOTAL_KINDS)

    @property
    def wall_ns(self) -> int:
        """Return all of the time in the loader's calls."""
        return self.measured.wall + self.unmeasured_ns

    @property
    def blocked_ns(self) -> int:
        """Return the part of that time which was spent neither on a core nor waiting for one."""
        return self.estimate().blocked

    def add_measured(self, times: ThreadTimes, *, is_short: bool) -> None:
        """Count one measured call. Short calls are measured only now and then, and stand in for those in between."""
        self.measured = self.measured.plus(times)
        if is_short:
            self._short_calls = self._short_calls.plus(times)

    def add_cpu_sample(self, stack: Stack, nanoseconds: int) -> None:
        """Count one sample of the timer, and update `sample_worth`."""
        self.sampled_cpu_ns += nanoseconds
        if stack.dispatches:
            self.sampled_dispatch_ns += nanoseconds
        self._cpu_ns_by_stage[stack.stage_key] = stage_ns = self._cpu_ns_by_stage.get(stack.stage_key, 0) + nanoseconds
        if stage_ns > self._top_stage_ns:
            self._top_stage_ns = stage_ns
            share = stage_ns / (self.sampled_cpu_ns + _PRIOR_NS)
            self.sample_worth = min(1 / (4 * share * (1 - share)), _MAX_SAMPLE_WORTH) if share > 0.5 else 1

    def estimate(self) -> ThreadTimes:
        """Return the totals, with the calls that were not measured taken to be like the short ones that were."""
        typical = self._short_calls if self._short_calls.wall else ThreadTimes(wall=1, cpu=1)
        unmeasured_ns = self.unmeasured_ns  # it is read once, since the producing thread may add to it meanwhile
        return self.measured.plus(ThreadTimes(*(unmeasured_ns * part // typical.wall for part in typical)))

    def take_changes(self) -> list[tuple[int, int]]:
        """Return the kind and the gain of each total that has changed since the last call. A gain can be negative."""
        totals = (*self.estimate(), self.hand_off_ns)
        written, self._written_totals = self._written_totals, totals
        return [(kind, new - old) for kind, new, old in zip(_TOTAL_KINDS, totals, written, strict=True) if new != old]


class GilContention:
    """The evidence on whether a loader's thread competes for the GIL. The attributes are stored under these names."""

    def __init__(self) -> None:
        # The background sampler's samples during a call, and those of them for which it had to wait for the GIL.
        self.looks = self.held = 0
        # The same two counts, for the samples that found the call waiting for several threads.
        self.pool_looks = self.pool_held = 0
        # The nanoseconds of the measured calls off the main thread, and how the main thread fared meanwhile.
        self.beside = self.trainer_cpu = self.trainer_wakeups = 0


class OpenFileSampler:
    """Sees which files a pipeline keeps open and which it opens again and again, native libraries' included."""

    def __init__(self) -> None:
        self.wants_listing = False
        self._listings = 0
        self._max_listings = 0
        self._listed: dict[str, str] = {}  # the paths, by descriptor
        self._times_closed: Counter[str] = Counter()
        self._sizes: dict[str, int] = {}

    def enable(self) -> None:
        """Allow listings, from the second batch on."""
        if os.path.isdir(_DESCRIPTOR_FOLDER):
            self._max_listings = max(self._max_listings, _LISTINGS_AT_FIRST)

    def list_open_files(self) -> None:
        """Note the open data files in the middle of a batch. Any thread may call this while `wants_listing` is true."""
        self.wants_listing = False
        self._listings += 1
        try:
            descriptors = os.listdir(_DESCRIPTOR_FOLDER)[3:]  # the first three are the standard streams
        except OSError:  # no descriptor is free
            return
        paths = {number: _descriptor_path(number) for number in descriptors[-_MAX_LISTED_DESCRIPTORS:]}
        self._listed = {number: path for number, path in paths.items() if _is_data_file(path)}

    def count_closed_files(self) -> None:
        """See which of the listed files have been closed since. Call this between batches."""
        listed, self._listed = self._listed, {}
        for number, path in listed.items():
            if path not in self._sizes and (size := _regular_file_size(path)) is not None:
                self._sizes[path] = size
            if path in self._sizes and _descriptor_path(number) != path:
                self._times_closed[path] += 1
                wanted = _LISTINGS_ONCE_CLOSED if self._times_closed[path] == 1 else _LISTINGS_ONCE_REOPENED
                self._max_listings = max(self._max_listings, wanted)
        self.wants_listing = self._listings < self._max_listings

    def summary(self) -> dict[str, object] | None:
        """Return the `files` field of a snapshot, or None if nothing was listed. Only a reopened file is named."""
        if not self._max_listings:
            return None
        reopened = {path: count for path, count in self._times_closed.items() if count > 1}
        most_reopened = max(reopened, key=reopened.__getitem__, default=None)
        return {
            "glances": self._listings,
            "passing": self._times_closed.total(),
            "reopened": sum(reopened.values()),
            "reopened_files": len(reopened),
            "name": None if most_reopened is None else mask_file_name(os.path.basename(most_reopened)),
            "bytes": sum(self._sizes.values()),
        }


def _is_data_file(path: str) -> bool:
    return path.startswith("/") and not path.startswith(_NON_DATA_FOLDERS) and not path.endswith(_NON_DATA_SUFFIXES)


def _descriptor_path(descriptor: str) -> str:
    try:
        return os.readlink(f"{_DESCRIPTOR_FOLDER}/{descriptor}")
    except OSError:
        return ""


def _regular_file_size(path: str) -> int | None:
    try:
        status = os.stat(f"/proc/self/root{path}")  # by this path, --io does not count the call as the program's
    except OSError:
        return None
    return status.st_size if stat.S_ISREG(status.st_mode) else None
