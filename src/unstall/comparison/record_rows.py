"""Turn rows of the user's own metrics into results: one row for each value, or one column for each metric."""

from __future__ import annotations

import functools
import hashlib
import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

from unstall.common.errors import UsageError
from unstall.comparison.numerals import AmbiguousError, Numerals, is_list, is_not_finite, is_number, may_be_list
from unstall.comparison.result import Better, Metric, NotFinite, Observation, Result, clash, merged

MAX_VALUES, MAX_RESULTS, MAX_MAGNITUDE = 1_000_000, 10_000, 1e60
_MAX_CELLS = 8 * MAX_VALUES
_ROLES = {
    **{role: role for role in ("name", "scenario", "repeat", "metric", "value", "unit", "better", "commit")},
    "run_name": "name",
    "run_number": "repeat",
    "direction": "better",
    "tags": "tags",
    "metrics": "metrics",
}
_DIRECTIONS: dict[str, Better] = {"higher": "higher", "max": "higher", "lower": "lower", "min": "lower"}
_MISSING = frozenset({"", "na", "n/a", "#n/a", "null", "none", "-"})


class Row(NamedTuple):
    """`delimiter` is that of its CSV file, which hints at the decimal mark."""

    place: str
    fields: dict[str, Any]
    delimiter: str = ","


@dataclass
class _Thing:
    commit: str | None = None
    values: dict[tuple[bool, object], dict[str, list[float]]] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    not_finite: dict[str, NotFinite] = field(default_factory=dict)
    blank: Counter[str] = field(default_factory=Counter)

    def add(self, repeat: str | None, metric: str, value: float | None, place: str) -> None:
        if value is None:
            self.blank[metric] += 1
        elif not math.isfinite(value):
            known = self.not_finite.get(metric, NotFinite(0, storable(place)))
            self.not_finite[metric] = NotFinite(known.values + 1, known.first)
        else:
            self.counts[metric] += 1
            key = (True, repeat) if repeat else (False, self.counts[metric])
            self.values.setdefault(key, defaultdict(list))[metric].append(value)


@functools.lru_cache(maxsize=1024)
def role_of(column: str) -> str | None:
    """What a column with a reserved heading means."""
    return _ROLES.get(column.strip().casefold().replace(" ", "_"))


def too_many(source: str) -> UsageError:
    """The error to raise."""
    return UsageError(f"{source} has more than {MAX_VALUES:,} records or values. Give one value for each run.")


