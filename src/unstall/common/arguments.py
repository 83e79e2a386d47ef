"""Check the arguments of the public functions, so that a wrong one is refused by name before any work is done."""

from __future__ import annotations

import os
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from unstall.common.errors import UsageError


def argument_error(name: str, wanted: str, value: object) -> UsageError:
    """Return the error for an argument `name` whose value is not what is `wanted`."""
    return UsageError(f"{name} must be {wanted}, not {reprlib.repr(value)}.")


def check_path(name: str, value: object) -> Path:
    """Return the argument `name` as a path, or raise UsageError."""
    text = os.fspath(value) if isinstance(value, (str, os.PathLike)) else None
    if not isinstance(text, str) or "\0" in text:
        raise argument_error(name, "a path", value)
    return Path(text)


def check_mapping(name: str, value: object, example: str) -> Mapping[str, Any]:
    """Return the argument `name` as a mapping with text keys, which is empty for None, or raise UsageError."""
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise argument_error(name, f"a mapping of names to values, as in {example}", value)
    return value


def check_tags(value: object) -> Mapping[str, object]:
    """Return the argument `tags` as a mapping, or raise UsageError."""
    return check_mapping("tags", value, '{"disk": "ssd"}')
