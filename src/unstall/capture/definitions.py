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


class OnRelease:
    """Makes some calls when the last reference to it goes."""

    def __init__(self, *calls: Callable[[], object]) -> None:
        self.calls = list(calls)

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        for call in () if is_finalizing() else self.calls:
            call()


class OnReturn(OnRelease):
    """Set as a frame's idle `f_trace`, it is released when the frame returns, which needs no tracing."""

    def __call__(self, *event: object) -> None:
        """A debugger may have turned tracing on since."""


def watch(
    code: CodeType, namespace: Namespace, names: list[str], call: Callable[[Namespace], object], *, asked: bool
) -> None:
    """Call `call(namespace)` once the module's `code` has bound one of the names, for each that it binds.

    Unless the user has `asked` for these names, those that the module might not bind after all are left out.
    """
    if set(names).isdisjoint(code.co_names):
        return
    import builtins
    import dis

    # A name must stay unbound if it may mean a builtin, or if the module may test whether it is there.
    unfit, signals, is_due, skippable_until = {*vars(builtins), *_texts(code)}, set(), False, 0
    for instruction in dis.get_instructions(code):
        if instruction.opcode in dis.hasjrel or instruction.opcode in dis.hasjabs:
            skippable_until = max(skippable_until, instruction.argval)
        elif instruction.opname.endswith(("_NAME", "_GLOBAL")) and instruction.opname != "IMPORT_NAME":
            name, binds = instruction.argval, instruction.opname.startswith("STORE_")
            is_wanted = binds and name in names and name not in signals
            is_sure = asked or instruction.offset >= skippable_until
            if (is_wanted or is_due) and binds and is_sure and name not in unfit:
                signals.add(name)
                is_due = False
            elif is_wanted:
                is_due = asked  # the next new name serves as the signal
            unfit.add(name)
    for name in signals:
        if name not in namespace:
            namespace[name] = _placeholder(namespace, name)
        if type(placeholder := namespace[name]) is OnRelease:
            placeholder.calls.append(lambda: call(namespace))


def _texts(code: CodeType) -> set[str]:
    """The strings in the code, if it looks at its own variables by name."""
    found, codes = set(), [code]
    for one in codes:
        codes += [inner for inner in one.co_consts if type(inner) is type(code)]
    for one in codes:
        if not {"globals", "locals", "vars", "dir"}.isdisjoint(one.co_names):
            found |= {text for text in one.co_consts if type(text) is str}
            found -= {inner.co_name for inner in one.co_consts if type(inner) is type(code)}  # the names of definitions
    return found


def _placeholder(namespace: Namespace, name: str) -> OnRelease:
    def move_to_end() -> None:  # where the name would stand without it
        if name in namespace:
            namespace[name] = namespace.pop(name)

    return OnRelease(move_to_end)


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
            frame.f_trace = OnReturn(resume)

    def resume() -> None:
        if sys.getprofile() is None:
            sys.setprofile(on_event)

    resume()
