"""Which files and tensors each rank writes for one checkpoint. Arithmetic only."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from unstall.common import units
from unstall.common.errors import UsageError
from unstall.emulate.config.workload import Datatype, Model, Workload

ELEMENT_BYTES: dict[Datatype, int] = {"int8": 1, "uint8": 1, "fp16": 2, "bf16": 2, "fp32": 4, "fp64": 8}
MAX_LAYERS, MAX_TENSORS = 10_000, 100_000


@dataclass(frozen=True)
class Tensor:
    """A flat one."""

    keys: tuple[str, ...]
    """Its place in the file's nested dicts."""
    elements: int
    datatype: Datatype = "int8"

    @property
    def bytes(self) -> int:
        """Of its elements."""
        return self.elements * ELEMENT_BYTES[self.datatype]


@dataclass(frozen=True)
class File:
    """One file of a checkpoint."""

    name: str
    """Without the extension, which depends on the framework."""
    tensors: tuple[Tensor, ...]
    copies: int = 1
    """DLIO gives all layers the same `layer_parameters` tensors, so its archive is smaller by this factor."""

    @property
    def bytes(self) -> int:
        """Of its tensors."""
        return sum(tensor.bytes for tensor in self.tensors)


def check(workload: Workload, ranks: int) -> None:
    """Raises UsageError unless the model can be spread over that many."""
    _check_model(workload.model)
    data, group = workload.model.parallelism.data, _group(workload.model)
    if workload.checkpoint.mode == "subset":
        if data < 1:
            raise UsageError("checkpoint.mode=subset needs model.parallelism.data: set it to that of the whole job.")
        if ranks > group * data:
            raise UsageError(
                f"{ranks} ranks are no subset of a job of {group * data} (model.parallelism: tensor x pipeline x "
                f"data). Run at most {units.count(group * data, 'rank')}, or raise model.parallelism.data."
            )
    elif data > 0:
        raise UsageError(
            f"model.parallelism.data is {data}, but it follows from the number of ranks. Remove it, or set "
            "checkpoint.mode=subset to play a part of a larger job."
        )
    elif ranks % group:
        nearest = max(1, ranks // group) * group
        raise UsageError(
            f"model.parallelism spreads the model over {group} ranks (tensor x pipeline), but this job has {ranks}. "
            f"Run a multiple of {group}, such as {nearest} or {nearest + group} (mpirun -np {nearest}), or play a part "
            "of the job: ++workload.checkpoint.mode=subset ++workload.model.parallelism.data=1"
        )


def least_ranks(workload: Workload) -> int:
    """The fewest that `check` accepts."""
    return 1 if workload.checkpoint.mode == "subset" else max(1, _group(workload.model))


def parameters(model: Model) -> int:
    """Those of the transformer; 0 without layers."""
    if model.num_layers < 1:
        return 0
    return sum(sum(_layer(model, index, 1)) for index in (0, model.num_layers + 1, model.num_layers + 2)) + (
        model.num_layers * sum(_layer(model, 1, 1))
    )


def files_of(workload: Workload, rank: int, ranks: int) -> tuple[File, ...]:
    """In the order of writing. Some ranks have none."""
    model, group = workload.model, _group(workload.model)
    zero = model.parallelism.zero_stage
    replicas = model.parallelism.data if workload.checkpoint.mode == "subset" else ranks // group
    replica, part = divmod(rank, group)
    if zero == 0 and replica > 0:
        return ()
    shard, files = f"zero_pp_rank_{replica}_mp_rank_{part}", []
    if model.type != "transformer" and model.model_size_bytes > 0:
        files.append(File(f"model_states-{rank}", (Tensor(("a",), model.model_size_bytes),)))
    if zero == 3 or replica == 0:
        layers = _layers(model, part // model.parallelism.tensor, replicas if zero == 3 else 1)
        if zero in (1, 2) and model.parallelism.pipeline > 1:
            files += [File(f"layer_{index}-model_{part}_model_states", layer) for index, layer in layers.items()]
        else:
            whole = tuple(
                Tensor((str(index), *one.keys), one.elements, one.datatype) for index in layers for one in layers[index]
            )
            name = f"model_{part}" if zero in (1, 2) else shard
            files.append(File(f"{name}_model_states", whole, len(layers) if model.layer_parameters else 1))
    files.append(File(f"{shard}_optim_states", _optimizer(model, group * replicas if zero else group)))
    return tuple(file for file in files if file.tensors)


def total_bytes(workload: Workload, ranks: int) -> int:
    """The tensors that the running ranks write for one checkpoint."""
    return sum(file.bytes * writers for file, writers in kinds_of_file(workload, ranks))


def file_count(workload: Workload, ranks: int) -> int:
    """Likewise. TensorFlow stores each as an index and a data file."""
    return sum(writers for _, writers in kinds_of_file(workload, ranks))


def kinds_of_file(workload: Workload, ranks: int) -> Iterator[tuple[File, int]]:
    """Each with the number of ranks that write one like it, so that the cost does not grow with the ranks."""
    tensor, group = workload.model.parallelism.tensor, _group(workload.model)
    for first in range(0, min(group, ranks), tensor):
        leading = min(tensor, ranks - first)
        in_stage = ranks // group * tensor + min(tensor, max(0, ranks % group - first))
        for rank, writers in ((first, leading), (group + first, in_stage - leading)):
            if writers:
                yield from ((file, writers) for file in files_of(workload, rank, ranks))


def _check_model(model: Model) -> None:
    spread = model.parallelism
    positive = {"parallelism.tensor": spread.tensor, "parallelism.pipeline": spread.pipeline}
    if model.num_layers > 0:
        positive["transformer.num_attention_heads"] = model.transformer.num_attention_heads
    for key, value in positive.items():
        if value < 1:
            raise UsageError(f"model.{key} is {value}. Set it to 1 or more.")
    if spread.zero_stage not in range(4):
        raise UsageError(f"model.parallelism.zero_stage is {spread.zero_stage}. Set it to 0, 1, 2 or 3.")
    if spread.zero_stage == 3 and spread.pipeline > 1:
        raise UsageError("ZeRO 3 has no pipeline stages. Set model.parallelism.pipeline to 1, or lower zero_stage.")
    if 0 < model.num_layers < spread.pipeline:
        raise UsageError(
            f"model.parallelism.pipeline is {spread.pipeline}, but every stage needs a layer and model.num_layers is "
            f"{model.num_layers}. Lower the first or raise the second."
        )
    listed = max(1, model.num_layers) * len(model.layer_parameters)
    listed += 2 * spread.pipeline * len(model.optimization_groups)
    if max(model.num_layers, spread.pipeline) > MAX_LAYERS or listed > MAX_TENSORS:
        raise UsageError(
            f"A model may have {MAX_LAYERS:,} layers or stages, and {MAX_TENSORS:,} tensors from its lists. Lower "
            "model.num_layers or model.parallelism.pipeline, or shorten layer_parameters or optimization_groups."
        )


def _group(model: Model) -> int:
    """The ranks that hold one copy of the model."""
    return model.parallelism.tensor * model.parallelism.pipeline


def _layers(model: Model, stage: int, shards: int) -> dict[int, tuple[Tensor, ...]]:
    if model.num_layers < 1:
        return {}
    tensor, stages = model.parallelism.tensor, model.parallelism.pipeline
    each, extra = divmod(model.num_layers, stages)
    start, end = (1 + one * each + min(one, extra) for one in (stage, stage + 1))
    if model.layer_parameters:
        listed = tuple(
            Tensor((str(key),), size // tensor) for key, size in enumerate(model.layer_parameters) if size > 0
        )
        return dict.fromkeys(range(start, end), listed)
    indices = range(0 if stage == 0 else start, end + 2 if stage == stages - 1 else end)
    return {
        index: _numbered([size // shards for size in _layer(model, index, tensor)], model.model_datatype)
        for index in indices
    }


def _layer(model: Model, index: int, tensor: int) -> list[int]:
    """The elements of its tensors: embedding and head, final norm, or norm, attention, norm and gated MLP."""
    shape = model.transformer
    hidden, mlp = shape.hidden_size, shape.hidden_size * shape.ffn_hidden_size
    if index in (0, model.num_layers + 1):
        return [shape.vocab_size * hidden // tensor]
    if index == model.num_layers + 2:
        return [hidden]
    qkv = hidden * (hidden + 2 * (hidden // shape.num_attention_heads) * shape.num_kv_heads)
    return [hidden, qkv // tensor, hidden * hidden // tensor, hidden, 2 * mlp // tensor, mlp // tensor]


def _optimizer(model: Model, shards: int) -> tuple[Tensor, ...]:
    if model.optimization_groups:
        groups = {str(key): size for key, size in enumerate(model.optimization_groups) if size > 0}
        pairs = (Tensor((key, half), size) for key, size in groups.items() for half in "ab")
        return (*pairs, Tensor(("combined",), sum(groups.values())))
    share = parameters(model) // shards
    return _numbered([share, 5 * model.transformer.hidden_size] * 3, model.optimizer_datatype) if share else ()


def _numbered(elements: Sequence[int], datatype: Datatype) -> tuple[Tensor, ...]:
    return tuple(Tensor((str(key),), count, datatype) for key, count in enumerate(elements) if count > 0)
