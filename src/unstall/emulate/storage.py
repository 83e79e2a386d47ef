"""Where an emulation keeps its files: in a folder of a file system, or under a prefix in an S3 bucket."""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, BinaryIO, ClassVar, cast

from unstall.common.errors import UnstallError, UsageError
from unstall.common.extras import import_extra
from unstall.common.masking.allow_list import is_secret
from unstall.common.masking.text import mask_echoes
from unstall.common.masking.words import MASK
from unstall.emulate.config.workload import Storage, StorageOptions, Workload

PARTIAL_SUFFIX = ".unstall-part"
"""A local file has this suffix until it is completely written."""

# These settings are for S3.
_CONNECT_TIMEOUT_SECONDS = 5
_PROBE_TIMEOUT_SECONDS = 10  # A wrong address should fail quickly.
_READ_TIMEOUT_SECONDS = 60
_MAX_CONNECTIONS = 64
_KEYS_PER_DELETE = 1000  # This is S3's limit.
_PART_BYTES = 64 << 20  # S3 takes 10,000 parts, so an object can have 671 GB.

# The key includes the process: a forked child must neither use its parent's connections nor close them.
_clients: dict[tuple[int, StorageOptions, bool], Any] = {}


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


def _get_s3_client(options: StorageOptions, *, retry: bool) -> Any:
    key = (os.getpid(), options, retry)
    if key not in _clients:
        client = import_extra("s3fs", "s3", "An object store").S3FileSystem(
            key=options.access_key_id,
            secret=options.secret_access_key,
            endpoint_url=options.endpoint_url,
            client_kwargs={"region_name": options.region},
            config_kwargs={
                "connect_timeout": _CONNECT_TIMEOUT_SECONDS,
                "read_timeout": _READ_TIMEOUT_SECONDS if retry else _PROBE_TIMEOUT_SECONDS,
                "max_pool_connections": _MAX_CONNECTIONS,
                "retries": {"total_max_attempts": max(1, options.s3_max_attempts) if retry else 1},
                "s3": {"addressing_style": "path" if options.s3_force_path_style else "auto"},
            },
            skip_instance_cache=True,
            use_listings_cache=False,
        )
        client.max_concurrency = 1  # With more, s3fs asks for each object's size before it reads it.
        if not retry:
            client.retries = 1
        _clients.setdefault(key, client)
    return _clients[key]


