"""Checkpoint files in TensorFlow's format, written and read by TensorFlow itself."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from unstall.common.errors import UnstallError, UsageError
from unstall.emulate.checkpoints.base import CheckpointFormat, stored_tensor_bytes, sync_path
from unstall.emulate.checkpoints.layout import CheckpointFile, Tensor
from unstall.emulate.config.workload import Checkpoint
from unstall.emulate.storage import Store

USE_PYTORCH = "++workload.framework=pytorch, whose checkpoints unstall streams without any framework"
_INDEX_SUFFIX = ".index"
_DATA_SUFFIX = ".data-00000-of-00001"
_DTYPE_NAMES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}


class TensorflowFormat(CheckpointFormat):
    """The format of `tf.train.Checkpoint`, which needs a rank's whole state in memory."""

    def __init__(self, store: Store, settings: Checkpoint) -> None:
        if not store.is_local:
            raise UsageError(f"framework is tensorflow, which cannot write to an object store. Use {USE_PYTORCH}.")
        if importlib.util.find_spec("tensorflow") is None:
            raise _unavailable_error("is not installed")
        super().__init__(store, settings)
        self._states: dict[str, Any] = {}

    def file_name(self, file: CheckpointFile) -> str:
        return f"{file.name}.pb-1"

    def check_stored(self, path: str, file: CheckpointFile) -> None:
        stored_tensor_bytes(path + _DATA_SUFFIX, file, self.store.size(path + _DATA_SUFFIX))
        if not self.store.size(index := path + _INDEX_SUFFIX):
            raise UnstallError(f"The checkpoint file {index} is missing or empty. Write the checkpoint again.")

    def prepare(self, files: Sequence[CheckpointFile]) -> None:
        self._states.clear()
        with _use_tensorflow("hold the tensors for", self.store.root) as tf:
            for file in files:
                state = file.build_state_dict(lambda _, tensor: self._create_variable(tf, tensor))
                self._states[file.name] = tf.train.Checkpoint(**state)

    def save(self, path: str, file: CheckpointFile) -> None:
        with _use_tensorflow("write", path):
            self._states[file.name].write(os.path.abspath(path))
        if self.settings.fsync:
            sync_path(path + _DATA_SUFFIX)
            sync_path(path + _INDEX_SUFFIX)

    def load(self, path: str, file: CheckpointFile) -> int:
        self._states.clear()  # This makes room for what is loaded.
        with _use_tensorflow("read", path) as tf:
            prefix = os.path.abspath(path)
            dtype_by_name = tf.compat.v1.train.NewCheckpointReader(prefix).get_variable_to_dtype_map()
            names = sorted(dtype_by_name)
            dtypes = [dtype_by_name[name] for name in names]
            tf.raw_ops.RestoreV2(prefix=prefix, tensor_names=names, shape_and_slices=[""] * len(names), dtypes=dtypes)
        return stored_tensor_bytes(path + _DATA_SUFFIX, file, self.store.size(path + _DATA_SUFFIX))

    def _create_variable(self, tf: Any, tensor: Tensor) -> Any:
        dtype = tf.as_dtype(_DTYPE_NAMES.get(tensor.datatype, tensor.datatype)).as_numpy_dtype
        if self.settings.randomize_tensor:
            values = np.random.SFC64().random_raw(tensor.bytes // 8 + 1).view(dtype)[: tensor.elements]
        else:
            values = np.ones(tensor.elements, dtype)
        return tf.Variable(values, trainable=False)


def import_tensorflow() -> Any:
    try:
        return importlib.import_module("tensorflow")
    except ImportError as error:
        raise _unavailable_error(f"cannot be imported ({error})") from error


def _unavailable_error(reason: str) -> UnstallError:
    return UnstallError(
        f"framework is tensorflow, so checkpoints need TensorFlow, which {reason}. Install it, or use {USE_PYTORCH}."
    )


@contextlib.contextmanager
def _use_tensorflow(verb: str, path: str) -> Iterator[Any]:
    """Yield TensorFlow with the CPU as its device, and turn its failures into an UnstallError."""
    tf = import_tensorflow()
    try:
        with tf.device("CPU:0"):
            yield tf
    except (tf.errors.OpError, RuntimeError, IndexError, ValueError, MemoryError) as error:
        cause = " ".join(str(error).rpartition("}} ")[2].split()).rstrip(".") or "out of memory"
        raise UnstallError(
            f"TensorFlow cannot {verb} {path}: {cause}. Check free space and memory, and write the checkpoint again."
        ) from error
