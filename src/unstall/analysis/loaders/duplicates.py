"""Estimate from fingerprints how much of an epoch is the same data, delivered by several workers or ranks.

Data may repeat by nature, and sampling with replacement repeats it on purpose. Both do so within one worker as much as
between two. So the matches within each worker are the yardstick for those between workers.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

from unstall.analysis.loaders.profile import LoaderProfile
from unstall.analysis.result import Loader

_MAX_EPOCHS = 3
_MAX_PRINTS = 500_000
_MIN_MATCHES = 10
_OVER_CHANCE = 4
_MIN_KEYS = 200
_REPEATED_KEYS = 0.1

Producer = tuple[int, int]  # rank, and worker if each reads its own stream
Place = tuple[int, int, int]  # worker if the sampler deals to them, batch, row
Prints = list[tuple[Producer, Place, int]]


@dataclass(frozen=True)
class Duplicates:
    """`fraction` of the samples are second or later copies."""

    fraction: float
    matches: int
    compared: int


def estimate_duplicates(ranks: list[LoaderProfile]) -> Duplicates | None:
    """Of one loader on one or more ranks; None if no sample was fingerprinted."""
    contents: dict[int, Prints] = defaultdict(list)
    keys: dict[int, Prints] = defaultdict(list)
    for observed in ranks:
        _collect(observed, contents, keys, _MAX_PRINTS // len(ranks))
    found = []
    for epoch, prints in contents.items():
        spans = [span for observed in ranks for span in observed.loader.epochs[epoch : epoch + 1]]
        samples = sum(span.samples or span.batches for span in spans)
        found += [_estimate(some, samples, of_keys=some is not prints) for some in (prints, keys[epoch]) if some]
    return max(found, key=lambda repeats: (repeats.fraction, repeats.compared), default=None)


def _collect(observed: LoaderProfile, contents: dict[int, Prints], keys: dict[int, Prints], limit: int) -> None:
    source, group = observed.source, observed.recording
    dealt = source.iterable is False
    series = [(worker.process.worker or 0, worker.snapshots) for worker in group.workers]
    series = series or [(0, tuple(looks)) for looks in observed.trainer_snapshots]
    for worker, looks in series:
        left = limit // len(series)
        for look in looks:
            batch, epoch = look.batch, observed.epoch_at(look.time)
            if batch is None or left <= 0 or epoch >= _MAX_EPOCHS:
                continue
            number = look.place
            if number is None:
                number = observed.batches_before(look) - sum(e.batches for e in observed.loader.epochs[:epoch])
            producer = (source.rank, 0 if dealt else worker)
            places = [(worker if dealt else 0, number, row) for row in range(len(batch.contents or batch.keys))]
            contents[epoch] += [(producer, *pair) for pair in zip(places, batch.contents, strict=False)]
            # A sampler may give one item to several ranks on purpose, for each to augment in its own way.
            if not dealt:
                keys[epoch] += [(producer, *pair) for pair in zip(places, batch.keys, strict=False)]
            left -= len(places)


def _estimate(prints: Prints, samples: int, *, of_keys: bool) -> Duplicates:
    sizes = Counter(producer for producer, _, _ in prints)
    own = Counter((producer, value) for producer, _, value in prints)
    within, could_within = _pairs(own.values()), _pairs(sizes.values())
    between = _pairs(Counter(value for _, _, value in prints).values()) - within
    could_between = _pairs([len(prints)]) - could_within
    in_step = _pairs(Counter((place, value) for _, place, value in set(prints)).values())
    could_in_step = _pairs(Counter(place for _, place in {print_[:2] for print_ in prints}).values())
    chance = within / could_within if could_within else 0
    # How much of one producer's data another has too.
    overlap, matches = 0.0, 0
    if not of_keys or len(own) >= (1 - _REPEATED_KEYS) * len(prints):
        if in_step >= _MIN_MATCHES + _OVER_CHANCE * chance * could_in_step:
            overlap, matches = in_step / could_in_step, in_step
        # Labels can be spread so evenly that a short stretch repeats none, and yet other workers have the same.
        telling = not of_keys or (not within and min(sizes.values()) >= _MIN_KEYS)
        if telling and between - matches >= _MIN_MATCHES + _OVER_CHANCE * chance * could_between:
            overlap += (between - matches - chance * could_between) * samples / len(sizes) / could_between
            matches = between
    copies = 1 + min(overlap, 1) * (len(sizes) - 1)
    return Duplicates(1 - 1 / copies, matches, len(prints))


def _pairs(counts: Iterable[int]) -> int:
    return sum(count * (count - 1) // 2 for count in counts)


_MIN_PADDED_SHARE = 0.2  # of the batches; in fewer, what looks like padding is chance


def with_useful_rates(observed: LoaderProfile, repeats: Duplicates | None) -> Loader:
    """The loader, with the figures that the looks at its batches allow."""
    loader, rate = observed.loader, observed.loader.samples_per_second
    if repeats is not None:
        unique = None if rate is None else rate * (1 - repeats.fraction)
        loader = replace(loader, duplicate_fraction=repeats.fraction, unique_samples_per_second=unique)
    counts = [
        (b.samples, b.slots, b.tokens)
        for b in observed.sampled_batches
        if b.samples and b.slots and b.tokens is not None
    ]
    if sum(tokens < slots for _, slots, tokens in counts) > _MIN_PADDED_SHARE * len(observed.sampled_batches):
        samples, slots, tokens = map(sum, zip(*counts, strict=True))
        useful = None if rate is None else rate * tokens / samples
        loader = replace(loader, padding_fraction=1 - tokens / slots, tokens_per_second=useful)
    return loader