class S3Store(Store):
    """A prefix in a bucket. The first request has no retries, so a wrong address, key or bucket fails at once."""

    is_local: ClassVar[bool] = False

    def __init__(self, root: str, options: StorageOptions) -> None:
        self.root = root
        self._options = options
        self._bucket = root.removeprefix("s3://").partition("/")[0]
        self._bucket_reached = False

    @contextlib.contextmanager
    def client(self, verb: str, path: str) -> Iterator[Any]:
        """Yield the s3fs file system, and turn its failures into an UnstallError that shows no secret."""
        import_extra("s3fs", "s3", "An object store")
        from aiohttp import ClientError as TransferError
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            if not self._bucket_reached:
                probe = _get_s3_client(self._options, retry=False)
                probe.call_s3("list_objects_v2", Bucket=self._bucket, Prefix=self._key(self.path("")), MaxKeys=1)
                self._bucket_reached = True
            yield _get_s3_client(self._options, retry=True)
        except (OSError, ValueError, BotoCoreError, ClientError, TransferError) as error:
            raise UnstallError(self._mask_secrets(f"Cannot {verb} {path}: {self._explain(error)}")) from None

    def list_folder(self, folder: str) -> Iterator[str]:
        return (name for name, _ in self._list_with_times(folder))

    def changed_since(self, folder: str, reference: str) -> Iterator[str]:
        if (since := self.modified(reference)) is not None:
            # HEAD gives whole seconds, and a listing may give fractions.
            yield from (name for name, modified in self._list_with_times(folder) if int(modified) > since)

    def create(self, path: str) -> BinaryIO:
        with self.client("write", path) as s3:
            return cast(BinaryIO, _S3File(self, path, s3.open(path, "wb", block_size=_PART_BYTES)))

    create_atomic = create

    def open(self, path: str) -> BinaryIO:
        with self.client("read", path) as s3:
            return cast(BinaryIO, _S3File(self, path, s3.open(path, "rb", cache_type="none")))

    def read(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        """Fetch an object, or a range of it, in one request."""
        with self.client("read", path) as s3:
            return cast(bytes, s3.cat_file(path, start=start, end=end))

    def size(self, path: str) -> int | None:
        return self._head(path).get("ContentLength")

    def modified(self, path: str) -> float | None:
        return head["LastModified"].timestamp() if (head := self._head(path)) else None

    def make_folder(self, folder: str) -> None:
        """Check that the bucket can be reached, since it has no folders to make."""
        with self.client("reach", folder):
            pass

    def remove(self, paths: Iterable[str]) -> None:
        objects = ({"Key": key} for key in map(self._key, paths) if key)
        while batch := list(itertools.islice(objects, _KEYS_PER_DELETE)):
            with self.client("remove files from", self.root) as s3:
                answer = s3.call_s3("delete_objects", Bucket=self._bucket, Delete={"Objects": batch, "Quiet": True})
                for error in answer.get("Errors", ()):
                    raise OSError(f"{error['Key']}: {error['Message']}")

    def _key(self, path: str) -> str:
        return path[len(f"s3://{self._bucket}/") :]

    def _head(self, path: str) -> dict[str, Any]:
        with self.client("look at", path) as s3, contextlib.suppress(FileNotFoundError):
            return dict(s3.call_s3("head_object", Bucket=self._bucket, Key=self._key(path)))
        return {}

    def _list_with_times(self, folder: str) -> Iterator[tuple[str, float]]:
        """Yield names and modification times page by page; s3fs's own listing keeps a kilobyte for each object."""
        prefix = self._key(folder.rstrip("/") + "/")
        next_page: dict[str, str] = {}
        while True:
            with self.client("list", folder) as s3:
                page = s3.call_s3("list_objects_v2", Bucket=self._bucket, Prefix=prefix, Delimiter="/", **next_page)
            for subfolder in page.get("CommonPrefixes", ()):
                yield subfolder["Prefix"].removeprefix(prefix), 0
            for item in page.get("Contents", ()):
                if item["Key"] != prefix:
                    yield item["Key"].removeprefix(prefix), item["LastModified"].timestamp()
            if not page.get("IsTruncated"):
                return
            next_page = {"ContinuationToken": page["NextContinuationToken"]}

    def _explain(self, error: Exception) -> str:
        text, error_type = " ".join(str(error).split()).rstrip("."), type(error).__name__
        if isinstance(error, FileNotFoundError):
            if self._bucket_reached:
                return "there is no such object. Check the path."
            return f"there is no bucket {self._bucket}. Create it, or correct storage.storage_root or the folder."
        if isinstance(error, PermissionError) or "Credential" in error_type:
            return (
                f"access is refused ({text}). Check access_key_id and secret_access_key in storage.storage_options, "
                "or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
        if "Connect" in error_type or "Timeout" in error_type:
            server = self._options.endpoint_url or "the S3 server"
            return f"{server} does not answer. Check that it runs, and storage.storage_options.endpoint_url."
        return f"{text}. Check the bucket's name and storage.storage_options."

    def _mask_secrets(self, text: str) -> str:
        configured = (self._options.secret_access_key, self._options.access_key_id)
        inherited = (value for name, value in os.environ.items() if name.startswith("AWS_") and is_secret(name))
        return mask_echoes(text, dict.fromkeys(filter(None, (*configured, *inherited)), MASK))


class _S3File(io.BufferedIOBase):
    """An s3fs file whose failures are explained, and whose upload is abandoned if its `with` block fails."""

    def __init__(self, store: S3Store, path: str, file: Any) -> None:
        self._store, self._path, self._file = store, path, file

    def readable(self) -> bool:
        return bool(self._file.mode == "rb")

    seekable = readable

    def writable(self) -> bool:
        return not self.readable()

    def tell(self) -> int:
        return int(self._file.tell())

    def seek(self, offset: int, whence: int = 0) -> int:
        return int(self._file.seek(offset, whence)) if self.readable() else super().seek(offset, whence)

    def read(self, size: int | None = -1) -> bytes:
        with self._store.client("read", self._path):
            return cast(bytes, self._file.read(size))

    def write(self, data: Any) -> int:
        with self._store.client("write", self._path):
            return int(self._file.write(data))

    def close(self) -> None:
        try:
            with self._store.client("write", self._path):
                self._file.close()
        finally:
            super().close()

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type and self.writable() and not self._file.closed:
            with contextlib.suppress(UnstallError), self._store.client("write", self._path):
                self._file.discard()
            self._file.closed = True
        self.close()


def data_store(workload: Workload) -> Store:
    """Return the store of the dataset. A relative folder is below `storage.storage_root`."""
    return _create_store(workload.storage, workload.dataset.data_folder, under_root=True)


def checkpoint_store(workload: Workload) -> Store:
    """Return the store of the checkpoints. As in DLIO, a local folder ignores `storage.storage_root`."""
    return _create_store(workload.storage, workload.checkpoint.checkpoint_folder, under_root=False)


def _create_store(storage: Storage, folder: str, *, under_root: bool) -> Store:
    root = storage.storage_root
    if storage.storage_type == "aistore":
        raise UsageError(
            "storage.storage_type is aistore, which unstall cannot use. Use AIStore's S3 interface: "
            "storage_type s3, with its address in storage.storage_options.endpoint_url."
        )
    if "\0" in folder + root:
        raise UsageError(f"The path {folder!r} under {root!r} has a NUL character. Remove it.")
    if "://" in folder:
        url = folder
    elif storage.storage_type == "s3" or (under_root and "://" in root):
        url = f"{root}/{folder}" if "://" in root else f"s3://{root}/{folder}"
    else:
        return LocalStore(os.path.normpath(os.path.join(root, folder) if under_root else folder))
    scheme, _, location = url.partition("://")
    if scheme != "s3":
        raise UsageError(f"unstall cannot use {scheme}:// addresses. Give a local path or s3://BUCKET/PREFIX.")
    parts = location.split("/")
    if parts[0] in ("", ".", ".."):
        raise UsageError("No S3 bucket is named. Set storage.storage_root to it, or give s3://BUCKET/PREFIX.")
    return S3Store("s3://" + "/".join(part for part in parts if part not in ("", ".")), storage.storage_options)
