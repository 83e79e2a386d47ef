"""Fit the replay to the recorded run, and ask it about changes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from unstall.analysis.loaders.instant_events import find_slow_batches
from unstall.analysis.loaders.profile import LoaderProfile
from unstall.analysis.result import Loader, Prediction, Stage
from unstall.analysis.stages.totals import HAND_OFF, NOT_SAMPLED
from unstall.analysis.what_if import costs
from unstall.analysis.what_if.costs import build_pipeline
from unstall.analysis.what_if.replay import Pipeline, replay_seconds

if TYPE_CHECKING:
    from unstall.runfile.run import RowArray

_WORKER_COUNTS = (0, 1, 2, 4, 8)
_MORE_WORKER_COUNTS = (12, 16, 24, 32, 48, 64, 96, 128)
_PREFETCH_FACTORS = (1, 2, 4, 8)
_OTHER_WORKERS = ("grain", "torchdata")  # which lack the settings of torch's
_FIT_LIMITS = (0.7, 1.4)
_FIT_ROUNDS = 2
# The interval's half-width, as a logarithm: its least, and what it gains with the change's size and the misfit.
_SPREAD, _SPREAD_BY_CHANGE, _SPREAD_BY_MISFIT, _SPREAD_BY_GUESS = 0.1, 0.13, 0.5, 0.04
_MOSTLY_BLOCKED = 0.5
_CAPPED_STORAGE = "One run cannot show whether the storage serves so many requests at once."

Change = dict[str, object]


class Outcome(NamedTuple):
    """A change's speed-up, with its interval."""

    change: Change
    speedup: float
    low: float
    high: float
    caveat: str | None = None


