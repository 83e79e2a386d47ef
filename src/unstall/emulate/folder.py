"""The output folder of an emulation: DLIO's files beside a run's. It replaces none that unstall did not write."""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

import yaml

from unstall.capture import session
from unstall.capture.outside import manifest
from unstall.emulate.config import writing
from unstall.emulate.config.compose import Composed
from unstall.emulate.outputs import names, postprocess
from unstall.model import masking
from unstall.model.errors import RunFileError, UsageError
from unstall.model.version import VERSION
from unstall.runfile import folder as folders
from unstall.runfile import layout, reader

_SAVED = ("config.yaml", "overrides.yaml", "hydra.yaml")
_SIGNATURE = "# Written by unstall"
_LOG_START = re.compile(rb"\[[A-Z]+\] |\Z")


def create(composed: Composed, command: Sequence[str], now: datetime, *, force: bool) -> Path:
    """Save the configuration, and return the folder for the results. It is a run unless only data is generated."""
    workload = composed.workload
    try:
        home = composed.run_dir or _new_home(workload.model.name, now)
        results = Path(workload.output.folder) if workload.output.folder else home
        saved = home / (composed.output_subdir or ".hydra")
        is_run = workload.workflow.train or workload.workflow.checkpoint
        replaced = _replaced(results, saved, workload.output.log_file, force=force)
        # Even a run that only generates ends an earlier one, whose configuration it is about to replace.
        if is_run or (results / layout.MANIFEST).exists():
            replaced += [] if is_run else [results / layout.MANIFEST]
            folders.create(results, manifest.describe(command, io=session.ENVIRONMENT_IO in os.environ), force=force)
        results.mkdir(parents=True, exist_ok=True)
        for path in replaced:
            path.unlink()
        _save(composed, home, saved)
    except (OSError, ValueError) as error:
        place, cause = getattr(error, "filename", None) or composed.run_dir, getattr(error, "strerror", None) or error
        raise RunFileError(f"Cannot write to {place}: {cause}. Choose another with hydra.run.dir=DIR.") from error
    return results.absolute()


def _new_home(name: str, now: datetime) -> Path:
    parent = Path("hydra_log", name.replace(os.sep, "_").lstrip(".") or "default")
    return folders.new_folder(parent=parent, stamp=f"{now:%Y-%m-%d-%H-%M-%S}")


def _replaced(results: Path, saved: Path, log: str, *, force: bool) -> list[Path]:
    """The results of an earlier emulation. Raises UsageError if anything is in the way."""
    if names.is_ours(log) or log in (layout.MANIFEST, layout.EMULATION, layout.ATTACHED):
        raise UsageError(f"output.log_file is {log}, which is the name of a result. Choose another.")
    is_signed = _is_signed(saved / _SAVED[-1])
    was_run = (results / layout.MANIFEST).exists()
    earlier = [path for path in results.glob("*") if names.is_ours(path.name)]
    was_emulation = was_run and reader.read_manifest(results).command[1:2] == ("emulate",)
    foreign = [] if was_emulation else list(earlier)
    foreign += [saved / name for name in _SAVED if os.path.lexists(saved / name)] if not is_signed else []
    with contextlib.suppress(OSError), (results / log).open("rb") as file:
        foreign += [results / log] * (not _LOG_START.match(file.read(16)))
    if foreign:
        raise UsageError(f"{foreign[0]} exists, and unstall did not write it. Choose another hydra.run.dir.")
    if was_run and not force:
        raise UsageError(f"{results} already holds a run. Choose another hydra.run.dir, or replace it with --force.")
    return earlier + [path for path in results.glob(names.REPORTS) if postprocess.is_our_report(path)]


def _is_signed(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(len(_SIGNATURE)) == _SIGNATURE.encode()
    return False


def _save(composed: Composed, home: Path, saved: Path) -> None:
    overrides = list(masking.command(composed.overrides, lenient=True))
    hydra = {
        "run": {"dir": str(home)},
        "output_subdir": saved.name,
        "overrides": {"task": overrides},
        "runtime": {"output_dir": str(home.absolute()), "choices": {"workload": composed.name}},
    }
    texts = (
        writing.dump(composed.tree),
        yaml.safe_dump(overrides, allow_unicode=True, width=math.inf),
        f"{_SIGNATURE} {VERSION}.\n{writing.dump({'hydra': hydra})}",
    )
    saved.mkdir(parents=True, exist_ok=True)
    for name, text in reversed(list(zip(_SAVED, texts, strict=True))):
        folders.write_whole(saved / name, text.encode(errors="replace"))
