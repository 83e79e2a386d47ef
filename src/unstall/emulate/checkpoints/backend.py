"""What the frameworks' checkpoint files have in common."""

from __future__ import annotations

import errno
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from unstall.common.errors import UnstallError
from unstall.emulate.checkpoints.sizes import File
from unstall.emulate.config.workload import Checkpoint
from unstall.emulate.stores import Store, explained

_TO_READ = "Read with the model, parallelism, framework and number of ranks that wrote it, or write it again."


@dataclass
class Backend(ABC):
    """Writes and reads the files of one framework. A `path` is a file's folder and its `name`."""

    store: Store
    settings: Checkpoint

    @abstractmethod
    def name(self, file: File) -> str:
        """With the extension."""

    @abstractmethod
    def check(self, path: str, file: File) -> None:
        """Raises UnstallError unless it is there with the right size. Reads none of it."""

    @abstractmethod
    def prepare(self, files: Sequence[File]) -> None:
        """Make new content for them."""

    @abstractmethod
    def save(self, path: str, file: File) -> None:
        """One that was prepared."""

    @abstractmethod
    def load(self, path: str, file: File) -> int:
        """The bytes of the tensors that were read."""


def most_overhead(file: File) -> int:
    """A bound on the bytes beside the tensors, whoever wrote them."""
    return 2048 + 512 * len(file.tensors)


def tensor_bytes(path: str, file: File, size: int | None) -> int:
    """Those in a stored file of that size. Raises UnstallError if it cannot be `file`."""
    if size is None:
        raise UnstallError(f"The checkpoint file {path} is missing. {_TO_READ}")
    for expected in (file.bytes, file.bytes // file.copies):
        if expected <= size <= expected + most_overhead(file):
            return expected
    raise UnstallError(f"{path} has {size:,} bytes, but this workload's tensors in it have {file.bytes:,}. {_TO_READ}")


def sync(path: str) -> None:
    """A closed file, or a folder."""
    with explained("sync", path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno != errno.EINVAL or not os.path.isdir(path):  # some file systems cannot sync a folder
                raise
        finally:
            os.close(descriptor)
