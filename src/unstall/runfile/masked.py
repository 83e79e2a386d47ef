"""Mask what was read from a run or a history. An earlier release may have stored it as it was typed."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from unstall.common.masking import allow_list
from unstall.common.masking.text import (
    mask_command,
    mask_echoes,
    mask_keys,
    mask_label,
    mask_tags,
    mask_text,
    mask_title,
    mask_value,
)
from unstall.common.masking.words import mask_file_name
from unstall.comparison.result import Cost, Result
from unstall.runfile.events import BatchSnapshot, Frame, Operation
from unstall.runfile.run import Manifest, Stream
from unstall.runfile.trial import Setting, Trial

_PARAMETER = re.compile(r"\b(\w+)=([-\d.]+)")


class Names:
    """Masks names, and numbers those that would then be the same, so that two things do not pass for one."""

    def __init__(self) -> None:
        self._shown: dict[str, str] = {}
        self._taken: set[str] = set()
        self._numbers: dict[str, int] = {}

    def of(self, name: str, mask: Callable[[str], str] = mask_label) -> str:
        """The masked name, which is the same at each call."""
        if name not in self._shown:
            shown = plain = mask(name)
            while shown in self._taken:
                self._numbers[plain] = self._numbers.get(plain, 1) + 1
                shown = f"{plain} #{self._numbers[plain]}"
            self._shown[name] = shown
            self._taken.add(shown)
        return self._shown[name]


def manifest(stored: Manifest) -> Manifest:
    """With its command, scenario and tags masked."""
    return replace(
        stored,
        command=mask_command(stored.command),
        scenario=stored.scenario and mask_title(stored.scenario),
        tags=mask_tags(stored.tags),
    )


def stream(stored: Stream) -> Stream:
    """With the names and notes masked that came from the program's data."""
    sources = {id_: replace(source, name=source_name(source.name)) for id_, source in stored.sources.items()}
    return replace(
        stored,
        sources=sources,
        notes=tuple(map(mask_title, stored.notes)),
        snapshots=tuple(map(_look, stored.snapshots)),
        operations={id_: _operation(operation) for id_, operation in stored.operations.items()},
    )


def source_name(name: str) -> str:
    """The name of a class or a function is code, and stays."""
    return name if name.isidentifier() else mask_label(name)


def frame(stored: Frame) -> Frame:
    """With its name masked, if the program gave that to `unstall.stage`."""
    return replace(stored, function=mask_label(stored.function)) if stored.origin == "label" else stored


def trial(stored: Trial, names: Names) -> Trial:
    """`names` is shared by the trials of one benchmark."""
    return replace(
        stored,
        name=names.of(stored.name, source_name),
        settings=settings(stored.settings),
        error=stored.error and message(stored.error, stored.settings.items()),
        narrowings=tuple(replace(one, field=mask_keys(one.field)) for one in stored.narrowings),
    )


def results(stored: Iterable[Result]) -> list[Result]:
    """With their names, labels, settings and messages masked."""
    names: dict[tuple[str, str | None], Names] = {}
    return [_result(one, names.setdefault((one.sitting, one.scenario), Names())) for one in stored]


def settings(stored: Mapping[str, Setting]) -> dict[str, Setting]:
    """A number stays a number, unless its name announces a secret."""
    return {
        name: mask_value(name, str(value))
        if isinstance(value, str) or (type(value) in (int, float) and allow_list.is_secret(name))
        else value
        for name, value in stored.items()
    }


def message(error: str, known: Iterable[tuple[str, object]]) -> str:
    """Mask the text of an exception, which may repeat any of the `known` settings, each a name and a value."""
    return mask_text(mask_echoes(error, {str(value): mask_value(name, str(value)) for name, value in known}))


def _result(stored: Result, names: Names) -> Result:
    return replace(
        stored,
        name=names.of(stored.name, mask_title if stored.kind == "records" else source_name),
        scenario=stored.scenario and mask_title(stored.scenario),
        tags=mask_tags(stored.tags),
        settings=settings(stored.settings),
        error=stored.error and message(stored.error, stored.settings.items()),
        observations=tuple(replace(one, costs=_costs(one.costs)) if one.costs else one for one in stored.observations),
    )


def _costs(stored: Mapping[str, Cost]) -> dict[str, Cost]:
    names = Names()
    return {
        names.of(name, source_name): replace(cost, function=cost.function and source_name(cost.function))
        for name, cost in stored.items()
    }


def _look(stored: BatchSnapshot) -> BatchSnapshot:
    if stored.files is None or stored.files.name is None:
        return stored
    return replace(stored, files=replace(stored.files, name=mask_file_name(stored.files.name)))


def _operation(stored: Operation) -> Operation:
    return replace(
        stored,
        name=source_name(stored.name),
        parameters=_PARAMETER.sub(lambda one: f"{one[1]}={mask_value(one[1], one[2])}", stored.parameters),
        structure=stored.structure and mask_keys(stored.structure),
    )
