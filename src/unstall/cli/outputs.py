"""Check the files that options name before the work starts, and write each whole or not at all."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from unstall.cli import screen
from unstall.common import units
from unstall.common.errors import RunFileError, UsageError
from unstall.runfile import ownership

if TYPE_CHECKING:
    from unstall.api.rendering import Result

# Each pattern matches the start of a file that the option wrote.
_SIGNATURES = {
    "--html": rb'<!doctype html>\n.*<meta name="generator" content="unstall ',
    "--trace": rb'\{"traceEvents":\[\n\{"ph":"M","name":"process_name",.*\n\{"ph":"M","name":"process_sort_index",',
    "--graph": rb"(```mermaid\r?\n)?(%%|//) Drawn by unstall\r?\n",
}


def check_output(option: str, name: str | None, *, force: bool) -> Path | None:
    """Check that an option may write the file that it names, and return its path. Return None for no name.

    A file that this option did not write is replaced only with `force`, and a part of a run never is.
    """
    if name is None:
        return None
    path, target = Path(name), os.path.realpath(name)
    if name in ("", "-") or name.endswith(os.sep) or (os.path.exists(name) and not os.path.isfile(target)):
        raise UsageError(f"{option} needs the name of a file, and {name!r} is none. Choose another name.")
    if ownership.is_part_of_run(Path(target)):
        raise UsageError(f"{path} is part of a run, so {option} does not replace it. Choose another name.")
    if os.path.exists(target) and not force and not ownership.is_ours(Path(target), _SIGNATURES[option]):
        raise UsageError(
            f"{path} exists, and {option} did not write it. Choose another name, or replace it with --force."
        )
    with _draft_beside(path) as draft:
        draft.touch(exist_ok=False)
    return path


def check_outputs(names: Mapping[str, str | None], *, force: bool) -> list[Path | None]:
    """Check the files of several options as `check_output` does, and refuse two options that name one file."""
    option_by_target: dict[str, str] = {}
    for option, name in names.items():
        if name and (other := option_by_target.setdefault(os.path.realpath(name), option)) != option:
            raise UsageError(f"{other} and {option} both name {name}. Give each a file of its own.")
    return [check_output(option, name, force=force) for option, name in names.items()]


def write_html(path: Path | None, result: Result) -> None:
    """Write a result's HTML page, if a path was given."""
    if path is not None:
        from unstall.api.rendering import render

        page = render(result, "html")
        with write_atomically(path) as file:
            file.write(page)


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[TextIO]:
    """Open a draft that replaces `path` once the block has ended without an error, and then say so on stderr."""
    with _draft_beside(path) as draft:
        with draft.open("x", encoding="utf-8", errors="replace") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(os.path.realpath(path))
    screen.write(f"Wrote {path} ({units.size(path.stat().st_size)}).", sys.stderr)


@contextlib.contextmanager
def _draft_beside(path: Path) -> Iterator[Path]:
    """Yield an unused name in the file's folder, and remove whatever has that name at the end."""
    draft = Path(os.path.realpath(path)).with_name(f".unstall-{os.urandom(4).hex()}")
    try:
        yield draft
    except OSError as error:
        raise RunFileError(f"Cannot write {path}: {error.strerror}. Choose a writable folder with room.") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
