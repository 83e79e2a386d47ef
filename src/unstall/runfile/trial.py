"""The record of one trial: one repeat of one benchmark configuration, stored beside its run.

The field names are those on disk. Points in time are nanoseconds on the run's monotonic clock.
"""

from __future__ import annotations

from dataclasses import dataclass, field

Setting = str | int | float | bool | None


@dataclass(frozen=True, kw_only=True)
class TrialLimits:
    """How long a trial iterates. The maxima hold for each epoch, and count from the end of a requested warm-up."""

    epochs: int = 1
    max_time: float | None = None
    max_batches: int | None = None
    warmup_time: float | None = None
    warmup_batches: int | None = None
    total_time: float | None = None
    """The seconds for which a tuning trial goes on, over as many epochs as that takes."""
    step_time: float = 0
    """The seconds of the training step that is simulated after each batch."""
    step_on_cpu: float = 0
    """The fraction of the simulated step that keeps a core busy."""

    @property
    def asks_warmup(self) -> bool:
        """Return whether the user chose the warm-up. Otherwise it is found as in any run."""
        return self.warmup_time is not None or self.warmup_batches is not None


@dataclass(frozen=True)
class TrialPhase:
    """A factory call or an epoch, with an exact memory reading just before and just after it."""

    start: int
    end: int
    seconds: float
    """The duration without the memory readings."""
    cached: float | None = None
    """The fraction of the dataset's files that was in the page cache at the start."""


@dataclass(frozen=True)
class NarrowerDtype:
    """An array in the last batch whose values would fit a smaller type."""

    field: str
    dtype: str
    narrower: str
    saved_bytes: int
    lossless: bool


@dataclass(frozen=True)
class SampleFingerprints:
    """Checksums of the first samples of a trial, in the order of delivery."""

    samples: tuple[int, ...]
    whole_epoch: bool


@dataclass(frozen=True, kw_only=True)
class Trial:
    """What a trial was asked to do, and what it saw. One that failed has `error` and may lack the fields after it."""

    name: str
    repeat: int
    factory: str
    settings: dict[str, Setting]
    """The arguments that were given, and the factories' defaults."""
    limits: TrialLimits
    data: str | None = None
    data_bytes: int | None = None
    cold: bool = False
    fresh: bool = True
    """Whether the trial had a process of its own."""

    error: str | None = None
    notes: tuple[str, ...] = ()
    dataset: TrialPhase | None = None
    loader: TrialPhase | None = None
    epochs: tuple[TrialPhase, ...] = ()
    settled: int | None = None
    """The time just after the last memory reading, when the loader was still alive and no batch was held."""
    warmup_batches: int | None = None
    length: int | None = None
    """The loader's `len()`."""
    batch_bytes: int | None = None
    narrowings: tuple[NarrowerDtype, ...] = ()
    prints: SampleFingerprints | None = None
    """Only tuning trials have them."""
    knobs: dict[str, str] = field(default_factory=dict)
    """The settings that tuning can change, each mapped from torch's name to the name that this factory uses."""
