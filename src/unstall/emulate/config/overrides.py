"""Parse one command-line override, in the grammar of Hydra 1.3."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from unstall.common.errors import UsageError
from unstall.common.masking.text import mask_title
from unstall.emulate.config.nodes import MAX_DEPTH, MAX_NUMBER_LENGTH, Key, Node, refusal, shortened

MAX_LENGTH = 65_536

_HEAD = re.compile(r"(\+\+|\+|~|--(?=hydra\.)|)([A-Za-z_][\w-]*(?:[./][\w-]+)*)(=|\Z)", re.ASCII)
_DIGITS = r"[0-9](?:_?[0-9])*"
_WHOLE = r"(?:0|[1-9](?:_?[0-9])*)"
_INT = re.compile(rf"[+-]?{_WHOLE}")
_FLOAT = re.compile(
    rf"[+-]?(?:(?:{_WHOLE}\.?|{_WHOLE}?\.{_DIGITS})(?:e[+-]?{_DIGITS})?|inf|nan)", re.IGNORECASE | re.ASCII
)
_WORDS = {"true": True, "false": False, "null": None}
_ESCAPE = re.compile(r"\\([\\()\[\]{}:=, \t])")
_QUOTED = re.compile(r"""(?s)"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""")
_BARE = re.compile(rf"""(?:{_ESCAPE.pattern}|[^,()\[\]{{}}"'$]|\$(?!\{{))+""")
_MAP_KEY = re.compile(r"""([^,:()\[\]{}"']+):""")
_SPACE = re.compile(r"[ \t]*")
_FUNCTION = re.compile(r"\s*(choice|range|interval|glob|sort|shuffle|tag|int|float|str|bool)\s*\(")
_BRACE = re.compile(r"[{}]")
_QUOTING = """To pass it as text, quote it inside the shell's quotes: 'KEY="a, (b)"'."""
ONE_RUN = "Multirun sweeps are not supported: start one run for each value."


@dataclass(frozen=True)
class Override:
    """`value` is None only for a deletion without one."""

    prefix: str
    """Nothing, `+`, `++` or `~`."""
    key: Key
    value: Node | None
    place: str


def parse(argument: str) -> Override:
    """Raises UsageError."""
    if argument in ("-m", "--multirun"):
        raise refusal(argument, ONE_RUN)
    if len(argument) > MAX_LENGTH:
        raise UsageError(f"An override has over {MAX_LENGTH:,} characters. Put its value in a workload file.")
    head = _HEAD.match(argument)
    if not head or not (head[3] or head[1] == "~"):
        shown = shortened(mask_title(argument).partition("=")[0].partition(" ")[0])
        raise UsageError(f"{shown!r} is not an override. Write workload=NAME or ++workload.SECTION.KEY=VALUE.")
    prefix, key = "++" if head[1] == "--" else head[1], tuple(re.split(r"[./]", head[2]))
    place = f"Override {head[1]}{head[2][:200]}"
    if len(key) > MAX_DEPTH:
        raise refusal(place, f"the key is nested more than {MAX_DEPTH} deep. Check its name.")
    text = argument[head.end() :]
    if key == ("workload",) and text.endswith((".yaml", ".yml")) and os.path.exists(text):
        return Override(prefix, key, Node(text, place), place)  # `copy (2).yaml` needs no second pair of quotes
    return Override(prefix, key, value_of(text, place) if head[3] else None, place)


def value_of(text: str, place: str) -> Node:
    """What follows the `=`."""
    if function := _FUNCTION.match(text):
        raise refusal(place, f"Hydra's {function[1]}() is not supported, nor are multirun sweeps. Give one value.")
    return _Parser(text, place).whole() if text.strip(" \t") else Node("", place)


def scalar_of(text: str, place: str) -> Node:
    """Unquoted text as the number, boolean or null that it spells, if any."""
    if text.lower() in _WORDS:
        return Node(_WORDS[text.lower()], place, text)
    if len(text) <= MAX_NUMBER_LENGTH and _FLOAT.fullmatch(text):
        return Node(int(text) if _INT.fullmatch(text) else float(text), place, text)
    return Node(text, place)


def closing_brace(text: str, start: int) -> int | None:
    """Where the `${` at `start` ends."""
    depth = 0
    for brace in _BRACE.finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.start()
    return None


class _Parser:
    def __init__(self, text: str, place: str) -> None:
        self._text, self._place, self._at = text, place, 0

    def whole(self) -> Node:
        node = self._element(0)
        if self._take(","):
            raise refusal(self._place, f"values with commas between them are a sweep. {ONE_RUN} A list is [a,b].")
        if self._at < len(self._text):
            raise self._expected("the end")
        return node

    def _element(self, depth: int) -> Node:
        if depth > MAX_DEPTH:
            raise refusal(self._place, f"the value is nested more than {MAX_DEPTH} deep. No key takes such a value.")
        if self._take("["):
            items: list[Node] = []
            while self._has_more("]", is_first=not items):
                items.append(self._element(depth + 1))
            return Node(items, self._place)
        if self._take("{"):
            return self._map(depth)
        if quoted := self._match(_QUOTED):
            # Backslashes are escapes only where a quote follows them.
            quote = quoted[0][0]
            inner = re.sub(r"(\\+)(.?)", lambda run: _halved(run, quote), quoted[0][1:])
            return Node(inner[:-1], self._place)
        return self._bare()

    def _map(self, depth: int) -> Node:
        entries: dict[str, Node] = {}
        while self._has_more("}", is_first=not entries):
            key = self._match(_MAP_KEY)
            if not key:
                raise self._expected("KEY:VALUE")
            if key[1].strip() in entries:
                raise refusal(self._place, f"the map has {shortened(key[1].strip())!r} twice. Remove one.")
            entries[key[1].strip()] = self._element(depth + 1)
        return Node(entries, self._place)

    def _bare(self) -> Node:
        start, parts = self._at, []
        if self._text.startswith("~/", start):
            raise refusal(self._place, "the shell does not expand ~ here. Write $HOME in its place.")
        while True:
            if run := self._match(_BARE):
                parts.append(run[0])
            elif self._text.startswith("${", self._at) and (end := closing_brace(self._text, self._at)):
                parts.append(self._text[self._at : end + 1])
                self._at = end + 1
            else:
                break
        if not parts:
            raise self._expected("a value")
        written = "".join(parts)
        kept = written.rstrip(" \t")
        if (len(kept) - len(kept.rstrip("\\"))) % 2:
            kept = written[: len(kept) + 1]  # an escaped space at the end stays
        return Node(_ESCAPE.sub(r"\1", kept), self._place) if "\\" in kept else scalar_of(kept, self._place)

    def _has_more(self, closer: str, *, is_first: bool) -> bool:
        if self._take(closer):
            return False
        if not is_first and not self._take(","):
            raise self._expected(f"a comma or {closer}")
        return True

    def _take(self, sign: str) -> bool:
        self._match(_SPACE)
        found = self._text.startswith(sign, self._at)
        self._at += found
        return found

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        found = pattern.match(self._text, self._at)
        self._at = found.end() if found else self._at
        return found

    def _expected(self, what: str) -> UsageError:
        return refusal(self._place, f"expected {what} at character {self._at + 1} of the value. {_QUOTING}")


def _halved(run: re.Match[str], quote: str) -> str:
    return run[1][: len(run[1]) // 2] + quote if run[2] == quote else run[0]
