"""Turn one node into the value of one key, if its type and size are right."""

from __future__ import annotations

import re
from typing import Any, Literal, get_args, get_origin

from unstall.common.errors import UsageError
from unstall.emulate.config import keys
from unstall.emulate.config.nodes import Node, refusal
from unstall.emulate.config.overrides import scalar_of
from unstall.emulate.config.workload import Column, Shuffle, Time

PARAMETERS = {
    "normal": ("mean", "stdev"),
    "uniform": ("min", "max"),
    "gamma": ("shape", "scale"),
    "exponential": ("scale",),
    "poisson": ("lam",),
}
_NUMBERS = [*(f"{sign}int{bits}" for sign in ("u", "") for bits in (8, 16, 32, 64)), "float16", "float32", "float64"]
_CHOICES = {
    "record_element_type": [*_NUMBERS, "bool"],
    "transformed_record_element_type": [*_NUMBERS, "bool"],
    "dtype": [*_NUMBERS, "bool", "list", "string", "binary"],
}
MAX_SAMPLE_BYTES = 1 << 40
_COUNT, _BYTES, _SECONDS, _THREADS = 10**12, 1 << 50, 10**6, 4096
_RANGES: list[tuple[str, float, float]] = [
    # The first pattern that matches the end of a key gives its range.
    (r"_time\.shape", 0, _COUNT),
    (r"_time(\.\w+|_stdev)?|_seconds", 0, _SECONDS),
    (r"time_between_checkpoints", -1, _SECONDS),
    (r"\.au|compressibility", 0, 1),
    (r"_ram_\w+", 0, 100),
    (r"zero_stage", 0, 3),
    (r"compression_level", 0, 9),
    (r"\.seed", 0, 2**32 - 1),
    (r"_threads|_cores", 0, _THREADS),
    (r"num_layers", -1, 100_000),
    (r"\.data|total_training_steps|steps_between_checkpoints", -1, _COUNT),
    (r"num_checkpoints_\w+", -1, 10**6),
    (r"\.epochs", 1, 10**6),
    (r"num_files_\w+", 0, 10**10),
    (r"num_subfolders_\w+", 0, 10**7),
    (r"model_size_bytes|layer_parameters|optimization_groups|generation_buffer_size", 0, _BYTES),
    (r"record_length_bytes|_dims|max_shape|\.size", 1, MAX_SAMPLE_BYTES),
    (r"record_length_bytes_\w+|transfer_size|chunk_size", 0, MAX_SAMPLE_BYTES),
    (r"transformer\.\w+|\.tensor|\.pipeline|num_dset_per_record|s3_max_attempts", 1, 10**8),
    (r"\.batch_size\w*|num_samples_per_file|\.epochs\w*|row_group_size", 1, _COUNT),
    (r"", 0, _COUNT),
]
_MAX_TEXT_LENGTH = 4096


def read(node: Node, kind: Any, key: str, notes: list[str]) -> Any:
    """`key` is today's name, for the range and for messages. Raises UsageError."""
    if type(None) in get_args(kind) and get_origin(kind) is not tuple:
        return None if node.value is None else read(node, get_args(kind)[0], key, notes)
    if get_origin(kind) is tuple:
        return _items(node, get_args(kind)[0], key, notes)
    if get_origin(kind) is Literal:
        if kind == Shuffle and node.value is False:
            node.value = node.spelling = "off"
        return _choice(node, get_args(kind), key)
    if kind is Time:
        return _time(node, key, notes)
    if kind is Column:
        return _column(node, key, notes)
    if kind is str:
        choices = _CHOICES.get(key.rpartition(".")[2])
        return _choice(node, choices, key) if choices else text(node, f"workload.{key}")
    return _boolean(node, key) if kind is bool else _number(node, key, is_whole=kind is int)


