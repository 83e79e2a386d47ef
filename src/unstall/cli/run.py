"""`unstall run`."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import shutil
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from unstall.cli import flags, screen
from unstall.cli.flags import output_options
from unstall.cli.live import LiveOptions, live_options
from unstall.cli.screen import announce_folder
from unstall.common.errors import RunFileError, UnstallError, UsageError

_FUNCTION = re.compile(r"([^:\n]+:)?[^\W\d]\w*(\.[^\W\d]\w*)*")


class _RunCommand(click.Command):
    """Stops parsing where the program begins, so that its arguments reach it untouched, `--` included."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        at = 0
        with_values = {name for one in self.params if not getattr(one, "is_flag", False) for name in one.opts}
        while at < len(args) and args[at].startswith("-") and args[at] != "--" and not args[at].startswith("-m"):
            at += 2 if args[at] in with_values else 1
        ctx.meta["program"] = args[at:]
        return super().parse_args(ctx, args[:at])


@click.command(cls=_RunCommand, options_metavar="[OPTIONS] (SCRIPT | -m MODULE | -- COMMAND) [ARGS]...")
@output_options
@click.option("--source", "sources", metavar="FUNC", multiple=True, help="Treat this function as a loader.")
@flags.io
@click.option("--live", "shows", is_flag=True, help="Show throughput, wait, stages and memory as they change.")
@live_options
@click.pass_context
def run(
    ctx: click.Context,
    /,
    output: Path | None,
    sources: tuple[str, ...],
    force: bool,
    io: bool,
    shows: bool,
    **given: Any,
) -> None:
    """Profile an unedited program, and report on stderr.

    \b
    unstall run train.py --epochs 1
    unstall run --live train.py
    unstall run --source get_batch -m package.train
    unstall run -- torchrun --nproc-per-node 2 train.py
    """
    from unstall.capture.launcher import claim, launch, manifest, preload, signals
    from unstall.cli.live import monitor_process

    signals.die_of_interrupts()
    _stand_in_for_closed_streams()
    words = ctx.meta["program"]
    command = _command(words)
    for source in sources:
        if not _FUNCTION.fullmatch(source):
            raise UsageError(f"--source {source} is not a function's name. Write it as f, Class.f or module:f.")
    shown = words[1:] if words[0] == "--" else ["python", *words]
    options, variables, follow, held = LiveOptions(**given), {}, None, None
    with contextlib.ExitStack() as stack:
        with _optional_in_a_job("File calls are not recorded."):
            variables = preload.variables() if io else {}
        if shows or options.are_given:
            with _optional_in_a_job("The program runs without the live options."):
                follow = stack.enter_context(monitor_process(options, shows=shows))
        with _optional_in_a_job("The program runs without being recorded."):
            described = manifest.describe(shown, sources, io=bool(variables))
            held = stack.enter_context(claim.claimed(output, described, force=force, shared=True))
        if held is None:
            stack.close()
            launch.become(command)
        if follow is not None:
            follow(held.folder)
        status = launch.launch(command, held.folder, sources, variables=variables, stands_in=True, task=held.task)
        held.succeeded = status == 0
    try:
        _summarise(held.folder)
    except OSError:  # nobody reads stderr any more
        pass
    except Exception:  # noqa: BLE001 - a bug of ours is shown, but must not change the program's exit status
        traceback.print_exc()
    finally:
        signals.exit_like(status)


def _stand_in_for_closed_streams() -> None:
    """Our own files must not get their numbers. The stand-ins are not inherited, so the program finds them closed."""
    from unstall.capture.launcher import descriptors

    descriptors.fill_standard()
    sys.stdout = sys.stdout or os.fdopen(1, "w", closefd=False)
    sys.stderr = sys.stderr or os.fdopen(2, "w", closefd=False)


@contextlib.contextmanager
def _optional_in_a_job(consequence: str) -> Iterator[None]:
    """A scheduled job starts even if the block fails, as when another of its tasks has taken a port.

    So does any program if the block fails for lack of room.
    """
    from unstall.capture.launcher import claim, jobs, launch

    try:
        yield
    except (UnstallError, SystemExit) as error:  # the live monitor has given its reason before it exits
        if jobs.current() is None and not launch.lacks_room(error):
            raise
        claim.say(f"warning: {error} {consequence}" if isinstance(error, UnstallError) else f"warning: {consequence}")


def _command(words: list[str]) -> list[str]:
    if words in ([], ["--"], ["-m"]):
        raise UsageError("Nothing to run. Give a script, -m MODULE or -- COMMAND, as in: unstall run train.py")
    first = words[0]
    if first == "--":
        if shutil.which(words[1]) is None:
            hint = "Leave out the -- to run a script." if os.path.isfile(words[1]) else "Check its name and PATH."
            raise UsageError(f"{words[1]} is not a command that can be run. {hint}")
        return words[1:]
    if not first.startswith("-m") and not os.path.exists(first):
        hint = (
            f"To run a command, write: unstall run -- {shlex.join(words)}" if shutil.which(first) else "Check the path."
        )
        raise UsageError(f"The script {first} does not exist. {hint}")
    if first.endswith((".sh", ".bash", ".ipynb")):
        hint = "Use unstall.record() in it." if first.endswith(".ipynb") else f"Write: unstall run -- bash {first}"
        raise UsageError(f"{first} is not a Python script. {hint}")
    return [sys.executable, *words]


def _summarise(folder: Path) -> None:
    from unstall.api.runs import load
    from unstall.capture.launcher import liveness

    if liveness.recorder_of(folder):
        screen.write(f"unstall: the job is still recording into {folder}. Its last task prints the report.", sys.stderr)
        return
    try:
        report = load(folder)
    except RunFileError as error:
        screen.write(f"unstall: no report. {error}", sys.stderr)
        return
    announce_folder(folder, "report")
    screen.show(report, sys.stderr)
