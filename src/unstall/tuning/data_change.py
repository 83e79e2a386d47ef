"""Whether two trials with the same seeds delivered the same data."""

from __future__ import annotations

from typing import Literal

from unstall.runfile.trial import Prints

DataChange = Literal["none", "order", "content", "duplicates", "unknown"]

_MORE_REPEATS = 0.2


def between(before: Prints | None, after: Prints | None) -> DataChange:
    """Of an epoch that was cut, only the part that both reached is compared."""
    if before is None or after is None or not before.samples or not after.samples:
        return "unknown"
    count = min(len(before.samples), len(after.samples))
    first, second = before.samples[:count], after.samples[:count]
    if len(set(first)) - len(set(second)) > _MORE_REPEATS * count:
        return "duplicates"
    if before.whole_epoch and after.whole_epoch:
        if len(after.samples) > (1 + _MORE_REPEATS) * len(before.samples):
            return "duplicates"
        if before.samples == after.samples:
            return "none"
        return "order" if sorted(before.samples) == sorted(after.samples) else "content"
    if first == second:
        return "none"
    moved = set(first) & {sample for sample, other in zip(second, first, strict=True) if sample != other}
    return "order" if moved else "content"
