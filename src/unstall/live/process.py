"""The monitor of `unstall run`, in a process of its own, so that nothing in it can hold up the program."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

from unstall.capture.launcher import signals
from unstall.cli import live, screen
from unstall.cli.screen import print_error
from unstall.common.errors import UnstallError
from unstall.live import panel

_READY = b"."
_LAST_READING_SECONDS = 5


@contextlib.contextmanager
def beside(given: live.Options, *, shows: bool) -> Iterator[Callable[[Path], None]]:
    """Yields the function that tells it the run's folder. If it refuses the options, we exit as it did."""
    (orders, order), (answers, answer) = os.pipe(), os.pipe()
    if not (pid := os.fork()):
        os.close(order)
        os.close(answers)
        _exit_after(lambda: _monitor(given, shows, orders, answer))
    os.close(orders)
    os.close(answer)
    if os.read(answers, 1) != _READY:
        sys.exit(max(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), 1))

    def start(folder: Path) -> None:
        with contextlib.suppress(OSError):
            os.write(order, bytes(folder))

    try:
        yield start
    finally:
        os.close(order)
        with contextlib.suppress(KeyboardInterrupt):  # the pipe closes when the monitor ends
            select.select([answers], [], [], _LAST_READING_SECONDS)
        os.close(answers)
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        if shows and panel.can_show(2) and panel.is_in_front(2):
            panel.reset(2)


def _monitor(given: live.Options, shows: bool, orders: int, answer: int) -> None:
    # The program's input and output stay its own, whatever a callback does.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    monitor = live.Monitor(given, shows=shows, is_alone=False)
    # A signal to the whole job may be one that the program outlives.
    for number in signals.FATAL:
        signal.signal(number, lambda *_: None)
    os.write(answer, _READY)
    if folder := os.read(orders, 1 << 16):
        try:
            monitor.follow(Path(os.fsdecode(folder)), lambda seconds: bool(select.select([orders], [], [], seconds)[0]))
        except (UnstallError, SystemExit) as error:
            cause = "The function of --on-alert called exit." if isinstance(error, SystemExit) else error
            screen.write(f"unstall: warning: the live view has stopped, and the program goes on. {cause}", sys.stderr)


def _exit_after(work: Callable[[], None]) -> NoReturn:
    """A forked process must not return into its parent's code."""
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
