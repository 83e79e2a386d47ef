"""Write JSON indented by 4, with long lists of times passed through in pieces."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from unstall.common.errors import RunFileError

_PIECE = 2048


@dataclass(frozen=True)
class Series:
    """Numbers that are too many to copy."""

    values: Sequence[float]


def write(path: Path, document: Mapping[str, object]) -> None:
    """A new file, or none at all. A number that is not finite becomes null."""
    try:
        file = path.open("xb")
        try:
            with file:
                file.writelines(_pieces(document, b"\n"))
                file.write(b"\n")
        except OSError:
            with contextlib.suppress(OSError):
                path.unlink()
            raise
    except OSError as error:
        raise cannot_write(path, error) from error


def cannot_write(path: Path, error: OSError) -> RunFileError:
    """The error for any file of results."""
    return RunFileError(f"Cannot write {path}: {error.strerror}. Choose an empty output folder that has room.")


def _pieces(value: object, margin: bytes) -> Iterator[bytes]:
    inner = margin + b"    "
    if isinstance(value, Mapping) and value:
        for position, (key, item) in enumerate(value.items()):
            yield (b"," if position else b"{") + inner + json.dumps(key).encode() + b": "
            yield from _pieces(item, inner)
        yield margin + b"}"
    elif isinstance(value, Series):
        for start in range(0, len(value.values), _PIECE):
            text = msgspec.json.encode(np.asarray(value.values[start : start + _PIECE], float).tolist())
            yield (b"," if start else b"[") + inner + text[1:-1].replace(b",", b"," + inner)
        yield margin + b"]" if len(value.values) else b"[]"
    elif isinstance(value, str):
        yield json.dumps(value).encode()  # as ASCII, since readers open the file in their locale's encoding
    else:
        yield msgspec.json.format(msgspec.json.encode(value, enc_hook=float), indent=4).replace(b"\n", margin)
