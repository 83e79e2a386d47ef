"""Route the calls of one of the program's functions through unstall, in a way that the program cannot tell.

The function is changed in place, so it stays the object that modules, registries and pickles refer to, with its own
name, defaults and attributes. Its code is swapped for a few lines that have the same parameters and are of the same
kind: plain, generator, coroutine or asynchronous generator. They reach unstall through one more closure cell, which
is pickled as a direct call of the original.
"""

from __future__ import annotations

import atexit
import ctypes
import functools
import inspect
import sys
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, MethodType, SimpleNamespace, TracebackType
from typing import Any

from unstall.capture import concealing, session
from unstall.capture.graph.beside import Beside
from unstall.capture.inspection import locations
from unstall.capture.inspection.locations import is_capture_code, is_hook_code

_CALL = "({hook}.original if {hook}.is_compiling() else {hook}.call)({arguments})"
# A `__next__` runs for every batch, so there the call goes straight to what times the iterator.
_NEXT_CALL = _CALL.replace("{hook}.call", "{hook}.route_of({hook}.id(local0), {hook}.call)")
# A generator lets go of its arguments once it has passed them on, since the original may do so too.
_BODIES = {
    0: ["return {call}"],
    inspect.CO_GENERATOR: ["return (yield from ({call}, {release})[0])"],
    inspect.CO_COROUTINE: ["return await ({call}, {release})[0]"],
    inspect.CO_ASYNC_GENERATOR: [
        "inner = ({call}, {release})[0]",
        "step = inner.asend(None)",
        "while True:",
        "    try: item = [await step]",
        "    except StopAsyncIteration: return",
        "    try: step = inner.asend((yield item.pop()))",
        "    except GeneratorExit: await inner.aclose(); raise",
        "    except BaseException as error: step = inner.athrow(error)",
    ],
}
KINDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_HAS_DOCSTRING = 0x4000000  # from Python 3.14 on: the first constant is one
_STARRED = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


def _c_function(name: str, *parameters: Any) -> Any:
    """A function of Python's C API. `ctypes.pythonapi.name` is shared with the program, so its types are left alone."""
    return ctypes.PYFUNCTYPE(None, *parameters)((name, ctypes.pythonapi))


def hide_frames() -> None:
    """Take unstall's frames out of the traceback of the exception that is being handled. Follow it with `raise`."""
    _, error, entry = sys.exc_info()
    kept: list[TracebackType] = []
    while entry is not None:
        if not is_capture_code(entry.tb_frame.f_code):
            kept.append(entry)
        entry = entry.tb_next
    for outer in reversed(kept):
        outer.tb_next, entry = entry, outer
    if error is not None:
        BaseException.with_traceback(error, entry)
        if sys.version_info < (3, 11):  # there, `raise` takes the traceback from the thread and not from the exception
            state = (type(error), error, entry)
            for part in state:  # the next call takes these references over
                _c_function("Py_IncRef", ctypes.py_object)(ctypes.py_object(part))
            _c_function("PyErr_SetExcInfo", *[ctypes.py_object] * 3)(*map(ctypes.py_object, state))


class _Hook:
    """What a hooked function's code finds in its last closure cell."""

    def __init__(self, original: FunctionType, through: Callable[..., Any]) -> None:
        self.original, self.through = original, through
        self.call: Callable[..., Any] = MethodType(through, original)
        self.routes: Beside[Callable[[Any], Any]] = Beside()
        self.route_of, self.id = self.routes.get, id
        self.hide_frames: Callable[[], object] = hide_frames
        self.is_compiling: Callable[[], bool] = bool
        """True only as `torch.compile` reads the code, which then sees the original."""

    def __reduce__(self) -> Any:
        direct = {"original": self.original, "call": self.original, "hide_frames": bool, "is_compiling": bool}
        return SimpleNamespace, (), {**direct, "route_of": {}.get, "id": id}


def hook(function: Any, through: Callable[..., Any]) -> Any:
    """Make `function(...)` call `through(original, ...)`, once however often this is asked. Returns that `original`.

    Parameters that can be passed by position are. For a generator function, `through` is called as the first element
    is asked for, and returns an iterator. What is no function written in Python is left alone.
    """
    if type(function) is not FunctionType:
        return function
    for earlier in _hooks_of(function):
        if earlier.through == through:
            return earlier.original
    return _install(function, through) or function


@session.guarded
def _install(function: FunctionType, through: Callable[..., Any]) -> FunctionType:
    code, cells = function.__code__, function.__closure__ or ()
    original = FunctionType(code, function.__globals__, closure=function.__closure__)
    _copy_attributes(function, original)
    routing, made = _routing_code(code, decorates="__wrapped__" in vars(function)), _Hook(original, through)
    concealing.conceal_hook(made, routing)
    # The old code does not mind a cell too many, should another thread call it between these two lines.
    _c_function("PyFunction_SetClosure", ctypes.py_object, ctypes.py_object)(function, (*cells, CellType(made)))
    function.__code__ = routing
    return original


def shorten(method: Any, original: object, iterator: object, advance: Callable[[Any], Any]) -> None:
    """Have a hooked `__next__` skip the `through` of this `original` for one iterator, and call `advance(iterator)`."""
    for made in _hooks_of(method) if type(method) is FunctionType else ():
        if made.original is original:
            made.routes.keep(iterator, advance)


