"""The few settings of a finished run that its report shows, from the configuration saved beside it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from unstall.common.errors import UsageError
from unstall.emulate.config.editing import find_node
from unstall.emulate.config.interpolation import Resolver
from unstall.emulate.config.nodes import Node, config_error
from unstall.emulate.config.validation import read_value
from unstall.emulate.config.yaml_file import read_yaml

_CONFIG, _USUAL_FOLDER = "config.yaml", ".hydra"


@dataclass(frozen=True, kw_only=True)
class Settings:
    """With DLIO's defaults."""

    name: str = "default"
    batch_size: int = 1
    batch_size_eval: int = 1
    evaluates: bool = False
    sample_bytes: float | None = None


def read(folder: Path, hydra_folder: str | None, fallbacks: Mapping[str, object]) -> Settings:
    """`name`, `batch_size`, `batch_size_eval` and `do_eval` of `fallbacks` fill in what the configuration lacks.

    The results themselves answer the other flags. None is a flag that was not given.
    """
    path = _find(folder, hydra_folder)
    if path is None and fallbacks.get("batch_size") is None:
        raise UsageError(
            f"No subfolder of {folder} holds a {_CONFIG}. Name the folder of the saved configuration with "
            "--hydra-folder, or give --batch-size and --name instead."
        )
    root = read_yaml(path) if path else Node({"workload": Node({}, "")}, "")
    workload = root.child("workload")
    if workload is None or not isinstance(workload.value, dict):
        raise config_error(str(path), "it has no `workload:` section. Name the run's own folder with --hydra-folder.")

    def setting(key: str, kind: type, flag: str = "") -> Any:
        parts = tuple(key.split("."))
        node = find_node(workload, parts)
        if node is None or node.value is None:
            given = fallbacks.get(flag)
            node = Node(given, f"--{flag.replace('_', '-')}") if given not in (None, "") else None
        elif kind is not str:  # a name stays as written, or it could bring the reader's environment into the report
            node = Resolver(root, datetime.now()).resolve(node, ("workload", *parts))
        return None if node is None else read_value(node, kind, key, [])

    has_shape = find_node(workload, ("dataset", "record_dims")) is not None
    found = {
        "name": setting("model.name", str, "name"),
        "batch_size": setting("reader.batch_size", int, "batch_size"),
        "batch_size_eval": setting("reader.batch_size_eval", int, "batch_size_eval"),
        "evaluates": setting("workflow.evaluation", bool, "do_eval"),
        "sample_bytes": None if has_shape else setting("dataset.record_length_bytes", float),
    }
    return Settings(**{name: value for name, value in found.items() if value is not None})


def _find(folder: Path, hydra_folder: str | None) -> Path | None:
    path = folder / (hydra_folder or _USUAL_FOLDER) / _CONFIG
    if os.path.isfile(path):
        return path
    if hydra_folder:
        raise UsageError(f"{path} is missing. Correct --hydra-folder, or leave it out to have the folder found.")
    found = sorted(one for one in folder.glob(f"*/{_CONFIG}") if os.path.isfile(one))
    if len(found) > 1:
        choices = ", ".join(one.parent.name for one in found[:5])
        raise UsageError(f"Several subfolders of {folder} hold a {_CONFIG}: {choices}. Choose one with --hydra-folder.")
    return found[0] if found else None
