"""`unstall emulate` and `unstall emulate postprocess`."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import click

from unstall.cli import flags, screen
from unstall.cli.outputs import write_atomically
from unstall.cli.screen import announce_folder, exit_status
from unstall.common.errors import UsageError

if TYPE_CHECKING:
    from unstall.emulate.ranks import Ranks


@dataclass(frozen=True, kw_only=True)
class _Options:
    overrides: tuple[str, ...]
    output: Path | None
    force: bool
    config_dir: tuple[Path, ...]
    config_path: Path | None
    config_name: str | None
    format: Any
    io: bool
    dry_run: bool
    cfg: str | None
    find_max: bool
    ranks: int | None
    list_workloads: bool
    from_run: Path | None
    launchers: Path | None


class _EmulateCommand(click.Command):
    """A command with one subcommand. A click group could not tell a subcommand from an override."""

    def make_context(self, info_name: str | None, args: list[str], *others: Any, **more: Any) -> click.Context:
        if args[:1] == ["postprocess"]:
            return postprocess.make_context(f"{info_name} postprocess", args[1:], *others, **more)
        return super().make_context(info_name, args, *others, **more)


@click.command(cls=_EmulateCommand, short_help="Emulate the I/O of training, as DLIO does.")
@click.argument("overrides", metavar="workload=NAME [++workload.KEY=VALUE]...", nargs=-1)
@click.option(
    *("-o", "--output", "--hydra.run.dir", "output"),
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
@click.option("--list", "list_workloads", is_flag=True, help="List the bundled workloads.")
@click.option(
    "--from", "from_run", metavar="RUN", type=flags.PATH, help="Print a workload that imitates a profiled run."
)
@click.option("--launchers", metavar="DIR", type=flags.PATH, help="Write dlio_benchmark and dlio_postprocessor there.")
def emulate(**values: Any) -> None:
    """Emulate the I/O of training, with DLIO's arguments, files and results.

    \b
    unstall emulate --list
    unstall emulate workload=unet3d_h100 --dry-run
    mpirun -np 4 unstall emulate workload=default ++workload.workflow.generate_data=True
    unstall emulate --from RUN -o mine.yaml
    unstall emulate workload=mine.yaml --find-max
    unstall emulate postprocess --output_folder=DIR
    """
    options = _Options(**values)
    mode = _choose_mode(options)
    if options.list_workloads:
        _list_workloads()
    elif options.from_run is not None:
        _write_workload_from_run(options.from_run, options.output, force=options.force)
    elif options.launchers is not None:
        from unstall.emulate.launchers import write_launchers

        screen.write("\n".join(map(str, write_launchers(options.launchers))), sys.stdout)
    else:
        from unstall.capture.native.preload import restart_with_preload
        from unstall.emulate.ranks import ReportedByRankZero, join_job

        if options.io and mode is None:
            restart_with_preload()
        try:
            _use_workload(join_job(), options)
        except ReportedByRankZero as error:
            sys.exit(exit_status(error.cause))


@click.command()
@click.option(
    *("-of", "--output-folder", "--output_folder", "folder"),
    metavar="DIR",
    type=flags.PATH,
    required=True,
    help="The results of unstall emulate, or of DLIO.",
)
@click.option("-hf", "--hydra-folder", "--hydra_folder", metavar="NAME", help="The subfolder with config.yaml.")
@click.option("-np", "--num-proc", type=click.IntRange(1))
@click.option("-e", "--epochs", type=click.IntRange(1))
@click.option("-bs", "--batch-size", type=click.IntRange(1))
@click.option("-bse", "--batch-size-eval", type=click.IntRange(1))
@click.option("-de", "--do-eval", type=bool)
@click.option("-c", "--do-checkpoint", type=bool)
@click.option("-d", "--debug", type=bool)
@click.option("-n", "--name")
def postprocess(folder: Path, hydra_folder: str | None, **fallbacks: Any) -> None:
    """Write DLIO's text report. The options without a description count only if no configuration was saved."""
    from unstall.emulate.outputs.postprocess import write_report

    given = {name: value for name, value in fallbacks.items() if value is not None}
    screen.write(str(write_report(folder, hydra_folder=hydra_folder, fallbacks=given)), sys.stdout)


