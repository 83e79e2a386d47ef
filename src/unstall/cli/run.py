"""The command `unstall run`, which profiles an unedited program."""

from __future__ import annotations

import contextlib
import errno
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

from unstall.cli import flags, live, screen
from unstall.cli.flags import output_options
from unstall.cli.live import LiveOptions
from unstall.cli.screen import announce_folder
from unstall.common.errors import RunFileError, UnstallError, UsageError

_OUT_OF_SPACE = (errno.EFBIG, errno.ENOSPC, errno.EDQUOT)
_FUNCTION_NAME = re.compile(r"([^:\n]+:)?[^\W\d]\w*(\.[^\W\d]\w*)*")


class _RunCommand(click.Command):
    """Stops parsing where the program begins, so that its arguments reach it untouched, `--` included."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        takes_value = {name for param in self.params if not getattr(param, "is_flag", False) for name in param.opts}
        start = 0
        while start < len(args) and args[start].startswith("-") and args[start] != "--" and args[start][:2] != "-m":
            start += 2 if args[start] in takes_value else 1
        ctx.meta["program"] = args[start:]
        return super().parse_args(ctx, args[:start])


@click.command(cls=_RunCommand, options_metavar="[OPTIONS] (SCRIPT | -m MODULE | -- COMMAND) [ARGS]...")
@output_options
@click.option("--source", "sources", metavar="FUNC", multiple=True, help="Treat this function as a loader.")
@flags.io
@click.option("--live", "shows_live", is_flag=True, help="Show throughput, wait, stages and memory as they change.")
@live.live_options
@click.pass_context
def run(
    ctx: click.Context,
    /,
    output: Path | None,
    sources: tuple[str, ...],
    force: bool,
    io: bool,
    shows_live: bool,
    **live_flags: Any,
) -> None:
    """Profile an unedited program, and report on stderr.

    \b
    unstall run train.py --epochs 1
    unstall run --live train.py
    unstall run --source get_batch -m package.train
    unstall run -- torchrun --nproc-per-node 2 train.py
    """
    from unstall.capture.launcher import launch, signals
    from unstall.capture.launcher.claim import claim_folder
    from unstall.capture.launcher.manifest import build_manifest
    from unstall.capture.native.preload import preload_variables
    from unstall.cli.live import monitor_process

    signals.exit_by_sigint_on_ctrl_c()
    # The stand-ins for closed streams are not inherited, so the program still finds them closed.
    launch.reserve_standard_descriptors()
    sys.stdout = sys.stdout or os.fdopen(1, "w", closefd=False)
    sys.stderr = sys.stderr or os.fdopen(2, "w", closefd=False)

    typed = ctx.meta["program"]
    command = _build_command(typed)
    for source in sources:
        if not _FUNCTION_NAME.fullmatch(source):
            raise UsageError(f"--source {source} is not a function's name. Write it as f, Class.f or module:f.")
    stored_command = typed[1:] if typed[0] == "--" else ["python", *typed]
    live_options, variables, follow, claim = LiveOptions(**live_flags), {}, None, None
    with contextlib.ExitStack() as stack:
        with _warn_instead_of_failing("File calls are not recorded."):
            variables = preload_variables() if io else {}
        if shows_live or live_options.are_given:
            with _warn_instead_of_failing("The program runs without the live options."):
                follow = stack.enter_context(monitor_process(live_options, shows=shows_live))
        with _warn_instead_of_failing("The program runs without being recorded."):
            manifest = build_manifest(stored_command, sources, io=bool(variables))
            claim = stack.enter_context(claim_folder(output, manifest, force=force, shared=True))
        if claim is None:
            stack.close()
            launch.exec_unrecorded(command)
        if follow is not None:
            follow(claim.folder)
        status = launch.run_program(
            command, claim.folder, sources, variables=variables, as_wrapper=True, task=claim.task
        )
        claim.succeeded = status == 0
    try:
        _print_report(claim.folder)
    except OSError:  # nobody reads stderr any more
        pass
    except Exception:  # noqa: BLE001 - a bug of ours is shown, but must not change the program's exit status
        traceback.print_exc()
    finally:
        signals.exit_like(status)


@contextlib.contextmanager
def _warn_instead_of_failing(consequence: str) -> Iterator[None]:
    """Turn the block's failure into a warning if this is a scheduled job, or if the cause is a lack of disk space.

    In both cases the program must start anyway, as when another task of the job has taken a port.
    """
    from unstall.capture.launcher import claim, jobs

    try:
        yield
    except (UnstallError, SystemExit) as error:  # the live monitor prints its reason before it exits
        is_out_of_space = isinstance(error.__cause__, OSError) and error.__cause__.errno in _OUT_OF_SPACE
        if jobs.current_job() is None and not is_out_of_space:
            raise
        cause = f"{error} " if isinstance(error, UnstallError) else ""
        claim.print_notice(f"warning: {cause}{consequence}")


def _build_command(typed: list[str]) -> list[str]:
    """Return the command to execute for what the user typed after the options. Raise UsageError if it cannot run."""
    if typed in ([], ["--"], ["-m"]):
        raise UsageError("Nothing to run. Give a script, -m MODULE or -- COMMAND, as in: unstall run train.py")
    first, *rest = typed
    if first == "--":
        executable = rest[0]
        if shutil.which(executable) is None:
            hint = "Leave out the -- to run a script." if os.path.isfile(executable) else "Check its name and PATH."
            raise UsageError(f"{executable} is not a command that can be run. {hint}")
        return rest
    if not first.startswith("-m") and not os.path.exists(first):
        as_command = f"To run a command, write: unstall run -- {shlex.join(typed)}"
        raise UsageError(
            f"The script {first} does not exist. {as_command if shutil.which(first) else 'Check the path.'}"
        )
    if first.endswith((".sh", ".bash", ".ipynb")):
        hint = "Use unstall.record() in it." if first.endswith(".ipynb") else f"Write: unstall run -- bash {first}"
        raise UsageError(f"{first} is not a Python script. {hint}")
    return [sys.executable, *typed]


def _print_report(folder: Path) -> None:
    from unstall.api.runs import load
    from unstall.capture.launcher import liveness

    if liveness.find_active_recorder(folder):
        screen.write(f"unstall: the job is still recording into {folder}. Its last task prints the report.", sys.stderr)
        return
    try:
        report = load(folder)
    except RunFileError as error:
        screen.write(f"unstall: no report. {error}", sys.stderr)
        return
    announce_folder(folder, "report")
    screen.show(report, sys.stderr)
