"""Write the text report of `dlio_postprocessor` from an output folder, ours or DLIO's."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType

from unstall.common.errors import UsageError
from unstall.emulate.outputs import iostat_file, names, report_text, settings, stored
from unstall.runfile.folder import write_atomically


def write_report(
    folder: Path, *, hydra_folder: str | None = None, fallbacks: Mapping[str, object] = MappingProxyType({})
) -> Path:
    """Returns the report's path. `fallbacks` has the flags that were given; `settings.read` says which count."""
    if not os.path.isdir(folder):
        raise UsageError(f"{folder} is not a folder. Give the one that holds {names.SUMMARY} with --output-folder.")
    summary = stored.summary(folder)
    asked = settings.read(folder, hydra_folder, fallbacks)
    path = folder / names.report(asked.name)
    if os.path.lexists(path) and not is_our_report(path):
        raise UsageError(f"{path} exists, and unstall did not write it. Move it away to get a new report.")
    epochs = stored.epochs(folder)
    contents = report_text.Contents(
        settings=asked,
        summary=summary,
        epochs=epochs,
        steps=stored.steps(folder, summary.num_accelerators, list(epochs)),
        iostat=iostat_file.read(folder / names.IOSTAT) if os.path.lexists(folder / names.IOSTAT) else None,
    )
    write_atomically(path, report_text.text(contents).encode())
    return path


def is_our_report(path: Path) -> bool:
    """Whether `write_report` wrote it, so that it may be replaced."""
    heading = report_text.HEADING.encode()
    with contextlib.suppress(OSError):
        if path.match(names.REPORTS) and path.is_file() and not path.is_symlink():
            with path.open("rb") as file:
                return file.read(len(heading)) == heading
    return False
