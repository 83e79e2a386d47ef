"""The bundled workloads: the figures of MLPerf Storage and of DLIO's common ones."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from unstall.common import units

Tree = dict[str, Any]
_Preset = tuple[str, str, Tree]

_MLPERF, _DLIO = "MLPerf Storage", "DLIO"
_SHUFFLED = {"file_shuffle": "seed", "sample_shuffle": "seed"}
_FLUX_COLUMNS = {"t5_encodings": 524328, "clip_encodings": 409, "mean": 8232, "logvar": 8232, "timestamp": 7}
# One letter a column, and a capital for one that training reads.
_DLRM_TYPES = {"b": "int8", "h": "float16", "f": "float32", "d": "float64"}
_DLRM_COLUMNS = (
    "hhddfhfbhbfFdfbhfFFhDdddhFfhhfdFdfhhdbbbhFhFdbdddFfbbFffbfHFdhdbfhbFHfhFhfFDhbfdbbffhbhbFbFFHFDdFHbh"
    "hdhfdhhfdfddbhhbBDfbhhbbbhbbfbhfdhhdhFddhFbbdfdFddbbbdDFfbFhFhFhdhdhfBdhbdbbbbhhBdddhdBbhFdbdfdFfddh"
)
# name: source, model's name, layers, vocabulary, hidden, FFN, heads, kv heads, tensor, pipeline, ZeRO stage
_LLAMAS = {
    "llama3_8b": (_MLPERF, "llama_8b", 32, 128256, 4096, 14336, 32, 8, 1, 1, 3),
    "llama3_70b": (_MLPERF, "llama_70b", 80, 128256, 8192, 28672, 128, 8, 8, 1, 3),
    "llama3_405b": (_MLPERF, "llama_405b", 126, 128256, 16384, 53248, 128, 8, 8, 32, 1),
    "llama3_1t": (_MLPERF, "llama_1t", 128, 128256, 25872, 98304, 192, 32, 8, 64, 1),
    "llama_7b": (_DLIO, "llama_7b", 32, 32000, 4096, 11008, 32, 32, 1, 1, 1),
    "llama_7b_zero3": (_DLIO, "llama_7b_zero3", 32, 32000, 4096, 11008, 32, 32, 1, 1, 3),
    "llama_8b_zero3": (_DLIO, "llama_8b_zero3", 32, 128256, 4096, 14336, 32, 8, 1, 1, 3),
    "llama_70b": (_DLIO, "llama_70b", 80, 128256, 8192, 28672, 128, 8, 8, 4, 1),
    "llama_70b_zero3": (_DLIO, "llama_70b", 80, 128256, 8192, 28672, 128, 8, 8, 1, 3),
    "llama_405b": (_DLIO, "llama_405b", 126, 128256, 16384, 53248, 128, 8, 8, 32, 1),
    "llama_1t": (_DLIO, "llama_1t", 128, 128256, 25872, 98304, 192, 32, 8, 64, 1),
}


def listed() -> list[tuple[str, str]]:
    """Each preset's name, and one line about it."""
    return [(name, f"{source}: {_described(tree)}") for name, (source, tree) in _all().items()]


def tree(name: str) -> Tree | None:
    """The keys, as a file would have them. The caller must not change them."""
    return _all()[name][1] if name in _all() else None


@functools.cache
def _all() -> dict[str, tuple[str, Tree]]:
    made = (*_unet3d(), *_resnet50(), *_cosmoflow(), *_retinanet(), *_flux(), *_dlrm(), *_llamas(), *_others())
    return {name: (source, tree) for name, source, tree in sorted(made, key=lambda preset: preset[0])}