class Predictor:
    """`pipeline` is the recorded one, with its work scaled so that the replay takes as long as the run did."""

    def __init__(self, observed: LoaderProfile, pipeline: Pipeline) -> None:
        self._observed = observed
        self._measured = observed.loader.seconds - (observed.loader.peer_wait_seconds or 0)
        self._floor = float(pipeline.step.mean()) * observed.loader.batches
        first = replayed = replay_seconds(pipeline)
        self.pipeline, scale = pipeline, 1.0
        for _ in range(_FIT_ROUNDS):
            scale = min(max(scale * self._measured / replayed, _FIT_LIMITS[0]), _FIT_LIMITS[1])
            fitted = replace(pipeline, work=pipeline.work * scale)
            after = replay_seconds(fitted)
            if abs(after - self._measured) > 0.7 * abs(replayed - self._measured):
                break  # the work is not what limits this run
            self.pipeline, replayed = fitted, after
        self._replayed = replayed
        self.slow_batches = find_slow_batches(observed)
        self._misfit = abs(math.log(first / self._measured))

    @classmethod
    def fit(cls, observed: LoaderProfile) -> Predictor | None:
        """None if too little was recorded."""
        pipeline = build_pipeline(observed)
        return cls(observed, pipeline) if pipeline is not None and pipeline.work.any() else None

    def speedup(self, changed: Pipeline) -> float:
        """How many times as fast the loop would be."""
        seconds = replay_seconds(changed)
        # What the replay leaves unexplained shrinks along with the run, but no change of the loader shortens the steps.
        floor = min(seconds, self._floor) if changed.step is self.pipeline.step else 0
        if (
            changed.step is self.pipeline.step
            and (device := self._observed.loader.device)
            and device.lost_fraction is not None
        ):
            warmup = self._observed.loader.warmup
            floor = max(floor, (self._measured - (warmup.seconds if warmup else 0)) * (1 - device.lost_fraction))
        return self._measured / max(seconds * self._measured / self._replayed, floor, self._measured / 1e6)

    def saved_seconds(self, changed: Pipeline) -> float:
        """The seconds that the change would take off the run."""
        return self._measured * (1 - 1 / self.speedup(changed))

    def with_stage(self, stage: Stage, kept: float) -> Pipeline:
        """The pipeline if the stage took only the part `kept` of its time."""
        pipeline, traits = self.pipeline, dict(self._observed.stages)[stage]
        if stage.name == HAND_OFF:
            return with_hand_off(pipeline, kept)
        if traits.in_trainer:
            serial = stage.seconds * (1 - kept) / self._observed.loader.batches
            return replace(pipeline, serial=max(pipeline.serial - serial, 0))
        peers = [
            other
            for other, theirs in self._observed.stages
            if theirs.at_start_up == traits.at_start_up and not theirs.in_trainer and other.name != HAND_OFF
        ]
        cpu, whole = sum(s.cpu_seconds for s in peers), sum(s.cpu_seconds + s.blocked_seconds for s in peers)
        share = (stage.cpu_seconds + stage.blocked_seconds) / whole
        left = 1 - (1 - kept) * share
        if traits.at_start_up:
            return replace(pipeline, start_up=pipeline.start_up * left)
        cpu_left = 1 - (1 - kept) * stage.cpu_seconds / cpu if cpu else 1
        cores = min(pipeline.work_cores * cpu_left / left, max(pipeline.work_cores, 1)) if left > 0 else 1
        work = self._work_with(stage, share, kept)
        return replace(pipeline, work=work, work_cores=cores, refill=pipeline.refill * left)

    def _work_with(self, stage: Stage, share: float, kept: float) -> RowArray:
        """A stage that every batch has does not shorten the outliers, which may be all that the loop waits for."""
        work, found = self.pipeline.work, self.slow_batches
        if found is None or found.stage is None:
            return work * (1 - (1 - kept) * share)
        usual = without_peaks(work, found.share)
        in_peaks = min(share, found.share) if stage == found.stage else 0
        in_usual = min((share - in_peaks) / (1 - found.share), 1)
        gone: RowArray = usual * in_usual + (work - usual) * in_peaks / found.share
        return work - (1 - kept) * gone

    def worker_counts(self) -> list[int]:
        """The values of `num_workers` that are worth a prediction."""
        more = [count for count in _MORE_WORKER_COUNTS if count <= 2 * self._observed.host.cores]
        return sorted({*_WORKER_COUNTS, *more, self.pipeline.workers})

    def outcomes(self) -> list[Outcome]:
        """One for each change of docs/what-if.md that applies."""
        return [self._outcome(change, changed) for change, changed in self._changes()]

    def _changes(self) -> Iterator[tuple[Change, Pipeline]]:
        pipeline, observed = self.pipeline, self._observed
        for count in self.worker_counts():
            yield {"num_workers": count}, costs.with_worker_count(pipeline, count)
        if pipeline.workers and observed.source.library not in _OTHER_WORKERS:
            for factor in _PREFETCH_FACTORS:
                if factor != pipeline.prefetch:
                    yield {"prefetch_factor": factor}, replace(pipeline, prefetch=factor)
            if not pipeline.persistent:
                yield {"persistent_workers": True}, replace(pipeline, persistent=True)
            if pipeline.in_order and not observed.source.is_emulated:
                yield {"in_order": False}, replace(pipeline, in_order=False)
        top = observed.loader.stages[0]
        if top.name != NOT_SAMPLED:
            yield {"stage": top.name, "speedup": 2}, self.with_stage(top, 0.5)
            yield {"stage": top.name, "removed": True}, self.with_stage(top, 0)
        cores = max(round(2 * observed.host.cores), 1)
        yield {"cores": cores}, replace(pipeline, cores=cores / observed.host.ranks)
        yield {"accelerator_speedup": 2}, replace(pipeline, step=pipeline.step / 2)

    def _outcome(self, change: Change, changed: Pipeline) -> Outcome:
        pipeline, speedup = self.pipeline, self.speedup(changed)
        spread = _SPREAD + _SPREAD_BY_CHANGE * abs(math.log(speedup)) + _SPREAD_BY_MISFIT * self._misfit
        if bool(changed.workers) != bool(pipeline.workers):  # one side's hand-off is then an estimate
            hand_off = pipeline.sharing + pipeline.receive
            spread += _SPREAD_BY_GUESS * (1 + 5 * hand_off / (hand_off + pipeline.work.mean() + pipeline.step.mean()))
        low, high = speedup / math.exp(spread), speedup * math.exp(spread)
        if changed.step is pipeline.step and self._floor:
            high = max(min(high, self._measured / self._floor * math.exp(_SPREAD)), speedup)
        if pipeline.work_cores < _MOSTLY_BLOCKED and changed.workers > max(pipeline.workers, 1) and speedup > 1.1:
            return Outcome(change, speedup, min(low, math.sqrt(speedup)), high, _CAPPED_STORAGE)
        return Outcome(change, speedup, low, high)


def to_predictions(outcomes: list[Outcome], loader: Loader) -> tuple[Prediction, ...]:
    """The outcomes in the loader's samples per second."""

    def rate(speedup: float) -> float | None:
        return None if loader.samples_per_second is None else loader.samples_per_second * speedup

    return tuple(
        Prediction(
            change=change,
            speedup=speedup,
            samples_per_second=rate(speedup),
            low=rate(low),
            high=rate(high),
            caveat=caveat,
        )
        for change, speedup, low, high, caveat in outcomes
    )


def without_peaks(work: RowArray, share: float) -> RowArray:
    """The costs with their highest cut down to one level, so that `share` of the whole goes."""
    ranked = np.sort(work)[::-1]
    levels = (np.cumsum(ranked) - min(share, 1) * ranked.sum()) / np.arange(1, len(ranked) + 1)
    return np.minimum(work, max(levels.max(), 0))


def with_hand_off(pipeline: Pipeline, kept: float) -> Pipeline:
    """The pipeline if moving a batch between processes took only the part `kept` of its time."""
    times = {name: getattr(pipeline, name) * kept for name in ("send", "receive", "receive_delay", "freeing")}
    return replace(pipeline, **times)


def rescale_predictions(predictions: tuple[Prediction, ...], scale: float) -> tuple[Prediction, ...]:
    """The same gains for a loader that is `scale` times as fast."""
    rates = ("samples_per_second", "low", "high")
    return tuple(replace(p, **{k: v * scale for k in rates if (v := getattr(p, k)) is not None}) for p in predictions)
