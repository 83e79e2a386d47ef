"""`unstall emulate`."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from unstall.cli import flags, screen
from unstall.cli.outputs import write_atomically
from unstall.cli.postprocess import postprocess
from unstall.cli.screen import announce_folder, exit_status
from unstall.common.errors import UsageError

if TYPE_CHECKING:
    from unstall.emulate.ranks import Ranks


class _EmulateCommand(click.Command):
    """Its arguments are overrides, so click's groups cannot tell them from a subcommand."""

    def make_context(self, info_name: str | None, args: list[str], *others: Any, **more: Any) -> click.Context:
        if args[:1] == ["postprocess"]:
            return postprocess.make_context(f"{info_name} postprocess", args[1:], *others, **more)
        return super().make_context(info_name, args, *others, **more)


@click.command(cls=_EmulateCommand, short_help="Emulate the I/O of training, as DLIO does.")
@click.argument("overrides", metavar="workload=NAME [++workload.KEY=VALUE]...", nargs=-1)
@click.option(
    "-o",
    "--output",
    "--hydra.run.dir",
    "output",
    metavar="DIR",
    type=flags.PATH,
    help="Record there, as hydra.run.dir=DIR does. With --from, the file to write.",
)
@click.option("--force", is_flag=True, help="Replace what unstall has recorded in DIR.")
@click.option("-cd", "--config-dir", metavar="DIR", type=flags.PATH, multiple=True, help="Search DIR/workload/ too.")
@click.option("-cp", "--config-path", metavar="DIR", type=flags.PATH, help="The folder of another root configuration.")
@click.option("-cn", "--config-name", metavar="NAME", help="The name of that configuration.")
@flags.json
@flags.io
@click.option("--dry-run", is_flag=True, help="Print the resolved workload, and what a run will need.")
@click.option("--cfg", "-c", type=click.Choice(["job"]), help="Print the file with its overrides.")
@click.option("--find-max", is_flag=True, help="Find how many accelerators the storage can feed.")
@click.option(
    "--ranks", metavar="N", type=click.IntRange(1, 10**6), help="For --dry-run to plan for, or the most for --find-max."
)
@click.option("--list", "lists", is_flag=True, help="List the bundled workloads.")
@click.option(
    "--from", "profiled", metavar="RUN", type=flags.PATH, help="Print a workload that imitates a profiled run."
)
@click.option("--launchers", metavar="DIR", type=flags.PATH, help="Write dlio_benchmark and dlio_postprocessor there.")
def emulate(lists: bool, profiled: Path | None, launchers: Path | None, **given: Any) -> None:
    """Emulate the I/O of training, with DLIO's arguments, files and results.

    \b
    unstall emulate --list
    unstall emulate workload=unet3d_h100 --dry-run
    mpirun -np 4 unstall emulate workload=default ++workload.workflow.generate_data=True
    unstall emulate --from RUN -o mine.yaml
    unstall emulate workload=mine.yaml --find-max
    unstall emulate postprocess --output_folder=DIR
    """
    modes = {"--list": lists, "--from": profiled, "--launchers": launchers}
    modes |= {f"--{name.replace('_', '-')}": given[name] for name in ("dry_run", "cfg", "find_max")}
    if len(chosen := [name for name, value in modes.items() if value]) > 1:
        raise UsageError(f"{' and '.join(chosen)} cannot be used together. Give one of them.")
    _refuse_unused(chosen[0] if chosen else None, given)
    if lists:
        _list()
    elif profiled is not None:
        _imitate(profiled, given["output"], force=given["force"])
    elif launchers is not None:
        from unstall.emulate.launchers import write

        screen.write("\n".join(map(str, write(launchers))), sys.stdout)
    else:
        from unstall.capture.launcher import preload
        from unstall.emulate import ranks

        if given["io"] and not chosen:
            preload.restart()
        try:
            _with_workload(ranks.join(), given)
        except ranks.SaidElsewhere as error:
            sys.exit(exit_status(error.cause))


def _refuse_unused(mode: str | None, given: dict[str, Any]) -> None:
    if given["ranks"] and mode not in ("--dry-run", "--find-max"):
        raise UsageError(
            f"--ranks is for --dry-run and --find-max. To run so many: mpirun -np {given['ranks']} unstall ..."
        )
    if mode in ("--list", "--from", "--launchers") and given["overrides"]:
        raise UsageError(f"{mode} takes no workload or override, so leave out {given['overrides'][0]}.")
    if given["format"] and mode not in (None, "--find-max"):
        raise UsageError(f"{mode} has no JSON form. Leave out --json.")
    if given["io"] and mode not in (None, "--dry-run"):
        raise UsageError(f"{mode} leaves no run for --io to record into. Leave out --io.")


def _list() -> None:
    from unstall.emulate.config import presets
    from unstall.report.document import Table

    screen.show([Table(("workload", "what it is"), presets.listed(), left=(0, 1))], sys.stdout)


def _imitate(folder: Path, output: Path | None, *, force: bool) -> None:
    from unstall.emulate import workload_from_run
    from unstall.emulate.config import writing
    from unstall.runfile import reader

    made = workload_from_run.of(reader.read_run(folder))
    text = "".join(f"# {line}\n" for line in made.remarks) + writing.dump(
        writing.tree_of(made.workload, with_defaults=False)
    )
    if output is None:
        screen.write(text.rstrip(), sys.stdout)
        return
    # A workload is made to be edited, so even our own is kept.
    if os.path.lexists(output) and not (force and output.is_file()):
        raise UsageError(f"{output} exists. Choose another name, or replace a file with --force.")
    with write_atomically(output) as file:
        file.write(text)


def _with_workload(ranks: Ranks, given: dict[str, Any]) -> None:
    from dataclasses import replace
    from datetime import datetime

    from unstall.emulate.config import compose, writing

    def say(text: str, stream: Any = sys.stdout) -> None:
        if ranks.rank == 0:
            screen.write(text.rstrip(), stream)

    now = ranks.from_first(datetime.now)
    places = {
        "config_dirs": given["config_dir"],
        "config_path": given["config_path"],
        "config_name": given["config_name"],
    }
    composed = ranks.from_first(lambda: compose.compose(given["overrides"], now=now, **places))
    composed = replace(composed, run_dir=given["output"] or composed.run_dir)
    if composed.query is not None:
        say(str(writing.query(composed.workload, composed.query)))
    elif given["cfg"]:
        say(writing.dump(composed.tree))
    elif given["dry_run"]:
        from unstall.emulate import dry_run

        say(dry_run.describe(composed, given["ranks"] or (ranks.size if ranks.size > 1 else None)))
    elif given["find_max"]:
        from unstall.emulate import find_max

        for note in composed.notes:
            say(note, sys.stderr)
        capacity = find_max.find(composed.workload, ranks, given["ranks"], lambda line: say(line, sys.stderr))
        if ranks.rank == 0:
            screen.show(capacity, sys.stdout, given["format"])
    else:
        from unstall.api.runs import load
        from unstall.emulate import job

        folder = job.run(composed, ranks, ["unstall", *sys.argv[1:]], now, force=given["force"])
        workflow = composed.workload.workflow
        if ranks.rank == 0 and (workflow.train or workflow.checkpoint):
            announce_folder(folder, "report")
            screen.show(load(folder), sys.stdout, given["format"])
