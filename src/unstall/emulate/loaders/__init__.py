"""The data loaders that a workload can name. Each yields, for every batch of an epoch, the bytes that it read."""

from __future__ import annotations

from unstall.emulate.loaders.shard import Loader, Shard


def create_loader(shard: Shard) -> Loader:
    """Return the loader that `reader.data_loader` names. Only its own framework is imported."""
    if shard.workload.reader.data_loader == "pytorch":
        from unstall.emulate.loaders.torch_loader import TorchLoader

        return TorchLoader(shard)
    if shard.workload.reader.data_loader == "tensorflow":
        from unstall.emulate.loaders.tensorflow_loader import TensorflowLoader

        return TensorflowLoader(shard)
    from unstall.emulate.loaders.builtin_loader import BuiltinLoader

    return BuiltinLoader(shard)