def _unet3d() -> Iterator[_Preset]:
    base = _with(
        _training("unet3d", "data/unet3d/", "npz", 168, 1, 146600628),
        model={"type": "cnn", "model_size_bytes": 499153191},
        workflow={"checkpoint": True},
        dataset={"record_length_bytes_stdev": 68341808, "record_length_bytes_resize": 2097152},
        reader={"read_threads": 4, **_SHUFFLED},
        train={"epochs": 5},
        checkpoint={
            "checkpoint_folder": "checkpoints/unet3d",
            "checkpoint_after_epoch": 5,
            "epochs_between_checkpoints": 2,
        },
    )
    yield from _mlperf(base, 0.9, a100=(7, 0.636), h100=(7, 0.323))
    larger = _with(base, workflow={"checkpoint": False}, dataset={"num_files_train": 7200}, metric={"au": 0.9})
    yield "unet3d_b200", _MLPERF, _paced(larger, 7, 0.162)
    for name in ("unet3d", "unet3d_v100"):
        yield name, _DLIO, _paced(base, 4, 1.3604)


def _resnet50() -> Iterator[_Preset]:
    base = _with(
        _training("resnet50", "data/resnet50", "tfrecord", 1024, 1251, 114660.07),
        model={"type": "cnn"},
        dataset={"record_length_bytes_resize": 150528},
        reader={"read_threads": 8, "computation_threads": 8},
    )
    yield from _mlperf(_with(base, train={"epochs": 5}), 0.9, a100=(400, 0.435), h100=(400, 0.224))
    yield "resnet50_v100", _DLIO, _paced(_with(base, train={"epochs": 5}, reader={"batch_size_eval": 128}), 64, 0.195)
    yield "resnet50_tf", _DLIO, _paced(base, 64, 0.098)


def _cosmoflow() -> Iterator[_Preset]:
    base = _with(
        _training("cosmoflow", "data/cosmoflow", "tfrecord", 524288, 1, 2828486),
        dataset={"record_length_bytes_stdev": 71311},
        reader={"read_threads": 4},
        train={"epochs": 5},
    )
    yield from _mlperf(_with(base, reader={**_SHUFFLED, "shuffle_size": 2}), 0.7, a100=(1, 0.00551), h100=(1, 0.0035))
    yield "cosmoflow_v100", _DLIO, _paced(_with(base, model={"type": "CNN"}), 1, 0.00936)


def _retinanet() -> Iterator[_Preset]:
    base = _with(
        _training("retinanet", "data/retinanet/", "jpeg", 1170301, 1, 322957),
        model={"type": "cnn"},
        workflow={"checkpoint": False},
        reader={"read_threads": 8, **_SHUFFLED},
        train={"epochs": 8},
    )
    return _mlperf(base, 0.85, b200=(24, 0.04755), mi355=(32, 0.0634))


def _flux() -> Iterator[_Preset]:
    columns = [{"name": name, "dtype": "float32", "size": size} for name, size in _FLUX_COLUMNS.items()]
    base = _parquet(_training("flux", "data/flux/", "parquet", 4296, 288, 2164832), 8, columns=columns)
    return _mlperf(base, 0.9, b200=(48, 1.35), mi355=(72, 2.025))


def _dlrm() -> Iterator[_Preset]:
    columns = [
        {"name": f"feature_{number:03}", "dtype": _DLRM_TYPES[letter.lower()], "read": letter.isupper()}
        for number, letter in enumerate(_DLRM_COLUMNS)
    ]
    table = _training("dlrm", "data/dlrm/", "parquet", 1024, 4718592, 761)
    base = _with(_parquet(table, 4, row_group_size=6144, columns=columns), reader={"prefetch_size": 2})
    yield from _mlperf(base, 0.7, b200=(16384, 0.000375), mi355=(16384, 0.0005625))
    binary = _with(
        _training("dlrm", "data/dlrm", "indexed_binary", 1, 1024, 671088640),
        dataset={"num_files_eval": 1},
        reader={"sample_shuffle": "random"},
        train={"epochs": 1},
    )
    yield "dlrm", _DLIO, _paced(binary, 1, 0.064296)


def _llamas() -> Iterator[_Preset]:
    for name, (source, model, layers, *sizes, tensor, pipeline, stage) in _LLAMAS.items():
        names = ("vocab_size", "hidden_size", "ffn_hidden_size", "num_attention_heads", "num_kv_heads")
        made = {
            "model": {
                "name": model,
                "type": "transformer",
                "num_layers": layers,
                "model_datatype": "fp16",
                "optimizer_datatype": "fp32",
                "parallelism": {"tensor": tensor, "pipeline": pipeline, "zero_stage": stage},
                "transformer": dict(zip(names, sizes, strict=True)),
            },
            "framework": "pytorch",
            "workflow": {"generate_data": False, "train": False, "checkpoint": True},
        }
        counts = {"time_between_checkpoints": 5, "num_checkpoints_write": 10, "num_checkpoints_read": 10}
        yield (
            name,
            source,
            _with(made, checkpoint={"checkpoint_folder": f"checkpoints/{model}", **counts, "fsync": True}),
        )


