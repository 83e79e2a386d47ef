"""What a program can see of its own functions, iterators, exceptions and random state. All of it is printed."""

import contextlib
import copy
import hashlib
import inspect
import os
import pickle
import random
import re
import sys
import traceback
from pathlib import Path

import cloudpickle
import dill


def merge_output():
    """Warnings and tracebacks are then compared too, and in their order."""
    os.dup2(1, 2)


def say(*words):
    print(re.sub(r"0x[0-9a-f]+", "0x", " ".join(map(str, words))))


def digest(value):
    return hashlib.sha256(value if isinstance(value, bytes) else repr(value).encode()).hexdigest()[:12]


def seed_all(seed=0):
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def random_state():
    states = [random.getstate()]
    if numpy := sys.modules.get("numpy"):
        states.append((numpy.random.get_state()[1].tobytes(), numpy.random.get_state()[2]))
    if torch := sys.modules.get("torch"):
        states.append(torch.get_rng_state().tolist())
    say("random state", digest(states))


def function(subject):
    code = subject.__code__
    kinds = (inspect.isfunction, inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    say(
        subject.__module__,
        subject.__qualname__,
        inspect.signature(subject, follow_wrapped=False),
        [is_(subject) for is_ in kinds],
    )
    say(code.co_name, code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], code.co_posonlyargcount)
    say(inspect.getfullargspec(subject), sorted(vars(subject)), digest((subject.__doc__, inspect.getsource(subject))))


def iterator(subject):
    say(
        type(subject).__name__,
        repr(subject),
        inspect.isgenerator(subject),
        iter(subject) is subject,
        digest(dir(subject)),
    )
    say([hasattr(subject, name) for name in ("__len__", "__length_hint__", "send", "close", "__dict__")])
    say(sorted(getattr(subject, "__dict__", ())))
    with failing("a new attribute", trace=False):
        subject.label = "mine"
        say(vars(subject)["label"])
        del subject.label


@contextlib.contextmanager
def failing(what, *, trace=True):
    try:
        yield
    except Exception as error:  # noqa: BLE001 - it is shown
        say(what, "raised", traceback.format_exc() if trace else type(error).__name__)


def use(value):
    """What a function gives, or the first elements of an iterable."""
    value = value() if inspect.isfunction(value) else value
    return [str(element) for _, element in zip(range(3), value, strict=False)]


def copies(name, value, *, same_bytes=True):
    """Try each way to copy it, and leave the pickles that need no script in files."""
    for way in (pickle, dill):
        with failing(f"{way.__name__} of {name}", trace=False):
            say(name, way.__name__, use(way.loads(data := way.dumps(value))), same_bytes and digest(data))
    # Its bytes differ from run to run, since it gives each class a random id.
    with failing(f"cloudpickle of {name}", trace=False):
        Path(f"{name}.pickle").write_bytes(cloudpickle.dumps(value))
    for way in (copy.copy, copy.deepcopy):
        with failing(f"{way.__name__} of {name}", trace=False):
            say(name, way.__name__, use(way(value)))