def _choose_mode(options: _Options) -> str | None:
    """Return the flag that selects what to do, or None for a plain run. Refuse options that it would ignore."""
    modes = {
        "--list": options.list_workloads,
        "--from": options.from_run,
        "--launchers": options.launchers,
        "--dry-run": options.dry_run,
        "--cfg": options.cfg,
        "--find-max": options.find_max,
    }
    chosen = [flag for flag, value in modes.items() if value]
    if len(chosen) > 1:
        raise UsageError(f"{' and '.join(chosen)} cannot be used together. Give one of them.")
    mode = chosen[0] if chosen else None
    if options.ranks and mode not in ("--dry-run", "--find-max"):
        raise UsageError(
            f"--ranks is for --dry-run and --find-max. To run so many: mpirun -np {options.ranks} unstall ..."
        )
    if options.overrides and mode in ("--list", "--from", "--launchers"):
        raise UsageError(f"{mode} takes no workload or override, so leave out {options.overrides[0]}.")
    if options.format and mode not in (None, "--find-max"):
        raise UsageError(f"{mode} has no JSON form. Leave out --json.")
    if options.io and mode not in (None, "--dry-run"):
        raise UsageError(f"{mode} leaves no run for --io to record into. Leave out --io.")
    return mode


def _list_workloads() -> None:
    from unstall.emulate.config.presets import list_presets
    from unstall.report.document import Document, Table

    screen.show(Document([Table(("workload", "what it is"), list_presets(), left=(0, 1))]), sys.stdout)


def _write_workload_from_run(run_folder: Path, output: Path | None, *, force: bool) -> None:
    from unstall.emulate.config.writing import dump_yaml, workload_to_tree
    from unstall.emulate.workload_from_run import derive_workload
    from unstall.runfile import reader

    workload, remarks = derive_workload(reader.read_run(run_folder))
    text = "".join(f"# {remark}\n" for remark in remarks) + dump_yaml(workload_to_tree(workload, with_defaults=False))
    if output is None:
        screen.write(text.rstrip(), sys.stdout)
        return
    # A workload file is meant to be edited, so even one that unstall wrote is kept.
    if os.path.lexists(output) and not (force and output.is_file()):
        raise UsageError(f"{output} exists. Choose another name, or replace a file with --force.")
    with write_atomically(output) as file:
        file.write(text)


def _use_workload(ranks: Ranks, options: _Options) -> None:
    """Compose the workload on rank 0, and then print it, search with it or run it."""
    from datetime import datetime

    from unstall.emulate.config import compose
    from unstall.emulate.config.writing import dump_yaml, query_key

    def say(text: str, stream: TextIO = sys.stdout) -> None:
        if ranks.rank == 0:
            screen.write(text.rstrip(), stream)

    now = ranks.run_on_first(datetime.now)
    composed = ranks.run_on_first(
        lambda: compose.compose(
            options.overrides,
            now=now,
            config_dirs=options.config_dir,
            config_path=options.config_path,
            config_name=options.config_name,
        )
    )
    composed = replace(composed, run_dir=options.output or composed.run_dir)
    if composed.query is not None:
        say(str(query_key(composed.workload, composed.query)))
    elif options.cfg:
        say(dump_yaml(composed.tree))
    elif options.dry_run:
        from unstall.emulate.preflight import describe_dry_run

        say(describe_dry_run(composed, options.ranks or (ranks.size if ranks.size > 1 else None)))
    elif options.find_max:
        from unstall.emulate.find_max import find_capacity

        for note in composed.notes:
            say(note, sys.stderr)
        capacity = find_capacity(composed.workload, ranks, options.ranks, lambda line: say(line, sys.stderr))
        if ranks.rank == 0:
            screen.show(capacity, sys.stdout, options.format)
    else:
        from unstall.api.runs import load
        from unstall.emulate.job import run_workload

        folder = run_workload(composed, ranks, ["unstall", *sys.argv[1:]], now, force=options.force)
        workflow = composed.workload.workflow
        if ranks.rank == 0 and (workflow.train or workflow.checkpoint):
            announce_folder(folder, "report")
            screen.show(load(folder), sys.stdout, options.format)
