"""Names that the user gives to parts of a pipeline, with `unstall.stage`."""

from __future__ import annotations

import sys
from contextlib import ContextDecorator
from threading import get_ident
from types import FrameType

Label = tuple[str, str, int]  # name, file, line

# The open labels of each thread, innermost last, with the id of the frame that opened each.
active: dict[int, list[tuple[Label, int]]] = {}


class Labelled(ContextDecorator):
    """Marks the thread as being in a stage. It costs a microsecond, with or without a recording."""

    def __init__(self, name: str, depth: int) -> None:
        caller = sys._getframe(depth + 1)
        self._label = (name, caller.f_code.co_filename, caller.f_lineno)

    def __enter__(self) -> None:
        self._thread = get_ident()
        active.setdefault(self._thread, []).append((self._label, id(sys._getframe(1))))

    def __exit__(self, *exception: object) -> None:
        # A generator may close its block on another thread, or after a later block has opened.
        for thread in (get_ident(), self._thread):
            labels = active.get(thread, [])
            if places := [at for at, (label, _) in enumerate(labels) if label == self._label]:
                del labels[places[-1]]
                if not labels:
                    active.pop(thread, None)
                return


def innermost(thread: int, frames: list[FrameType]) -> list[Label]:
    """The thread's innermost label among those that `frames` opened, if any. One around the whole loop is no stage."""
    if not (labels := active.get(thread)):
        return []
    inside = set(map(id, frames))
    return [label for label, opener in labels[:] if opener in inside][-1:]