def results(given: Iterable[Row], origin: str, labels: Collection[str], source: str) -> list[Result]:
    """Rows with the same name, scenario and tags are repeats."""
    rows = list(_within_limits(given, labels, source))
    split = [_split(row) for row in rows]
    numeric = _numeric_columns([rest for _, rest, _ in split]) - set(labels)
    measured = [_take_metrics(known, rest, numeric) for known, rest, _ in split]
    texts = (
        (key, one) for cells in measured for key, cell in cells.items() for one in _each(cell) if isinstance(one, str)
    )
    numerals = Numerals(texts, rows[0].delimiter if rows else ",")
    things: dict[tuple[str | None, str, tuple[tuple[str, str], ...]], _Thing] = defaultdict(_Thing)
    metrics: dict[str, Metric] = {}
    total = 0
    for row, (known, rest, tags), cells in zip(rows, split, measured, strict=True):
        if not (name := _text(known.get("name"))):
            raise UsageError(f"{row.place} has no name. Say what was measured in a `name` field.")
        tags |= {key: text for key, value in rest.items() if (text := _text(value))}
        thing = things[_text(known.get("scenario")), name, tuple(sorted(tags.items()))]
        if len(things) > MAX_RESULTS:
            raise UsageError(
                f"{source} has more than {MAX_RESULTS:,} combinations of name, scenario and tags. "
                "Split it, or remove a column of text that differs in each record, such as a time."
            )
        thing.commit = _text(known.get("commit")) or thing.commit
        for key, cell in cells.items():
            _define(metrics, Metric(key, _text(known.get("unit")) or "", _better(known.get("better"), row)), row)
            for one in _each(cell):
                thing.add(_text(known.get("repeat")), key, _number(one, key, row, numerals), row.place)
                if (total := total + 1) > MAX_VALUES:
                    raise too_many(source)
    if not any(thing.values for thing in things.values()):
        for key, odd in (item for thing in things.values() for item in thing.not_finite.items()):
            raise UsageError(f"{odd.first} has infinity or NaN for {key}, and no value is finite. Measure it again.")
        raise UsageError(f"{source} has no numbers to compare. Give each record a metric, as in: name,accuracy")
    sitting = hashlib.sha256(repr((origin, [thing.values for thing in things.values()])).encode()).hexdigest()[:16]
    alike = Counter(key[:2] for key in things)
    common: dict[tuple[str | None, str], set[tuple[str, str]]] = {}
    for scenario, name, pairs in things:
        common[scenario, name] = common.get((scenario, name), set(pairs)) & set(pairs)
    return [
        Result(
            name=" ".join([name, *(f"{k}={v}" for k, v in pairs if (k, v) not in common[scenario, name])])
            if alike[scenario, name] > 1
            else name,
            sitting=sitting,
            kind="records",
            observations=tuple(
                Observation(values={k: fmean(v) for k, v in one.items()}) for one in thing.values.values()
            ),
            metrics=tuple(metrics[key] for key in {**thing.counts, **thing.not_finite}),
            commit=thing.commit,
            scenario=scenario,
            tags=dict(pairs),
            not_finite=thing.not_finite,
            blank=dict(thing.blank),
        )
        for (scenario, name, pairs), thing in things.items()
    ]


def _within_limits(rows: Iterable[Row], labels: Collection[str], source: str) -> Iterator[Row]:
    """A first count as they are read, so that far too much is refused before it is all in memory."""
    cells = values = 0
    for row in rows:
        cells += len(row.fields)
        roles = {role_of(key): value for key, value in row.fields.items()}
        own = [v for k, v in row.fields.items() if not role_of(k) and k not in labels and k.casefold() != "seed"]
        own += roles["metrics"].values() if isinstance(roles.get("metrics"), Mapping) else ()
        counted: list[Any] = [roles.get("value")] if "metric" in roles else own
        values += sum(len(one) if _is_list(one) else 1 for one in counted if _holds_numbers(one))
        if cells > _MAX_CELLS or values > MAX_VALUES:
            raise too_many(source)
        yield row


def _split(row: Row) -> tuple[dict[str, Any], dict[str, Any], dict[str, str]]:
    """The reserved fields, the others, and the tags."""
    known = {role: value for key, value in row.fields.items() if (role := role_of(key))}
    rest = {key.strip(): value for key, value in row.fields.items() if not role_of(key)}
    if seed := next((key for key in rest if key.casefold() == "seed"), None):
        known["repeat"] = f"{known.get('repeat')} {rest.pop(seed)}"
    tags, metrics = known.get("tags") or {}, known.get("metrics") or {}
    if isinstance(tags, str):
        tags = dict(word.partition("=")[::2] for word in re.split(r"[\s,;]+", tags) if word)
    if (
        not isinstance(tags, Mapping)
        or not isinstance(metrics, Mapping)
        or any(isinstance(v, Mapping) for v in (*rest.values(), *metrics.values()))
    ):
        raise UsageError(f'{row.place} is nested. Only "tags" and "metrics" may hold names with plain values.')
    rest |= {storable(k): v for k, v in metrics.items()}
    return known, rest, {storable(k): _text(v) or "" for k, v in tags.items()}


