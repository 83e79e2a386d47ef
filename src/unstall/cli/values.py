"""Read the values of options: settings, times, sizes and fractions."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import click

from unstall.common.errors import UsageError

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_MAX_LITERAL = 100_000


class _Amount(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    """A number with an optional unit."""

    def __init__(self, name: str, example: str, scales: Mapping[str, float]) -> None:
        self.name, self._example, self._scales = name, example, {"": 1, **scales}

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        parts = re.fullmatch(r"((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,2})?) ?(\D*)", str(value).strip().lower())
        if parts is None or parts[2] not in self._scales:
            self.fail(f"{value} is not a {self.name}. Write it as {self._example}.", param, ctx)
        if "%" in self._scales and not parts[2] and float(parts[1]) >= 1:
            self.fail(f"{value} would be {float(parts[1]):.0%}. Write it with a percent sign.", param, ctx)
        return float(parts[1]) * self._scales[parts[2]]

    def part_of(self, option: str, text: str) -> float:
        """For an amount inside a longer value, which click does not parse."""
        try:
            return self.convert(text, None, None)
        except click.BadParameter as error:
            raise UsageError(f"{option}: {error.message}") from error


_SIZES = {
    f"{p}{u}": base ** (at + 1) for at, p in enumerate("kmgt") for u, base in (("", 1e3), ("b", 1e3), ("ib", 1024))
}
TIME = _Amount("time", "30, 2.5s or 50ms", {"us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600})
SIZE = _Amount("size", "500MB or 4GiB", {"b": 1, **_SIZES})
RATE = _Amount("rate", "500 or 2.5k", {"k": 1e3, "/s": 1})
FRACTION = _Amount("fraction", "0.05 or 5%", {"%": 0.01})


def pairs(option: str, words: Iterable[str]) -> dict[str, str]:
    """Each `KEY=VALUE`."""
    found: dict[str, str] = {}
    for word in words:
        key, equals, value = word.partition("=")
        if not equals or not (key := key.strip()):
            raise UsageError(f"{option} {word} has no name and value. Write it as {option} KEY=VALUE.")
        if key in found:
            raise UsageError(f"{option} has {key} twice. Give it once.")
        found[key] = value
    return found


def arguments(words: Iterable[str]) -> dict[str, Any]:
    """Those of `--set`."""
    return {key: literal(value) for key, value in pairs("--set", words).items()}


def sweep(words: Iterable[str]) -> dict[str, list[Any]]:
    """Those of `--sweep`. Commas inside brackets or quotes belong to a value."""
    found = {}
    for key, text in pairs("--sweep", words).items():
        found[key] = [literal(part) for part in _split(text) if part]
        if not found[key]:
            raise UsageError(f"--sweep {key} has no values. Write it as --sweep {key}=A,B.")
    return found


def _split(text: str) -> Iterator[str]:
    start = depth = 0
    for mark in re.finditer(r""""[^"]*"|'[^']*'|[][(){},]""", text):
        depth += (mark[0] in "[({") - (mark[0] in "])}")
        if mark[0] == "," and depth <= 0:
            yield text[start : mark.start()].strip()
            start = mark.end()
    yield text[start:].strip()


def literal(text: str) -> Any:
    """A number, true, false, none or a Python literal; anything else is text."""
    if text.strip().lower() in _WORDS:
        return _WORDS[text.strip().lower()]
    # Python would also read 2024_01, 1,2 and 3j as numbers, which nobody means.
    if len(text) > _MAX_LITERAL or not re.match(r"""\s*(?:[\[({"']|[-+]?[\d.]+(?:[eE][-+]?\d+)?\s*$)""", text):
        return text
    try:
        return ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text
