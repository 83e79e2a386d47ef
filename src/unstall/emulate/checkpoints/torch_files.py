"""Checkpoint files that `torch.load` reads, streamed without torch."""

from __future__ import annotations

import io
import os
from collections.abc import Sequence
from typing import cast

from unstall.common.errors import UnstallError
from unstall.emulate.checkpoints import archive
from unstall.emulate.checkpoints.backend import Backend, tensor_bytes
from unstall.emulate.checkpoints.content import PIECE_BYTES, Content
from unstall.emulate.checkpoints.sizes import File
from unstall.emulate.config.workload import Checkpoint
from unstall.emulate.stores import Store, explained

_REQUEST_BYTES = 64 << 20


class TorchFiles(Backend):
    """Saving only copies bytes: the pickle and the checksums are made beforehand."""

    def __init__(self, store: Store, settings: Checkpoint) -> None:
        super().__init__(store, settings)
        self._buffer = memoryview(bytearray(PIECE_BYTES if store.is_local else _REQUEST_BYTES))

    def name(self, file: File) -> str:
        return f"{file.name}.{'pt' if self.store.is_local else 'pts3'}"  # as DLIO names them

    def check(self, path: str, file: File) -> None:
        tensor_bytes(path, file, self.store.size(path))

    def prepare(self, files: Sequence[File]) -> None:
        self._content = Content(self.settings.randomize_tensor)
        self._layouts = {file.name: archive.layout(file, self._content.checksum) for file in files}

    def save(self, path: str, file: File) -> None:
        with explained("write", path), self.store.create(path) as stream:
            for part in self._layouts[file.name]:
                for piece in (part,) if isinstance(part, bytes) else self._content.pieces(part):
                    stream.write(piece)
            if self.settings.fsync and self.store.is_local:
                stream.flush()
                os.fsync(stream.fileno())

    def load(self, path: str, file: File) -> int:
        size, tail = 0, b""
        with explained("read", path), self.store.open(path) as stream:
            while count := cast(io.BufferedIOBase, stream).readinto(self._buffer):
                size += count
                tail = (tail + self._buffer[:count][-archive.END_BYTES :])[-archive.END_BYTES :]
        read = tensor_bytes(path, file, size)
        if not archive.is_whole(tail):
            raise UnstallError(f"{path} is cut short, or no torch.save archive. Write the checkpoint again.")
        return read
