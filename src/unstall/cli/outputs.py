"""The files that options name: refused before the work, and written whole or not at all."""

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
    from unstall.api.formats import Result

# How our own files begin.
_MARKS = {
    "--html": rb'<!doctype html>\n.*<meta name="generator" content="unstall ',
    "--trace": rb'\{"traceEvents":\[\n\{"ph":"M","name":"process_name",.*\n\{"ph":"M","name":"process_sort_index",',
    "--graph": rb"(```mermaid\r?\n)?(%%|//) Drawn by unstall\r?\n",
}


def claim(option: str, name: str | None, *, force: bool) -> Path | None:
    """The path to write, if one was named. A file that this option did not write is replaced only with `force`."""
    if name is None:
        return None
    path, real = Path(name), os.path.realpath(name)
    if name in ("", "-") or name.endswith(os.sep) or (os.path.exists(name) and not os.path.isfile(real)):
        raise UsageError(f"{option} needs the name of a file, and {name!r} is none. Choose another name.")
    if ownership.is_part_of_run(Path(real)):
        raise UsageError(f"{path} is part of a run, so {option} does not replace it. Choose another name.")
    if os.path.exists(real) and not force and not ownership.is_ours(Path(real), _MARKS[option]):
        raise UsageError(
            f"{path} exists, and {option} did not write it. Choose another name, or replace it with --force."
        )
    with _draft(path) as draft:
        draft.touch(exist_ok=False)
    return path


def claim_all(names: Mapping[str, str | None], *, force: bool) -> list[Path | None]:
    """The same for several options, of which no two may name one file."""
    taken: dict[str, str] = {}
    for option, name in names.items():
        if name and (other := taken.setdefault(os.path.realpath(name), option)) != option:
            raise UsageError(f"{other} and {option} both name {name}. Give each a file of its own.")
    return [claim(option, name, force=force) for option, name in names.items()]


def write_html(path: Path | None, result: Result) -> None:
    """Nothing is done without a path."""
    if path is not None:
        from unstall.api.rendering import render

        page = render(result, "html")
        with whole(path) as file:
            file.write(page)


@contextlib.contextmanager
def whole(path: Path) -> Iterator[TextIO]:
    """The file takes its name once the block has ended without an error."""
    with _draft(path) as draft:
        with draft.open("x", encoding="utf-8", errors="replace") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(os.path.realpath(path))
    screen.write(f"Wrote {path} ({units.size(path.stat().st_size)}).", sys.stderr)


@contextlib.contextmanager
def _draft(path: Path) -> Iterator[Path]:
    draft = Path(os.path.realpath(path)).with_name(f".unstall-{os.urandom(4).hex()}")
    try:
        yield draft
    except OSError as error:
        raise RunFileError(f"Cannot write {path}: {error.strerror}. Choose a writable folder with room.") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
