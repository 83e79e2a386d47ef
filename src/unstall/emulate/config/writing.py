"""From a workload back to YAML, and to the answer of a query. No credential gets through `dump` or `query`."""

from __future__ import annotations

import dataclasses
from typing import Any

import yaml

from unstall.common.masking import allow_list
from unstall.common.masking.words import MASK, mask_urls
from unstall.emulate.config import keys
from unstall.emulate.config.interpolating import escaped
from unstall.emulate.config.overrides import scalar_of
from unstall.emulate.config.values import PARAMETERS
from unstall.emulate.config.workload import Time, Workload

__all__ = ["dump", "masked_tree", "query", "tree_of"]

_NO_FOLDING = 1 << 30


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Quoted also where only Hydra would read a number, as in 1e3."""
        is_text = isinstance(scalar_of(text, "").value, str) and text.isprintable()
        return self.represent_scalar("tag:yaml.org,2002:str", escaped(text), style=None if is_text else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


def dump(tree: dict[str, Any]) -> str:
    """YAML that reads back the same, but for the credentials."""
    return yaml.dump(masked_tree(tree), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=_NO_FOLDING)


def masked_tree(tree: Any, name: str = "") -> Any:
    """A copy without credentials. `name` is the key that holds the tree. Folders stay, so that it can be run again."""
    if isinstance(tree, dict):
        return {key: masked_tree(value, key) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [masked_tree(value, name) for value in tree]
    if tree is not None and allow_list.is_secret(name):
        return MASK
    return mask_urls(tree) if isinstance(tree, str) else tree


def tree_of(workload: Workload, *, with_defaults: bool) -> dict[str, Any]:
    """The keys of a workload file, with no `workload` above them."""
    tree: dict[str, Any] = _plain(workload, with_defaults)
    return tree or {"framework": workload.framework}  # an empty file is refused


def query(workload: Workload, key: str) -> object:
    """The effective value, under any of the key's names. None for an unknown key."""
    name = keys.canonical(tuple(key.removeprefix("workload.").split(".")))
    parts = (f"{keys.STDEVS[name]}.stdev" if name in keys.STDEVS else name).split(".")
    value: Any = workload
    for part in parts:
        if not dataclasses.is_dataclass(value) or part not in vars(value):
            return None
        value = getattr(value, part)
    return masked_tree(_plain(value, with_defaults=True), parts[-1])


def _plain(value: Any, with_defaults: bool) -> Any:
    if isinstance(value, Time):
        if value.type == "normal" and not value.stdev:
            return value.mean
        return {"type": value.type, **{name: getattr(value, name) for name in PARAMETERS[value.type]}}
    if dataclasses.is_dataclass(value):
        fields = [one for one in dataclasses.fields(value) if with_defaults or getattr(value, one.name) != one.default]
        return {one.name: _plain(getattr(value, one.name), with_defaults) for one in fields}
    return [_plain(item, with_defaults) for item in value] if isinstance(value, tuple) else value
