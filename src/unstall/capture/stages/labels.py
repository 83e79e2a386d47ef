"""Names that the user gives to parts of a pipeline, with `unstall.stage`."""

from __future__ import annotations

import sys
from contextlib import ContextDecorator
from threading import get_ident

Label = tuple[str, str, int]  # name, file, line

# The open labels of each thread, innermost last. Samplers read it from other threads.
active: dict[int, list[Label]] = {}


class Labelled(ContextDecorator):
    """Marks the thread as being in a stage. It costs a microsecond, with or without a recording."""

    def __init__(self, name: str, depth: int) -> None:
        caller = sys._getframe(depth + 1)
        self._label = (name, caller.f_code.co_filename, caller.f_lineno)

    def __enter__(self) -> None:
        self._thread = get_ident()
        active.setdefault(self._thread, []).append(self._label)

    def __exit__(self, *exception: object) -> None:
        # A generator may close its block on another thread, or after a later block has opened.
        for thread in (get_ident(), self._thread):
            labels = active.get(thread, [])
            if self._label in labels:
                del labels[len(labels) - 1 - labels[::-1].index(self._label)]
                if not labels:
                    active.pop(thread, None)
                return
