"""The keys of a workload file: the fields of `Workload`, their other names, and those that change nothing here."""

from __future__ import annotations

import dataclasses
import difflib
import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any, Literal, get_type_hints

from unstall.common import words
from unstall.common.errors import UsageError
from unstall.emulate.config.nodes import Key, refusal, shortened
from unstall.emulate.config.workload import Column, Time, Workload

ALIASES = {
    "model.model_size": "model.model_size_bytes",
    "checkpoint.model_size": "model.model_size_bytes",
    "checkpoint.num_layers": "model.num_layers",
    "checkpoint.layer_parameters": "model.layer_parameters",
    "checkpoint.optimization_groups": "model.optimization_groups",
    "checkpoint.tensor_parallelism": "model.parallelism.tensor",
    "checkpoint.pipeline_parallelism": "model.parallelism.pipeline",
    "dataset.record_length": "dataset.record_length_bytes",
    "dataset.record_length_stdev": "dataset.record_length_bytes_stdev",
    "dataset.record_length_resize": "dataset.record_length_bytes_resize",
}
WITHOUT_EFFECT: dict[str, Any] = {
    "workflow.debug": bool,
    "dataset.record_element_bytes": int,
    "dataset.generation_buffer_size": int,
    "dataset.data_gen_method": str,
    "dataset.parquet.read_mode": str,
    "dataset.parquet.use_s3dlio_gen": bool,
    "reader.dont_use_mmap": bool,
    "reader.file_access": Literal["multi", "shared", "collective", "mpio", "posix"],
    "reader.data_loader_sampler": Literal["index", "iterative", "none"] | None,
    "checkpoint.type": Literal["rank_zero", "all_ranks"],
    "checkpoint.ksm.madv_mergeable_id": int,
    "checkpoint.ksm.high_ram_trigger": float,
    "checkpoint.ksm.low_ram_exit": float,
    "checkpoint.ksm.await_time": float,
    "storage.storage_library": str | None,
}
_PLUG_IN = "plug-ins subclass DLIO's own classes. Remove the key; `unstall bench` measures a loader of your own."
REFUSED = {
    "reader.data_loader_classname": _PLUG_IN,
    "reader.reader_classname": _PLUG_IN,
    "checkpoint.checkpoint_mechanism_classname": "plug-ins subclass DLIO's own classes. Remove the key.",
    "dataset.parquet.partition_by": "partitioned Parquet datasets are neither written nor read. Remove the key.",
}
QUERY = "workflow.query"
_SAME_SECTION_BONUS, _LEAST_LIKENESS = 0.12, 0.7


@functools.cache
def fields_of(record: type) -> dict[str, Any]:
    """A dataclass's fields, with their types."""
    return get_type_hints(record)


def is_section(kind: Any) -> bool:
    """Whether a field of this type holds further keys."""
    return dataclasses.is_dataclass(kind) and kind is not Time


def _leaves(record: type, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, kind in fields_of(record).items():
        if is_section(kind):
            yield from _leaves(kind, f"{prefix}{name}.")
        else:
            yield prefix + name, kind


FIELDS = dict(_leaves(Workload))
STDEVS = {f"{key}_stdev": key for key, kind in FIELDS.items() if kind is Time}
KINDS: dict[str, Any] = {
    **FIELDS,
    **dict.fromkeys(STDEVS, float),
    **WITHOUT_EFFECT,
    **dict.fromkeys([*REFUSED, QUERY], str | None),
}
SECTIONS = {key[: dot.start()] for key in KINDS for dot in re.finditer(r"\.", key)}


def canonical(key: Key) -> str:
    """Today's name for it."""
    dotted = ".".join(("reader", *key[1:]) if key[:1] == ("data_reader",) else key)
    return ALIASES.get(dotted, dotted)


def spellings(key: Key) -> list[Key]:
    """All the names of the same key, the one that wins first."""
    name = canonical(key)
    if key[:1] in (("reader",), ("data_reader",)):
        return [("data_reader", *key[1:]), ("reader", *key[1:])]
    others = [other for other in (name, *ALIASES) if ALIASES.get(other, other) == name and other != ".".join(key)]
    return [key, *(tuple(other.split(".")) for other in others)]


def check(key: Key, place: str) -> None:
    """Refuse a key that no workload can have."""
    for length in range(1, len(key) + 1):
        name = canonical(key[:length])
        if name in KINDS:
            record = Time if KINDS[name] is Time else Column if KINDS[name] == tuple[Column, ...] else None
            field = key[length + (record is Column) :][:1]
            if record and field and field[0] not in fields_of(record):
                raise unknown_field(name, field[0], record, place)
            return
        if name not in SECTIONS:
            raise unknown(key[:length], place, key[length:])


def unknown(key: Key, place: str, below: Key = ()) -> UsageError:
    """The error for a key whose last part is wrong. It names the nearest right key, in any section."""
    section, name = canonical(key[:-1]), shown_name(key[-1])
    near = nearest(section, name)
    if near and below and f"{near}.{'.'.join(below)}" in KINDS:
        near = f"{near}.{'.'.join(below)}"
    elif below:
        near = nearest(section, below[-1], least=1) or near
    siblings = sorted(one.rpartition(".")[2] for one in (*FIELDS, *SECTIONS) if one.rpartition(".")[0] == section)
    advice = f"Did you mean workload.{near}?" if near else f"The keys there are: {', '.join(siblings)}."
    return refusal(place, f"unknown key {'.'.join(('workload', *key[:-1], name))}. {advice}")


def unknown_field(key: str, name: str, record: type, place: str) -> UsageError:
    """The same, inside a time or a column."""
    return refusal(place, f"unknown key {shown_name(name)} in workload.{key}. {suggestion(name, fields_of(record))}")


def nearest(section: str, name: str, least: float = _LEAST_LIKENESS) -> str | None:
    """The key that was most likely meant."""

    def likeness(known: str) -> float:
        parent, _, leaf = known.rpartition(".")
        ratio = difflib.SequenceMatcher(None, name.lower(), known if "." in name else leaf).ratio()
        return ratio + _SAME_SECTION_BONUS * (parent == section) if ratio >= least - 0.1 * (parent == section) else 0

    best = max([*KINDS, *sorted(SECTIONS), *ALIASES], key=likeness)
    return ALIASES.get(best, best) if likeness(best) >= least else None


def suggestion(word: str, choices: Iterable[str]) -> str:
    """The nearest choice, if one is near, and all of them."""
    known = list(choices)
    return f"{words.did_you_mean(shortened(word).lower(), known)} The choices are: {', '.join(known)}.".lstrip()


def shown_name(name: str) -> str:
    """A key for a message. With a colon or space missing, a secret value can be part of it, so it is cut there."""
    start = re.split(r"[\s:=]", name, maxsplit=1)[0]
    return shortened(start if start.isprintable() else ascii(start)) + ("..." if start != name else "")
