"""A store in an S3 bucket, through s3fs."""

from __future__ import annotations

import contextlib
import io
import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, ClassVar, cast

from unstall.common import extras
from unstall.common.errors import UnstallError
from unstall.common.masking.allow_list import is_secret
from unstall.common.masking.text import mask_echoes
from unstall.common.masking.words import MASK
from unstall.emulate.config.workload import StorageOptions
from unstall.emulate.stores import Store

_CONNECT_SECONDS, _FIRST_ANSWER_SECONDS, _ANSWER_SECONDS = 5, 10, 60
_CONNECTIONS = 64
_KEYS_PER_REQUEST = 1000
_PART_BYTES = 64 << 20  # S3 takes 10,000 parts, so an object can have 671 GB

# By process. A forked child must neither use its parent's connections nor close them by dropping them.
_clients: dict[tuple[int, StorageOptions, bool], Any] = {}


def _client(options: StorageOptions, *, patient: bool) -> Any:
    key = (os.getpid(), options, patient)
    if key not in _clients:
        client = extras.need("s3fs", "s3", "An object store").S3FileSystem(
            key=options.access_key_id,
            secret=options.secret_access_key,
            endpoint_url=options.endpoint_url,
            client_kwargs={"region_name": options.region},
            config_kwargs={
                "connect_timeout": _CONNECT_SECONDS,
                "read_timeout": _ANSWER_SECONDS if patient else _FIRST_ANSWER_SECONDS,
                "max_pool_connections": _CONNECTIONS,
                "retries": {"total_max_attempts": max(1, options.s3_max_attempts) if patient else 1},
                "s3": {"addressing_style": "path" if options.s3_force_path_style else "auto"},
            },
            skip_instance_cache=True,
            use_listings_cache=False,
        )
        client.max_concurrency = 1  # or it asks for each object's size before it reads it
        if not patient:
            client.retries = 1
        _clients.setdefault(key, client)
    return _clients[key]


class S3Store(Store):
    """Its first use makes one request without retries, so that a wrong address, key or bucket fails at once."""

    is_local: ClassVar[bool] = False

    def __init__(self, root: str, options: StorageOptions) -> None:
        self.root, self._options, self._reached = root, options, False
        self._bucket = root.split("/")[2]

    def _key(self, path: str) -> str:
        return path[len(f"s3://{self._bucket}/") :]

    @contextlib.contextmanager
    def using(self, verb: str, path: str) -> Iterator[Any]:
        """The s3fs file system, with its failures explained."""
        extras.need("s3fs", "s3", "An object store")
        from aiohttp import ClientError as TransferError
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            if not self._reached:
                first = _client(self._options, patient=False)
                first.call_s3("list_objects_v2", Bucket=self._bucket, Prefix=self._key(self.path("")), MaxKeys=1)
                self._reached = True
            yield _client(self._options, patient=True)
        except (OSError, ValueError, BotoCoreError, ClientError, TransferError) as error:
            raise UnstallError(self._without_secrets(f"Cannot {verb} {path}: {self._why(error)}")) from None

    def _why(self, error: Exception) -> str:
        text, kind = " ".join(str(error).split()).rstrip("."), type(error).__name__
        if isinstance(error, FileNotFoundError):
            if self._reached:
                return "there is no such object. Check the path."
            return f"there is no bucket {self._bucket}. Create it, or correct storage.storage_root or the folder."
        if isinstance(error, PermissionError) or "Credential" in kind:
            return (
                f"access is refused ({text}). Check access_key_id and secret_access_key in storage.storage_options, "
                "or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
        if "Connect" in kind or "Timeout" in kind:
            server = self._options.endpoint_url or "the S3 server"
            return f"{server} does not answer. Check that it runs, and storage.storage_options.endpoint_url."
        return f"{text}. Check the bucket's name and storage.storage_options."

    def _without_secrets(self, text: str) -> str:
        known = (self._options.secret_access_key, self._options.access_key_id)
        variables = (value for name, value in os.environ.items() if name.startswith("AWS_") and is_secret(name))
        return mask_echoes(text, dict.fromkeys(filter(None, (*known, *variables)), MASK))

    def _list(self, folder: str) -> Iterator[tuple[str, float]]:
        """Page by page: s3fs's own listing keeps about a kilobyte for each object."""
        prefix = self._key(folder.rstrip("/") + "/")
        more: dict[str, str] = {}
        while True:
            with self.using("list", folder) as s3:
                page = s3.call_s3("list_objects_v2", Bucket=self._bucket, Prefix=prefix, Delimiter="/", **more)
            yield from ((one["Prefix"][len(prefix) :], 0) for one in page.get("CommonPrefixes", ()))
            objects = (one for one in page.get("Contents", ()) if one["Key"] != prefix)
            yield from ((one["Key"][len(prefix) :], one["LastModified"].timestamp()) for one in objects)
            if not page.get("IsTruncated"):
                return
            more = {"ContinuationToken": page["NextContinuationToken"]}

    def entries(self, folder: str) -> Iterator[str]:
        return (name for name, _ in self._list(folder))

    def newer(self, folder: str, than: float) -> Iterator[str]:
        return (name for name, modified in self._list(folder) if int(modified) > than)  # HEAD has whole seconds

    def create(self, path: str) -> BinaryIO:
        with self.using("write", path) as s3:
            return cast(BinaryIO, _Object(self, path, s3.open(path, "wb", block_size=_PART_BYTES)))

    create_whole = create

    def open(self, path: str) -> BinaryIO:
        with self.using("read", path) as s3:
            return cast(BinaryIO, _Object(self, path, s3.open(path, "rb", cache_type="none")))

    def read(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        """In one request."""
        with self.using("read", path) as s3:
            return cast(bytes, s3.cat_file(path, start=start, end=end))

    def _head(self, path: str) -> dict[str, Any]:
        with self.using("look at", path) as s3, contextlib.suppress(FileNotFoundError):
            return dict(s3.call_s3("head_object", Bucket=self._bucket, Key=self._key(path)))
        return {}

    def size(self, path: str) -> int | None:
        return self._head(path).get("ContentLength")

    def modified(self, path: str) -> float | None:
        return head["LastModified"].timestamp() if (head := self._head(path)) else None

    def make_folder(self, folder: str) -> None:
        with self.using("reach", folder):
            pass  # a bucket has no folders

    def remove(self, path: str) -> None:
        if self._key(path):
            self.remove_files([path])

    def remove_files(self, paths: Iterable[str]) -> None:
        keys = ({"Key": self._key(path)} for path in paths)
        while some := list(itertools.islice(keys, _KEYS_PER_REQUEST)):
            with self.using("remove files from", self.root) as s3:
                answer = s3.call_s3("delete_objects", Bucket=self._bucket, Delete={"Objects": some, "Quiet": True})
                for error in answer.get("Errors", ()):
                    raise OSError(f"{error['Key']}: {error['Message']}")


class _Object(io.BufferedIOBase):
    """An s3fs file whose failures are explained, and whose upload is given up if its `with` block fails."""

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
        with self._store.using("read", self._path):
            return cast(bytes, self._file.read(size))

    def write(self, data: Any) -> int:
        with self._store.using("write", self._path):
            return int(self._file.write(data))

    def close(self) -> None:
        try:
            with self._store.using("write", self._path):
                self._file.close()
        finally:
            super().close()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind and self.writable() and not self._file.closed:
            with contextlib.suppress(UnstallError), self._store.using("write", self._path):
                self._file.discard()
            self._file.closed = True
        self.close()