def _others() -> Iterator[_Preset]:
    default = _with(
        _training("default", "data/default", "npz", 64, 1, 4096),
        workflow={"evaluation": True, "profiling": False},
        dataset={"num_files_eval": 8, "num_subfolders_train": 2, "num_subfolders_eval": 2},
        reader={"batch_size_eval": 1},
        train={"epochs": 10},
        evaluation={"eval_time": 0.5, "epochs_between_evals": 1},
        profiling={"profiler": "iostat"},
    )
    yield "default", _DLIO, _paced(default, 4, 1.0)
    bert = _with(
        _training("bert", "data/bert", "tfrecord", 500, 313532, 2500),
        model={"model_size_bytes": 4034713312},
        workflow={"checkpoint": True},
        dataset={"file_prefix": "part"},
        reader={"read_threads": 1, "computation_threads": 1, "transfer_size": 262144, **_SHUFFLED},
        train={"seed_change_epoch": False, "total_training_steps": 1000},
        checkpoint={"checkpoint_folder": "checkpoints/bert", "steps_between_checkpoints": 250},
    )
    yield "bert_v100", _DLIO, _paced(bert, 48, 0.968)


def _training(name: str, folder: str, format_: str, files: int, samples: int, length: float) -> Tree:
    framework = "tensorflow" if format_ == "tfrecord" else "pytorch"
    sizes = {"num_files_train": files, "num_samples_per_file": samples, "record_length_bytes": length}
    return {
        "model": {"name": name},
        "framework": framework,
        "workflow": {"generate_data": False, "train": True},
        "dataset": {"data_folder": folder, "format": format_, **sizes},
        "reader": {"data_loader": framework},
    }


def _parquet(base: Tree, threads: int, **layout: Any) -> Tree:
    return _with(
        base,
        workflow={"checkpoint": False},
        dataset={"compression": "none", "parquet": layout},
        reader={"read_threads": threads, "file_shuffle": "seed"},
        train={"epochs": 1},
    )


def _mlperf(base: Tree, least_au: float, **accelerators: tuple[int, float]) -> Iterator[_Preset]:
    """One preset for each accelerator's batch size and step time, and one that generates their data."""
    model = base["model"]["name"]
    for accelerator, (batch, seconds) in accelerators.items():
        yield f"{model}_{accelerator}", _MLPERF, _with(_paced(base, batch, seconds), metric={"au": least_au})
    data = {section: base[section] for section in ("model", "framework", "workflow", "dataset")}
    yield (
        f"{model}_datagen",
        _MLPERF,
        _with(data, workflow={"generate_data": True, "train": False, "checkpoint": False}),
    )


def _paced(base: Tree, batch: int, seconds: float) -> Tree:
    return _with(base, reader={"batch_size": batch}, train={"computation_time": seconds})


def _with(base: Tree, **sections: Tree) -> Tree:
    return {**base, **{name: {**base.get(name, {}), **keys} for name, keys in sections.items()}}


def _described(tree: Tree) -> str:
    if "dataset" not in tree:
        layers, split = tree["model"]["num_layers"], tree["model"]["parallelism"]
        return f"checkpoint {layers} layers, TP {split['tensor']} x PP {split['pipeline']}, ZeRO {split['zero_stage']}"
    dataset = tree["dataset"]
    files = dataset["num_files_train"]
    size = units.size(round(files * dataset["num_samples_per_file"] * dataset["record_length_bytes"]))
    data = f"{size} in {units.count(files, dataset['format'] + ' file')}"
    if "train" not in tree:
        return f"generate {data}"
    return f"train on {data}, batches of {tree['reader']['batch_size']:,} every {tree['train']['computation_time']:g} s"
