"""Checkpoint files in TensorFlow's format, written and read by TensorFlow."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from unstall.common.errors import UnstallError, UsageError
from unstall.emulate.checkpoints.backend import Backend, sync, tensor_bytes
from unstall.emulate.checkpoints.sizes import File, Tensor
from unstall.emulate.config.workload import Checkpoint
from unstall.emulate.stores import Store

_INDEX, _DATA = ".index", ".data-00000-of-00001"
_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}
INSTEAD = "++workload.framework=pytorch, whose checkpoints unstall streams without any framework"


class TensorflowFiles(Backend):
    """Unlike the streamed files, these need a rank's whole state in memory."""

    def __init__(self, store: Store, settings: Checkpoint) -> None:
        if not store.is_local:
            raise UsageError(f"framework is tensorflow, which cannot write to an object store. Use {INSTEAD}.")
        if importlib.util.find_spec("tensorflow") is None:
            raise _unavailable("is not installed")
        super().__init__(store, settings)
        self._states: dict[str, Any] = {}

    def name(self, file: File) -> str:
        return f"{file.name}.pb-1"

    def check(self, path: str, file: File) -> None:
        tensor_bytes(path + _DATA, file, self.store.size(path + _DATA))
        if not self.store.size(path + _INDEX):
            raise UnstallError(f"The checkpoint file {path}{_INDEX} is missing or empty. Write the checkpoint again.")

    def prepare(self, files: Sequence[File]) -> None:
        self._states.clear()
        with _tensorflow("hold the tensors for", self.store.root) as tf:
            for file in files:
                tree: dict[str, Any] = {}
                for tensor in file.tensors:
                    branch = tree
                    for key in tensor.keys[:-1]:
                        branch = branch.setdefault(key, {})
                    branch[tensor.keys[-1]] = tf.Variable(self._values(tf, tensor), trainable=False)
                self._states[file.name] = tf.train.Checkpoint(**tree)

    def save(self, path: str, file: File) -> None:
        with _tensorflow("write", path):
            self._states[file.name].write(os.path.abspath(path))
        if self.settings.fsync:
            sync(path + _DATA)
            sync(path + _INDEX)

    def load(self, path: str, file: File) -> int:
        self._states.clear()  # makes room
        with _tensorflow("read", path) as tf:
            prefix = os.path.abspath(path)
            dtypes = tf.compat.v1.train.NewCheckpointReader(prefix).get_variable_to_dtype_map()
            names = sorted(dtypes)
            tf.raw_ops.RestoreV2(
                prefix=prefix, tensor_names=names, shape_and_slices=[""] * len(names), dtypes=[dtypes[n] for n in names]
            )
        return tensor_bytes(path + _DATA, file, self.store.size(path + _DATA))

    def _values(self, tf: Any, tensor: Tensor) -> Any:
        dtype = tf.as_dtype(_DTYPES.get(tensor.datatype, tensor.datatype)).as_numpy_dtype
        if not self.settings.randomize_tensor:
            return np.ones(tensor.elements, dtype)
        return np.random.SFC64().random_raw(tensor.bytes // 8 + 1).view(dtype)[: tensor.elements]


def library() -> Any:
    """TensorFlow, which takes seconds to import."""
    try:
        return importlib.import_module("tensorflow")
    except ImportError as error:
        raise _unavailable(f"cannot be imported ({error})") from error


def _unavailable(why: str) -> UnstallError:
    return UnstallError(
        f"framework is tensorflow, so checkpoints need TensorFlow, which {why}. Install it, or use {INSTEAD}."
    )


@contextlib.contextmanager
def _tensorflow(verb: str, path: str) -> Iterator[Any]:
    tf = library()
    try:
        with tf.device("CPU:0"):
            yield tf
    except (tf.errors.OpError, RuntimeError, IndexError, ValueError, MemoryError) as error:
        cause = " ".join(str(error).rpartition("}} ")[2].split()).rstrip(".") or "out of memory"
        raise UnstallError(
            f"TensorFlow cannot {verb} {path}: {cause}. Check free space and memory, and write the checkpoint again."
        ) from error
