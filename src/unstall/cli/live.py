"""The live options that `top` and `run` share, the monitor that they set up, and its process beside `run`."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import click

from unstall.cli import flags, screen
from unstall.cli.flags import combine_options, parse_pairs
from unstall.cli.screen import print_error
from unstall.common.errors import UnstallError, UsageError
from unstall.common.masking.text import mask_text
from unstall.live.panel import can_show_panel, erase_panel, is_foreground_job

if TYPE_CHECKING:
    from unstall.live.alerts import Thresholds
    from unstall.live.outputs import Output

# A smaller limit can only be a number whose unit was forgotten.
_MIN_MEMORY_LIMIT_BYTES = 1e6
# How long `run` waits at its end for the monitor's last status.
_MONITOR_EXIT_SECONDS = 5
_MAX_PATH_BYTES = 1 << 16
_READY = b"."
_STDIN, _STDOUT, _STDERR = 0, 1, 2


def live_options(function: flags.F) -> flags.F:
    """Add the options to a command, which receives them as the fields of `LiveOptions`."""
    return combine_options(
        click.option("--every", type=flags.TIME, help="Log the status and the stages as plain text, so often."),
        click.option("--window", type=flags.TIME, help="The time that rates cover. [default: 10s]"),
        click.option("--alert", metavar="NAME=VALUE", multiple=True, help="As in wait-above=20% or no-batch=off."),
        click.option("--alert-file", metavar="FILE", type=flags.PATH, help="Append alerts as JSON Lines."),
        click.option("--on-alert", metavar="FILE.py:FUNC", help="Call this function with each alert."),
        click.option(
            "--memory-limit", type=flags.SIZE, help="For the memory alerts. [default: the machine's or container's]"
        ),
        click.option("--prometheus", metavar="[HOST:]PORT", help="Serve metrics, on loopback unless HOST is given."),
        click.option("--tensorboard", metavar="DIR", type=flags.PATH, help="Write scalars for TensorBoard."),
    )(function)


@dataclass(frozen=True)
class LiveOptions:
    """The options as the user gave them, not yet checked."""

    every: float | None = None
    window: float | None = None
    alert: tuple[str, ...] = ()
    alert_file: Path | None = None
    on_alert: str | None = None
    memory_limit: float | None = None
    prometheus: str | None = None
    tensorboard: Path | None = None

    @property
    def are_given(self) -> bool:
        """Return whether the user gave any of them."""
        return self != LiveOptions()


class Monitor:
    """Follows one run. Creating it checks the options, and opens the files and the port that they name."""

    def __init__(self, options: LiveOptions, *, show_status: bool, owns_screen: bool) -> None:
        from unstall.cli.live_display import create_displays
        from unstall.live.follower import DEFAULT_WINDOW, MIN_WINDOW, check_window

        if options.every is not None and options.every < MIN_WINDOW:
            raise UsageError(f"--every {options.every:g} is too often: a run is written once a second. Give 1 or more.")
        if options.memory_limit is not None and options.memory_limit < _MIN_MEMORY_LIMIT_BYTES:
            raise UsageError(f"--memory-limit is {options.memory_limit:g} bytes. Give its unit, as in 64GB.")
        self._memory_limit = round(options.memory_limit) if options.memory_limit else None
        self._window_seconds = check_window(DEFAULT_WINDOW if options.window is None else options.window)
        self._thresholds = _parse_alert_options(options.alert)
        displays = create_displays(options.every, show_status=show_status, owns_screen=owns_screen)
        self._outputs = [*displays, *_open_outputs(options)]

    def follow(self, folder: Path, wait_for_end: Callable[[float], bool] | None = None) -> None:
        """Follow the run until it ends; see `follow_run`."""
        from unstall.live.follower import follow_run

        follow_run(
            folder,
            self._outputs,
            self._thresholds,
            window_seconds=self._window_seconds,
            memory_limit=self._memory_limit,
            wait_for_end=wait_for_end,
        )


def _parse_alert_options(arguments: tuple[str, ...]) -> Thresholds:
    from unstall.live.alerts import ALERT_RULES, parse_alert_name, parse_thresholds

    value_types = {"fraction": flags.FRACTION, "seconds": flags.TIME, "rate": flags.RATE}
    changes: dict[str, float | None] = {}
    for key, text in parse_pairs("--alert", arguments).items():
        name = parse_alert_name(key)
        value_type = value_types[ALERT_RULES[name].unit]
        changes[name] = None if text.strip().lower() == "off" else value_type.parse(f"--alert {name}", text)
    return parse_thresholds(changes)


def _open_outputs(options: LiveOptions) -> Iterator[Output]:
    """Yield the outputs for other programs. Those that create a file come late, so that a refusal leaves none."""
    from unstall.benchmarking.trials.job import resolve_function
    from unstall.live.metrics import PrometheusEndpoint, TensorBoardWriter
    from unstall.live.outputs import AlertCallback, AlertFile

    callback = None
    if options.on_alert is not None:
        try:
            callback = AlertCallback(resolve_function(options.on_alert))
        except UnstallError:
            raise
        except Exception as error:
            cause = mask_text(repr(error))
            raise UsageError(f"Importing {options.on_alert} failed: {cause}. Check that it runs by itself.") from error
    if options.prometheus is not None:
        endpoint = PrometheusEndpoint(options.prometheus)
        screen.write(f"unstall: metrics are at {endpoint.url}", sys.stderr)
        yield endpoint
    if options.tensorboard is not None:
        yield TensorBoardWriter(options.tensorboard)
    if options.alert_file is not None:
        yield AlertFile(options.alert_file)
    if callback is not None:  # after the file has the alert, since the callback may end the job or never return
        yield callback


@contextlib.contextmanager
def monitor_process(options: LiveOptions, *, shows: bool) -> Iterator[Callable[[Path], None]]:
    """Run a monitor in a process of its own, so that nothing in it can hold up the program.

    Yield the function that tells it the run's folder. If the monitor refuses the options, exit as it did. `shows` is
    the flag `--live`.
    """
    (folder_reader, folder_writer), (ready_reader, ready_writer) = os.pipe(), os.pipe()
    if not (pid := os.fork()):
        os.close(folder_writer)
        os.close(ready_reader)
        _run_and_exit(lambda: _serve_as_monitor(options, shows, folder_reader, ready_writer))
    os.close(folder_reader)
    os.close(ready_writer)
    if os.read(ready_reader, 1) != _READY:
        _, wait_status = os.waitpid(pid, 0)
        os.close(folder_writer)
        os.close(ready_reader)
        sys.exit(max(os.waitstatus_to_exitcode(wait_status), 1))

    def send_folder(folder: Path) -> None:
        with contextlib.suppress(OSError):
            os.write(folder_writer, bytes(folder))

    try:
        yield send_folder
    finally:
        # Each side learns of the other's end when its pipe closes.
        os.close(folder_writer)
        with contextlib.suppress(KeyboardInterrupt):
            select.select([ready_reader], [], [], _MONITOR_EXIT_SECONDS)
        os.close(ready_reader)
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        if shows and can_show_panel(_STDERR) and is_foreground_job(_STDERR):
            erase_panel(_STDERR)


def _serve_as_monitor(options: LiveOptions, show_status: bool, folder_reader: int, ready_writer: int) -> None:
    from unstall.capture.launcher import signals

    def wait_for_end(seconds: float) -> bool:
        readable, _, _ = select.select([folder_reader], [], [], seconds)
        return bool(readable)

    # The program's input and output stay its own, whatever a callback does.
    os.dup2(os.open(os.devnull, os.O_RDONLY), _STDIN)
    os.dup2(_STDERR, _STDOUT)
    monitor = Monitor(options, show_status=show_status, owns_screen=False)
    # A signal to the whole job may be one that the program outlives.
    for number in signals.FATAL:
        signal.signal(number, lambda *_: None)
    os.write(ready_writer, _READY)
    if folder := os.read(folder_reader, _MAX_PATH_BYTES):
        try:
            monitor.follow(Path(os.fsdecode(folder)), wait_for_end)
        except (UnstallError, SystemExit) as error:
            cause = "The function of --on-alert called exit." if isinstance(error, SystemExit) else error
            screen.write(f"unstall: warning: the live view has stopped, and the program goes on. {cause}", sys.stderr)


def _run_and_exit(work: Callable[[], None]) -> NoReturn:
    """Do the work of a forked process, which must never return into its parent's code."""
    status = 1
    try:
        work()
        status = 0
    except UnstallError as error:
        status = print_error(error)
    except Exception:  # noqa: BLE001 - a bug of ours is shown, and the program goes on
        traceback.print_exc()
    finally:
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(status)
