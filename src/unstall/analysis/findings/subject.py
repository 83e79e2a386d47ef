"""What a rule is given, and what it returns."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from unstall.analysis.loaders.duplicates import Duplicates
from unstall.analysis.loaders.profile import LoaderProfile
from unstall.analysis.result import Stage
from unstall.analysis.stages.totals import HAND_OFF, StageTraits
from unstall.analysis.what_if.predictor import Predictor
from unstall.runfile.run import Frame

NOTABLE_SHARE = 0.05
_STARVED_SHARE = 0.1
# Starting workers takes some 70 ms, and more on a busy machine. Losing that much is a fault only if epochs are tiny.
ORDINARY_START_SECONDS, _TINY_EPOCHS_SHARE = 0.2, 0.2


@dataclass(frozen=True)
class Fault:
    """`saved` is the seconds that the remedy would take off the run; None if the harm is not in time."""

    code: str
    evidence: Mapping[str, object]
    saved: float | None = None
    stage: Stage | None = None
    culprit: Frame | None = field(default=None, kw_only=True)
    """The place to blame, if that is no stage."""
    explains: bool = field(default=False, kw_only=True)
    """It says why its stage is slow, so that a finding which only says that it is slow would add nothing."""


@dataclass(frozen=True, eq=False)
class Subject:
    """One loader on one rank, in its run."""

    observed: LoaderProfile
    peers: tuple[LoaderProfile, ...]
    """The same loader on every rank, this one included."""
    repeats: Duplicates | None
    rank_seconds: float
    """The time in all the loaders of this rank."""

    @cached_property
    def predictor(self) -> Predictor | None:
        """Fitting it takes a few replays, so a rule asks only once its evidence is there."""
        # The replay knows nothing of a native library's threads and buffers.
        return None if self.observed.has_native_pipeline else Predictor.fit(self.observed)

    @property
    def waits(self) -> bool:
        """Whether the loop waits for this loader more than a healthy one would."""
        loader = self.observed.loader
        return loader.verdict == "input-bound" and (loader.wait_seconds or 0) > (loader.peer_wait_seconds or 0)

    @property
    def starves(self) -> bool:
        """Whether it waits because batches are made too slowly."""
        return self.waits and self.observed.starved_seconds >= _STARVED_SHARE * self.observed.loader.seconds

    @cached_property
    def making(self) -> list[tuple[Stage, StageTraits]]:
        """The stages that run for each batch, largest first."""
        return [(s, traits) for s, traits in self.observed.stages if not traits.at_start_up and s.name != HAND_OFF]

    @property
    def top(self) -> Stage | None:
        """The largest of them that is a function."""
        return next((stage for stage, _ in self.making if stage.function), None)

    def share_of(self, part: Callable[[Stage, StageTraits], float]) -> float:
        """How much of making a batch is of some kind, given the part of each stage that is."""
        whole = sum(stage.share for stage, _ in self.making)
        return sum(stage.share * part(stage, traits) for stage, traits in self.making) / whole if whole else 0

    def largest(self, part: Callable[[Stage, StageTraits], float]) -> Stage | None:
        """The function that has most of that kind."""
        ranked = [(stage.share * part(stage, traits), stage) for stage, traits in self.making if stage.function]
        weight, stage = max(ranked, key=lambda pair: pair[0], default=(0, None))
        return stage if weight > 0 else None

    def recurs_notably(self, saved: float, times: int) -> bool:
        """Whether a loss that came so many times is more than ordinary start-ups."""
        return saved > ORDINARY_START_SECONDS * times or saved >= _TINY_EPOCHS_SHARE * self.rank_seconds


Rule = Callable[[Subject], Fault | None]
