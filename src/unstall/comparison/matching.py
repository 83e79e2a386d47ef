"""Find each result's baseline."""

from __future__ import annotations

from unstall.common.errors import UsageError
from unstall.comparison import choosing, trends
from unstall.comparison.change import Side
from unstall.comparison.result import Result


def match(
    sides: list[list[Result]], baselines: list[list[Result]], *, from_history: bool
) -> tuple[list[tuple[Side, Side]], list[str]]:
    """By scenario and name. Failing that, by the words that their names share, as the two halves of a sweep do."""
    by_key = {(one[0].scenario, one[0].name): one for one in baselines}
    keys = [(side[0].scenario, side[0].name) for side in sides]
    named_alike = from_history or any(key in by_key for key in keys)
    # Across sittings only a lone result is paired by anything but its name, and looking costs names times names.
    may_pair = len(sides) == 1 or bool({one[0].sitting for one in sides} & {one[0].sitting for one in baselines})
    matched: list[tuple[Side, Side]] = []
    notes = []
    for key, side in zip(keys, sides, strict=True):
        baseline = by_key.get(key) if named_alike or not may_pair else _closest(side, baselines, alone=len(sides) == 1)
        if from_history and baseline:
            baseline = trends.earlier(side, baseline)
        if not baseline:
            notes.append(f"{side[0].name} has no baseline, and was not checked.")
        else:
            matched.append((baseline, side))
    if not matched:
        ours, theirs = (choosing.listed(map(_title, some)) for some in (sides, baselines))
        advice = "Choose one on each side with PATH:NAME."
        if from_history:
            advice = "Add an earlier run to the history: none is its own baseline."
        raise UsageError(f"Nothing has a baseline: the run has {ours}, and the baseline has {theirs}. {advice}")
    return matched, notes


def _title(side: Side) -> str:
    return side[0].name + (f" in {side[0].scenario}" if side[0].scenario else "")


def _closest(side: Side, baselines: list[list[Result]], *, alone: bool) -> list[Result] | None:
    baselines = [
        one for one in baselines if None in (one[0].scenario, side[0].scenario) or one[0].scenario == side[0].scenario
    ]
    if len(baselines) == 1 and (alone or side[0].sitting == baselines[0][0].sitting):
        return baselines[0]
    words = set(side[0].name.split())
    shared = [len(words & set(one[0].name.split())) * (one[0].sitting == side[0].sitting) for one in baselines]
    return baselines[shared.index(max(shared))] if any(shared) and shared.count(max(shared)) == 1 else None
