"""Import a library that comes with one of unstall's extras."""

from __future__ import annotations

import importlib
from typing import Any

from unstall.common.errors import UnstallError


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """Import a module. If it is missing, raise UnstallError with the command that installs its extra."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UnstallError(
            f"{purpose} needs {module}, which cannot be imported ({error}). Install it: pip install 'unstall[{extra}]'"
        ) from error
