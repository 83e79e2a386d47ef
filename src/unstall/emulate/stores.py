"""Where files are kept: a folder of a file system, or a prefix in an S3 bucket."""

from __future__ import annotations

import contextlib
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import BinaryIO, ClassVar

from unstall.common.errors import UnstallError, UsageError
from unstall.emulate.config.workload import Storage

PART = ".unstall-part"
"""Ends the name of a local file until it is whole."""


class Store(ABC):
    """Picklable, and safe after a fork. Methods take the full paths that `path` makes, and raise UnstallError."""

    root: str
    is_local: ClassVar[bool]

    def path(self, *parts: str) -> str:
        """The full path of something below the root."""
        return "/".join((self.root.rstrip("/"), *parts)) or "/"

    def names(self, folder: str) -> list[str]:
        """Those of the files and folders in it, sorted; none if it does not exist."""
        return sorted(name.rstrip("/") for name in self.entries(folder))

    @abstractmethod
    def entries(self, folder: str) -> Iterator[str]:
        """Like `names`, but streamed in any order, and a folder's name ends in `/`."""

    @abstractmethod
    def newer(self, folder: str, than: float) -> Iterator[str]:
        """The names of the files in it that were modified later."""

    def moved_in(self, folder: str, after: str) -> Iterator[str]:
        """The names of the files that came into it, whatever their age, after the file `after` was written.

        None where that cannot be told.
        """
        return iter(())

    @abstractmethod
    def create(self, path: str) -> BinaryIO:
        """For writing; replaces what is there. A local file's own methods raise OSError: see `explained`."""

    @abstractmethod
    def create_whole(self, path: str) -> AbstractContextManager[BinaryIO]:
        """Like `create`, but the file appears only if the block ends without an error."""

    @abstractmethod
    def open(self, path: str) -> BinaryIO:
        """For reading; seekable."""

    @abstractmethod
    def size(self, path: str) -> int | None:
        """None if there is no such file."""

    @abstractmethod
    def modified(self, path: str) -> float | None:
        """By the store's clock; None if there is no such file."""

    @abstractmethod
    def make_folder(self, folder: str) -> None:
        """With its parents, unless it exists."""

    @abstractmethod
    def remove(self, path: str) -> None:
        """A file, or a folder if it is empty. What is missing or not empty is left as it is."""

    def remove_files(self, paths: Iterable[str]) -> None:
        """In as few requests as the store allows."""
        for path in paths:
            self.remove(path)

    def free_bytes(self) -> int | None:
        """None if the store does not say."""
        return None


def failure(verb: str, path: str, error: OSError) -> UnstallError:
    """What to raise in its place."""
    advice = {
        FileNotFoundError: "Check the path.",
        NotADirectoryError: "A file stands where a folder should. Move it, or choose another folder.",
        PermissionError: "Check its permissions, or choose another folder.",
    }.get(type(error), "Check the path and the file system's free space and health.")
    return UnstallError(f"Cannot {verb} {path}: {error.strerror or error}. {advice}")


@contextlib.contextmanager
def explained(verb: str, path: str) -> Iterator[None]:
    """Turn an OSError into an UnstallError that names the file."""
    try:
        yield
    except OSError as error:
        raise failure(verb, path, error) from error


@dataclass(frozen=True)
class LocalStore(Store):
    """A local or parallel file system."""

    root: str
    is_local: ClassVar[bool] = True

    def entries(self, folder: str) -> Iterator[str]:
        with explained("list", folder), contextlib.suppress(FileNotFoundError), os.scandir(folder) as found:
            yield from (entry.name + "/" if entry.is_dir() else entry.name for entry in found)

    def newer(self, folder: str, than: float) -> Iterator[str]:
        with explained("list", folder), contextlib.suppress(FileNotFoundError), os.scandir(folder) as found:
            yield from (one.name for one in found if one.stat(follow_symlinks=False).st_mtime > than)

    def moved_in(self, folder: str, after: str) -> Iterator[str]:
        with explained("list", folder), contextlib.suppress(FileNotFoundError), os.scandir(folder) as found:
            status = os.stat(after)
            if status.st_ctime_ns == status.st_mtime_ns:  # or all of it has been copied or given other permissions
                yield from (one.name for one in found if one.stat(follow_symlinks=False).st_ctime > status.st_ctime)

    def create(self, path: str) -> BinaryIO:
        with explained("write", path):
            return open(path, "wb")

    @contextlib.contextmanager
    def create_whole(self, path: str) -> Iterator[BinaryIO]:
        with explained("write", path):
            try:
                with open(path + PART, "w+b") as file:
                    yield file
                os.rename(path + PART, path)
            except BaseException:
                with contextlib.suppress(OSError):
                    os.unlink(path + PART)
                raise

    def open(self, path: str) -> BinaryIO:
        with explained("read", path):
            return open(path, "rb")

    def size(self, path: str) -> int | None:
        with explained("look at", path), contextlib.suppress(FileNotFoundError):
            return os.stat(path).st_size
        return None

    def modified(self, path: str) -> float | None:
        with explained("look at", path), contextlib.suppress(FileNotFoundError):
            return os.stat(path).st_mtime
        return None

    def make_folder(self, folder: str) -> None:
        with explained("make the folder", folder):
            os.makedirs(folder, exist_ok=True)

    def remove(self, path: str) -> None:
        with explained("remove", path), contextlib.suppress(FileNotFoundError):
            if not os.path.isdir(path):
                os.unlink(path)
            elif not os.path.islink(path) and next(self.entries(path), None) is None:
                os.rmdir(path)

    def free_bytes(self) -> int | None:
        folder = os.path.abspath(self.root)
        while not os.path.exists(folder):
            folder = os.path.dirname(folder)
        with explained("look at", folder):
            usage = shutil.disk_usage(folder)
        return usage.free if usage.total else None  # some FUSE file systems report nothing but zeros


def store_of(storage: Storage, folder: str, *, under_root: bool) -> Store:
    """Touches nothing yet. `under_root` joins a relative local folder to `storage_root`."""
    if storage.storage_type == "aistore":
        raise UsageError(
            "storage.storage_type is aistore, which unstall cannot use. Use AIStore's S3 interface: "
            "storage_type s3, with its address in storage.storage_options.endpoint_url."
        )
    if "\0" in folder + storage.storage_root:
        raise UsageError(f"The path {folder!r} under {storage.storage_root!r} has a NUL character. Remove it.")
    if "://" not in folder:
        if storage.storage_type == "s3" or (under_root and "://" in storage.storage_root):
            root = storage.storage_root if "://" in storage.storage_root else "s3://" + storage.storage_root
            folder = f"{root}/{folder}"
        else:
            return LocalStore(os.path.normpath(os.path.join(storage.storage_root if under_root else "", folder)))
    scheme, _, rest = folder.partition("://")
    if scheme != "s3":
        raise UsageError(f"unstall cannot use {scheme}:// addresses. Give a local path or s3://BUCKET/PREFIX.")
    if rest.partition("/")[0] in ("", ".", ".."):
        raise UsageError("No S3 bucket is named. Set storage.storage_root to it, or give s3://BUCKET/PREFIX.")
    from unstall.emulate.s3 import S3Store  # it subclasses Store

    return S3Store(
        "s3://" + "/".join(part for part in rest.split("/") if part not in ("", ".")), storage.storage_options
    )
