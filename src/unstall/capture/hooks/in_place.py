"""Route the calls of one of the program's functions through unstall, in a way that the program cannot tell.

The function is changed in place, so it stays the object that modules, registries and pickles refer to, with its own
name, defaults and attributes. Its code is swapped for a few lines of routing code that have the same parameters and are
of the same kind: plain, generator, coroutine or asynchronous generator. They reach unstall through one more closure
cell, which is pickled as a direct call of the original.
"""

from __future__ import annotations

import atexit
import ctypes
import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

from unstall.capture import session
from unstall.capture.hooks import hiding
from unstall.capture.inspection import locations
from unstall.capture.weak_id_map import WeakIdMap

SUSPENDING_FLAGS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_STARRED_FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_HAS_DOCSTRING_FLAG = 0x4000000  # from Python 3.14 on, it says that the first constant is a docstring

_CALL = "({hook}.original if {hook}.is_compiling() else {hook}.call)({arguments})"
# A `__next__` runs for every batch, so there the call goes straight to what times the iterator.
_NEXT_CALL = _CALL.replace("{hook}.call", "{hook}.find_shortcut({hook}.id(local0), {hook}.call)")
# A generator lets go of its arguments once it has passed them on, since the original may do so too.
_BODY_BY_KIND = {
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


class _Hook:
    """What a hooked function's routing code finds in its last closure cell."""

    def __init__(self, original: FunctionType, wrapper: Callable[..., Any], routing_code: CodeType) -> None:
        self.original, self.wrapper, self.routing_code = original, wrapper, routing_code
        self.call: Callable[..., Any] = MethodType(wrapper, original)
        self.shortcuts: WeakIdMap[Callable[[Any], Any]] = WeakIdMap()
        # The routing code runs with the program's globals, so even `id` has to come from here.
        self.find_shortcut, self.id = self.shortcuts.get, id
        self.hide_frames: Callable[[], object] = hiding.hide_frames
        self.hide_from_compiler()

    def hide_from_compiler(self) -> None:
        """Have `torch.compile` go from the routing code straight to the original."""
        self.is_compiling = hiding.compiling_test()
        hiding.skip_in_compiler([self.routing_code])

    def __reduce__(self) -> Any:
        direct = {"original": self.original, "call": self.original, "hide_frames": bool, "is_compiling": bool}
        return SimpleNamespace, (), {**direct, "find_shortcut": {}.get, "id": id}


_installed: weakref.WeakSet[_Hook] = weakref.WeakSet()


def hook_function(function: Any, wrapper: Callable[..., Any]) -> Any:
    """Make `function(...)` call `wrapper(original, ...)`, once however often this is asked, and return `original`.

    The wrapper gets by position every parameter that allows it, defaults included. For a generator function, it is
    called when the first element is asked for, and returns an iterator. Anything but a Python function is left alone.
    """
    if type(function) is not FunctionType:
        return function
    for hook in _installed_hooks(function):
        if hook.wrapper == wrapper:
            return hook.original
    return _install(function, wrapper) or function


def unhooked_function(function: FunctionType) -> FunctionType:
    """Return a function like this one, with the code that the program gave it."""
    if not (hooks := _installed_hooks(function)):
        return function
    _copy_attributes(function, hooks[-1].original)
    return hooks[-1].original


def add_shortcut(next_method: Any, original: object, iterator: object, advance: Callable[[Any], Any]) -> None:
    """Have a hooked `__next__` call `advance(iterator)` for one iterator, in place of the wrapper of `original`."""
    for hook in _installed_hooks(next_method) if type(next_method) is FunctionType else ():
        if hook.original is original:
            hook.shortcuts.put(iterator, advance)


def hide_from_compiler(dynamo: Any) -> None:
    """Make `torch.compile` pass over unstall's modules and hooks. Call this once `torch._dynamo` is imported."""
    hiding.attach_to_compiler(dynamo)
    for hook in list(_installed):
        hook.hide_from_compiler()


def takes_only_self(code: CodeType) -> bool:
    """Return whether a function has exactly one parameter, which is not a starred one."""
    return (code.co_argcount, code.co_kwonlyargcount, code.co_flags & _STARRED_FLAGS) == (1, 0, 0)


def bind_arguments(method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[Any], Any]:
    """Return the method as a function of its object alone, with the further arguments filled in."""
    return (lambda owner: method(owner, *args, **kwargs)) if args or kwargs else method


@session.guarded
def _install(function: FunctionType, wrapper: Callable[..., Any]) -> FunctionType:
    code, cells = function.__code__, function.__closure__ or ()
    original = FunctionType(code, function.__globals__, closure=function.__closure__)
    _copy_attributes(function, original)
    hook = _Hook(original, wrapper, _routing_code(code, is_decorator="__wrapped__" in vars(function)))
    _installed.add(hook)
    # The old code does not mind a cell too many, should another thread call it between these two steps.
    set_closure = hiding.c_api_function("PyFunction_SetClosure", ctypes.py_object, ctypes.py_object)
    set_closure(function, (*cells, CellType(hook)))
    function.__code__ = hook.routing_code
    return original


def _installed_hooks(function: FunctionType) -> list[_Hook]:
    """Return the hooks on a function, outermost first."""
    if not locations.is_hook_code(function.__code__) or function.__closure__ is None:
        return []
    hook = function.__closure__[-1].cell_contents
    return [hook, *_installed_hooks(hook.original)] if type(hook) is _Hook else []


def _copy_attributes(function: FunctionType, copy: FunctionType) -> None:
    annotations = "__annotations__" if sys.version_info < (3, 14) else "__annotate__"  # so that none is evaluated
    for name in ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__", annotations):
        setattr(copy, name, getattr(function, name))
    copy.__dict__ = function.__dict__


@atexit.register
def _bypass_all_hooks() -> None:
    # Finalisers may call hooked functions when Python has already emptied unstall's modules.
    for hook in list(_installed):
        hook.call, hook.hide_frames, hook.is_compiling = hook.original, bool, bool


class _CodeShape(NamedTuple):
    """What the routing code must have in common with the code that it replaces."""

    positional_only_count: int
    positional_count: int
    keyword_only: tuple[str, ...]
    flags: int
    local_count: int
    cell_count: int
    is_next: bool


def _routing_code(code: CodeType, *, is_decorator: bool) -> CodeType:
    """Return code that introspection takes for `code`, and that passes its arguments on to a `_Hook`."""
    template = _compile_template(
        _CodeShape(
            positional_only_count=code.co_posonlyargcount,
            positional_count=code.co_argcount,
            keyword_only=code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount],
            flags=code.co_flags & (SUSPENDING_FLAGS | _STARRED_FLAGS),
            local_count=len(code.co_varnames),
            cell_count=len(code.co_freevars),
            is_next=code.co_name == "__next__" and takes_only_self(code),
        )
    )
    # A warning that is meant for the function's caller must pass over this frame. And a decorator may look
    # for its own frames on the stack, as those do that filter a library's tracebacks.
    warns = any(type(names) is tuple and "stacklevel" in names for names in code.co_consts)
    routing = template.replace(
        co_name=code.co_name,
        co_filename=hiding.uncounted_file_name(code.co_filename) if warns or is_decorator else code.co_filename,
        co_firstlineno=code.co_firstlineno,
        co_flags=code.co_flags & ~(inspect.CO_NOFREE | _HAS_DOCSTRING_FLAG),
        co_varnames=code.co_varnames + tuple(f".{name}" for name in template.co_varnames[len(code.co_varnames) :]),
        co_freevars=(*code.co_freevars, locations.HOOK_CELL),
    )
    return routing.replace(co_qualname=code.co_qualname) if sys.version_info >= (3, 11) else routing


