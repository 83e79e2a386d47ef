"""The keys of a workload file: the fields of `Workload`, their other names, and those that change nothing here."""

from __future__ import annotations

import dataclasses
import difflib
import functools
import re
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, get_type_hints

from msgspec import Meta

from unstall.common import words
from unstall.common.errors import UsageError
from unstall.emulate.config.nodes import Key, config_error, shorten
from unstall.emulate.config.workload import Column, Count, Seconds, TensorBytes, Time, Workload

_Percent = Annotated[float, Meta(ge=0, le=100)]

# The names that keys have in older workload files of DLIO and MLPerf Storage.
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
    "dataset.record_element_bytes": Count,
    "dataset.generation_buffer_size": TensorBytes,
    "dataset.data_gen_method": str,
    "dataset.parquet.read_mode": str,
    "dataset.parquet.use_s3dlio_gen": bool,
    "reader.dont_use_mmap": bool,
    "reader.file_access": Literal["multi", "shared", "collective", "mpio", "posix"],
    "reader.data_loader_sampler": Literal["index", "iterative", "none"] | None,
    "checkpoint.type": Literal["rank_zero", "all_ranks"],
    "checkpoint.ksm.madv_mergeable_id": Count,
    "checkpoint.ksm.high_ram_trigger": _Percent,
    "checkpoint.ksm.low_ram_exit": _Percent,
    "checkpoint.ksm.await_time": Seconds,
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
# A misspelt key is matched by difflib's ratio, from 0 to 1. Below the least, a suggestion would mislead. A key in the
# section that the user named is the likelier one, so it needs less and wins a near tie.
_LEAST_LIKENESS = 0.7
_LEAST_LIKENESS_IN_SECTION = 0.6
_SAME_SECTION_BONUS = 0.12


@functools.cache
def field_types(record: type) -> dict[str, Any]:
    """Return the type of each field of a dataclass, with its limits."""
    return get_type_hints(record, include_extras=True)


def is_section(kind: Any) -> bool:
    """Return whether a field of this type holds further keys."""
    return dataclasses.is_dataclass(kind) and kind is not Time


def _leaf_types(record: type, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, kind in field_types(record).items():
        if is_section(kind):
            yield from _leaf_types(kind, f"{prefix}{name}.")
        else:
            yield prefix + name, kind


FIELDS = dict(_leaf_types(Workload))
STDEVS = {f"{key}_stdev": key for key, kind in FIELDS.items() if kind is Time}
TYPES: dict[str, Any] = {
    **FIELDS,
    **dict.fromkeys(STDEVS, Seconds),
    **WITHOUT_EFFECT,
    **dict.fromkeys([*REFUSED, QUERY], str | None),
}
SECTIONS = {key[: dot.start()] for key in TYPES for dot in re.finditer(r"\.", key)}


def canonical_name(key: Key) -> str:
    """Return the key's dotted name in `Workload`, given any of its names."""
    dotted = ".".join(("reader", *key[1:]) if key[:1] == ("data_reader",) else key)
    return ALIASES.get(dotted, dotted)


def spellings(key: Key) -> list[Key]:
    """Return all the names of a key, beginning with the one that takes precedence."""
    name = canonical_name(key)
    if key[:1] in (("reader",), ("data_reader",)):
        return [("data_reader", *key[1:]), ("reader", *key[1:])]
    others = [other for other in (name, *ALIASES) if ALIASES.get(other, other) == name and other != ".".join(key)]
    return [key, *(tuple(other.split(".")) for other in others)]


def check_key(key: Key, place: str) -> None:
    """Refuse a key that no workload can have."""
    for length in range(1, len(key) + 1):
        name = canonical_name(key[:length])
        if name in TYPES:
            record = Time if TYPES[name] is Time else Column if TYPES[name] == tuple[Column, ...] else None
            field = key[length + 1 :] if record is Column else key[length:]  # a column's index comes first
            if record and field and field[0] not in field_types(record):
                raise unknown_field_error(name, field[0], record, place)
            return
        if name not in SECTIONS:
            raise unknown_key_error(key[:length], place, key[length:])


def unknown_key_error(key: Key, place: str, below: Key = ()) -> UsageError:
    """Return the error for a key whose last part is wrong. It names the nearest right key, in any section."""
    section, name = canonical_name(key[:-1]), printable_key(key[-1])
    near = nearest_key(section, name)
    if near and below and f"{near}.{'.'.join(below)}" in TYPES:
        near = f"{near}.{'.'.join(below)}"
    elif below:
        near = nearest_key(section, below[-1], exact=True) or near
    siblings = sorted(known.rpartition(".")[2] for known in (*FIELDS, *SECTIONS) if known.rpartition(".")[0] == section)
    advice = f"Did you mean workload.{near}?" if near else f"The keys there are: {', '.join(siblings)}."
    return config_error(place, f"unknown key {'.'.join(('workload', *key[:-1], name))}. {advice}")


def unknown_field_error(key: str, name: str, record: type, place: str) -> UsageError:
    """Return the error for an unknown field of a time or a column."""
    return config_error(
        place, f"unknown key {printable_key(name)} in workload.{key}. {list_choices(name, field_types(record))}"
    )


def nearest_key(section: str, name: str, *, exact: bool = False) -> str | None:
    """Return the key that `name` in `section` most likely means. With `exact`, only its section may be wrong."""

    def likeness(known: str) -> float:
        parent, _, leaf = known.rpartition(".")
        ratio = difflib.SequenceMatcher(None, name.lower(), known if "." in name else leaf).ratio()
        if exact and ratio < 1:
            return 0
        if parent == section:
            return ratio + _SAME_SECTION_BONUS if ratio >= _LEAST_LIKENESS_IN_SECTION else 0
        return ratio if ratio >= _LEAST_LIKENESS else 0

    best = max([*TYPES, *sorted(SECTIONS), *ALIASES], key=likeness)
    return ALIASES.get(best, best) if likeness(best) else None


def list_choices(word: str, choices: Iterable[str]) -> str:
    """Return sentences that suggest the choice nearest to `word`, if one is near, and list all the choices."""
    known = list(choices)
    return f"{words.did_you_mean(shorten(word).lower(), known)} The choices are: {', '.join(known)}.".lstrip()


def printable_key(name: str) -> str:
    """Return a key for an error message. It is cut at a colon or space, since a secret value may follow there."""
    start = re.split(r"[\s:=]", name, maxsplit=1)[0]
    return shorten(start if start.isprintable() else ascii(start)) + ("..." if start != name else "")
