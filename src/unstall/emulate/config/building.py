"""From the nodes of a workload to a `Workload`."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from unstall.common.masking import allow_list
from unstall.common.masking.words import MASK
from unstall.emulate.config import keys, values
from unstall.emulate.config.nodes import Key, Node, refusal
from unstall.emulate.config.workload import Time, Workload


@dataclass
class Given:
    """The keys that were set, by today's names."""

    values: dict[str, Any] = field(default_factory=dict)
    places: dict[str, str] = field(default_factory=dict)
    """Those of sections too."""
    notes: list[str] = field(default_factory=list)


def read(workload: Node) -> Given:
    """Checks each key alone. Raises UsageError."""
    given = Given()
    sections = dict(workload.value)
    if "data_reader" in sections and "reader" in sections:
        _collect(sections.pop("reader"), ("reader",), Given())
        given.notes.append("workload.reader has no effect, since the workload also has data_reader.")
    for name, node in sections.items():
        _collect(node, (name,), given)
    _fill_in_stdevs(given)
    return given


def build(given: Given) -> Workload:
    """With the defaults for what was not given."""
    workload: Workload = _record(Workload, "", given.values)
    if workload.workflow.train and workload.framework == "pytorch" and "reader.data_loader" not in given.values:
        # The default loader is TensorFlow's, which this framework rules out.
        loader: Any = "builtin" if workload.dataset.format == "tfrecord" else "pytorch"
        given.notes.append(f"workload.reader.data_loader is not set and the framework is pytorch, so it is {loader}.")
        return replace(workload, reader=replace(workload.reader, data_loader=loader))
    return workload


def _collect(node: Node, key: Key, given: Given) -> None:
    name = keys.canonical(key)
    if name == "model" and node.is_scalar and node.value is not None:
        name = "model.name"
    if "." in key[-1] or not (name in keys.KINDS or name in keys.SECTIONS):
        raise keys.unknown(key, node.place)
    if name in keys.KINDS:
        _take(node, name, given)
    elif isinstance(node.value, dict):
        for child_name, child in node.value.items():
            _collect(child, (*key, child_name), given)
    elif node.value is not None:
        # Not shown: with a colon missing, the lines of a section are one text, credentials included.
        raise refusal(node.place, f"workload.{name} must be a map of keys. Put `key: value` lines under it, indented.")
    given.places[name] = node.place


def _take(node: Node, name: str, given: Given) -> None:
    if name in keys.REFUSED and node.value is not None:
        raise refusal(node.place, f"workload.{name} is not supported: {keys.REFUSED[name]}")
    value = values.read(node, keys.KINDS[name], name, given.notes)
    if given.values.get(name, value) != value:
        raise refusal(
            node.place, f"workload.{name} has another value under another name ({given.places[name]}). Remove one."
        )
    if name in keys.WITHOUT_EFFECT:
        given.notes.append(f"workload.{name} has no effect here.")
    if allow_list.is_secret(name) and value == MASK:
        given.notes.append(f"workload.{name} is masked, as in a saved configuration, so it counts as not set.")
    else:
        given.values[name] = value


def _fill_in_stdevs(given: Given) -> None:
    for name, timed in keys.STDEVS.items():
        time = given.values.get(timed, Time())
        if name in given.values and time.type == "normal":
            given.values[timed] = replace(time, stdev=given.values[name])
        elif name in given.values:
            given.notes.append(f"workload.{name} has no effect on a {time.type} time.")


def _record(record: type, prefix: str, given: dict[str, Any]) -> Any:
    return record(
        **{
            name: _record(kind, f"{prefix}{name}.", given) if keys.is_section(kind) else given[prefix + name]
            for name, kind in keys.fields_of(record).items()
            if keys.is_section(kind) or prefix + name in given
        }
    )
