"""The interface of a store, and the store for local and parallel file systems."""

from __future__ import annotations

import contextlib
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import BinaryIO, ClassVar

from unstall.common.errors import UnstallError

PARTIAL_SUFFIX = ".unstall-part"
"""A local file has this suffix until it is completely written."""


class Store(ABC):
    """A tree of files below `root`. A store can be pickled, and used after a fork.

    Its methods take the full paths that `path` returns, and raise UnstallError.
    """

    root: str
    is_local: ClassVar[bool]

    def path(self, *parts: str) -> str:
        return "/".join((self.root.rstrip("/"), *parts)) or "/"

    @abstractmethod
    def list_folder(self, folder: str) -> Iterator[str]:
        """Yield the names in a folder, in any order. A subfolder's name ends in `/`, and a missing folder is empty."""

    @abstractmethod
    def changed_since(self, folder: str, reference: str) -> Iterator[str]:
        """Yield the names of the files that were written or moved into the folder after the file `reference`."""

    @abstractmethod
    def create(self, path: str) -> BinaryIO:
        """Open a file for writing, replacing what is there. Use it inside `explain_errors`."""

    @abstractmethod
    def create_atomic(self, path: str) -> AbstractContextManager[BinaryIO]:
        """Open a file for writing that appears only if the `with` block ends without an error."""

    @abstractmethod
    def open(self, path: str) -> BinaryIO:
        """Open a seekable file for reading."""

    @abstractmethod
    def size(self, path: str) -> int | None:
        """Return the size in bytes, or None if the file is missing."""

    @abstractmethod
    def modified(self, path: str) -> float | None:
        """Return the time of the last change by the store's clock, or None if the file is missing."""

    @abstractmethod
    def make_folder(self, folder: str) -> None:
        """Create a folder and its parents, unless they exist."""

    @abstractmethod
    def remove(self, paths: Iterable[str]) -> None:
        """Remove files and empty folders. Missing paths and folders with content are skipped."""

    def free_bytes(self) -> int | None:
        """Return the free space, or None if the store does not report it."""
        return None


def storage_error(verb: str, path: str, error: OSError) -> UnstallError:
    """Build the error that tells the user which file failed and what to try."""
    advice = {
        FileNotFoundError: "Check the path.",
        NotADirectoryError: "A file stands where a folder should. Move it, or choose another folder.",
        PermissionError: "Check its permissions, or choose another folder.",
    }.get(type(error), "Check the path and the file system's free space and health.")
    return UnstallError(f"Cannot {verb} {path}: {error.strerror or error}. {advice}")


@contextlib.contextmanager
def explain_errors(verb: str, path: str) -> Iterator[None]:
    """Turn an OSError into an UnstallError that names the file."""
    try:
        yield
    except OSError as error:
        raise storage_error(verb, path, error) from error


@dataclass(frozen=True)
class LocalStore(Store):
    """A folder of a local or parallel file system."""

    root: str
    is_local: ClassVar[bool] = True

    def list_folder(self, folder: str) -> Iterator[str]:
        with explain_errors("list", folder), contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
            yield from (entry.name + "/" if entry.is_dir() else entry.name for entry in entries)

    def changed_since(self, folder: str, reference: str) -> Iterator[str]:
        with explain_errors("list", folder), contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
            since = os.stat(reference)
            # An old file that was moved in shows only by its ctime. But if the reference's own ctime has moved,
            # the whole tree was copied or given other permissions, and ctimes tell nothing.
            trust_ctime = since.st_ctime_ns == since.st_mtime_ns
            for entry in entries:
                status = entry.stat(follow_symlinks=False)
                if status.st_mtime > since.st_mtime or (trust_ctime and status.st_ctime > since.st_ctime):
                    yield entry.name

    def create(self, path: str) -> BinaryIO:
        with explain_errors("write", path):
            return open(path, "wb")

    @contextlib.contextmanager
    def create_atomic(self, path: str) -> Iterator[BinaryIO]:
        partial = path + PARTIAL_SUFFIX
        with explain_errors("write", path):
            try:
                with open(partial, "w+b") as file:
                    yield file
                os.rename(partial, path)
            except BaseException:
                with contextlib.suppress(OSError):
                    os.unlink(partial)
                raise

    def open(self, path: str) -> BinaryIO:
        with explain_errors("read", path):
            return open(path, "rb")

    def size(self, path: str) -> int | None:
        with explain_errors("look at", path), contextlib.suppress(FileNotFoundError):
            return os.stat(path).st_size
        return None

    def modified(self, path: str) -> float | None:
        with explain_errors("look at", path), contextlib.suppress(FileNotFoundError):
            return os.stat(path).st_mtime
        return None

    def make_folder(self, folder: str) -> None:
        with explain_errors("make the folder", folder):
            os.makedirs(folder, exist_ok=True)

    def remove(self, paths: Iterable[str]) -> None:
        for path in paths:
            with explain_errors("remove", path), contextlib.suppress(FileNotFoundError):
                if not os.path.isdir(path):
                    os.unlink(path)
                elif not os.path.islink(path) and next(self.list_folder(path), None) is None:
                    os.rmdir(path)

    def free_bytes(self) -> int | None:
        folder = os.path.abspath(self.root)
        while not os.path.exists(folder):
            folder = os.path.dirname(folder)
        with explain_errors("look at", folder):
            usage = shutil.disk_usage(folder)
        return usage.free if usage.total else None  # Some FUSE file systems report nothing but zeros.
