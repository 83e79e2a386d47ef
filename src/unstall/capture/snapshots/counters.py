"""The kernel's counters for this process. One that the system does not offer is left out."""

from __future__ import annotations

import os
import re
import resource
from time import process_time_ns, thread_time_ns

from unstall.capture.sampler import clocks
from unstall.capture.sampler.clocks import read_proc_file, thread_cpu_ns
from unstall.capture.sampler.thread_state import ThreadState
from unstall.capture.sampler.threads import native_thread_ids, own_native_ids

_IO = re.compile(rb"rchar: (\d+).*?\nread_bytes: (\d+)", re.DOTALL)
_RESIDENT = re.compile(rb"RssAnon:\s+(\d+).*?RssShmem:\s+(\d+)", re.DOTALL)
_ROLLUP = re.compile(rb"^(Private_Dirty|Pss_Shmem|Anonymous):\s+(\d+)", re.MULTILINE)
_BUSY_SHARE = 0.15
_FIRST_COPY_CHECK = 48 << 20


class Counters:
    """Totals since the process began. In a worker that has just been `forked`, the pages it copies are counted too."""

    def __init__(self, *, forked: bool) -> None:
        resident = _RESIDENT.search(read_proc_file(b"/proc/self/status")) if forked else None
        self._inherited = int(resident[1]) << 10 if resident else None
        self._copied = 0
        self._check_at = _FIRST_COPY_CHECK

    def read(self, lane: ThreadState) -> dict[str, int]:
        """The fields of a `look` event."""
        cpu, own_cpu = process_time_ns(), thread_time_ns()
        found = {"cpu": cpu, "own_cpu": own_cpu, "major_faults": resource.getrusage(resource.RUSAGE_SELF).ru_majflt}
        if lane.stopwatch.run_queue.is_counted:
            found["queued"] = lane.stopwatch.run_queue.waited_ns()
        if io := _IO.search(read_proc_file(b"/proc/self/io")):
            found["read"], found["storage_read"] = int(io[1]), int(io[2])
        if resident := _RESIDENT.search(read_proc_file(b"/proc/self/status")):
            found["memory"] = int(resident[1]) + int(resident[2]) << 10
        if clocks.LINUX:
            found["native_threads"] = _busy_native_threads(own_cpu) if cpu > (1 + _BUSY_SHARE) * own_cpu else 0
        return found

    def read_copied(self) -> int | None:
        """The reading takes milliseconds. Each copy is a page fault, so it can wait until there have been enough."""
        if self._inherited is None:
            return None
        faulted = resource.getrusage(resource.RUSAGE_SELF).ru_minflt * resource.getpagesize()
        if faulted >= self._check_at:
            sizes = {
                name: int(size) << 10 for name, size in _ROLLUP.findall(read_proc_file(b"/proc/self/smaps_rollup"))
            }
            if b"Anonymous" not in sizes:
                return None
            allocated = sizes[b"Anonymous"] - self._inherited
            copied = max(sizes[b"Private_Dirty"] - sizes.get(b"Pss_Shmem", 0) - max(allocated, 0), 0)
            grows = 4 * copied > faulted
            self._copied, self._check_at = copied, int(faulted * (1.25 if grows else 6))
        return self._copied


def _busy_native_threads(own_cpu: int) -> int:
    """Threads that Python does not know, as in a BLAS or OpenMP pool, and that have done a part of the work."""
    try:
        tasks = set(map(int, os.listdir("/proc/self/task")))
    except OSError:
        return 0
    native = tasks.difference(native_thread_ids().values(), own_native_ids)
    return sum((thread_cpu_ns(task) or 0) > _BUSY_SHARE * own_cpu for task in native)
