"""The results of an emulation in words."""

from __future__ import annotations

from unstall.common import units
from unstall.report.document import Page, Table, Verdict
from unstall.runfile.emulation import Attempt, Capacity

_CPU_BOUND = 0.85
_LIMITS = {
    "preprocessing": "Its readers could not keep up even if reading took no time. Raise reader.read_threads.",
    "dataset": "The dataset is too small to try more. Raise dataset.num_files_train.",
    "ranks": "That is all that were tried. Raise --ranks, or under MPI start more ranks.",
}


def of_capacity(capacity: Capacity) -> Page:
    """The answer, and the attempts behind it."""
    fed, required = capacity.accelerators, f"at {100 * capacity.required_utilisation:g}% utilisation"
    bound = "at least " * (capacity.limit != "utilisation")
    answer = f"feeds {bound}{units.count(fed, 'accelerator')}" if fed else "cannot feed one accelerator"
    attempts = sorted(capacity.attempts, key=lambda attempt: attempt.accelerators)
    subject = "The workload's preprocessing" if capacity.limit == "preprocessing" else "This storage"
    page: Page = [
        Verdict(capacity.workload, f"{subject} {answer} {required}.", "good" if fed else "bad"),
        Table(("accelerators", "utilisation", "samples/s", "read", "cores busy"), list(map(_row, attempts)), left=()),
    ]
    if capacity.limit in _LIMITS:
        page.append(_LIMITS[capacity.limit])
    elif next(one for one in attempts if one.accelerators > fed).cpu_fraction >= _CPU_BOUND:
        page.append("The client's cores were full, so the limit may be theirs and not the storage's. Use more hosts.")
    return page


def _row(attempt: Attempt) -> list[str]:
    rates = (units.number(attempt.samples_per_second), _rate(attempt.read_bytes_per_second))
    return [str(attempt.accelerators), f"{attempt.utilisation:.1%}", *rates, units.percent(attempt.cpu_fraction)]


def _rate(bytes_per_second: float | None) -> str:
    return units.quantity(bytes_per_second, "B/s")