def text(node: Node, name: str) -> str:
    """The node becomes text too, so that the saved configuration has the name `007` and not 7."""
    if not node.is_scalar or node.value is None:
        raise refusal(node.place, f"{name} must be text, not {node.shown()}.")
    if len(node.text) > _MAX_TEXT_LENGTH or re.search(r"[\x00-\x1f\x7f\ud800-\udfff]", node.text):
        raise refusal(node.place, f"{name} must be one line of at most {_MAX_TEXT_LENGTH:,} printable characters.")
    node.value = node.text
    return node.text


def _choice(node: Node, choices: Any, key: str) -> str:
    if node.value not in choices:
        raise refusal(node.place, f"workload.{key} cannot be {node.shown()}. {keys.suggestion(node.text, choices)}")
    return node.text


def _boolean(node: Node, key: str) -> bool:
    value = _spelt(node)
    if not isinstance(value, int) or value not in (0, 1):
        raise _wrong(node, key, "true or false")
    return bool(value)


def _number(node: Node, key: str, *, is_whole: bool) -> float:
    value = _spelt(node)
    if isinstance(value, bool) or not isinstance(value, int | float) or value != value:
        raise _wrong(node, key, "a whole number" if is_whole else "a number")
    least, most = next((low, high) for pattern, low, high in _RANGES if re.search(f"(?:{pattern})$", key))
    if not least <= value <= most:
        raise _wrong(node, key, f"at least {least:,}" if value < least else f"at most {most:,}")
    if is_whole and value != int(value):
        raise _wrong(node, key, "a whole number")
    return int(value) if is_whole else value


def _spelt(node: Node) -> Any:
    """The environment gives only text, and so do quotes."""
    return scalar_of(node.value.strip(), node.place).value if isinstance(node.value, str) else node.value


def _items(node: Node, kind: Any, key: str, notes: list[str]) -> tuple[Any, ...]:
    if node.value is None:
        return ()
    if kind is str and node.is_scalar:
        return (read(node, kind, key, notes),)
    if not isinstance(node.value, list):
        raise _wrong(node, key, "a list in [brackets]")
    return tuple(read(item, kind, key, notes) for item in node.value)


def _time(node: Node, key: str, notes: list[str]) -> Time:
    if not isinstance(node.value, dict):
        return Time(mean=_number(node, key, is_whole=False))
    given = _fields(node, Time, key, notes)
    kind = given.pop("type", "normal")
    missing = [name for name in PARAMETERS[kind] if name not in given and name != "stdev"]
    if missing and node.value:
        advice = "Add it" if "type" in node.value else "Add it, or name another `type`"
        raise refusal(node.place, f"workload.{key} is {kind}, which needs {' and '.join(missing)}. {advice}.")
    # Overrides merge maps, so the parameters of the file's distribution may be left over.
    notes += [
        f"workload.{key}.{name} has no effect on a {kind} time." for name in given if name not in PARAMETERS[kind]
    ]
    time = Time(type=kind, **{name: value for name, value in given.items() if name in PARAMETERS[kind]})
    if time.min > time.max:
        raise refusal(node.place, f"workload.{key} has a min of {time.min} above its max of {time.max}. Swap them.")
    if time.expected > _SECONDS:
        raise refusal(node.place, f"workload.{key} has a mean of over {_SECONDS:,} seconds. Lower it.")
    return time


def _column(node: Node, key: str, notes: list[str]) -> Column:
    if not isinstance(node.value, dict) or "name" not in node.value:
        raise refusal(node.place, f"each of workload.{key} must be a map with a name, such as {{name: x, size: 4}}.")
    return Column(**_fields(node, Column, key, notes))


def _fields(node: Node, record: type, key: str, notes: list[str]) -> dict[str, Any]:
    kinds = keys.fields_of(record)
    for name, child in node.value.items():
        if name not in kinds:
            raise keys.unknown_field(key, name, record, child.place)
    return {name: read(child, kinds[name], f"{key}.{name}", notes) for name, child in node.value.items()}


def _wrong(node: Node, key: str, wanted: str) -> UsageError:
    return refusal(node.place, f"workload.{key} must be {wanted}, not {node.shown()}.")
