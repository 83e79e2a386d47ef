"""The output folder of an emulation: DLIO's files beside a run's. It replaces none that unstall did not write."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

import yaml

from unstall.capture import session
from unstall.capture.launcher import claim, manifest
from unstall.common.errors import RunFileError, UsageError
from unstall.common.masking.text import mask_command
from unstall.common.version import VERSION
from unstall.emulate.config import writing
from unstall.emulate.config.compose import Composed
from unstall.emulate.outputs import names, postprocess
from unstall.runfile import layout, ownership
from unstall.runfile.folder import create_dated_folder, write_atomically
from unstall.runfile.ownership import find_manifest, list_run_files

_SAVED = ("config.yaml", "overrides.yaml", "hydra.yaml")
_SIGNATURE = "# Written by unstall"
_LOG_START = rb"\[[A-Z]+\] |\Z"
_RESULT_START = b"|".join(
    [
        rb'\{\n    "start": ".*",\n    "end": ".*",\n    "num_accelerators": ',  # the summary
        rb'\{\n    "hostname": ".*",\n    "host_memory_GB": ',  # a rank's steps
        rb'\{\n    "[0-9]+": \{\n        "start": ',  # a rank's epochs
        rb'\{"name":"HH","cat":"dftracer",|\{"id":[0-9]+,"name":".*"args":\{"hhash":',  # a trace
        rb'\{"sysstat": \{',
        ownership.BLANK,
    ]
)


def create(
    composed: Composed, command: Sequence[str], now: datetime, stack: contextlib.ExitStack, *, force: bool
) -> Path:
    """Save the configuration, and return the folder for the results. It is held until `stack` closes.

    It is a run unless only data is generated.
    """
    workload, log = composed.workload, composed.workload.output.log_file
    if names.is_ours(log) or log in (layout.MANIFEST, layout.EMULATION, layout.ATTACHED):
        raise UsageError(f"output.log_file is {log}, which is the name of a result. Choose another.")
    try:
        home = composed.run_dir or _new_home(workload.model.name, now)
        results = Path(workload.output.folder) if workload.output.folder else home
        subfolder = composed.output_subdir or ".hydra"
        is_run = workload.workflow.train or workload.workflow.checkpoint

        def home_of(place: Path) -> Path:
            """A scheduled job that gets another folder for its results keeps its configuration there too."""
            return home if place.absolute() == results.absolute() else place

        def replaced(place: Path) -> list[Path]:
            return _replaced(place, home_of(place) / subfolder, log)

        # Even a run that only generates ends an earlier one, whose configuration it is about to replace.
        if is_run or find_manifest(results):
            io = session.ENVIRONMENT_IO in os.environ
            claiming = claim.claimed(results, manifest.describe(command, io=io), force=force, results=replaced)
            with contextlib.ExitStack() as briefly:
                place = (stack if is_run else briefly).enter_context(claiming).folder
            if not is_run:
                (place / layout.MANIFEST).unlink()
        else:
            replaced(place := results)
            place.mkdir(parents=True, exist_ok=True)
        _save(composed, home_of(place), home_of(place) / subfolder)
    except (OSError, ValueError) as error:
        where, cause = getattr(error, "filename", None) or composed.run_dir, getattr(error, "strerror", None) or error
        raise RunFileError(f"Cannot write to {where}: {cause}. Choose another with hydra.run.dir=DIR.") from error
    return place.absolute()


def _new_home(name: str, now: datetime) -> Path:
    parent = Path("hydra_log", name.replace(os.sep, "_").lstrip(".") or "default")
    return create_dated_folder(parent=parent, stamp=f"{now:%Y-%m-%d-%H-%M-%S}")


def _replaced(results: Path, saved: Path, log: str) -> list[Path]:
    """The results of an earlier emulation. Raises UsageError if anything is in the way."""
    was_emulation = ownership.ran_emulation(results)
    earlier = [path for path in results.glob("*") if names.is_ours(path.name)]
    foreign = [path for path in earlier if not (was_emulation and ownership.is_ours(path, _RESULT_START))]
    if os.path.lexists(result := results / layout.EMULATION) and result not in list_run_files(results):
        foreign.append(result)
    if not ownership.is_ours(saved / _SAVED[-1], _SIGNATURE.encode()):
        foreign += [saved / name for name in _SAVED if os.path.lexists(saved / name)]
    if os.path.isfile(results / log) and not ownership.is_ours((results / log).resolve(), _LOG_START):
        foreign.append(results / log)
    if foreign:
        raise UsageError(f"{foreign[0]} exists, and unstall did not write it. Choose another hydra.run.dir.")
    reports = [path for path in results.glob(names.REPORTS) if postprocess.is_our_report(path)]
    return earlier + reports if was_emulation else []


def _save(composed: Composed, home: Path, saved: Path) -> None:
    overrides = list(mask_command(composed.overrides, lenient=True))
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
        write_atomically(saved / name, text.encode(errors="replace"))
