"""What the checkpoint formats of the frameworks share."""

from __future__ import annotations

import errno
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from unstall.common.errors import UnstallError
from unstall.emulate.checkpoints.layout import CheckpointFile
from unstall.emulate.config.workload import Checkpoint
from unstall.emulate.storage import Store, explain_errors

_HOW_TO_READ = "Read with the model, parallelism, framework and number of ranks that wrote it, or write it again."


@dataclass
class CheckpointFormat(ABC):
    """Writes and reads the checkpoint files of one framework."""

    store: Store
    settings: Checkpoint

    @abstractmethod
    def file_name(self, file: CheckpointFile) -> str:
        """Return the file's name with this format's extension."""

    @abstractmethod
    def check_stored(self, path: str, file: CheckpointFile) -> None:
        """Raise UnstallError unless the file is there with the right size, without reading any of it."""

    @abstractmethod
    def prepare(self, files: Sequence[CheckpointFile]) -> None:
        """Make new content for the files, so that the timed save does not have to."""

    @abstractmethod
    def save(self, path: str, file: CheckpointFile) -> None:
        """Write a file that was prepared."""

    @abstractmethod
    def load(self, path: str, file: CheckpointFile) -> int:
        """Read a file, and return the bytes of its tensors."""


def max_overhead_bytes(file: CheckpointFile) -> int:
    """Return an upper bound on what any writer stores beside the tensors."""
    return 2048 + 512 * len(file.tensors)


def stored_tensor_bytes(path: str, file: CheckpointFile, stored_size: int | None) -> int:
    """Return the bytes of the tensors in a stored file. Raise UnstallError if it is missing or has another size."""
    if stored_size is None:
        raise UnstallError(f"The checkpoint file {path} is missing. {_HOW_TO_READ}")
    for expected in (file.bytes, file.bytes // file.sharing_layers):
        if expected <= stored_size <= expected + max_overhead_bytes(file):
            return expected
    raise UnstallError(
        f"{path} has {stored_size:,} bytes, but this workload's tensors in it have {file.bytes:,}. {_HOW_TO_READ}"
    )


def sync_path(path: str) -> None:
    """Flush a closed file, or a folder, to its device."""
    with explain_errors("sync", path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno != errno.EINVAL or not os.path.isdir(path):  # Some file systems cannot sync a folder.
                raise
        finally:
            os.close(descriptor)
