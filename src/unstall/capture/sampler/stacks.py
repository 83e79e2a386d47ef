"""Give each distinct stack a number, and write it to the stream once."""

from __future__ import annotations

import itertools
import opcode
from collections.abc import Callable
from types import CodeType, FrameType
from typing import NamedTuple, TypeVar

from unstall.capture.inspection import locations
from unstall.capture.inspection.locations import code_origin, file_origin, short_path, source_file
from unstall.capture.sampler import labels
from unstall.common.masking.text import mask_label
from unstall.runfile.writer import StreamWriter

MAX_STACKS = 20_000
MAX_DEPTH = 128

_RESUME = opcode.opmap.get("RESUME")
_CALLABLES = frozenset({"__call__", "forward", "transform", "apply", "_call_impl", "_wrapped_call_impl"})
_roots: set[int] = set()
_collators: set[int] = set()

F = TypeVar("F", bound=Callable[..., object])


def root(function: F) -> F:
    """Mark a function that calls into the pipeline: stacks are cut there."""
    _roots.add(id(function.__code__))
    return function


def collator(function: F) -> F:
    """Mark a function that calls a loader's collate function."""
    _collators.add(id(function.__code__))
    return function


class Stack(NamedTuple):
    id: int
    dispatches: bool
    """Its innermost frame is of the kind that calls stages, so samples there may belong to one that just returned."""
    stage: int
    """Equal for stacks that will probably be reported as one stage."""


_UNRECORDED = Stack(0, False, 0)


class StackTable:
    """Safe to call from a signal handler and from the watcher thread at once: a race only repeats an entry."""

    def __init__(self, writer: StreamWriter) -> None:
        self._writer = writer
        self._stacks: dict[tuple[object, ...], Stack] = {}
        self._frames: dict[tuple[object, ...], int] = {}
        self._codes: dict[int, CodeType] = {}  # keeps the ids in the keys from being reused
        self._ids = itertools.count(1)

    def number(self, leaf: FrameType | None, thread: int, *, interrupted: bool = False) -> Stack:
        """The stack that ends in `leaf`. `interrupted` says that the interpreter chose where to stop."""
        # Code objects hash their whole content on every lookup, hence their ids.
        key: list[object] = [interrupted]
        frames: list[FrameType] = []
        frame = leaf
        while frame is not None and (code := id(frame.f_code)) not in _roots and len(frames) < MAX_DEPTH:
            frames.append(frame)
            key += (code, frame.f_lasti)
            frame = frame.f_back
        return self._known(key, frames, thread, interrupted)

    def number_suspended(self, frames: list[FrameType], thread: int) -> Stack:
        """The stack of coroutines that await each other, innermost first. Their frames are not linked meanwhile."""
        key: list[object] = [False, *(part for frame in frames for part in (id(frame.f_code), frame.f_lasti))]
        return self._known(key, frames, thread, False)

    def _known(self, key: list[object], frames: list[FrameType], thread: int, interrupted: bool) -> Stack:
        label = labels.innermost(thread, frames)
        key += label
        known = self._stacks.get(tuple(key))
        if known is None:
            if len(self._stacks) >= MAX_STACKS:
                return _UNRECORDED
            known = self._stacks[tuple(key)] = self._write(frames, label, interrupted)
        return known

    def _write(self, frames: list[FrameType], label: list[labels.Label], interrupted: bool) -> Stack:
        self._codes.update((id(frame.f_code), frame.f_code) for frame in frames)
        if interrupted and frames and _is_entering(frames[0]):
            frames = frames[1:]  # it has not run yet: the time went by before the call
        ids, collating = [], False
        for frame in reversed(frames):
            collating |= id(frame.f_code) in _collators
            if code_origin(frame.f_code) != "own":
                ids.append(self._frame(frame, collating))
        ids += [self._place(mask_label(name), "", file, line, "label", collating) for name, file, line in label]
        frames = [frame for frame in frames if code_origin(frame.f_code) != "own"]
        stage = label[0] if label else next((id(frame.f_code) for frame in frames if _may_be_stage(frame)), ids[-1:])
        stack = Stack(next(self._ids), not frames or _dispatches(frames[0]), hash(str(stage)))
        self._writer.event("stack", id=stack.id, frames=ids)
        return stack

    def _frame(self, frame: FrameType, collating: bool) -> int:
        code = frame.f_code
        function = locations.qualified_name(code, frame.f_globals)
        line = frame.f_lineno or code.co_firstlineno
        file = source_file(code, frame.f_globals)
        return self._place(function, module_of(frame), file, line, file_origin(code.co_filename), collating)

    def _place(self, function: str, module: str, file: str, line: int, origin: str, collating: bool) -> int:
        key = (function, file, line, origin, collating)
        if key not in self._frames:
            at = {"function": function, "module": module, "file": file, "line": line, "origin": origin}
            number = next(self._ids)
            self._writer.event("frame", id=number, at={**at, "short_file": short_path(file), "collating": collating})
            self._frames[key] = number
        return self._frames[key]


def visible(frame: FrameType) -> FrameType:
    """The frame, or its caller if it is one of ours between two of the pipeline's: stacks leave those out."""
    while frame.f_back and id(frame.f_code) not in _roots and code_origin(frame.f_code) == "own":
        frame = frame.f_back
    return frame


def module_of(frame: FrameType) -> str:
    """The name of the module whose code the frame runs."""
    return str(frame.f_globals.get("__name__", ""))


def _is_entering(frame: FrameType) -> bool:
    return frame.f_lasti < 0 or frame.f_code.co_code[frame.f_lasti] == _RESUME


def _may_be_stage(frame: FrameType) -> bool:
    return code_origin(frame.f_code) == "user" or frame.f_code.co_name in _CALLABLES


def _dispatches(frame: FrameType) -> bool:
    return _may_be_stage(frame) or module_of(frame) in ("torch.utils.data._utils.fetch", "torch.utils.data.dataset")
