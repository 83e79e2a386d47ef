"""Create an emulation's output folder, which holds DLIO's files and a run. Only unstall's own files are replaced."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

import yaml

from unstall.capture import session
from unstall.capture.launcher.claim import claim_folder
from unstall.capture.launcher.manifest import build_manifest
from unstall.common.errors import RunFileError, UsageError
from unstall.common.masking.text import mask_command
from unstall.common.version import VERSION
from unstall.emulate.config.compose import ComposedWorkload
from unstall.emulate.config.writing import dump_yaml
from unstall.emulate.outputs import files, postprocess
from unstall.runfile import layout, ownership
from unstall.runfile.folder import create_dated_folder, write_atomically
from unstall.runfile.ownership import find_manifest, list_run_files

_CONFIG, _OVERRIDES, _HYDRA = _CONFIG_FILES = "config.yaml", "overrides.yaml", "hydra.yaml"
_SIGNATURE = "# Written by unstall"
# A file is unstall's own if it starts as one of these patterns does.
_LOG_START = rb"\[[A-Z]+\] |\Z"
_RESULT_START = b"|".join(
    [
        rb'\{\n    "start": ".*",\n    "end": ".*",\n    "num_accelerators": ',  # The summary.
        rb'\{\n    "hostname": ".*",\n    "host_memory_GB": ',  # A rank's step times.
        rb'\{\n    "[0-9]+": \{\n        "start": ',  # A rank's epochs.
        rb'\{"name":"HH","cat":"dftracer",|\{"id":[0-9]+,"name":".*"args":\{"hhash":',  # A trace.
        rb'\{"sysstat": \{',
        ownership.BLANK,
    ]
)


def create_output_folder(
    composed: ComposedWorkload, command: Sequence[str], now: datetime, stack: contextlib.ExitStack, *, force: bool
) -> Path:
    """Claim the folder for the results until `stack` closes, save the configuration, and return the folder.

    The folder becomes a run, unless the workload only generates data.
    """
    workload, log_name = composed.workload, composed.workload.output.log_file
    if files.is_result_name(log_name) or log_name in (layout.MANIFEST, layout.EMULATION, layout.ATTACHED):
        raise UsageError(f"output.log_file is {log_name}, which is the name of a result. Choose another.")
    try:
        run_dir = composed.run_dir or _create_run_dir(workload.model.name, now)
        wanted = Path(workload.output.folder) if workload.output.folder else run_dir
        config_subdir = composed.output_subdir or ".hydra"
        is_run = workload.workflow.train or workload.workflow.checkpoint

        def run_dir_for(folder: Path) -> Path:
            # A scheduled job that is given another folder for its results keeps its configuration there too.
            return run_dir if folder.absolute() == wanted.absolute() else folder

        def find_earlier_results(folder: Path) -> list[Path]:
            return _find_earlier_results(folder, run_dir_for(folder) / config_subdir, log_name)

        # Even a workload that only generates ends an earlier run, whose configuration it is about to replace.
        if is_run or find_manifest(wanted):
            description = build_manifest(command, io=session.ENVIRONMENT_IO in os.environ)
            claiming = claim_folder(wanted, description, force=force, results=find_earlier_results)
            with contextlib.ExitStack() as brief_stack:
                folder = (stack if is_run else brief_stack).enter_context(claiming).folder
            if not is_run:
                (folder / layout.MANIFEST).unlink()
        else:
            find_earlier_results(folder := wanted)
            folder.mkdir(parents=True, exist_ok=True)
        _save_configuration(composed, run_dir_for(folder), run_dir_for(folder) / config_subdir)
    except (OSError, ValueError) as error:
        path, cause = getattr(error, "filename", None) or composed.run_dir, getattr(error, "strerror", None) or error
        raise RunFileError(f"Cannot write to {path}: {cause}. Choose another with hydra.run.dir=DIR.") from error
    return folder.absolute()


def _create_run_dir(model_name: str, now: datetime) -> Path:
    parent = Path("hydra_log", model_name.replace(os.sep, "_").lstrip(".") or "default")
    return create_dated_folder(parent=parent, stamp=f"{now:%Y-%m-%d-%H-%M-%S}")


def _find_earlier_results(folder: Path, config_folder: Path, log_name: str) -> list[Path]:
    """Return the results of an earlier emulation. Raise UsageError if someone else's file is in the way."""
    was_emulation = ownership.ran_emulation(folder)
    results = [path for path in folder.glob("*") if files.is_result_name(path.name)]
    foreign = [path for path in results if not (was_emulation and ownership.is_ours(path, _RESULT_START))]
    if os.path.lexists(emulation := folder / layout.EMULATION) and emulation not in list_run_files(folder):
        foreign.append(emulation)
    if not ownership.is_ours(config_folder / _HYDRA, _SIGNATURE.encode()):
        foreign += [config_folder / name for name in _CONFIG_FILES if os.path.lexists(config_folder / name)]
    if os.path.isfile(log := folder / log_name) and not ownership.is_ours(log.resolve(), _LOG_START):
        foreign.append(log)
    if foreign:
        raise UsageError(f"{foreign[0]} exists, and unstall did not write it. Choose another hydra.run.dir.")
    reports = [path for path in folder.glob(files.REPORT_PATTERN) if postprocess.is_own_report(path)]
    return results + reports if was_emulation else []


def _save_configuration(composed: ComposedWorkload, run_dir: Path, config_folder: Path) -> None:
    """Write the three files that Hydra would. The signed one comes first, since it marks the others as unstall's."""
    overrides = list(mask_command(composed.overrides, lenient=True))
    hydra = {
        "run": {"dir": str(run_dir)},
        "output_subdir": config_folder.name,
        "overrides": {"task": overrides},
        "runtime": {"output_dir": str(run_dir.absolute()), "choices": {"workload": composed.name}},
    }
    texts = {
        _HYDRA: f"{_SIGNATURE} {VERSION}.\n{dump_yaml({'hydra': hydra})}",
        _OVERRIDES: yaml.safe_dump(overrides, allow_unicode=True, width=math.inf),
        _CONFIG: dump_yaml(composed.tree),
    }
    config_folder.mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        write_atomically(config_folder / name, text.encode(errors="replace"))
