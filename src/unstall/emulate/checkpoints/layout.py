"""Which files and tensors each rank writes for one checkpoint. Nothing here touches a store."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from unstall.common import units
from unstall.common.errors import UsageError
from unstall.emulate.config.workload import Datatype, Model, Workload

_ELEMENT_BYTES: dict[Datatype, int] = {"int8": 1, "uint8": 1, "fp16": 2, "bf16": 2, "fp32": 4, "fp64": 8}
# Every tensor is an object in memory, so a mistyped size must not make billions of them.
_MAX_LAYERS = 10_000
_MAX_TENSORS = 100_000


@dataclass(frozen=True)
class Tensor:
    """A one-dimensional tensor. `keys` is its path in the file's nested dicts."""

    keys: tuple[str, ...]
    elements: int
    datatype: Datatype = "int8"

    @property
    def bytes(self) -> int:
        return self.elements * _ELEMENT_BYTES[self.datatype]


@dataclass(frozen=True)
class CheckpointFile:
    """One file of a checkpoint. Its name lacks the extension, which depends on the framework."""

    name: str
    tensors: tuple[Tensor, ...]
    sharing_layers: int = 1
    """DLIO lets all layers share the `layer_parameters` tensors, so its own file is smaller by this factor."""

    @property
    def bytes(self) -> int:
        """Return the size of the tensors, without the file's own overhead."""
        return sum(tensor.bytes for tensor in self.tensors)

    def build_state_dict(self, make_value: Callable[[int, Tensor], object]) -> dict[str, Any]:
        """Return the nested dicts of the file, with `make_value(position, tensor)` in the place of each tensor."""
        state: dict[str, Any] = {}
        for position, tensor in enumerate(self.tensors):
            branch = state
            for key in tensor.keys[:-1]:
                branch = branch.setdefault(key, {})
            branch[tensor.keys[-1]] = make_value(position, tensor)
        return state