@functools.cache
def _compile_template(shape: _CodeShape) -> CodeType:
    """Return routing code of this shape, whose variables have made-up names."""
    import ast

    tree = ast.parse(_template_source(shape))
    for node in ast.walk(tree):  # a debugger or a coverage tool is shown the function's first line, and no other
        vars(node).update(lineno=1, end_lineno=1, col_offset=0, end_col_offset=0)
    code = compile(tree, "", "exec")
    for _ in ("enclosing", "routing"):
        code = next(constant for constant in code.co_consts if type(constant) is CodeType)
    return code


def _template_source(shape: _CodeShape) -> str:
    names = [f"local{number}" for number in range(shape.local_count)]
    cells = [f"cell{number:05}" for number in range(shape.cell_count + 1)]  # Python sorts them by name
    positional, remaining = names[: shape.positional_count], iter(names[shape.positional_count :])
    keywords = {keyword: next(remaining) for keyword in shape.keyword_only}
    star_args = [f"*{next(remaining)}"] if shape.flags & inspect.CO_VARARGS else []
    star_kwargs = [f"**{next(remaining)}"] if shape.flags & inspect.CO_VARKEYWORDS else []
    other_locals = list(remaining)

    parameters = [*positional, *(star_args or (["*"] if keywords else [])), *keywords.values(), *star_kwargs]
    if shape.positional_only_count:
        parameters.insert(shape.positional_only_count, "/")
    arguments = [*positional, *star_args, *(f"{keyword}={name}" for keyword, name in keywords.items()), *star_kwargs]
    call = (_NEXT_CALL if shape.is_next else _CALL).format(hook=cells[-1], arguments=", ".join(arguments))
    release = "".join(f"({name} := None), " for name in names if name not in other_locals)
    prefix = "async " if shape.flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR) else ""
    lines = [
        f"def enclosing({', '.join(cells)}):",
        f"  {prefix}def routing({', '.join(parameters)}):",
        # This line never runs, but it declares the variables that the original has.
        f"    if False: {''.join(f'{name} = ' for name in other_locals)}{', '.join(cells)}",
        "    try:",
        *(f"      {line.format(call=call, release=release)}" for line in _BODY_BY_KIND[shape.flags & SUSPENDING_FLAGS]),
        f"    except: {cells[-1]}.hide_frames(); raise",
    ]
    return "\n".join(lines)
