"""The bundled workloads, which presets.yaml holds."""

from __future__ import annotations

import functools
from importlib import resources
from typing import Any

import yaml

from unstall.common import units
from unstall.emulate.config.yaml_file import YAML_LOADER


def list_presets() -> list[tuple[str, str]]:
    """Return each preset's name and a one-line description of it, in alphabetical order."""
    return [(name, f"{preset['source']}: {_describe(preset)}") for name, preset in sorted(_read_presets().items())]


def find_preset(name: str) -> dict[str, Any] | None:
    """Return a preset's keys as a workload file would have them. The caller must not change the sections."""
    preset = _read_presets().get(name)
    return preset and {section: value for section, value in preset.items() if section != "source"}


@functools.cache
def _read_presets() -> dict[str, dict[str, Any]]:
    text = (resources.files(__package__) / "presets.yaml").read_text(encoding="utf-8")
    return dict(yaml.load(text, YAML_LOADER))


def _describe(preset: dict[str, Any]) -> str:
    if "dataset" not in preset:
        layers, split = preset["model"]["num_layers"], preset["model"]["parallelism"]
        return f"checkpoint {layers} layers, TP {split['tensor']} x PP {split['pipeline']}, ZeRO {split['zero_stage']}"
    dataset = preset["dataset"]
    files = dataset["num_files_train"]
    size = units.size(round(files * dataset["num_samples_per_file"] * dataset["record_length_bytes"]))
    data = f"{size} in {units.count(files, dataset['format'] + ' file')}"
    if "train" not in preset:
        return f"generate {data}"
    batch_size, step_seconds = preset["reader"]["batch_size"], preset["train"]["computation_time"]
    return f"train on {data}, batches of {batch_size:,} every {step_seconds:g} s"
