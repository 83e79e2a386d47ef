"""Hooks change what a function does, and nothing that the program can see of it."""

import asyncio
import importlib
import inspect
import pickle
import sys

import cloudpickle
import pytest

from unstall.capture.hooks import events
from unstall.capture.hooks.imports import after_import
from unstall.capture.hooks.in_place import hook_function, unhooked_function
from unstall.capture.inspection import locations


def doubling(original, /, *args, **kwargs):
    return 2 * original(*args, **kwargs)


def passing_on(original, /, *args, **kwargs):
    return original(*args, **kwargs)


def test_a_hooked_function_keeps_its_signature_and_gets_all_its_arguments():
    offset = [100]

    def collect(first, /, second=2, *more, third, fourth=4, **others):
        """List the arguments."""
        return [first, second, more, third, fourth, others, offset]

    signature = inspect.signature(collect)
    original = hook_function(collect, doubling)
    assert hook_function(collect, doubling) is original
    assert collect(1, third=3) == 2 * [1, 2, (), 3, 4, {}, offset]
    assert collect(1, 5, 6, third=3, first=7) == 2 * [1, 5, (6,), 3, 4, {"first": 7}, offset]
    assert (inspect.signature(collect), collect.__doc__) == (signature, "List the arguments.")
    assert locations.code_origin(collect.__code__) == "own" and hook_function(len, doubling) is len


def test_hooks_stack_and_neither_the_original_nor_a_pickle_has_any():
    def one(*, value=1):
        return value

    hook_function(one, doubling)
    hook_function(one, lambda original, **kwargs: original(**kwargs) + 1)
    assert (one(), unhooked_function(one)(), pickle.loads(cloudpickle.dumps(one))()) == (3, 1, 1)


def test_generators_and_coroutines_keep_their_kind_and_their_protocol():
    def generator():
        try:
            yield (yield "first")
        except KeyError:
            return "caught"

    async def coroutine():
        return 1

    async def async_generator():
        yield (yield await coroutine())

    async def talk():
        stream = async_generator()
        return [await anext(stream), await stream.asend("echo"), await anext(stream, "end")]

    for function in (generator, coroutine, async_generator):
        hook_function(function, passing_on)
    assert inspect.isgeneratorfunction(generator) and inspect.iscoroutinefunction(coroutine)
    assert inspect.isasyncgenfunction(async_generator) and asyncio.run(talk()) == [1, "echo", "end"]
    running = generator()
    assert (next(running), running.send("echo")) == ("first", "echo")
    with pytest.raises(StopIteration, match="caught"):
        running.throw(KeyError)


def test_a_callback_runs_once_after_an_import_or_at_once_if_that_is_done(tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("VALUE = 3")
    monkeypatch.syspath_prepend(tmp_path)
    modules = []
    for _ in range(2):
        after_import("imported_late", modules.append)
    assert modules == []
    importlib.import_module("imported_late")
    after_import("imported_late", modules.append)
    assert modules == [sys.modules.pop("imported_late")] * 2


@pytest.mark.parametrize(
    ("source", "asked", "seen"),
    [
        ("first = 1\nwanted = 2\nlast = 3", False, [2]),
        ("if len(''):\n  wanted = 2\nlast = 3", False, []),
        ("if len('a'):\n  wanted = 2", True, [2]),
        ("first = len('') and wanted\nwanted = 4\nlast = 3", True, [4]),
        ("first = 'wanted' in globals()\nwanted = first\nlast = 3", True, [False]),
    ],
    ids=["plain", "may be skipped", "asked for", "looked up", "looked up by text"],
)
def test_a_definition_is_noticed_and_leaves_the_namespace_as_it_would_be(source, asked, seen):
    code, values, plain, watched = compile(source, "module.py", "exec"), [], {}, {"__builtins__": __builtins__}
    events.on_definition(code, watched, ["wanted"], lambda namespace: values.append(namespace["wanted"]), asked=asked)
    exec(code, plain), exec(code, watched)
    assert (values, list(watched.items())[1:]) == (seen, list(plain.items())[1:])


@pytest.mark.parametrize(
    ("file", "origin"),
    [
        ("/home/me/train.py", "user"),
        ("/venv/lib/site-packages/torch/nn.py", "library"),
        ("/usr/lib/python3/dist-packages/yaml.py", "library"),
        ("h5py/_objects.pyx", "library"),
        (inspect.__file__, "stdlib"),
        ("<frozen importlib._bootstrap>", "stdlib"),
        (locations.__file__, "own"),
    ],
)
def test_whose_file_it_is(file, origin):
    assert locations.file_origin(file) == origin


def test_a_path_is_shortened_by_the_longest_import_root(monkeypatch):
    monkeypatch.setattr(sys, "path", ["/app", "/app/lib"])
    assert [locations.short_path(file) for file in ("/app/lib/a/b.py", "/application/c.py")] == ["a/b.py", "c.py"]
