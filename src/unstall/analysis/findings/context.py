"""The input of a rule: one loader's profile, with the rest of its job and the questions that many rules ask."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from unstall.analysis.loaders.duplicates import Duplicates
from unstall.analysis.loaders.profile import LoaderProfile
from unstall.analysis.result import Stage
from unstall.analysis.stages.totals import HAND_OFF, StageTraits
from unstall.analysis.what_if.predictor import Predictor

# Of a loader's time. A healthy loader also delivers a late batch now and then.
STARVED_SHARE = 0.1
# Of a stage's time: above this, the stage is taken to be of that kind (blocked, reading, collating).
MOSTLY = 0.5
# Of a stage's time. Where a remedy's effect cannot be measured, the gain is given for twice the speed.
HALVED = 0.5

StagePart = Callable[[Stage, StageTraits], float]
"""A function that returns the part of a stage's time, from 0 to 1, that is of some kind."""


@dataclass(frozen=True, eq=False)
class LoaderContext:
    """One loader on one rank, as the rules see it."""

    profile: LoaderProfile
    all_ranks: tuple[LoaderProfile, ...]
    """The same loader on every rank, this one included."""
    duplicates: Duplicates | None
    rank_seconds: float
    """The time in all the loaders of this rank."""

    @cached_property
    def predictor(self) -> Predictor | None:
        """Return the loader's replay, if it has one. Fitting it is slow, so ask for it after the cheap checks."""
        # The replay knows nothing of a native library's threads and buffers.
        return None if self.profile.has_native_pipeline else Predictor.fit(self.profile)

    def seconds_saved_by(self, **changes: Any) -> float:
        """Predict the gain from changing these fields of the pipeline. Check first that there is a predictor."""
        assert self.predictor is not None
        return self.predictor.saved_seconds(replace(self.predictor.pipeline, **changes))

    @property
    def is_input_bound(self) -> bool:
        """Return whether the loop waits too long for this loader itself, and not mainly for other ranks."""
        loader = self.profile.loader
        return loader.verdict == "input-bound" and (loader.wait_seconds or 0) > (loader.peer_wait_seconds or 0)

    @property
    def starves_loop(self) -> bool:
        """Return whether the loop waits in the middle of epochs, because batches are made too slowly."""
        return self.is_input_bound and self.profile.starved_seconds >= STARVED_SHARE * self.profile.loader.seconds

    @cached_property
    def batch_stages(self) -> dict[Stage, StageTraits]:
        """Return the stages that make each batch, largest first, without worker start-up and hand-off."""
        return {
            stage: traits for stage, traits in self.profile.stages if not traits.at_start_up and stage.name != HAND_OFF
        }

    @property
    def batch_stage_seconds(self) -> float:
        return sum(stage.seconds for stage in self.batch_stages)

    @property
    def top_stage(self) -> Stage | None:
        """Return the largest stage that is a function."""
        return next((stage for stage in self.batch_stages if stage.function), None)

    def share_of_work(self, part: StagePart) -> float:
        """Return how much of making a batch is of the kind that `part` measures."""
        whole = sum(stage.share for stage in self.batch_stages)
        selected = sum(stage.share * part(stage, traits) for stage, traits in self.batch_stages.items())
        return selected / whole if whole else 0

    def stage_with_most(self, part: StagePart) -> Stage | None:
        """Return the function with the most time of the kind that `part` measures, if any has some."""
        weights = {stage: stage.share * part(stage, traits) for stage, traits in self.batch_stages.items()}
        candidates = [stage for stage, weight in weights.items() if stage.function and weight > 0]
        return max(candidates, key=weights.__getitem__, default=None)
