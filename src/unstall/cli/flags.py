"""The options that several commands share, so that each is spelled, explained and parsed in one way."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import click

from unstall.common.errors import UsageError

F = TypeVar("F", bound=Callable[..., Any])

_AMOUNT = re.compile(r"(?P<number>(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,2})?) ?(?P<unit>\D*)")
# Python would also read 2024_01, 1,2 and 3j as numbers, which nobody means.
_LITERAL_START = re.compile(r"""\s*(?:[\[({"']|[-+]?[\d.]+(?:[eE][-+]?\d+)?\s*$)""")
_QUOTE_BRACKET_OR_COMMA = re.compile(r""""[^"]*"|'[^']*'|[][(){},]""")
_KEYWORDS = {"true": True, "false": False, "none": None, "null": None}
_MAX_LITERAL_CHARACTERS = 100_000  # a longer one could exhaust the parser's stack
_SIZE_UNITS = {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1e3), ("b", 1e3), ("ib", 1024))
}


class _Amount(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    """The type of an option whose value is a number with an optional unit."""

    def __init__(self, name: str, example: str, units: Mapping[str, float]) -> None:
        self.name, self._example, self._units = name, example, {"": 1, **units}

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        parts = _AMOUNT.fullmatch(str(value).strip().lower())
        if parts is None or parts["unit"] not in self._units:
            self.fail(f"{value} is not a {self.name}. Write it as {self._example}.", param, ctx)
        number = float(parts["number"])
        if "%" in self._units and not parts["unit"] and number >= 1:
            self.fail(f"{value} would be {number:.0%}. Write it with a percent sign.", param, ctx)
        return number * self._units[parts["unit"]]

    def parse(self, option: str, text: str) -> float:
        """Parse an amount that is only a part of an option's value. Raise UsageError if it is none."""
        try:
            return self.convert(text, None, None)
        except click.BadParameter as error:
            raise UsageError(f"{option}: {error.message}") from error


PATH = click.Path(path_type=Path)
TIME = _Amount("time", "30, 2.5s or 50ms", {"us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600})
SIZE = _Amount("size", "500MB or 4GiB", {"b": 1, **_SIZE_UNITS})
RATE = _Amount("rate", "500 or 2.5k", {"k": 1e3, "/s": 1})
FRACTION = _Amount("fraction", "0.05 or 5%", {"%": 0.01})

io = click.option("--io", is_flag=True, help="Record every file call, those of native code too.")
noise = click.option("--noise", type=FRACTION, help="How far apart runs of the same code may be.")
json = click.option("--json", "format", flag_value="json", help="Print JSON.")


def combine_options(*options: Callable[[F], F]) -> Callable[[F], F]:
    """Return one decorator that adds all these options, in this order."""

    def decorate(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def output_options(command: F) -> F:
    """Add `-o` and `--force`, which arrive as `output` and `force`."""
    path = click.Path(path_type=Path, readable=False)  # a scheduled job starts even with a folder that it cannot read
    return combine_options(
        click.option("-o", "--output", metavar="DIR", type=path, help="Record there. [default: under ./unstall-runs]"),
        click.option("--force", is_flag=True, help="Replace what unstall has recorded in DIR."),
    )(command)


def factory_options(command: F) -> F:
    """Add the options that `bench` and `tune` share."""
    return combine_options(
        click.option("--dataset", metavar="FILE.py:FACTORY", help="Build this first, and pass it to the factory."),
        click.option("--set", "settings", metavar="K=V", multiple=True, help="A keyword argument for the factories."),
        click.option(
            "--timeout", type=TIME, help="Give up on a loader that yields nothing for so long. [default: 30s]"
        ),
        output_options,
    )(command)


def selection_options(command: F) -> F:
    """Add the options by which `compare`, `check` and `history` select metrics and results."""
    return combine_options(
        click.option(
            "--metric",
            metavar="NAME[:higher|lower[:UNIT]]",
            multiple=True,
            help="The figure to go by. [default: steady_samples_per_second]",
        ),
        click.option("--scenario", metavar="NAME", help="Only results of this scenario."),
        click.option("--tag", "tags", metavar="K=V", multiple=True, help="Only results with this tag or setting."),
    )(command)


def html_options(command: F) -> F:
    """Add `--html` and `--force`, which arrive as `html` and `force`."""
    return combine_options(
        click.option("--html", metavar="FILE", help="Also write a page that opens in any browser, offline."),
        click.option("--force", is_flag=True, help="Replace a FILE that unstall did not write."),
    )(command)


def format_options(command: F) -> F:
    """Add `--json` and `--markdown`, which arrive as `format`."""
    markdown = click.option(
        "--markdown", "format", flag_value="markdown", help="Print Markdown, as for a pull request."
    )
    return combine_options(json, markdown)(command)


def parse_pairs(option: str, words: Iterable[str]) -> dict[str, str]:
    """Parse each `KEY=VALUE` that was given to an option. Raise UsageError for a missing or repeated key."""
    pairs: dict[str, str] = {}
    for word in words:
        key, equals, value = word.partition("=")
        if not equals or not (key := key.strip()):
            raise UsageError(f"{option} {word} has no name and value. Write it as {option} KEY=VALUE.")
        if key in pairs:
            raise UsageError(f"{option} has {key} twice. Give it once.")
        pairs[key] = value
    return pairs


def parse_arguments(words: Iterable[str]) -> dict[str, Any]:
    """Parse each `--set KEY=VALUE` into a keyword argument."""
    return {key: _parse_literal(value) for key, value in parse_pairs("--set", words).items()}


def parse_sweep(words: Iterable[str]) -> dict[str, list[Any]]:
    """Parse each `--sweep KEY=A,B` into a list of values. Commas inside brackets or quotes belong to a value."""
    sweep = {}
    for key, text in parse_pairs("--sweep", words).items():
        sweep[key] = [_parse_literal(part) for part in _split_at_outer_commas(text) if part]
        if not sweep[key]:
            raise UsageError(f"--sweep {key} has no values. Write it as --sweep {key}=A,B.")
    return sweep


def _split_at_outer_commas(text: str) -> Iterator[str]:
    start = depth = 0
    for match in _QUOTE_BRACKET_OR_COMMA.finditer(text):
        token = match.group()
        if token in "[({":
            depth += 1
        elif token in "])}":
            depth -= 1
        elif token == "," and depth <= 0:
            yield text[start : match.start()].strip()
            start = match.end()
    yield text[start:].strip()


def _parse_literal(text: str) -> Any:
    """Parse a number, true, false, none or a Python literal. Anything else stays text."""
    if (keyword := text.strip().lower()) in _KEYWORDS:
        return _KEYWORDS[keyword]
    if len(text) > _MAX_LITERAL_CHARACTERS or not _LITERAL_START.match(text):
        return text
    try:
        return ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text