def _numeric_columns(rows: list[dict[str, Any]]) -> set[str]:
    """Return the columns that are metrics. Cells such as `nan` and `0,1` make one only where it has no text."""
    sure, likely, with_text, with_lists = set[str](), set[str](), set[str](), set[str]()
    for key, cell in (item for row in rows for item in row.items()):
        one = next((one for one in cell if not _is_blank(one)), None) if _is_list(cell) else cell
        if isinstance(one, str) and is_list(one):
            with_lists.add(key)
        elif _is_doubtful(one):
            likely.add(key)
        elif key not in sure and not _is_blank(one):
            (sure if not _is_list(one) and _holds_numbers(one) else with_text).add(key)
    return (sure | (likely - with_text)) - with_lists


def _take_metrics(known: dict[str, Any], rest: dict[str, Any], numeric: set[str]) -> dict[str, Any]:
    """Return a row's cells by metric, and leave its tags in `rest`."""
    cells = {key: rest.pop(key) for key in list(rest) if key in numeric and "metric" not in known}
    if "metric" in known or "value" in known:
        cells[_text(known.get("metric")) or "value"] = known.get("value")
    return cells


def storable(key: object) -> str:
    """JSON can spell half of a character, which no history could hold."""
    return key if type(key) is str and key.isascii() else str(key).encode(errors="replace").decode()


def _text(value: object) -> str | None:
    if value is None or isinstance(value, (list, dict)) or getattr(value, "ndim", False) or value != value:
        return None
    return unicodedata.normalize("NFC", str(value)).strip().encode(errors="replace").decode() or None


def _is_list(value: Any) -> bool:
    return isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) == 1


def _each(cell: Any) -> Iterable[Any]:
    return cell if _is_list(cell) else (cell,)


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and value.strip().casefold() in _MISSING)


def _is_doubtful(value: object) -> bool:
    if isinstance(value, str):
        return is_not_finite(value) or may_be_list(value)
    return isinstance(value, float) and math.isnan(value)  # as a data frame has for missing text too


def _holds_numbers(value: Any) -> bool:
    if _is_list(value):
        return any(not _is_list(one) and _holds_numbers(one) for one in value[:1])
    if isinstance(value, str):
        return is_number(value)
    return hasattr(value, "__float__") and not isinstance(value, bool) and not getattr(value, "ndim", 0)


def _better(value: object, row: Row) -> Better | None:
    if (text := _text(value)) is None:
        return None
    if found := next((better for word, better in _DIRECTIONS.items() if text.casefold().startswith(word)), None):
        return found
    raise UsageError(f"{row.place} has {text[:40]!r} for which way is better. Write higher or lower.")


def _define(metrics: dict[str, Metric], metric: Metric, row: Row) -> None:
    known = metrics.get(metric.name, metric)
    if both := clash(known, metric):
        raise UsageError(f"{row.place} gives {metric.name} as {both[1]}, and an earlier one as {both[0]}. Use one.")
    metrics[metric.name] = merged(known, metric)


def _number(cell: Any, metric: str, row: Row, numerals: Numerals) -> float | None:
    """Return None for an empty cell. NaN and infinity are returned as they are."""
    if _is_blank(cell):
        return None
    try:
        value = numerals.read(cell, metric) if isinstance(cell, str) else float(cell)
        if math.isfinite(value) and abs(value) >= MAX_MAGNITUDE:
            raise ValueError
    except AmbiguousError as error:
        raise UsageError(
            f"{row.place} has {cell!r} for {metric}, which may be {error}. "
            "Write every number with a decimal point and no thousands mark, as in 1234.5."
        ) from None
    except (ValueError, TypeError, OverflowError):
        shown = repr(cell[:40]) if isinstance(cell, str) else f"a value of type {type(cell).__name__}"
        shown = str(cell) if isinstance(cell, float) else shown
        raise UsageError(
            f"{row.place} has {shown} for {metric}, which is not clearly a finite number. Write it as 1234.5."
        ) from None
    return 0.0 if abs(value) <= 1 / MAX_MAGNITUDE else value  # or squares would overflow
