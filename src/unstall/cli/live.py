"""The options that `top` and `run` share, and the monitor that they set up."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

import click

from unstall.cli import flags, screen, values
from unstall.common.errors import UnstallError, UsageError
from unstall.common.masking.text import mask_text
from unstall.live import panel

if TYPE_CHECKING:
    from unstall.live.loop import Outlet
    from unstall.live.status import Thresholds

_LOG_SECONDS = 10


def options(function: flags.F) -> flags.F:
    """They arrive as the fields of `Options`."""
    return flags.together(
        click.option("--every", type=values.TIME, help="Log the status and the stages as plain text, so often."),
        click.option("--window", type=values.TIME, help="The time that rates cover. [default: 10s]"),
        click.option("--alert", metavar="NAME=VALUE", multiple=True, help="As in wait-above=20% or no-batch=off."),
        click.option("--alert-file", metavar="FILE", type=flags.PATH, help="Append alerts as JSON Lines."),
        click.option("--on-alert", metavar="FILE.py:FUNC", help="Call this function with each alert."),
        click.option(
            "--memory-limit", type=values.SIZE, help="For the memory alerts. [default: the machine's or container's]"
        ),
        click.option("--prometheus", metavar="[HOST:]PORT", help="Serve metrics, on loopback unless HOST is given."),
        click.option("--tensorboard", metavar="DIR", type=flags.PATH, help="Write scalars for TensorBoard."),
    )(function)


@dataclass(frozen=True)
class Options:
    """As given."""

    every: float | None
    window: float | None
    alert: tuple[str, ...]
    alert_file: Path | None
    on_alert: str | None
    memory_limit: float | None
    prometheus: str | None
    tensorboard: Path | None

    @property
    def are_given(self) -> bool:
        """Whether any is."""
        return any(value not in (None, ()) for value in vars(self).values())


class Monitor:
    """Checks the options and opens their files and ports. `is_alone` says that no program shares the screen."""

    def __init__(self, given: Options, *, shows: bool, is_alone: bool) -> None:
        from unstall.live import thresholds

        if given.every is not None and given.every < thresholds.MIN_WINDOW:
            raise UsageError(f"--every {given.every:g} is too often: a run is written once a second. Give 1 or more.")
        if given.memory_limit is not None and given.memory_limit < 1e6:
            raise UsageError(f"--memory-limit is {given.memory_limit:g} bytes. Give its unit, as in 64GB.")
        self._memory_limit = round(given.memory_limit) if given.memory_limit else None
        self._window = thresholds.window(thresholds.WINDOW if given.window is None else given.window)
        self._thresholds = _thresholds(given.alert)
        self._outlets = [*_screens(given.every, shows, is_alone), *_outlets(given)]

    def follow(self, folder: Path, wait: Callable[[float], bool] | None = None) -> None:
        """Until the run ends; see `loop.follow`."""
        from unstall.live import loop

        loop.follow(
            folder, self._outlets, self._thresholds, window=self._window, memory_limit=self._memory_limit, wait=wait
        )


def _thresholds(words: tuple[str, ...]) -> Thresholds:
    from unstall.live import thresholds

    given: dict[str, float | None] = {}
    for key, text in values.pairs("--alert", words).items():
        name = thresholds.known(key)
        kind = (
            values.FRACTION
            if name in thresholds.FRACTIONS
            else values.TIME
            if name in thresholds.TIMES
            else values.RATE
        )
        given[name] = None if text.strip().lower() == "off" else kind.part_of(f"--alert {name}", text)
    return thresholds.of(given)


def _screens(every: float | None, shows: bool, is_alone: bool) -> Iterator[Outlet]:
    from unstall.live.screen import AlertLog, StatusLog, StatusPanel

    stream: TextIO = sys.stdout if is_alone else sys.stderr
    yield AlertLog()
    has_panel = shows and panel.can_show(stream.fileno()) and not (every and is_alone)
    if has_panel:
        yield StatusPanel(stream, 1 if is_alone else 0.5, to_the_end=is_alone)
    if every or (shows and not has_panel):
        yield StatusLog(stream, every or _LOG_SECONDS, to_the_end=is_alone)


def _outlets(given: Options) -> Iterator[Outlet]:
    """What leaves a file behind is made last, so that a refusal leaves none."""
    from unstall.benchmarking import factories
    from unstall.live import alert_outlets, prometheus, tensorboard

    callback = None
    if given.on_alert is not None:
        try:
            callback = alert_outlets.Callback(factories.resolve(given.on_alert))
        except UnstallError:
            raise
        except Exception as error:
            cause = mask_text(repr(error))
            raise UsageError(f"Importing {given.on_alert} failed: {cause}. Check that it runs by itself.") from error
    if given.prometheus is not None:
        yield (endpoint := prometheus.Endpoint(given.prometheus))
        screen.write(f"unstall: metrics are at {endpoint.url}", sys.stderr)
    if given.tensorboard is not None:
        yield tensorboard.Scalars(given.tensorboard)
    if given.alert_file is not None:
        yield alert_outlets.AlertFile(given.alert_file)
    if callback is not None:  # after the file has the alert, since it may end the job or never return
        yield callback
