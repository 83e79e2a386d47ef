"""Record and load runs. Importing this module loads the standard library only."""

from __future__ import annotations

import contextlib
import os
from collections.abc import AsyncIterable, Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

from unstall.capture.sampler.stacks import StageLabel
from unstall.common.arguments import check_path
from unstall.common.masking.text import mask_label

if TYPE_CHECKING:
    from unstall.analysis.result import Report

T = TypeVar("T")


def load(folder: str | os.PathLike[str]) -> Report:
    """Return the report on a run or a benchmark, which may be finished, cut off or still growing.

    Raise UnstallError if the folder cannot be read.
    """
    from unstall.analysis.summary import analyse
    from unstall.api import rendering
    from unstall.benchmarking.summary import load_benchmark
    from unstall.report.run_pages import Origin
    from unstall.runfile import benchmark_folder, reader

    path = check_path("folder", folder)
    if benchmark_folder.is_benchmark(path):
        return load_benchmark(path)
    run = reader.read_run(path)
    report = analyse(run)
    # The run itself may be large and most reports are never drawn, so the page reads it again.
    origin = Origin(path.absolute(), run.manifest, frozenset(stream.name for stream in run.streams))
    object.__setattr__(report, rendering.ORIGIN, origin)
    return report


class Recording:
    """The run that `record` is writing. Once the block has ended, printing it shows the report's screen."""

    def __init__(self, path: Path) -> None:
        self.path = path
        """The run folder."""

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Recording({str(self.path)!r})"

    def __str__(self) -> str:
        from unstall.api.rendering import render_text

        return render_text(self.report())

    def _repr_html_(self) -> str:
        from unstall.api.rendering import render_for_notebook

        return render_for_notebook(self)

    def report(self) -> Report:
        """Return the report on what has been recorded so far."""
        return load(self.path)


@contextlib.contextmanager
def record(folder: str | os.PathLike[str] | None = None, *, force: bool = False) -> Iterator[Recording]:
    """Record the torch DataLoaders and watched iterables that a `with` block iterates over.

    Without `folder`, the run goes to a new one under ./unstall-runs. An existing run is replaced only with `force`.
    """
    from unstall.capture.launcher.recording import record_new_run

    with record_new_run(None if folder is None else check_path("folder", folder), force=force) as path:
        yield Recording(path)


@overload
def watch(
    iterable: Iterator[T],
    *,
    name: str | None = None,
    role: Literal["train", "eval"] | None = None,
    count_fn: Callable[[T], int] | None = None,
) -> Iterator[T]: ...
@overload
def watch(
    iterable: AsyncIterable[T],
    *,
    name: str | None = None,
    role: Literal["train", "eval"] | None = None,
    count_fn: Callable[[T], int] | None = None,
) -> AsyncIterable[T]: ...
@overload
def watch(
    iterable: Iterable[T],
    *,
    name: str | None = None,
    role: Literal["train", "eval"] | None = None,
    count_fn: Callable[[T], int] | None = None,
) -> Iterable[T]: ...
def watch(
    iterable: Iterable[T] | AsyncIterable[T],
    *,
    name: str | None = None,
    role: Literal["train", "eval"] | None = None,
    count_fn: Callable[[T], int] | None = None,
) -> Any:
    """Treat `iterable` as a loader under `unstall run` or `record`; at other times it is only passed through.

    `count_fn` returns the number of samples in a batch, for batches whose structure does not tell.
    """
    from unstall.capture.sources import watched

    if not any(hasattr(type(iterable), method) for method in ("__iter__", "__getitem__", "__aiter__")):
        hint = " Call it first, or name it with `unstall run --source`." if callable(iterable) else ""
        raise TypeError(f"watch() needs an iterable, not a {type(iterable).__name__}.{hint}")
    if role not in (None, "train", "eval"):
        raise ValueError(f"role must be 'train' or 'eval', not {role!r}.")
    if count_fn is not None and not callable(count_fn):
        raise TypeError("count_fn must be a function that takes a batch and returns its number of samples.")
    return watched.watch(iterable, None if name is None else mask_label(str(name)), role, count_fn)


def stage(name: str) -> StageLabel:
    """Name a part of the input pipeline, as a `with` block or a decorator. The report shows it as one stage."""
    if not isinstance(name, str) or not name:
        raise TypeError('stage() needs a name, as in `with unstall.stage("decode"):` or `@unstall.stage("decode")`.')
    return StageLabel(name, depth=1)
