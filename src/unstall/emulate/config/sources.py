"""Find and read the root configuration and the workload, before any override."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from unstall.common.errors import UsageError
from unstall.emulate.config import editing, keys, loading, presets, values
from unstall.emulate.config.nodes import Node, node_of, refusal

MAX_FILES = 16

_SUFFIXES = (".yaml", ".yml")


@dataclass(frozen=True, kw_only=True)
class Root:
    """What Hydra's config.yaml says."""

    name: str = "config"
    choice: Node | None = field(default_factory=lambda: Node("default", "The default workload"))
    """The workload that its `defaults` name."""
    inline: Node | None = None
    """Its own `workload` section."""
    inline_wins: bool = False
    hydra: Node | None = None


def root(config_dirs: Sequence[Path], config_path: Path | None, config_name: str | None) -> Root:
    """The built-in one, unless a flag names another."""
    for flag, folder in [*(("--config-dir", one) for one in config_dirs), ("--config-path", config_path)]:
        if folder is not None and not os.path.isdir(folder):
            raise UsageError(f"{flag} {folder} is not a folder. Name the one that holds workload/.")
    if config_path is None and config_name in (None, "config", "config.yaml"):
        return Root()
    name, folders = config_name or "config", [*([config_path] if config_path else []), *config_dirs]
    path = _first_file(name, folders)
    if path is None:
        searched = ", ".join(map(str, folders)) or "any folder"
        raise UsageError(f"There is no root configuration {name} in {searched}. Check --config-path and --config-name.")
    entries = loading.load(path).value
    for key, node in entries.items():
        if key not in ("defaults", "workload", "hydra"):
            raise refusal(
                node.place,
                f"a root configuration has defaults, workload and hydra, not {keys.shown_name(key)}. "
                f"If this is a workload file, pass it as workload={path}",
            )
    choice, inline_wins = None, True
    for entry in _defaults(entries.get("defaults")):
        group, option = next(iter(entry.value.items())) if isinstance(entry.value, dict) else (entry.text, entry)
        group = group.removeprefix("override ").removeprefix("optional ")
        if group == "workload":
            choice = None if option.value in (None, "???") else option
            inline_wins = "_self_" not in [one.value for one in entries["defaults"].value]
        elif group == "_self_":
            inline_wins = True
        elif not group.startswith("hydra/"):
            raise refusal(entry.place, f"defaults can name a workload, not {keys.shown_name(group)}. Remove the entry.")
    inline, hydra = entries.get("workload"), entries.get("hydra")
    return Root(name=path.stem, choice=choice, inline=inline, inline_wins=inline_wins, hydra=hydra)


def workload(choice: Node, folders: Sequence[Path]) -> tuple[str, Node]:
    """Its name and its keys. `folders` hold workload files, which hide presets of the same name."""
    name = values.text(choice, "workload")
    return Path(name).stem if name.endswith(_SUFFIXES) else name, _workload(choice, folders, [], ())


def merged(layers: Sequence[Node]) -> Node:
    """The later ones win."""
    whole = layers[0] if isinstance(layers[0].value, dict) else Node({}, layers[0].place)
    for layer in layers[whole is layers[0] :]:
        editing.put(whole, (), layer)
    return whole


def _workload(choice: Node, folders: Sequence[Path], read: list[str], above: tuple[Path, ...]) -> Node:
    name = values.text(choice, "workload")
    read.append(name)
    if len(read) > MAX_FILES:
        raise refusal(choice.place, f"defaults lead to more than {MAX_FILES} workloads. Check them for a cycle.")
    is_path = name.endswith(_SUFFIXES) or "/" in name
    path = Path(name) if is_path and not above and os.path.exists(name) else _first_file(name, folders, above)
    if path is None:
        if preset := presets.tree(name.removesuffix(".yaml") if above else name):
            return node_of(preset, f"Preset {name}")
        raise refusal(choice.place, _not_found(name, is_path, folders))
    node = loading.load(path)
    if node.value.keys() == {"workload"}:  # a saved config.yaml
        return merged([node.value["workload"]])
    bases = _defaults(node.value.pop("defaults", None))
    if all(base.value != "_self_" for base in bases):
        bases.append(Node("_self_", node.place))
    nearby, chain = [path.parent, *folders], (*above, path)
    return merged([node if base.value == "_self_" else _workload(base, nearby, read, chain) for base in bases])


def _defaults(node: Node | None) -> list[Node]:
    if node is None or node.value is None:
        return []
    if not isinstance(node.value, list) or any(isinstance(one.value, list) or not one.value for one in node.value):
        raise refusal(node.place, "defaults must be a list of names. Start each line under it with a dash.")
    return list(node.value)


def _first_file(name: str, folders: Sequence[Path], skipped: Sequence[Path] = ()) -> Path | None:
    names = [name] if name.endswith(_SUFFIXES) else [name + suffix for suffix in _SUFFIXES]
    paths = (folder / one for folder in folders for one in names)
    return next((path for path in paths if os.path.isfile(path) and path not in skipped), None)


def _not_found(name: str, is_path: bool, folders: Sequence[Path]) -> str:
    if is_path:
        return f"there is no file {name}. Check the path; a preset is named without .yaml."
    own = sorted(path.stem for folder in folders for suffix in _SUFFIXES for path in folder.glob(f"*{suffix}"))
    searched = "".join(f" or in {folder}" for folder in folders)
    if misplaced := _first_file(name, [*(folder.parent for folder in folders), Path()]):
        return f"there is no workload {name!r} among the presets{searched}. Did you mean workload={misplaced}?"
    choices = dict.fromkeys([*own, *(preset for preset, _ in presets.listed())])
    return f"there is no workload {name!r} among the presets{searched}. {keys.suggestion(name, choices)}"
