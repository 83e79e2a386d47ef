"""The store for an S3 bucket, built on s3fs."""

from __future__ import annotations

import contextlib
import io
import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, ClassVar, cast

from unstall.common.errors import UnstallError
from unstall.common.extras import import_extra
from unstall.common.masking.allow_list import is_secret
from unstall.common.masking.text import mask_echoes
from unstall.common.masking.words import MASK
from unstall.emulate.config.workload import StorageOptions
from unstall.emulate.storage.base import Store

_CONNECT_TIMEOUT_SECONDS = 5
_PROBE_TIMEOUT_SECONDS = 10  # A wrong address should fail quickly.
_READ_TIMEOUT_SECONDS = 60
_MAX_CONNECTIONS = 64
_KEYS_PER_DELETE = 1000  # This is S3's limit.
_PART_BYTES = 64 << 20  # S3 takes 10,000 parts, so an object can have 671 GB.

# The key includes the process: a forked child must neither use its parent's connections nor close them.
_clients: dict[tuple[int, StorageOptions, bool], Any] = {}


def _get_client(options: StorageOptions, *, retry: bool) -> Any:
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
                probe = _get_client(self._options, retry=False)
                probe.call_s3("list_objects_v2", Bucket=self._bucket, Prefix=self._key(self.path("")), MaxKeys=1)
                self._bucket_reached = True
            yield _get_client(self._options, retry=True)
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
