"""`unstall run`."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import sys
import traceback
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import click

from unstall.cli import flags, live, screen
from unstall.model.errors import RunFileError, UsageError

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
@flags.folder
@click.option("--source", "sources", metavar="FUNC", multiple=True, help="Treat this function as a loader.")
@flags.io
@click.option("--live", "shows", is_flag=True, help="Show throughput, wait, stages and memory as they change.")
@live.options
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
    from unstall.capture.outside import launch, manifest, preload, signals
    from unstall.cli import live_process
    from unstall.runfile import folder as folders

    signals.die_of_interrupts()
    words = ctx.meta["program"]
    command = _command(words)
    for source in sources:
        if not _FUNCTION.fullmatch(source):
            raise UsageError(f"--source {source} is not a function's name. Write it as f, Class.f or module:f.")
    shown = words[1:] if words[0] == "--" else ["python", *words]
    options, variables = live.Options(**given), preload.variables() if io else {}
    with live_process.beside(options, shows=shows) if shows or options.are_given else nullcontext() as follow:
        try:
            folder = folders.create(output, manifest.describe(shown, sources, io=io), force=force)
        except RunFileError as error:
            if not launch.lacks_room(error):
                raise
            with suppress(OSError):
                screen.write(f"unstall: warning: {error} The program runs without being recorded.", sys.stderr)
            launch.become(command)
        if follow is not None:
            follow(folder)
        status = launch.launch(command, folder, sources, variables=variables, stands_in=True)
    try:
        _summarise(folder)
    except Exception:  # noqa: BLE001 - a bug of ours is shown, but must not change the program's exit status
        traceback.print_exc()
    finally:
        signals.exit_like(status)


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

    try:
        report = load(folder)
    except RunFileError as error:
        screen.write(f"unstall: no report. {error}", sys.stderr)
        return
    screen.announce(folder, "report")
    screen.show(report, sys.stderr)
