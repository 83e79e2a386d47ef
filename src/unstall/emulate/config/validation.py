"""Check each key of a workload against its type in `Workload`, and build the `Workload`. msgspec judges the values."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args, get_origin

import msgspec
from msgspec import inspect

from unstall.common.errors import UsageError
from unstall.common.masking import allow_list
from unstall.common.masking.words import MASK
from unstall.emulate.config import keys
from unstall.emulate.config.nodes import Key, Node, config_error, parse_scalar
from unstall.emulate.config.workload import MAX_SECONDS, Column, Shuffle, Time, Workload

DISTRIBUTION_PARAMETERS = {
    "normal": ("mean", "stdev"),
    "uniform": ("min", "max"),
    "gamma": ("shape", "scale"),
    "exponential": ("scale",),
    "poisson": ("lam",),
}
_MAX_TEXT_CHARACTERS = 4096  # the longest path that Linux takes


@dataclass
class Settings:
    """The keys that a workload sets, by their canonical dotted names."""

    values: dict[str, Any] = field(default_factory=dict)
    places: dict[str, str] = field(default_factory=dict)
    """Where each key and each section was written."""
    notes: list[str] = field(default_factory=list)


def read_settings(workload: Node) -> Settings:
    """Check every key by itself, and return the values. Raises UsageError."""
    settings = Settings()
    sections = dict(workload.value)
    if "data_reader" in sections and "reader" in sections:
        _read_section(sections.pop("reader"), ("reader",), Settings())
        settings.notes.append("workload.reader has no effect, since the workload also has data_reader.")
    for name, node in sections.items():
        _read_section(node, (name,), settings)
    for stdev_key, time_key in keys.STDEVS.items():
        time = settings.values.get(time_key, Time())
        if stdev_key in settings.values and time.type == "normal":
            settings.values[time_key] = replace(time, stdev=settings.values[stdev_key])
        elif stdev_key in settings.values:
            settings.notes.append(f"workload.{stdev_key} has no effect on a {time.type} time.")
    return settings


def build_workload(settings: Settings) -> Workload:
    """Return the workload that has these settings, and the defaults for all other keys."""
    workload: Workload = _build_section(Workload, "", settings.values)
    if workload.workflow.train and workload.framework == "pytorch" and "reader.data_loader" not in settings.values:
        # The default loader is TensorFlow's, which this framework rules out.
        loader: Any = "builtin" if workload.dataset.format == "tfrecord" else "pytorch"
        settings.notes.append(
            f"workload.reader.data_loader is not set and the framework is pytorch, so it is {loader}."
        )
        return replace(workload, reader=replace(workload.reader, data_loader=loader))
    return workload


def read_value(node: Node, kind: Any, key: str, notes: list[str]) -> Any:
    """Convert a node to the type `kind`. `key` is its dotted name, for messages. Raises UsageError."""
    if get_origin(kind) is tuple:
        return _read_list(node, get_args(kind)[0], key, notes)
    if type(None) in get_args(kind):
        return None if node.value is None else read_value(node, get_args(kind)[0], key, notes)
    if get_origin(kind) is Literal:
        return _read_choice(node, kind, key)
    if kind is Time:
        return _read_time(node, key, notes)
    if kind is Column:
        if not isinstance(node.value, dict) or "name" not in node.value:
            example = "{name: x, size: 4}"
            raise config_error(node.place, f"each of workload.{key} must be a map with a name, such as {example}.")
        return Column(**_read_fields(node, Column, key, notes))
    return read_text(node, f"workload.{key}") if kind is str else _read_number_or_boolean(node, kind, key)


def read_text(node: Node, name: str) -> str:
    """Return a scalar as text, and make the node text too, so that a saved configuration has `007` and not 7."""
    if not node.is_scalar or node.value is None:
        raise config_error(node.place, f"{name} must be text, not {node.describe()}.")
    if len(node.text) > _MAX_TEXT_CHARACTERS or re.search(r"[\x00-\x1f\x7f\ud800-\udfff]", node.text):
        limit = f"at most {_MAX_TEXT_CHARACTERS:,} printable characters"
        raise config_error(node.place, f"{name} must be one line of {limit}.")
    node.value = node.text
    return node.text


def _read_section(node: Node, key: Key, settings: Settings) -> None:
    name = keys.canonical_name(key)
    if name == "model" and node.is_scalar and node.value is not None:
        name = "model.name"
    if "." in key[-1] or not (name in keys.TYPES or name in keys.SECTIONS):
        raise keys.unknown_key_error(key, node.place)
    if name in keys.TYPES:
        _read_setting(node, name, settings)
    elif isinstance(node.value, dict):
        for child_name, child in node.value.items():
            _read_section(child, (*key, child_name), settings)
    elif node.value is not None:
        # The value is not shown: with a colon missing, a section's lines are one text, credentials included.
        advice = "Put `key: value` lines under it, indented."
        raise config_error(node.place, f"workload.{name} must be a map of keys. {advice}")
    settings.places[name] = node.place


def _read_setting(node: Node, name: str, settings: Settings) -> None:
    if name in keys.REFUSED and node.value is not None:
        raise config_error(node.place, f"workload.{name} is not supported: {keys.REFUSED[name]}")
    value = read_value(node, keys.TYPES[name], name, settings.notes)
    if settings.values.get(name, value) != value:
        raise config_error(
            node.place, f"workload.{name} has another value under another name ({settings.places[name]}). Remove one."
        )
    if name in keys.WITHOUT_EFFECT:
        settings.notes.append(f"workload.{name} has no effect here.")
    if allow_list.is_secret(name) and value == MASK:
        settings.notes.append(f"workload.{name} is masked, as in a saved configuration, so it counts as not set.")
    else:
        settings.values[name] = value


def _build_section(section: type, prefix: str, values: dict[str, Any]) -> Any:
    fields = {}
    for name, kind in keys.field_types(section).items():
        if keys.is_section(kind):
            fields[name] = _build_section(kind, f"{prefix}{name}.", values)
        elif prefix + name in values:
            fields[name] = values[prefix + name]
    return section(**fields)


def _read_choice(node: Node, kind: Any, key: str) -> str:
    if kind == Shuffle and node.value is False:  # YAML reads `off` as false
        node.value = node.spelling = "off"
    if node.value not in get_args(kind):
        advice = keys.list_choices(node.text, get_args(kind))
        raise config_error(node.place, f"workload.{key} cannot be {node.describe()}. {advice}")
    return node.text


def _read_number_or_boolean(node: Node, kind: Any, key: str) -> Any:
    # Quotes and environment variables give text where a number is meant.
    value = parse_scalar(node.value.strip(), node.place).value if isinstance(node.value, str) else node.plain()
    expected = inspect.type_info(kind)
    try:
        converted = msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError:
        raise _type_error(node, key, _describe_type(expected)) from None
    return value if isinstance(expected, inspect.FloatType) and isinstance(value, int) else converted


def _describe_type(expected: inspect.Type) -> str:
    if not isinstance(expected, inspect.IntType | inspect.FloatType):
        return "true or false"
    noun = "a whole number" if isinstance(expected, inspect.IntType) else "a number"
    return noun if expected.ge is None else f"{noun} from {expected.ge:,.0f} to {expected.le:,.0f}"


def _read_list(node: Node, item_kind: Any, key: str, notes: list[str]) -> tuple[Any, ...]:
    if node.value is None:
        return ()
    if item_kind is str and node.is_scalar:
        return (read_value(node, item_kind, key, notes),)
    if not isinstance(node.value, list):
        raise _type_error(node, key, "a list in [brackets]")
    return tuple(read_value(item, item_kind, key, notes) for item in node.value)


def _read_time(node: Node, key: str, notes: list[str]) -> Time:
    if not isinstance(node.value, dict):
        return Time(mean=_read_number_or_boolean(node, keys.field_types(Time)["mean"], key))
    fields = _read_fields(node, Time, key, notes)
    distribution = fields.pop("type", "normal")
    parameters = DISTRIBUTION_PARAMETERS[distribution]
    missing = " and ".join(name for name in parameters if name not in fields and name != "stdev")
    if missing and node.value:
        advice = "Add it" if "type" in node.value else "Add it, or name another `type`"
        raise config_error(node.place, f"workload.{key} is {distribution}, which needs {missing}. {advice}.")
    # Overrides merge maps, so the parameters of the file's own distribution may be left over.
    notes += [
        f"workload.{key}.{name} has no effect on a {distribution} time." for name in fields if name not in parameters
    ]
    time = Time(type=distribution, **{name: value for name, value in fields.items() if name in parameters})
    if time.min > time.max:
        raise config_error(
            node.place, f"workload.{key} has a min of {time.min} above its max of {time.max}. Swap them."
        )
    if time.expected > MAX_SECONDS:
        raise config_error(node.place, f"workload.{key} has a mean of over {MAX_SECONDS:,} seconds. Lower it.")
    return time


def _read_fields(node: Node, record: type, key: str, notes: list[str]) -> dict[str, Any]:
    types = keys.field_types(record)
    for name, child in node.value.items():
        if name not in types:
            raise keys.unknown_field_error(key, name, record, child.place)
    return {name: read_value(child, types[name], f"{key}.{name}", notes) for name, child in node.value.items()}


def _type_error(node: Node, key: str, expected: str) -> UsageError:
    return config_error(node.place, f"workload.{key} must be {expected}, not {node.describe()}.")
