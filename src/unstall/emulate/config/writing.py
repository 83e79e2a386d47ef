"""Write a workload as YAML, and answer a query for one key. Credentials are masked in both."""

from __future__ import annotations

import dataclasses
from typing import Any

import yaml

from unstall.common.masking import allow_list
from unstall.common.masking.words import MASK, mask_urls
from unstall.emulate.config import keys
from unstall.emulate.config.interpolation import escape_interpolations
from unstall.emulate.config.nodes import parse_scalar
from unstall.emulate.config.validation import DISTRIBUTION_PARAMETERS
from unstall.emulate.config.workload import Time, Workload

_NO_FOLDING = 1 << 30


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Represent text, in quotes also where only Hydra would read it as a number, as with 1e3."""
        is_text = isinstance(parse_scalar(text, "").value, str) and text.isprintable()
        return self.represent_scalar(
            "tag:yaml.org,2002:str", escape_interpolations(text), style=None if is_text else '"'
        )


_Dumper.add_representer(str, _Dumper.represent_text)


def dump_yaml(tree: dict[str, Any]) -> str:
    """Return YAML that reads back as the same tree, except that credentials are masked."""
    return yaml.dump(mask_credentials(tree), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=_NO_FOLDING)


def mask_credentials(tree: Any, name: str = "") -> Any:
    """Return a copy without credentials; `name` is the tree's own key. Folders stay, so that it can be run again."""
    if isinstance(tree, dict):
        return {key: mask_credentials(value, key) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [mask_credentials(value, name) for value in tree]
    if tree is not None and allow_list.is_secret(name):
        return MASK
    return mask_urls(tree) if isinstance(tree, str) else tree


def workload_to_tree(workload: Workload, *, with_defaults: bool) -> dict[str, Any]:
    """Return the sections of a workload file that describes `workload`."""
    tree: dict[str, Any] = _to_plain(workload, with_defaults)
    return tree or {"framework": workload.framework}  # an empty file is refused


def query_key(workload: Workload, key: str) -> object:
    """Return the effective value of a key under any of its names, or None if there is no such key."""
    name = keys.canonical_name(tuple(key.removeprefix("workload.").split(".")))
    parts = (f"{keys.STDEVS[name]}.stdev" if name in keys.STDEVS else name).split(".")
    value: Any = workload
    for part in parts:
        if not dataclasses.is_dataclass(value) or part not in vars(value):
            return None
        value = getattr(value, part)
    return mask_credentials(_to_plain(value, with_defaults=True), parts[-1])


def _to_plain(value: Any, with_defaults: bool) -> Any:
    if isinstance(value, Time):
        if value.type == "normal" and not value.stdev:
            return value.mean
        return {"type": value.type, **{name: getattr(value, name) for name in DISTRIBUTION_PARAMETERS[value.type]}}
    if dataclasses.is_dataclass(value):
        fields = [
            field for field in dataclasses.fields(value) if with_defaults or getattr(value, field.name) != field.default
        ]
        return {field.name: _to_plain(getattr(value, field.name), with_defaults) for field in fields}
    return [_to_plain(item, with_defaults) for item in value] if isinstance(value, tuple) else value