def takes_only_self(code: CodeType) -> bool:
    """Whether the function has one parameter, and no starred ones."""
    return (code.co_argcount, code.co_kwonlyargcount, code.co_flags & _STARRED) == (1, 0, 0)


def _is_next(code: CodeType) -> bool:
    return code.co_name == "__next__" and takes_only_self(code)


def unhooked(function: FunctionType) -> FunctionType:
    """A function like this one, with the code that the program gave it."""
    if not (found := _hooks_of(function)):
        return function
    _copy_attributes(function, found[-1].original)
    return found[-1].original


def with_arguments(method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[Any], Any]:
    """The method as a function of its object alone. A `through` is given the defaults of further parameters too."""
    return (lambda owner: method(owner, *args, **kwargs)) if args or kwargs else method


def without_frames(function: Callable[..., Any], *first: Any) -> Callable[..., Any]:
    """A `functools.partial` for handing to a library: unstall's frames are left out of what it raises."""

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*first, *args, **kwargs)
        except BaseException:
            hide_frames()
            raise

    return call


def _copy_attributes(function: FunctionType, copy: FunctionType) -> None:
    annotations = "__annotations__" if sys.version_info < (3, 14) else "__annotate__"  # which evaluates none
    for name in ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__", annotations):
        setattr(copy, name, getattr(function, name))
    copy.__dict__ = function.__dict__


@atexit.register
def _route_past() -> None:
    """Finalisers may call hooked functions when Python has already emptied unstall's modules."""
    for made in concealing.hooks():
        made.call, made.hide_frames, made.is_compiling = made.original, bool, bool


def _hooks_of(function: FunctionType) -> list[_Hook]:
    """The outermost first."""
    if not is_hook_code(function.__code__) or function.__closure__ is None:
        return []
    last = function.__closure__[-1].cell_contents
    return [last, *_hooks_of(last.original)] if type(last) is _Hook else []


def _routing_code(code: CodeType, *, decorates: bool) -> CodeType:
    """Code that introspection takes for `code`, and that passes its arguments on to a `_Hook`."""
    keywords = code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]
    shape = (code.co_posonlyargcount, code.co_argcount, keywords, code.co_flags & (KINDS | _STARRED))
    template = _template(*shape, len(code.co_varnames), len(code.co_freevars), _is_next(code))
    # A warning that is meant for the function's caller must pass over this frame. And a decorator may look
    # for its own frames on the stack, as those that filter the tracebacks of JAX and Grain do.
    warns = any(type(names) is tuple and "stacklevel" in names for names in code.co_consts)
    routing = template.replace(
        co_name=code.co_name,
        co_filename=concealing.unseen_name(code.co_filename) if warns or decorates else code.co_filename,
        co_firstlineno=code.co_firstlineno,
        co_flags=code.co_flags & ~(inspect.CO_NOFREE | _HAS_DOCSTRING),
        co_varnames=code.co_varnames + tuple(f".{name}" for name in template.co_varnames[len(code.co_varnames) :]),
        co_freevars=(*code.co_freevars, locations.HOOK_CELL),
    )
    return routing.replace(co_qualname=code.co_qualname) if sys.version_info >= (3, 11) else routing


@functools.cache
def _template(
    only_placed: int, placed: int, keywords: tuple[str, ...], flags: int, local: int, free: int, is_next: bool
) -> CodeType:
    """For a function with so many parameters that come only by place, or by place at all, and so many variables."""
    import ast

    names, cells = [f"local{at}" for at in range(local)], [f"cell{at:05}" for at in range(free + 1)]
    rest = iter(names[placed:])
    named = {keyword: next(rest) for keyword in keywords}
    star = [f"*{next(rest)}"] if flags & inspect.CO_VARARGS else []
    stars = [f"**{next(rest)}"] if flags & inspect.CO_VARKEYWORDS else []
    others = list(rest)
    parameters = [*names[:only_placed], *["/"][:only_placed], *names[only_placed:placed]]
    parameters += [*(star or ["*"][: len(named)]), *named.values(), *stars]
    arguments = [*names[:placed], *star, *(f"{keyword}={name}" for keyword, name in named.items()), *stars]
    call = (_NEXT_CALL if is_next else _CALL).format(hook=cells[-1], arguments=", ".join(arguments))
    release = "".join(f"({name} := None), " for name in names if name not in others)
    prefix = "async " if flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR) else ""
    lines = [
        f"def enclosing({', '.join(cells)}):",
        f"  {prefix}def routing({', '.join(parameters)}):",
        # Never run, but it declares the variables that the original has.
        f"    if False: {''.join(f'{name} = ' for name in others)}{', '.join(cells)}",
        "    try:",
        *(f"      {line.format(call=call, release=release)}" for line in _BODIES[flags & KINDS]),
        f"    except: {cells[-1]}.hide_frames(); raise",
    ]
    tree = ast.parse("\n".join(lines))
    for node in ast.walk(tree):  # a debugger or a coverage tool is shown the function's first line, and no other
        vars(node).update(lineno=1, end_lineno=1, col_offset=0, end_col_offset=0)
    found = compile(tree, "", "exec")
    for _ in ("enclosing", "routing"):
        found = next(inner for inner in found.co_consts if type(inner) is CodeType)
    return found
