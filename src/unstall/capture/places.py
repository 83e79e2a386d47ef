"""Tell the user's code from libraries', and name places in it."""

from __future__ import annotations

import functools
import os
import sys
from types import CodeType, FrameType, FunctionType

OWN = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
# An emulation's reading stands where a user's dataset would.
_EMULATED = (os.path.join(OWN, "emulate", "data"), os.path.join(OWN, "emulate", "loaders", "fetching.py"))
_CAPTURE = os.path.join(OWN, "capture") + os.sep
HOOK_CELL = "_routed_by_"
"""The last free variable of the code that `hooks` gives a function."""
_STDLIB = os.path.dirname(os.__file__) + os.sep
_LIBRARY_FOLDERS = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")


@functools.lru_cache(maxsize=4096)
def origin(file: str) -> str:
    """One of "own", "library", "stdlib" and "user"."""
    if file.startswith(OWN):
        return "user" if file.startswith(_EMULATED) else "own"
    if any(folder in file for folder in _LIBRARY_FOLDERS):
        return "library"
    if file.startswith((_STDLIB, "<frozen ")):
        return "stdlib"
    # Compiled extensions make up frames with a relative path, such as "h5py/_objects.pyx".
    return "library" if file.endswith((".pyx", ".pxd")) or file.startswith("<__array_function__") else "user"


def origin_of(code: CodeType) -> str:
    """The same for code. That of a hook is unstall's own, though it has the file of the function that it serves."""
    return "own" if is_hook(code) else origin(code.co_filename)


def is_hook(code: CodeType) -> bool:
    """Whether `hooks` made it."""
    return code.co_freevars[-1:] == (HOOK_CELL,)


def is_between(code: CodeType) -> bool:
    """Whether it is of the part of unstall that runs between the program's own frames."""
    return code.co_filename.startswith(_CAPTURE) or is_hook(code)


def file_of(code: CodeType, namespace: dict[str, object]) -> str:
    """Code that cloudpickle has brought to a worker, as Grain's, has lost its file. Its module's `namespace` has it."""
    file = code.co_filename
    return str(namespace.get("__file__", file)) if file == "<dynamic-code>" else file


def short(file: str) -> str:
    """The path as an import statement would reach it: `train.py`, or `torchvision/datasets/folder.py`."""
    roots = [entry + os.sep for entry in sys.path if isinstance(entry, str) and file.startswith(entry + os.sep)]
    return file[len(max(roots, key=len)) :] if roots else os.path.basename(file)


def qualified_name(code: CodeType, namespace: dict[str, object]) -> str:
    """`Class.method` for a method, where the module's `namespace` stands in for what Python 3.10 does not store."""
    if sys.version_info >= (3, 11):
        return code.co_qualname
    for owner in list(namespace.values()):
        method = vars(owner).get(code.co_name) if issubclass(type(owner), type) else None
        # By its line, since a hooked method no longer has this very code.
        if type(method) is FunctionType and method.__code__.co_firstlineno == code.co_firstlineno:
            return method.__qualname__
    return code.co_name


def user_lines() -> tuple[str, ...]:
    """The lines of the user's code that led to this call, innermost first. A library's stand in if there are none."""
    lines: dict[str, list[str]] = {"user": [], "library": []}
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        file = frame.f_code.co_filename
        kind = origin_of(frame.f_code)
        if kind == "user" or (kind == "library" and not lines["user"]):
            lines[kind].append(f"{short(file)}:{frame.f_lineno}")
        frame = frame.f_back
    return tuple(lines["user"] or lines["library"])


def user_line() -> str | None:
    """The innermost of them, if it is the user's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and origin_of(frame.f_code) != "user":
        frame = frame.f_back
    return None if frame is None else f"{short(frame.f_code.co_filename)}:{frame.f_lineno}"


def receiver() -> FrameType | None:
    """The innermost frame that does more with a batch than to hand it up, as unstall's and tqdm's do."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (package_of(frame) in ("unstall", "tqdm") or is_hook(frame.f_code)):
        frame = frame.f_back
    return frame


def package_of(frame: FrameType) -> str:
    """The top-level package whose code the frame runs."""
    return str(frame.f_globals.get("__name__")).partition(".")[0]
