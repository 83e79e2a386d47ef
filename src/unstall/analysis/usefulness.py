"""Throughput after duplicates and padding."""

from __future__ import annotations

from dataclasses import replace

from unstall.analysis.observed import Observed
from unstall.analysis.repeats import Repeats
from unstall.analysis.result import Loader

_MIN_PADDED_SHARE = 0.2  # of the batches; in fewer, what looks like padding is chance


def with_useful_rates(observed: Observed, repeats: Repeats | None) -> Loader:
    """The loader, with the figures that the looks at its batches allow."""
    loader, rate = observed.loader, observed.loader.samples_per_second
    if repeats is not None:
        unique = None if rate is None else rate * (1 - repeats.fraction)
        loader = replace(loader, duplicate_fraction=repeats.fraction, unique_samples_per_second=unique)
    counts = [
        (b.samples, b.slots, b.tokens) for b in observed.batches if b.samples and b.slots and b.tokens is not None
    ]
    if sum(tokens < slots for _, slots, tokens in counts) > _MIN_PADDED_SHARE * len(observed.batches):
        samples, slots, tokens = map(sum, zip(*counts, strict=True))
        useful = None if rate is None else rate * tokens / samples
        loader = replace(loader, padding_fraction=1 - tokens / slots, tokens_per_second=useful)
    return loader