def check_parallelism(workload: Workload, ranks: int) -> None:
    """Raise UsageError unless the model can be spread over this many ranks."""
    _check_model(workload.model)
    replicas, replica_ranks = workload.model.parallelism.data, _ranks_per_replica(workload.model)
    if workload.checkpoint.mode == "subset":
        if replicas < 1:
            raise UsageError("checkpoint.mode=subset needs model.parallelism.data: set it to that of the whole job.")
        if ranks > (job_ranks := replica_ranks * replicas):
            raise UsageError(
                f"{ranks} ranks are no subset of a job of {job_ranks} (model.parallelism: tensor x pipeline x "
                f"data). Run at most {units.count(job_ranks, 'rank')}, or raise model.parallelism.data."
            )
    elif replicas > 0:
        raise UsageError(
            f"model.parallelism.data is {replicas}, but it follows from the number of ranks. Remove it, or set "
            "checkpoint.mode=subset to play a part of a larger job."
        )
    elif ranks % replica_ranks:
        nearest = max(1, ranks // replica_ranks) * replica_ranks
        raise UsageError(
            f"model.parallelism spreads the model over {replica_ranks} ranks (tensor x pipeline), but this job has "
            f"{ranks}. Run a multiple of {replica_ranks}, such as {nearest} or {nearest + replica_ranks} "
            f"(mpirun -np {nearest}), or play a part of the job: "
            "++workload.checkpoint.mode=subset ++workload.model.parallelism.data=1"
        )


def min_ranks(workload: Workload) -> int:
    """Return the fewest ranks that `check_parallelism` accepts."""
    return 1 if workload.checkpoint.mode == "subset" else max(1, _ranks_per_replica(workload.model))


def count_parameters(model: Model) -> int:
    """Return the number of parameters of the transformer, which is 0 if it has no layers."""
    if model.num_layers < 1:
        return 0
    embedding, block, final_norm = (sum(_layer_sizes(model, index, 1)) for index in (0, 1, model.num_layers + 2))
    return 2 * embedding + model.num_layers * block + final_norm


def rank_files(workload: Workload, rank: int, ranks: int) -> tuple[CheckpointFile, ...]:
    """Return the files that a rank writes, in order, with DeepSpeed's names. Some ranks write none."""
    model, replica_ranks = workload.model, _ranks_per_replica(workload.model)
    zero_stage = model.parallelism.zero_stage
    replicas = model.parallelism.data if workload.checkpoint.mode == "subset" else ranks // replica_ranks
    replica, model_rank = divmod(rank, replica_ranks)
    if zero_stage == 0 and replica > 0:
        return ()
    shard_name, files = f"zero_pp_rank_{replica}_mp_rank_{model_rank}", []
    if model.type != "transformer" and model.model_size_bytes > 0:
        files.append(CheckpointFile(f"model_states-{rank}", (Tensor(("a",), model.model_size_bytes),)))
    if zero_stage == 3 or replica == 0:
        layers = _stage_layers(model, model_rank // model.parallelism.tensor, replicas if zero_stage == 3 else 1)
        if zero_stage in (1, 2) and model.parallelism.pipeline > 1:
            for index, tensors in layers.items():
                files.append(CheckpointFile(f"layer_{index}-model_{model_rank}_model_states", tensors))
        else:
            tensors = tuple(
                replace(tensor, keys=(str(index), *tensor.keys)) for index in layers for tensor in layers[index]
            )
            name = f"model_{model_rank}" if zero_stage in (1, 2) else shard_name
            files.append(CheckpointFile(f"{name}_model_states", tensors, len(layers) if model.layer_parameters else 1))
    optimizer_shards = replica_ranks * replicas if zero_stage else replica_ranks
    files.append(CheckpointFile(f"{shard_name}_optim_states", _optimizer_tensors(model, optimizer_shards)))
    return tuple(file for file in files if file.tensors)


def total_bytes(workload: Workload, ranks: int) -> int:
    """Return the size of the tensors that all running ranks write for one checkpoint."""
    return sum(file.bytes * writers for file, writers in representative_files(workload, ranks))


def count_files(workload: Workload, ranks: int) -> int:
    """Return the number of files in one checkpoint. TensorFlow stores each as an index and a data file."""
    return sum(writers for _, writers in representative_files(workload, ranks))


def representative_files(workload: Workload, ranks: int) -> Iterator[tuple[CheckpointFile, int]]:
    """Yield each kind of file with the number of ranks that write one, at a cost that does not grow with the ranks."""
    stage_ranks, replica_ranks = workload.model.parallelism.tensor, _ranks_per_replica(workload.model)
    whole_replicas, leftover_ranks = divmod(ranks, replica_ranks)
    for first_rank in range(0, min(replica_ranks, ranks), stage_ranks):  # This is each pipeline stage's first rank.
        in_first_replica = min(stage_ranks, ranks - first_rank)
        in_all_replicas = whole_replicas * stage_ranks + min(stage_ranks, max(0, leftover_ranks - first_rank))
        writers_by_rank = {first_rank: in_first_replica, replica_ranks + first_rank: in_all_replicas - in_first_replica}
        for rank, writers in writers_by_rank.items():
            if writers:
                yield from ((file, writers) for file in rank_files(workload, rank, ranks))


def _check_model(model: Model) -> None:
    parallelism = model.parallelism
    must_be_positive = {"parallelism.tensor": parallelism.tensor, "parallelism.pipeline": parallelism.pipeline}
    if model.num_layers > 0:
        must_be_positive["transformer.num_attention_heads"] = model.transformer.num_attention_heads
    for key, value in must_be_positive.items():
        if value < 1:
            raise UsageError(f"model.{key} is {value}. Set it to 1 or more.")
    if parallelism.zero_stage not in range(4):
        raise UsageError(f"model.parallelism.zero_stage is {parallelism.zero_stage}. Set it to 0, 1, 2 or 3.")
    if parallelism.zero_stage == 3 and parallelism.pipeline > 1:
        raise UsageError("ZeRO 3 has no pipeline stages. Set model.parallelism.pipeline to 1, or lower zero_stage.")
    if 0 < model.num_layers < parallelism.pipeline:
        raise UsageError(
            f"model.parallelism.pipeline is {parallelism.pipeline}, but every stage needs a layer and "
            f"model.num_layers is {model.num_layers}. Lower the first or raise the second."
        )
    listed_tensors = max(1, model.num_layers) * len(model.layer_parameters)
    listed_tensors += 2 * parallelism.pipeline * len(model.optimization_groups)
    if max(model.num_layers, parallelism.pipeline) > _MAX_LAYERS or listed_tensors > _MAX_TENSORS:
        raise UsageError(
            f"A model may have {_MAX_LAYERS:,} layers or stages, and {_MAX_TENSORS:,} tensors from its lists. Lower "
            "model.num_layers or model.parallelism.pipeline, or shorten layer_parameters or optimization_groups."
        )


def _ranks_per_replica(model: Model) -> int:
    return model.parallelism.tensor * model.parallelism.pipeline


def _stage_layers(model: Model, stage: int, shards: int) -> dict[int, tuple[Tensor, ...]]:
    """Return one rank's tensors of each layer of a pipeline stage, by the layer's index."""
    if model.num_layers < 1:
        return {}
    tensor_ranks, stages = model.parallelism.tensor, model.parallelism.pipeline
    layers_per_stage, extra_layers = divmod(model.num_layers, stages)
    start, end = (1 + edge * layers_per_stage + min(edge, extra_layers) for edge in (stage, stage + 1))
    if model.layer_parameters:
        sizes = enumerate(model.layer_parameters)
        tensors = tuple(Tensor((str(key),), size // tensor_ranks) for key, size in sizes if size > 0)
        return dict.fromkeys(range(start, end), tensors)
    # The first stage also has the embedding, and the last has the head and the final norm.
    indices = range(0 if stage == 0 else start, end + 2 if stage == stages - 1 else end)
    sizes_by_index = {index: [size // shards for size in _layer_sizes(model, index, tensor_ranks)] for index in indices}
    return {index: _number_tensors(sizes, model.model_datatype) for index, sizes in sizes_by_index.items()}


def _layer_sizes(model: Model, index: int, tensor_ranks: int) -> list[int]:
    """Return the elements of each tensor of a layer: the embedding, a block, the head or the final norm."""
    transformer, hidden = model.transformer, model.transformer.hidden_size
    if index in (0, model.num_layers + 1):
        return [transformer.vocab_size * hidden // tensor_ranks]
    if index == model.num_layers + 2:
        return [hidden]
    qkv = hidden * (hidden + 2 * (hidden // transformer.num_attention_heads) * transformer.num_kv_heads)
    projection, mlp = hidden * hidden, hidden * transformer.ffn_hidden_size
    # A block is a norm, attention, another norm and a gated MLP.
    return [
        *(hidden, qkv // tensor_ranks, projection // tensor_ranks),
        *(hidden, 2 * mlp // tensor_ranks, mlp // tensor_ranks),
    ]


def _optimizer_tensors(model: Model, shards: int) -> tuple[Tensor, ...]:
    if model.optimization_groups:
        groups = {str(key): size for key, size in enumerate(model.optimization_groups) if size > 0}
        pairs = (Tensor((key, half), size) for key, size in groups.items() for half in "ab")
        return (*pairs, Tensor(("combined",), sum(groups.values())))
    if not (parameters := count_parameters(model) // shards):
        return ()
    # As in DLIO, each of Adam's three states has one large tensor and one small.
    return _number_tensors([parameters, 5 * model.transformer.hidden_size] * 3, model.optimizer_datatype)


def _number_tensors(sizes: Sequence[int], datatype: Datatype) -> tuple[Tensor, ...]:
    return tuple(Tensor((str(key),), elements, datatype) for key, elements in enumerate(sizes) if elements > 0)
