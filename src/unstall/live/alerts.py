"""Decide when an alert fires and when it clears."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import fmean, median

from unstall.analysis.system.ranks import describe_missing_ranks
from unstall.common import units
from unstall.live.status import Alert, Rates, Status, Thresholds

_READINGS_TO_HOLD = 2
_READINGS_IN_A_LEVEL = 5


@dataclass(frozen=True)
class _Sign:
    """What one reading says of one alert. Between firing and clearing lies a band where it stays as it is."""

    value: float | None
    fires: bool
    clears: bool
    message: str


class _Best:
    """The best level that a figure has held, as a median of a few readings."""

    def __init__(self, better: Callable[[float, float], float]) -> None:
        self._better = better
        self._recent: deque[float] = deque(maxlen=_READINGS_IN_A_LEVEL)
        self.level: float | None = None

    def add(self, value: float) -> None:
        self._recent.append(value)
        if len(self._recent) == _READINGS_IN_A_LEVEL:
            held = median(self._recent)
            self.level = held if self.level is None else self._better(self.level, held)


class Alerts:
    """Takes one status after another. Each alert is about the whole job, or says which ranks it lacks."""

    def __init__(self, thresholds: Thresholds) -> None:
        self.active: dict[str, Alert] = {}
        self._thresholds = thresholds
        self._held: Counter[str] = Counter()
        self._followed: tuple[str, ...] = ()
        self._fastest, self._least_wait = _Best(max), _Best(min)

    def update(self, status: Status, time: float) -> list[Alert]:
        """Those that fire or clear with this reading, which was taken at `time` seconds since 1970."""
        changes = []
        missing = status.missing_ranks
        caveat = f" This covers {describe_missing_ranks(missing, status.world_size)}." if missing else ""
        for name, threshold, sign in self._signs(status):
            is_active = name in self.active
            turns = sign is not None and (sign.clears if is_active else sign.fires and status.is_running)
            self._held[name] = self._held[name] + 1 if turns else 0
            at_once = name == "no-batch" or not status.is_running
            if sign is not None and self._held[name] >= (1 if at_once else _READINGS_TO_HOLD):
                alert = Alert(
                    name=name,
                    state="cleared" if is_active else "fired",
                    time=time,
                    message=sign.message if name.startswith("memory") else sign.message + caveat,
                    value=sign.value,
                    threshold=threshold,
                    stuck=status.stuck if name == "no-batch" and not is_active else (),
                )
                self._held[name] = 0
                if self.active.pop(name, None) is None:
                    self.active[name] = alert
                changes.append(alert)
        return changes

    def _signs(self, status: Status) -> Iterator[tuple[str, float, _Sign | None]]:
        main = status.main
        if (followed := tuple(sorted(one.key for one in main))) != self._followed:
            self._followed, self._fastest, self._least_wait = followed, _Best(max), _Best(min)
        usual = [one.usual for one in main if one.usual]
        rate, unit = _job_rate(usual, len(main))
        waits = [one.wait_fraction if one.lost_fraction is None else one.lost_fraction for one in usual]
        wait = max((one for one in waits if one is not None), default=None)
        for best, value in ((self._fastest, rate), (self._least_wait, wait)):
            if value is not None:
                best.add(value)
        rules: dict[str, Callable[[float], _Sign | None]] = {
            "throughput-drop": lambda limit: _drop(rate, unit, self._fastest.level, limit),
            "throughput-below": lambda limit: _below(rate, unit, limit),
            "wait-rise": lambda limit: _rise(wait, self._least_wait.level, limit),
            "wait-above": lambda limit: _above(wait, limit),
            "memory-left": lambda limit: _time_left(status, limit),
            "memory-above": lambda limit: _fullness(status, limit),
            "no-batch": lambda limit: _silence(status, limit),
        }
        for name, rule in rules.items():
            if (threshold := getattr(self._thresholds, name.replace("-", "_"))) is not None:
                yield name, threshold, rule(threshold)


def _job_rate(usual: list[Rates], ranks: int) -> tuple[float | None, str]:
    """A rank without a figure, as while it validates, is taken to be like the others."""
    samples = [one.samples_per_second for one in usual]
    rates, unit = (
        ([one.batches_per_second for one in usual], "batches/s") if None in samples else (samples, "samples/s")
    )
    known = [rate for rate in rates if rate is not None]
    return fmean(known) * ranks if known else None, unit


def _drop(rate: float | None, unit: str, best: float | None, limit: float) -> _Sign | None:
    if rate is None or not best:
        return None
    drop = max(1 - rate / best, 0)
    message = f"Throughput is {units.number(rate)} {unit}, {drop:.0%} below its best of {units.number(best)}."
    return _Sign(drop, drop >= limit, drop < limit * 2 / 3, message)


def _below(rate: float | None, unit: str, limit: float) -> _Sign | None:
    if rate is None:
        return None
    message = f"Throughput is {units.number(rate)} {unit}, and the threshold {units.number(limit)}."
    return _Sign(rate, rate < limit, rate > 1.05 * limit, message)


def _rise(wait: float | None, least: float | None, limit: float) -> _Sign | None:
    if wait is None or least is None:
        return None
    rise = max(wait - least, 0)
    message = f"Training waits for data {units.percent(wait)} of the time, and at its best {units.percent(least)}."
    return _Sign(rise, rise >= limit, rise < limit * 2 / 3, message)


def _above(wait: float | None, limit: float) -> _Sign | None:
    if wait is None:
        return None
    return _Sign(wait, wait > limit, wait < 0.9 * limit, f"Training waits for data {units.percent(wait)} of the time.")


def _time_left(status: Status, limit: float) -> _Sign | None:
    if not status.hosts or not status.is_running:
        return None
    rising = [(host.seconds_left, host) for host in status.hosts if host.seconds_left is not None]
    if not rising:
        return _Sign(None, False, True, "Memory is no longer heading for its limit.")
    left, host = min(rising, key=lambda one: one[0])
    message = (
        f"Memory on {host.name} is at {units.size(host.memory_bytes)} and grows by "
        f"{units.size(round(60 * (host.growth or 0)))} a minute. It reaches {units.size(host.limit_bytes)} "
        f"in about {units.duration(left)}."
    )
    return _Sign(left, left < limit, left > 2 * limit, message)


def _fullness(status: Status, limit: float) -> _Sign | None:
    known = [(h.memory_bytes / h.limit_bytes, h) for h in status.hosts if h.memory_bytes and h.limit_bytes]
    if not known or not status.is_running:
        return None
    part, host = max(known, key=lambda one: one[0])
    message = f"Memory on {host.name} is at {units.size(host.memory_bytes)} of {units.size(host.limit_bytes)}."
    return _Sign(part, part > limit, part < 0.95 * limit, message)


def _silence(status: Status, limit: float) -> _Sign | None:
    if (quiet := status.quiet_seconds) is None:
        return None
    message = f"No batch has come for {units.duration(quiet)}." if quiet >= limit else "Batches are coming again."
    return _Sign(quiet, quiet >= limit, quiet < limit, message)
