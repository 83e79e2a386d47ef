"""Measure a benchmark's memory more closely than a training run could afford."""

from __future__ import annotations

import contextlib
import os
from dataclasses import replace

from unstall.capture.launcher.tree import Member, Tree, Usage

_SHARED = ("/dev/shm/", "/memfd:")


class Gauge(Tree):
    """Resets each high-water mark as it reads it, so that no spike hides below an earlier one.

    It also counts batches that wait in a queue: their shared memory is mapped by nobody, and so is in nobody's PSS.
    """

    pss_budget = 0.01

    def __init__(self, root: int) -> None:
        super().__init__(root)
        self._mapped = self._unmapped = self._unseen = self._parting_spike = self._parting_peak = 0

    def read(self, *, exact: bool = False) -> Usage | None:
        """None once the root has ended."""
        if (usage := super().read(exact=exact)) is None:
            return None
        self._unmapped = self._shared_bytes() - self._mapped
        peak = max(usage.peak + self._unmapped, self._parting_peak)
        self._unseen = self._parting_spike = self._parting_peak = 0
        return replace(usage, memory=usage.memory + self._unmapped, peak=peak)

    def parted(self, pid: int, private: int, spike: int) -> None:
        """Take a forked process's `last_word`. Workers end together, so they count until the next reading."""
        if (member := self._members.get(pid)) is None:
            self._unseen += private
        else:
            self._memory, member.private = self._memory + private - member.private, private
        self._parting_spike = max(self._parting_spike, spike)
        level = self._memory + self._unmapped + self._unseen
        self._parting_peak = max(self._parting_peak, level + self._parting_spike)

    def _member(self, pid: int, known: Member | None) -> Member:
        member = super()._member(pid, known)
        with contextlib.suppress(OSError), open(f"/proc/{pid}/clear_refs", "wb", buffering=0) as file:
            file.write(b"5")
            member.was_reset = True
        return member

    def _measure_pss(self) -> bool:
        if measured := super()._measure_pss():
            self._mapped = min(self._shared_bytes(), sum(member.shared for member in self._members.values()))
        return measured

    def _shared_bytes(self) -> int:
        """Of the nameless shared files that the tree holds open."""
        sizes = {}
        for pid in self._members:
            with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:
                for descriptor in descriptors:
                    with contextlib.suppress(OSError):
                        if os.readlink(descriptor).startswith(_SHARED) and not (status := descriptor.stat()).st_nlink:
                            sizes[status.st_dev, status.st_ino] = 512 * status.st_blocks
        return sum(sizes.values())
