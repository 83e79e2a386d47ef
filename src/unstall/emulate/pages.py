"""The report of `--find-max`."""

from __future__ import annotations

from unstall.common import units
from unstall.report.document import Block, Document, Table, Verdict
from unstall.runfile.emulation import Attempt, Capacity

_CPU_BOUND_FRACTION = 0.85  # With cores this busy, the client may be slower than the storage.
_ADVICE_BY_LIMIT = {
    "preprocessing": "Its readers could not keep up even if reading took no time. Raise reader.read_threads.",
    "dataset": "The dataset is too small to try more. Raise dataset.num_files_train.",
    "ranks": "That is all that were tried. Raise --ranks, or under MPI start more ranks.",
}


def capacity_document(capacity: Capacity) -> Document:
    """Build the answer of the search, followed by the attempts behind it."""
    count = capacity.accelerators
    subject = "The workload's preprocessing" if capacity.limit == "preprocessing" else "This storage"
    bound = "" if capacity.limit == "utilisation" else "at least "
    answer = f"feeds {bound}{units.count(count, 'accelerator')}" if count else "cannot feed one accelerator"
    sentence = f"{subject} {answer} at {100 * capacity.required_utilisation:g}% utilisation."
    attempts = sorted(capacity.attempts, key=lambda attempt: attempt.accelerators)
    columns = ("accelerators", "utilisation", "samples/s", "read", "cores busy")
    blocks: list[Block] = [
        Verdict(capacity.workload, sentence, "good" if count else "bad"),
        Table(columns, [_attempt_row(attempt) for attempt in attempts], left=()),
    ]
    if capacity.limit in _ADVICE_BY_LIMIT:
        blocks.append(_ADVICE_BY_LIMIT[capacity.limit])
    elif next(attempt for attempt in attempts if attempt.accelerators > count).cpu_fraction >= _CPU_BOUND_FRACTION:
        blocks.append("The client's cores were full, so the limit may be theirs and not the storage's. Use more hosts.")
    return Document(blocks)


def _attempt_row(attempt: Attempt) -> list[str]:
    return [
        str(attempt.accelerators),
        f"{attempt.utilisation:.1%}",
        units.number(attempt.samples_per_second),
        units.quantity(attempt.read_bytes_per_second, "B/s"),
        units.percent(attempt.cpu_fraction),
    ]
