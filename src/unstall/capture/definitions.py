"""Learn that a module which is still being run has defined a name. A script trains before its import would end.

A placeholder holds the name until the module binds it, and being released then is the signal. That needs no tracing
and no rewriting of the module. This is loaded as Python starts, so it imports little.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType, FrameType
    from typing import Any

    Namespace = dict[str, Any]


class _OnRelease:
    def __init__(self, *calls: Callable[[], object]) -> None:
        self.calls = list(calls)

    def __call__(self, *event: object) -> None:
        """As a frame's `f_trace`, it is called if a debugger traces."""

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        for call in () if is_finalizing() else self.calls:
            call()


def watch(code: CodeType, namespace: Namespace, names: list[str], call: Callable[[Namespace], object]) -> None:
    """Call `call(namespace)` once the module's `code` has bound one of the names, for each that it binds."""
    if set(names).isdisjoint(code.co_names):
        return
    import dis

    # A name that the module reads first must stay unbound: it may mean a builtin, or test whether it is there.
    # The next new name then serves as the signal.
    met, signals, is_due = set(), set(), False
    for instruction in dis.get_instructions(code):
        if instruction.opname.endswith(("_NAME", "_GLOBAL")) and instruction.opname != "IMPORT_NAME":
            name, binds = instruction.argval, instruction.opname.startswith("STORE_")
            is_due |= binds and name in names and name not in signals
            if is_due and binds and name not in met:
                signals.add(name)
                is_due = False
            met.add(name)
    for name in signals:
        if name not in namespace:
            namespace[name] = _placeholder(namespace, name)
        if type(placeholder := namespace[name]) is _OnRelease:
            placeholder.calls.append(lambda: call(namespace))


def _placeholder(namespace: Namespace, name: str) -> _OnRelease:
    def move_to_end() -> None:  # where the name would stand without it
        if name in namespace:
            namespace[name] = namespace.pop(name)

    return _OnRelease(move_to_end)


def on_script(call: Callable[[CodeType, Namespace], object]) -> None:
    """Call `call(code, namespace)` as the main script begins. Call this before it does."""

    def on_event(frame: FrameType, event: str, _: object) -> None:
        if event != "call":
            return
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__":
            sys.setprofile(None)
            call(frame.f_code, frame.f_globals)
        elif frame.f_code.co_name == "_find_and_load":  # an import, as of the package for `python -m`, may take long
            sys.setprofile(None)
            frame.f_trace = _OnRelease(resume)

    def resume() -> None:
        if sys.getprofile() is None:
            sys.setprofile(on_event)

    resume()
