"""Run the trials that the search asks for, and word the result."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from unstall.analysis.summary import profile_loaders
from unstall.analysis.what_if.costs import step_cpu_use
from unstall.benchmarking import merging
from unstall.benchmarking.job import Job
from unstall.benchmarking.knobs import PERSISTENT, PREFETCH, WORKERS
from unstall.benchmarking.measured import Measured
from unstall.benchmarking.result import Attempt, Tuning
from unstall.benchmarking.sitting import Sitting, placed
from unstall.capture.launcher import limits
from unstall.common import units
from unstall.common.errors import UnstallError, UsageError
from unstall.runfile.events import DEFAULT_PREFETCH
from unstall.runfile.reader import read_run
from unstall.runfile.trial import Setting
from unstall.tuning import data_change
from unstall.tuning.forecast import Forecast, Knobs
from unstall.tuning.search import Search

_MAX_TRIALS, _CONFIRMATIONS = 12, 2
_NOTABLE_WAIT = 0.1
_USABLE_MEMORY = 0.8
_REPEATED = "More workers repeat samples, and were ruled out. Shard a stream by worker, or seed its generator in each."
_DATA_NOTES = {
    "none": "With the same seeds, the first samples are the same and come in the same order.",
    "order": "These settings change the order of the samples.",
    "content": "These settings change the samples' content, as they do when workers draw random augmentations.",
    "duplicates": "These settings repeat samples.",
}


def step_of(folder: Path) -> tuple[float, float]:
    """The mean seconds of a recorded run's training step, and the part of it that is on the CPU."""
    loaders = profile_loaders(read_run(folder))
    if not loaders or (steady := loaders[0].loader.steady) is None or not loaders[0].batch_times.wait_is_known:
        raise UsageError(f"{folder} shows no training step. Give a run of the training script, or --step-time.")
    return float(loaders[0].batch_times.step[-steady.batches :].mean()), step_cpu_use(loaders[0])[0]


@dataclass
class _Tried:
    repeats: list[Measured] = field(default_factory=list)
    predicted: float | None = None
    """In batches a second."""


