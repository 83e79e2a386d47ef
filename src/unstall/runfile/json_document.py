"""Read one of unstall's own JSON files."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TypeVar

import msgspec

from unstall.common.errors import RunFileError
from unstall.runfile import layout

T = TypeVar("T")


def read_document(path: Path, kind: type[T]) -> T:
    """One of our JSON files, also after an editor or git has saved it again."""
    try:
        if not path.is_file() or path.stat().st_size > layout.MAX_BLOCK_BYTES:
            raise ValueError(f"it is not a plain file of up to {layout.MAX_BLOCK_BYTES >> 20} MiB")
        return msgspec.convert(json.loads(path.read_bytes()), kind)
    except OSError as error:
        raise RunFileError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise RunFileError(f"{path} is damaged: {error}. Restore it from a copy, or move it away.") from error
