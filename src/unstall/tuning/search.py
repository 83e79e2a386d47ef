"""Pick the cheapest settings that are nearly as fast as any. What has not been tried is estimated hopefully."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from statistics import fmean

from unstall.tuning.forecast import Forecast, Knobs

_NEARLY_BEST = 0.97
_WORKER_COUNTS = (*range(9), 10, 12, 14, 16, 20, 24, 28, 32, 40, 48, 56, 64, 80, 96, 128)
_USUAL_MOST_WORKERS = 32
_PREFETCH_FACTORS = (2, 4, 8)
_WORTH_SAVING_BYTES = 16 << 20
_SLOWED = 1.15


class Search:
    """`tunable` has the names of the knobs that can be set."""

    def __init__(self, tunable: Collection[str], cores: int, max_memory: float) -> None:
        self.tried: dict[Knobs, list[Forecast]] = {}
        self.most_workers = max(2 * cores, _USUAL_MOST_WORKERS)
        self._tunable, self._max_memory = tunable, max_memory
        self._failed: set[Knobs] = set()

    def add(self, forecast: Forecast) -> None:
        """A trial that succeeded."""
        self.tried.setdefault(forecast.knobs, []).append(forecast)

    def rule_out(self, knobs: Knobs) -> None:
        """These failed or spoiled the data, and more workers would too."""
        self._failed.add(knobs)
        if knobs.workers and not knobs.persistent:
            self.most_workers = min(self.most_workers, knobs.workers - 1)

    def choice(self) -> Knobs:
        """To try next; once it has been tried, the winner."""
        counts = sorted({*_WORKER_COUNTS, *(knobs.workers for knobs in self.tried)})
        options = [fitting for count in counts if (fitting := list(filter(self.fits, self._options(count))))]
        if not options:
            leanest = Knobs(0)
            return min(self.tried, key=self.memory) if leanest in self._failed else leanest
        ceiling = max(forecast.ceiling for repeats in self.tried.values() for forecast in repeats)
        best = max((self.rate(knobs) for knobs in self.tried if self.fits(knobs)), default=0)
        for same_count in options:
            best = max(best, self.rate(same_count[-1])) if best < 0.995 * ceiling else best
        enough = _NEARLY_BEST * best
        promising = (same for same in options if self.rate(same[-1]) >= enough or self.tried.keys() & set(same))
        return next(knobs for same in promising for knobs in same if self.rate(knobs) >= enough)

    def best_tried(self) -> Knobs:
        """The winner, if there is no time to try more."""
        fitting = list(filter(self.fits, self.tried)) or [min(self.tried, key=self.memory)]
        best = max(map(self.rate, fitting))
        return min(knobs for knobs in fitting if self.rate(knobs) >= _NEARLY_BEST * best)

    def rate(self, knobs: Knobs) -> float:
        """In batches a second."""
        if repeats := self.tried.get(knobs):
            fastest = max(forecast.core_speed or 0 for forecast in repeats)
            even = [forecast.rate for forecast in repeats if _SLOWED * (forecast.core_speed or fastest) >= fastest]
            return self._undisturbed(repeats[0]) if len(repeats) == 1 else fmean(even)
        return max(forecast.rate_at(knobs) for forecast in self._neighbours(knobs))

    def memory(self, knobs: Knobs) -> float:
        """The peak above the baseline."""
        if knobs in self.tried:
            return max(forecast.figures.repeat.peak_memory_bytes or 0 for forecast in self.tried[knobs])
        return min(forecast.memory_at(knobs) for forecast in self._neighbours(knobs))

    def fits(self, knobs: Knobs) -> bool:
        """Whether it is allowed, as far as is known."""
        if knobs in self._failed or knobs.workers > self.most_workers:
            return False
        too_large = (other for other in self.tried if self.memory(other) > self._max_memory)
        if any(other.workers <= knobs.workers and other.prefetch <= knobs.prefetch for other in too_large):
            return False
        return self.memory(knobs) <= self._max_memory

    def _options(self, workers: int) -> Iterator[Knobs]:
        """From the cheapest to the fastest."""
        first = next(iter(self.tried.values()))[0]
        factors: tuple[int, ...] = (first.knobs.prefetch,)
        if "prefetch_factor" in self._tunable:
            # torch's default is 2, and 1 is worth a change only if batches are large.
            factors = (1,) * (
                workers * (first.figures.advice.batch_bytes or 0) >= _WORTH_SAVING_BYTES
            ) + _PREFETCH_FACTORS
        restarts = "persistent_workers" in self._tunable and any(one[0].restarts for one in self.tried.values())
        stays = (False, True) if restarts else (first.knobs.persistent,)
        found = {Knobs(workers, factor, stay) for factor in factors for stay in stays} if workers else {Knobs(0)}
        return iter(sorted(found | {knobs for knobs in self.tried if knobs.workers == workers}))

    def _neighbours(self, knobs: Knobs) -> list[Forecast]:
        """The trials with the nearest counts of workers, below and above."""
        below = max((other.workers for other in self.tried if other.workers <= knobs.workers), default=None)
        above = min((other.workers for other in self.tried if other.workers >= knobs.workers), default=None)
        latest = {other.workers: repeats for other, repeats in self.tried.items() if other.workers in (below, above)}
        return [max(repeats, key=lambda forecast: forecast.rate) for repeats in latest.values()]

    def _undisturbed(self, forecast: Forecast) -> float:
        """A single trial at a moment when the machine was slow gets the benefit of the doubt, and so another try."""
        fastest = max(other.core_speed or 0 for repeats in self.tried.values() for other in repeats)
        slowed = fastest / forecast.core_speed if forecast.core_speed else 1
        if slowed < _SLOWED or not forecast.starves:
            return forecast.rate
        return max(min(forecast.rate * (1 + (slowed - 1) * forecast.on_cpu), forecast.ceiling), forecast.rate)
