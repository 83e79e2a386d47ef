"""Apply overrides to a workload. A key is existing under any of its names, so an override never loses to an old one."""

from __future__ import annotations

from unstall.emulate.config import keys
from unstall.emulate.config.nodes import Key, Node, config_error
from unstall.emulate.config.overrides import Override


def apply_override(workload: Node, override: Override) -> None:
    """Set or delete the key that an override names, which starts with `workload`. Raises UsageError."""
    key, value, place = override.key[1:], override.value, override.place
    existing, name = find_node(workload, key), ".".join(override.key)
    if value is None or override.prefix == "~":
        if existing is None or not key:
            keys.check_key(key, place)
            raise config_error(place, f"the workload has no such key to delete. Remove the override ~{name}.")
        if value is not None and value.value is not None and value.plain() != existing.plain():
            raise config_error(place, f"the key has another value. To delete it whatever its value, write ~{name}")
        _remove(workload, keys.spellings(key))
        return
    keys.check_key(key, place)
    if override.prefix == "" and existing is None:
        raise config_error(place, f"the workload does not set this key. To add it, write ++{name}=...")
    if override.prefix == "+" and existing is not None and existing.value is not None and value.is_scalar:
        raise config_error(place, f"the workload already sets this key. To change it, write ++{name}=...")
    set_node(workload, key, value)


def find_node(workload: Node, key: Key) -> Node | None:
    """Return the node that a key has under any of its names."""
    model = workload.child("model")
    if key == ("model", "name") and model and model.is_scalar:
        return model
    return next((node for spelling in keys.spellings(key) if (node := workload.descendant(spelling))), None)


def set_node(workload: Node, key: Key, value: Node) -> None:
    """Give a key a value. A map is merged into the map that is there, and anything else replaces what is there."""
    existing = find_node(workload, key)
    is_map = existing is not None and isinstance(existing.value, dict)
    if isinstance(value.value, dict) and (is_map or (value.value and keys.canonical_name(key) in keys.SECTIONS)):
        for name, child in value.value.items():
            set_node(workload, (*key, name), child)
    elif key == ("model",) and is_map and value.is_scalar and value.value is not None:
        set_node(workload, ("model", "name"), value)
    elif not key:
        raise config_error(value.place, f"a workload is a map of keys, not {value.describe()}. Check the indentation.")
    elif key[0] in ("reader", "data_reader"):
        section = next((name for name in ("data_reader", "reader") if name in workload.value), key[0])
        _set_path(workload, (section, *key[1:]), value)
    else:
        _remove(workload, keys.spellings(key)[1:])
        _set_path(workload, key, value)


def _set_path(node: Node, key: Key, value: Node) -> None:
    for depth, name in enumerate(key):
        if node.is_scalar:
            node.value, node.spelling = _expand_scalar(node, key[:depth], name), None
        last = depth == len(key) - 1
        if isinstance(node.value, dict):
            node.value[name] = value if last else node.value.get(name, Node({}, value.place))
            node = node.value[name]
        elif item := node.child(name):
            node.value[int(name)] = value if last else item
            node = item
        else:
            listed = ".".join(("workload", *key[:depth]))
            raise config_error(
                value.place, f"{listed} is a list of {len(node.value)}. Give an index from 0, or a new list."
            )


def _expand_scalar(node: Node, key: Key, name: str) -> dict[str, Node]:
    """Return the map that replaces a scalar. A model's bare name and a time's bare mean are kept in it."""
    if isinstance(node.value, str) and "${" in node.value and keys.canonical_name(key) in keys.SECTIONS - {"model"}:
        raise config_error(
            node.place, "an override cannot change part of an interpolated section. Write the section out."
        )
    kept = "name" if key == ("model",) else "mean" if name == "stdev" else None
    return {kept: Node(node.value, node.place, node.spelling)} if kept and node.value is not None else {}


def _remove(workload: Node, spellings: list[Key]) -> None:
    for key in spellings:
        parent = workload.descendant(key[:-1])
        if parent and parent.child(key[-1]):
            del parent.value[key[-1] if isinstance(parent.value, dict) else int(key[-1])]
