"""Put a workload together as Hydra would: the root configuration, the chosen file, then the overrides."""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from unstall.common.errors import UsageError
from unstall.emulate.config import building, checking, editing, hydra, keys, sources, values
from unstall.emulate.config.interpolating import Resolver
from unstall.emulate.config.nodes import Node, refusal
from unstall.emulate.config.overrides import Override, parse
from unstall.emulate.config.workload import Workload


@dataclass(frozen=True, kw_only=True)
class Composed:
    """`tree`, `overrides` and `workload` hold any credentials in the clear; `writing` masks them."""

    name: str
    tree: dict[str, Any] = field(repr=False)
    """What config.yaml holds: the file and the overrides under `workload`, without defaults."""
    overrides: tuple[str, ...] = field(repr=False)
    """As typed, without Hydra's own."""
    run_dir: Path | None
    output_subdir: str | None
    workload: Workload = field(repr=False)
    notes: tuple[str, ...]
    query: str | None


def compose(
    overrides: Sequence[str],
    *,
    config_dirs: Sequence[Path] = (),
    config_path: Path | None = None,
    config_name: str | None = None,
    now: datetime,
) -> Composed:
    """Raises UsageError."""
    parsed = [parse(argument) for argument in overrides]
    root = sources.root(config_dirs, config_path, config_name)
    folders = [folder / "workload" for folder in (config_path, *config_dirs) if folder is not None]
    name, node = _chosen(root, parsed, folders)
    settings: dict[str, Node] = {}
    if root.hydra and root.hydra.value is not None:
        hydra.take(settings, ("hydra",), root.hydra)
    for override in parsed:
        _apply(override, node, settings)
    resolver = Resolver(Node({"workload": node, "hydra": _as_section(settings)}, node.place), now)
    node = resolver.resolved(node, ("workload",))
    given = building.read(node)
    workload = building.build(given)
    checking.check(workload, given.places, f"Workload {name}")
    run_dir, subdir = (_folder(key, settings, resolver, given.notes) for key in (hydra.RUN_DIR, hydra.OUTPUT_SUBDIR))
    return Composed(
        name=name,
        tree={"workload": node.plain()},
        overrides=tuple(typed for typed, one in zip(overrides, parsed, strict=True) if one.key[0] != "hydra"),
        run_dir=Path(run_dir) if run_dir else None,
        output_subdir=subdir,
        workload=workload,
        notes=(*given.notes, *checking.notes(workload)),
        query=given.values.get(keys.QUERY),
    )


def _choice_in(override: Override) -> Node | None:
    value = override.value
    is_choice = override.key == ("workload",) and override.prefix != "~"
    return value if is_choice and value and not isinstance(value.value, dict) else None


def _chosen(root: sources.Root, parsed: Sequence[Override], folders: Sequence[Path]) -> tuple[str, Node]:
    choice = next((node for override in reversed(parsed) if (node := _choice_in(override))), root.choice)
    if choice is None:
        if root.inline is None:
            raise UsageError(f"The root configuration {root.name} names no workload. Add workload=NAME.")
        return root.name, sources.merged([root.inline])
    name, node = sources.workload(choice, folders)
    if root.inline is None:
        return name, node
    return name, sources.merged([node, root.inline] if root.inline_wins else [root.inline, node])


def _apply(override: Override, workload: Node, settings: dict[str, Node]) -> None:
    key = override.key
    if key[0] == "workload":
        if not _choice_in(override):
            editing.apply(workload, override)
    elif key[0] != "hydra":
        # Either the first part is misspelt, or `workload.` is missing.
        near = [] if key[0] in keys.SECTIONS else difflib.get_close_matches(key[0], ["workload", "hydra"], n=1)
        meant = (near[0], *key[1:]) if near else ("workload", *key)
        if meant[0] == "workload":
            keys.check(meant[1:], override.place)
        written = override.prefix + ".".join(meant)
        raise refusal(override.place, f"keys start with workload or hydra. Did you mean {written}?")
    elif override.value is None or override.prefix == "~":
        settings.pop(".".join(key), None)
    else:
        hydra.take(settings, key, override.value)


def _as_section(settings: dict[str, Node]) -> Node:
    """So that ${hydra.run.dir} can be interpolated."""
    run_dir = settings.get(hydra.RUN_DIR)
    return Node({"run": Node({"dir": run_dir}, run_dir.place)} if run_dir else {}, "hydra")


def _folder(key: str, settings: dict[str, Node], resolver: Resolver, notes: list[str]) -> str | None:
    if key not in settings:
        return None
    node = resolver.resolved(settings[key], tuple(key.split(".")))
    if key == hydra.OUTPUT_SUBDIR and node.value is None:
        notes.append(f"{key}=null has no effect here: the configuration is always saved.")
        return None
    folder = values.text(node, key)
    if not folder:
        raise refusal(node.place, f"{key} is empty, perhaps from an unset shell variable. Name a folder.")
    if key == hydra.OUTPUT_SUBDIR and (Path(folder).is_absolute() or ".." in Path(folder).parts):
        raise refusal(node.place, f"{key} must lie inside the output folder. Give it a plain name.")
    return folder
