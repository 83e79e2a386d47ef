"""One repeat of one configuration of a benchmark, as it is stored beside its run. Times are as in `model.run`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

Setting = str | int | float | bool | None


@dataclass(frozen=True, kw_only=True)
class Limits:
    """How long to iterate. The maxima hold for each epoch, and begin after a warm-up that was asked for."""

    epochs: int = 1
    max_time: float | None = None
    max_batches: int | None = None
    warmup_time: float | None = None
    warmup_batches: int | None = None
    total_time: float | None = None
    """For tuning: go through epochs for this long."""
    step_time: float = 0
    step_on_cpu: float = 0
    """The part of the step that keeps a core busy."""

    @property
    def asks_warmup(self) -> bool:
        """If not, the warm-up is as in any run."""
        return self.warmup_time is not None or self.warmup_batches is not None


@dataclass(frozen=True)
class Mark:
    """A stretch that began and ended with an exact reading of memory."""

    start: int
    end: int
    seconds: float
    """Without the readings."""
    cached: float | None = None
    """The part of the data's files that was in the page cache at the start."""


@dataclass(frozen=True)
class Narrowing:
    """An array of the last batch whose values would fit a smaller type."""

    field: str
    dtype: str
    narrower: str
    saved_bytes: int
    lossless: bool


@dataclass(frozen=True)
class Prints:
    """Fingerprints of the first samples, in order."""

    samples: tuple[int, ...]
    whole_epoch: bool


@dataclass(frozen=True, kw_only=True)
class Trial:
    """What was asked for, and then what the loop saw. A trial that failed has `error` and may lack the rest."""

    name: str
    repeat: int
    factory: str
    settings: dict[str, Setting]
    """Those that were given, and the factories' defaults."""
    limits: Limits
    data: str | None = None
    data_bytes: int | None = None
    cold: bool = False
    fresh: bool = True
    """Whether it had a process of its own."""

    error: str | None = None
    notes: tuple[str, ...] = ()
    dataset: Mark | None = None
    loader: Mark | None = None
    epochs: tuple[Mark, ...] = ()
    settled: int | None = None
    """Just after a last reading, with the loader alive and no batch held."""
    warmup_batches: int | None = None
    length: int | None = None
    """The loader's `len()`."""
    batch_bytes: int | None = None
    narrowings: tuple[Narrowing, ...] = ()
    prints: Prints | None = None
    knobs: dict[str, str] = field(default_factory=dict)
    """For tuning: the name that each loader setting goes by here."""


Cache = Literal["warm", "cold", "mixed"]
