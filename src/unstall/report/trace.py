"""A run as a Chrome trace, for Perfetto: one event a line, written piece by piece."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, TextIO

import numpy as np

from unstall.analysis.timeline.tracks import lanes, sections
from unstall.analysis.timeline.tracks.records import Counter, Section, Slices
from unstall.runfile.run import Run

if TYPE_CHECKING:
    from unstall.runfile.run import RowArray

# Times are microseconds as floats. Eighths are exact there, so slices that touch do not come to overlap by rounding.
_TICK_NS, _TICKS_A_MICROSECOND = 125, 8
_EVENTS_A_WRITE = 8192
_SPARE_PIDS = 10_000_000  # above any that Linux gives


def write(run: Run, file: TextIO) -> None:
    """`file` must encode as UTF-8."""
    separator = '{"traceEvents":[\n'
    for events in _events(sections.of_run(run)):
        file.write(separator + ",\n".join(events))
        separator = ",\n"
    file.write("\n]}\n")


def _events(found: list[Section]) -> Iterator[list[str]]:
    # Perfetto knows no hosts, so a pid that comes again is replaced. It orders a process's tracks by their thread ids.
    pids, spare = {section.pid for section in found}, itertools.count(_SPARE_PIDS)
    tids, seen = (number for number in itertools.count(1) if number not in pids), set()
    for place, section in enumerate(found):
        pid = section.pid if section.pid and section.pid not in seen else next(spare)
        seen.add(pid)
        name = section.name if section.pid in (None, pid) else f"{section.name} (pid {section.pid})"
        yield _naming("process", f'"pid":{pid}', name, place)
        for track in section.tracks:
            split = lanes.split(track)
            count = max((int(lane.max()) + 1 for _, lane in split if len(lane)), default=0)
            own = np.array(list(itertools.islice(tids, count)), np.int64)
            for number, tid in enumerate(own.tolist()):
                label = f"{track.name}, overlapping {number}" if number else track.name
                yield _naming("thread", f'"pid":{pid},"tid":{tid}', label, tid)
            for slices, lane in split:
                for first in range(0, len(slices), _EVENTS_A_WRITE):
                    some = slice(first, first + _EVENTS_A_WRITE)
                    yield _slices(slices[some], pid, own[lane[some]], section.shift)
        yield from (_counter(counter, pid, section.shift) for counter in section.counters)


def _naming(kind: str, where: str, name: str, place: int) -> list[str]:
    return [
        f'{{"ph":"M","name":"{kind}_name",{where},"args":{{"name":{_text(name)}}}}}',
        f'{{"ph":"M","name":"{kind}_sort_index",{where},"args":{{"sort_index":{place}}}}}',
    ]


def _slices(slices: Slices, pid: int, tids: RowArray, shift: int) -> list[str]:
    start = _microseconds(slices.start, shift)
    length = np.maximum(_microseconds(slices.end, shift) - start, 0)
    phase = '"i","s":"t"' if slices.are_instants else '"X"'
    head = f'{{"ph":{phase},"name":{_text(slices.name)},"pid":{pid},"tid":'
    direction = "flow_out" if slices.sends else "flow_in"
    numbers = [0] * len(slices) if slices.arrow is None else slices.arrow.tolist()
    arrows = [f',"bind_id":"{number:#x}","{direction}":true' if number else "" for number in numbers]
    columns = [_fields(name, column) for name, column in slices.details.items()]
    details = map("".join, zip(*columns, strict=True)) if columns else [""] * len(slices)
    return [
        f'{head}{tid},"ts":{ts},"dur":{dur}{arrow},"args":{{{fields[1:]}}}}}'
        for tid, ts, dur, arrow, fields in zip(
            tids.tolist(), start.tolist(), length.tolist(), arrows, details, strict=True
        )
    ]


def _fields(name: str, column: RowArray) -> list[str]:
    """Each with a comma before it. An unknown value is left out."""
    if column.dtype == object:
        return ["" if text is None else f',"{name}":{_text(text)}' for text in column.tolist()]
    return ["" if number < 0 else f',"{name}":{round(number, 9)}' for number in column.tolist()]


def _counter(counter: Counter, pid: int, shift: int) -> list[str]:
    head, unit = f'{{"ph":"C","name":{_text(counter.name)},"pid":{pid}', _text(counter.unit)
    points = zip(_microseconds(counter.times, shift).tolist(), counter.values.round(3).tolist(), strict=True)
    return [f'{head},"ts":{ts},"args":{{{unit}:{value}}}}}' for ts, value in points]


def _microseconds(times: RowArray, shift: int) -> RowArray:
    return np.maximum(times + shift, 0) // _TICK_NS / _TICKS_A_MICROSECOND  # type: ignore[no-any-return]


@functools.lru_cache(1024)
def _text(text: str) -> str:
    # A file's name may hold bytes that are no UTF-8, which Python carries as lone surrogates.
    # Perfetto refuses a whole trace for an escaped surrogate, even the pair of an emoji.
    return json.dumps(text.encode(errors="replace").decode(), ensure_ascii=False)