class Tuner:
    """The first trial is of the factory as it is."""

    def __init__(self, sitting: Sitting, job: Job, max_memory: int | None) -> None:
        self._sitting, self._job, self._max_memory = sitting, placed(job), max_memory
        self._notes: list[str] = []
        first, observed = sitting.measure(replace(self._job, knobs={}))
        if first.figures is None or observed is None:
            raise UnstallError(f"{job.trial.name} does not run as it is. {first.trial.error}")
        self._names = first.trial.knobs
        source, workers = observed.source, first.trial.settings.get(self._names.get(WORKERS, ""), 0)
        workers = source.num_workers if source.num_workers is not None else workers or 0
        if WORKERS not in self._names or not isinstance(workers, int):
            raise UsageError(
                f"{job.trial.name} has nothing to tune. Return a torch DataLoader, or take a num_workers argument."
            )
        if source.num_workers is None:  # what the others mean is known only for torch
            self._names = {WORKERS: self._names[WORKERS]}
        self._own = Knobs(workers, source.prefetch_factor or 0, bool(source.persistent_workers))
        self._first, self._tried = first, {self._own: _Tried([first])}
        room = _USABLE_MEMORY * (limits.memory_bytes() or math.inf)
        self._search = Search(self._names, observed.host.cores, min(max_memory or math.inf, room))
        self._search.add(Forecast(self._own, first.figures, observed))

    def run(self) -> Tuning:
        """Try the search's choice until it stays with one that has been measured twice."""
        search = self._search
        while len(search.tried.get(choice := search.choice(), ())) < _CONFIRMATIONS:
            if len(self._sitting.trials) >= _MAX_TRIALS:
                choice = search.best_tried()
                self._notes.append(f"The search stopped after {_MAX_TRIALS} trials, so cheaper settings may do.")
                if len(search.tried[choice]) < _CONFIRMATIONS:
                    self._try(choice)
                break
            self._try(choice)
        self._sitting.finish()
        return self._result(choice)

    def _try(self, knobs: Knobs) -> None:
        tried = self._tried.setdefault(knobs, _Tried(predicted=self._search.rate(knobs)))
        given = self._knobs(knobs)
        name = " ".join(
            [self._job.trial.name, *(f"{k}={v}" for k, v in self._settings(knobs).items() if knobs != self._own)]
        )
        trial = replace(self._job.trial, name=name, repeat=len(tried.repeats) + 1)
        one, observed = self._sitting.measure(replace(self._job, trial=trial, knobs=given))
        tried.repeats.append(one)
        if one.figures is None or observed is None:
            self._search.rule_out(knobs)
        elif knobs.workers > 1 and data_change.between(self._first.trial.prints, one.trial.prints) == "duplicates":
            self._search.rule_out(Knobs(max(self._own.workers + 1, 2)))
            self._notes.append(_REPEATED)
        else:
            self._search.add(Forecast(knobs, one.figures, observed))

    def _knobs(self, knobs: Knobs) -> dict[str, Any]:
        values = {WORKERS: knobs.workers, PREFETCH: knobs.prefetch or None, PERSISTENT: knobs.persistent}
        return {knob: value for knob, value in values.items() if knob in self._names}

    def _settings(self, knobs: Knobs) -> dict[str, Setting]:
        """Without those that are torch's defaults on both sides."""
        defaults: dict[str, tuple[object, ...]] = {
            PREFETCH: (None, DEFAULT_PREFETCH) if knobs.workers else (None,),
            PERSISTENT: (False,),
        }
        ours, own = self._knobs(knobs), self._knobs(self._own)
        usual = {knob for knob, values in defaults.items() if ours.get(knob) in values and own.get(knob) in values}
        shown = {knob: value for knob, value in ours.items() if knob not in usual}
        # They must all go to one place: the factory if it takes them, and else the DataLoader.
        to_factory = all(self._names[knob] in self._first.trial.settings for knob in shown)
        return {self._names[knob] if to_factory else knob: value for knob, value in shown.items()}

    def _attempt(self, knobs: Knobs) -> Attempt:
        tried = self._tried[knobs]
        repeats = [one.figures.repeat for one in tried.repeats if one.figures]
        span = merging.mean([repeat.steady or repeat for repeat in repeats])
        size = span.samples / span.batches if span and span.samples else None
        return Attempt(
            settings=self._settings(knobs),
            samples_per_second=span.samples_per_second if span else None,
            low=span.low if span else None,
            high=span.high if span else None,
            wait_fraction=span.wait_fraction if span else None,
            peak_memory_bytes=max(filter(None, (repeat.peak_memory_bytes for repeat in repeats)), default=None),
            predicted_samples_per_second=tried.predicted * size if tried.predicted and size else None,
            repeats=len(repeats),
            error=next((one.trial.error for one in tried.repeats if one.trial.error), None),
        )

    def _result(self, winner: Knobs) -> Tuning:
        best, fits = self._attempt(winner), self._search.fits(winner)
        fed = all(forecast.fed for forecast in self._search.tried[winner]) and fits
        waits = f"waits {units.percent(best.wait_fraction)} of the time"
        if not fits:
            cap, least = units.size(self._max_memory), units.size(best.peak_memory_bytes)
            reason = f"Nothing fits in {cap}: the leanest settings take {least}."
        elif fed:
            reason = f"These are the cheapest settings that keep the step fed. It {waits}"
            reason += ", mostly for batches to be handed over." if (best.wait_fraction or 0) > _NOTABLE_WAIT else "."
        else:
            forecast = self._search.tried[winner][-1]
            top = next((f" Look at {s.name} ({s.location})." for s in forecast.figures.loader.stages if s.location), "")
            top = top if forecast.starves else " That goes on starting epochs and taking batches from the workers."
            within = f" within {units.size(self._max_memory)}" if self._max_memory else ""
            reason = f"No settings keep the step fed{within}. With the cheapest of the fastest, it {waits}.{top}"
        change, note = self._data_change(winner)
        place = "the factory" if best.settings.keys() <= self._first.trial.settings.keys() else "the DataLoader"
        return Tuning(
            settings=best.settings,
            arguments=", ".join(f"{name}={value}" for name, value in best.settings.items()),
            fed=fed,
            reason=reason,
            data_change=change,
            step_seconds=self._job.trial.limits.step_time,
            best=best,
            attempts=tuple(map(self._attempt, self._tried)),
            notes=tuple(dict.fromkeys([f"Give them to {place}.", *note, *self._notes, *self._first.trial.notes])),
            path=str(self._sitting.folder),
        )

    def _data_change(self, winner: Knobs) -> tuple[str, list[str]]:
        if winner == self._own:
            return "none", ["These are the factory's own settings."]
        prints = [one.trial.prints for one in self._tried[winner].repeats]
        stays = "Persistent workers keep their random state and their copy of the dataset from one epoch to the next."
        notes = [stays] * (winner.persistent and not self._own.persistent)
        if (change := data_change.between(self._first.trial.prints, prints[0])) == "unknown":
            return change, ["The batches could not be read, so it is not known whether the data changes.", *notes]
        if change != "none" and data_change.between(prints[0], prints[-1]) != "none":
            return "unknown", ["The data differs between runs even with the same settings and seeds.", *notes]
        return change, [_DATA_NOTES[change], *notes]
