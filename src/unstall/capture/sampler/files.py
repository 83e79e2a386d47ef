"""See which files a pipeline keeps open and which it opens again and again, native libraries' included."""

from __future__ import annotations

import os
import stat
from collections import Counter

from unstall.common.masking.words import mask_file_name

_FOLDER = "/proc/self/fd"
_NO_DATA = ("/dev/", "/proc/", "/sys/", "/memfd:")
_CODE = (".py", ".pyc", ".so", ".events")
_MAX_DESCRIPTORS = 256
# Glances to take: if no file came and went, if none did so twice, and at most.
_GLANCES = (6, 10, 16)


class Files:
    """`glance` lists the open files in the middle of a batch, and `settle` sees which are gone after it."""

    def __init__(self) -> None:
        self.wants_glance = False
        self._glances = 0
        self._limit = 0
        self._glanced: dict[str, str] = {}  # by descriptor
        self._passing: Counter[str] = Counter()
        self._sizes: dict[str, int] = {}

    def begin(self) -> None:
        """Allow the glances, from the second batch on."""
        self._limit = max(self._limit, _GLANCES[0] if os.path.isdir(_FOLDER) else 0)

    def glance(self) -> None:
        """Any thread may call this, if `wants_glance`."""
        self.wants_glance = False
        self._glances += 1
        try:
            descriptors = os.listdir(_FOLDER)
        except OSError:  # none is free
            return
        paths = {number: _path_of(number) for number in descriptors[3:][-_MAX_DESCRIPTORS:]}
        self._glanced = {
            n: p for n, p in paths.items() if p[:1] == "/" and not p.startswith(_NO_DATA) and not p.endswith(_CODE)
        }

    def settle(self) -> None:
        """Call this between batches."""
        glanced, self._glanced = self._glanced, {}
        for number, path in glanced.items():
            if path not in self._sizes and (size := _size_of(path)) is not None:
                self._sizes[path] = size
            if path in self._sizes and _path_of(number) != path:
                self._passing[path] += 1
                self._limit = max(self._limit, _GLANCES[1 if self._passing[path] == 1 else 2])
        self.wants_glance = self._glances < self._limit

    def summary(self) -> dict[str, object] | None:
        """The `files` of a `look` event. Only a file that is reopened is named."""
        if not self._limit:
            return None
        again = {path: count for path, count in self._passing.items() if count > 1}
        return {
            "glances": self._glances,
            "passing": self._passing.total(),
            "reopened": sum(again.values()),
            "reopened_files": len(again),
            "name": mask_file_name(os.path.basename(max(again, key=again.__getitem__))) if again else None,
            "bytes": sum(self._sizes.values()),
        }


def _path_of(descriptor: str) -> str:
    try:
        return os.readlink(f"{_FOLDER}/{descriptor}")
    except OSError:
        return ""


def _size_of(path: str) -> int | None:
    try:
        status = os.stat(f"/proc/self/root{path}")  # by this way, --io does not count it as the program's
    except OSError:
        return None
    return status.st_size if stat.S_ISREG(status.st_mode) else None
