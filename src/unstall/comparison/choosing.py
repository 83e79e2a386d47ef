"""Pick out metrics and results by what the user typed."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from unstall.common.errors import UsageError
from unstall.common.masking.words import is_ambiguous
from unstall.common.words import did_you_mean
from unstall.comparison.change import Side
from unstall.comparison.result import CHECKPOINTS, THROUGHPUTS, Metric, Result, clash, merged

_MAX_LISTED = 16
_UNMASK = "If it is no secret, give it another name, such as label_key for key, or give each its own --scenario."


def sides(results: Iterable[Result]) -> list[list[Result]]:
    """The results of each thing, in the order given. A sitting that comes twice counts once."""
    found: dict[tuple[str | None, str], dict[str, Result]] = {}
    for result in results:
        found.setdefault((result.scenario, result.name), {})[result.sitting] = result
    return [list(sittings.values()) for sittings in found.values()]


def named(results: Sequence[Result], name: str) -> list[Result]:
    """By whole name, or by some of its words, such as `num_workers=4`, or by its factory's file."""
    words = set(name.split())
    file, _, function = name.rpartition(":") if ".py:" in name else (name, "", "")

    def is_made_by(result: Result) -> bool:
        own_file, _, own_function = str(result.settings.get("factory")).rpartition(":")
        return bool(own_file) and os.path.abspath(own_file) == os.path.abspath(file) and function in ("", own_function)

    exact, partly = [r for r in results if r.name == name], [r for r in results if words <= set(r.name.split())]
    return exact or (partly if words else []) or list(filter(is_made_by, results))


def label_of(result: Result, key: str) -> str | None:
    """The value of a tag, or else of a setting."""
    value = result.tags.get(key, result.settings.get(key))
    return None if value is None else str(value)


def filtered(results: Sequence[Result], scenario: str | None, tags: Mapping[str, object]) -> list[Result]:
    """Those of the scenario that have all the tags."""
    return [
        result
        for result in results
        if scenario in (None, result.scenario) and all(label_of(result, k) == str(v) for k, v in tags.items())
    ]


def masked_error(typed: str) -> UsageError:
    """The error for choosing or grouping by a masked value. `typed` is what the user asked for, after masking."""
    return UsageError(
        f"Results cannot be told apart by {typed}, because its value is masked. Choose by the name that `unstall "
        f"compare` shows, as in 'PATH:make key=*** #2'. {_UNMASK}"
    )


def masked_notes(results: Iterable[Result]) -> list[str]:
    """A note if several results have a tag or a setting that is masked alike, whatever its value was."""
    shared = Counter(
        (key, value)
        for result in results
        for key, value in {**result.settings, **result.tags}.items()
        if key != "command" and isinstance(value, str) and is_ambiguous(value)
    )
    if not (keys := [key for (key, _), count in shared.items() if count > 1]):
        return []
    return [
        f"Masked values cannot be told apart, so these results may differ in {listed(keys)}. Those of a sweep are "
        f"numbered and matched in its order. {_UNMASK}"
    ]


def known_metrics(results: Iterable[Result]) -> dict[str, Metric]:
    """Those that have a value somewhere. Raises UsageError if two results define one differently."""
    found: dict[str, Metric] = {}
    for result in results:
        measured = {name for one in result.observations for name in one.values} | result.not_finite.keys()
        for metric in (metric for metric in result.metrics if metric.name in measured):
            known = found.get(metric.name, metric)
            if both := clash(known, metric):
                raise UsageError(f"{metric.name} is given both as {both[0]} and as {both[1]}. Use one in every file.")
            found[metric.name] = merged(known, metric)
    return found


def metrics(asked: Sequence[Metric], compared: Sequence[Side]) -> list[Metric]:
    """With their units and directions. By default: throughput, or else all of the user's that have a direction."""
    results = [result for side in compared for result in side]
    known = known_metrics(results)
    if not asked and any(result.kind != "records" for result in results):
        measured = [known_metrics(side) for side in compared if any(result.observations for result in side)]
        common = (m for m in (*THROUGHPUTS, *CHECKPOINTS) if all(m.name in names for names in measured))
        return [next(common, THROUGHPUTS[0])]
    chosen = []
    for metric in asked or [metric for metric in known.values() if metric.better] or list(known.values())[:1]:
        own = known.get(metric.name) or {_plain(name): one for name, one in known.items()}.get(_plain(metric.name))
        if own is None:
            hint = did_you_mean(metric.name, known) or f"There are: {listed(known)}."
            if text := next((result.tags[metric.name] for result in results if metric.name in result.tags), None):
                hint = f"That column holds text, such as {text[:40]!r}. Write plain numbers there."
            raise UsageError(f"No result has the metric {metric.name}. {hint}")
        chosen.append(replace(own, unit=metric.unit or own.unit, better=metric.better or own.better))
        if chosen[-1].better is None:
            raise UsageError(
                f"It is not known whether more {metric.name} is better. Write --metric {metric.name}:higher or "
                f"{metric.name}:lower, or give the records a `better` column."
            )
    return chosen


def _plain(name: str) -> str:
    return name.casefold().replace(" ", "_")


def listed(names: Iterable[str]) -> str:
    """The first few, for a message."""
    names = list(dict.fromkeys(names))
    return ", ".join(names[:_MAX_LISTED]) + ", ..." * (len(names) > _MAX_LISTED) or "none"
