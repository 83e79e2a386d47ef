"""Mask the secrets in trials and results as they are read. An earlier release may have stored them as typed."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from msgspec.structs import replace

from unstall.common.masking import allow_list
from unstall.common.masking.text import (
    mask_echoes,
    mask_keys,
    mask_source_name,
    mask_tags,
    mask_text,
    mask_title,
    mask_value,
)
from unstall.runfile.results import MeasuredResult, ProcessFigures
from unstall.runfile.trial import Setting, Trial


class UniqueNames:
    """Masks names, and numbers those that become equal, so that two things do not pass for one."""

    def __init__(self) -> None:
        self._masked_names: dict[str, str] = {}
        self._taken: set[str] = set()
        self._clashes = Counter[str]()

    def mask(self, name: str, mask_name: Callable[[str], str]) -> str:
        """Return the masked name, which is the same at each call."""
        if name not in self._masked_names:
            unique = masked = mask_name(name)
            while unique in self._taken:
                self._clashes[masked] += 1
                unique = f"{masked} #{self._clashes[masked] + 1}"
            self._masked_names[name] = unique
            self._taken.add(unique)
        return self._masked_names[name]


def mask_trial(trial: Trial, names: UniqueNames) -> Trial:
    """Mask the name, settings, error and batch keys of a trial. All trials of one benchmark share `names`."""
    return dataclasses.replace(
        trial,
        name=names.mask(trial.name, mask_source_name),
        settings=mask_settings(trial.settings),
        error=trial.error and mask_error_message(trial.error, trial.settings.items()),
        narrowings=tuple(dataclasses.replace(array, field=mask_keys(array.field)) for array in trial.narrowings),
    )


def mask_results(results: Iterable[MeasuredResult]) -> list[MeasuredResult]:
    """Mask the names, labels, settings and errors of the results."""
    names: dict[tuple[str, str | None], UniqueNames] = {}
    return [
        _mask_result(result, names.setdefault((result.session_id, result.scenario), UniqueNames()))
        for result in results
    ]


def mask_settings(settings: Mapping[str, Setting]) -> dict[str, Setting]:
    """Mask the values that are text. A number stays a number, unless its name announces a secret."""
    return {
        name: mask_value(name, str(value))
        if isinstance(value, str) or (type(value) in (int, float) and allow_list.is_secret(name))
        else value
        for name, value in settings.items()
    }


def mask_error_message(message: str, settings: Iterable[tuple[str, object]]) -> str:
    """Mask the text of an exception, which may repeat the value of any of the named settings."""
    masked_values = {str(value): mask_value(name, str(value)) for name, value in settings}
    return mask_text(mask_echoes(message, masked_values))


def _mask_result(result: MeasuredResult, names: UniqueNames) -> MeasuredResult:
    return replace(
        result,
        name=names.mask(result.name, mask_title if result.kind == "records" else mask_source_name),
        scenario=result.scenario and mask_title(result.scenario),
        tags=mask_tags(result.tags),
        settings=mask_settings(result.settings),
        error=result.error and mask_error_message(result.error, result.settings.items()),
        observations=tuple(map(_mask_stage_names, result.observations)),
    )


def _mask_stage_names(figures: ProcessFigures) -> ProcessFigures:
    if not figures.stage_costs:
        return figures
    names = UniqueNames()
    costs = {
        names.mask(name, mask_source_name): replace(cost, function=cost.function and mask_source_name(cost.function))
        for name, cost in figures.stage_costs.items()
    }
    return replace(figures, stage_costs=costs)
