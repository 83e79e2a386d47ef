"""What unstall offers to programs, a line for each name. Run this to print fixtures/offered.txt anew."""

import ast
import dataclasses
import inspect
import typing
from pathlib import Path

import unstall
from unstall import cli
from unstall.api.rendering import Result
from unstall.benchmarking.result import Benchmark


def offered():
    """For a function, a class, a command or a record, its words. Arguments that need no name carry their place."""
    found, records = dict(flags("unstall", cli._unstall)), [Benchmark, *typing.get_args(Result)]
    for name in unstall.__all__:
        value = getattr(unstall, name)
        if dataclasses.is_dataclass(value):
            records.append(value)
        elif inspect.isclass(value):
            methods = {key: one for key, one in vars(value).items() if key == "__init__" or key[0] != "_"}
            found |= {f"{name}.{key}()": arguments(one) for key, one in methods.items()} or {name: []}
        else:
            found[f"{name}()"] = arguments(value)
    for record in records:
        hints = typing.get_type_hints(record)
        found[f"{record.__module__.rpartition('.')[2]}.{record.__name__}"] = [
            f.name for f in dataclasses.fields(record)
        ]
        records += [inner for inner in inside(hints.values()) if inner not in records]
    return found | dict(callbacks())


def callbacks():
    """From their source, since importing them takes their frameworks."""
    for path in Path(unstall.__file__).with_name("integrations").glob("*.py"):
        for owner in ast.parse(path.read_text()).body:
            if isinstance(owner, ast.ClassDef) and owner.name[0] != "_":
                given = next(one.args for one in owner.body if getattr(one, "name", "") == "__init__")
                placed = [f"{at}:{one.arg}" for at, one in enumerate(given.args[1:])]
                yield f"{path.stem}.{owner.name}.__init__()", [*placed, *(one.arg for one in given.kwonlyargs)]


def arguments(function):
    parameters = [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
    return [one.name if one.kind is one.KEYWORD_ONLY else f"{at}:{one.name}" for at, one in enumerate(parameters)]


def flags(name, command):
    yield name, [flag for one in command.params for flag in (*one.opts, *one.secondary_opts) if flag[0] == "-"]
    for word, inner in getattr(command, "commands", {}).items():
        yield from flags(f"{name} {word}", inner)


def inside(hints):
    for hint in hints:
        yield from [hint] if dataclasses.is_dataclass(hint) else inside(typing.get_args(hint))


if __name__ == "__main__":
    for name, words in sorted(offered().items()):
        print(name, "=", *words)
