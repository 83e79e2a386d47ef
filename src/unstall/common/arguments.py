"""Refuse an argument of the wrong kind by its name, before any work is done. It needs the standard library only."""

from __future__ import annotations

import os
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from unstall.common.errors import UsageError


def wrong(name: str, wanted: str, value: object) -> UsageError:
    """The error to raise."""
    return UsageError(f"{name} must be {wanted}, not {reprlib.repr(value)}.")


def path(name: str, value: object) -> Path:
    """Raises UsageError."""
    text = os.fspath(value) if isinstance(value, (str, os.PathLike)) else None
    if not isinstance(text, str) or "\0" in text:
        raise wrong(name, "a path", value)
    return Path(text)


def mapping(name: str, value: object, example: str) -> Mapping[str, Any]:
    """An empty one for None. Raises UsageError."""
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise wrong(name, f"a mapping of names to values, as in {example}", value)
    return value


def tags(value: object) -> Mapping[str, object]:
    """Raises UsageError."""
    return mapping("tags", value, '{"disk": "ssd"}')
