"""Read and validate unstall's own JSON documents."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TypeVar

from unstall.common.errors import RunFileError
from unstall.runfile import layout

T = TypeVar("T")


class DamagedFileError(RunFileError):
    """A file does not hold what its format requires."""


def read_json(path: Path, kind: type[T]) -> T:
    """Read a JSON file as a value of the given type. Raise RunFileError if it cannot be read or does not fit."""
    try:
        if not path.is_file() or path.stat().st_size > layout.MAX_BLOCK_BYTES:
            raise _damage_error(path, f"it is not a plain file of up to {layout.MAX_BLOCK_BYTES >> 20} MiB")
        return decode_json(path.read_bytes(), kind, path)
    except OSError as error:
        raise RunFileError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def decode_json(data: bytes, kind: type[T], place: object) -> T:
    """Decode UTF-8 JSON as a value of the given type. Raise DamagedFileError, naming `place`, if it does not fit."""
    import msgspec  # not at the top, since starting a program in a new folder reads no JSON

    try:
        # Stored settings can be NaN or Infinity, which msgspec's own parser refuses.
        return msgspec.convert(json.loads(data.decode("utf-8-sig")), kind)
    except UnicodeDecodeError as error:
        raise _damage_error(place, f"it is not UTF-8 text at byte {error.start}") from error
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise _damage_error(place, error) from error


def _damage_error(place: object, problem: object) -> DamagedFileError:
    return DamagedFileError(f"{place} is damaged: {problem}. Restore it from a copy, or move it away.")
