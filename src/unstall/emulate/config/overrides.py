"""Parse one command-line override, in the grammar of Hydra 1.3."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from unstall.common.errors import UsageError
from unstall.common.masking.text import mask_title
from unstall.emulate.config.nodes import MAX_DEPTH, Key, Node, config_error, parse_scalar, shorten

_MAX_CHARACTERS = 65_536  # half of what Linux allows in one argument
_SHOWN_KEY_CHARACTERS = 200

_PREFIX_AND_KEY = re.compile(
    r"(?P<prefix>\+\+|\+|~|--(?=hydra\.)|)(?P<key>[A-Za-z_][\w-]*(?:[./][\w-]+)*)(?P<equals>=|\Z)", re.ASCII
)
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
    """One command-line argument that changes a key. `value` is None only for a deletion that names no value."""

    prefix: str
    """Nothing, `+`, `++` or `~`."""
    key: Key
    value: Node | None
    place: str


def parse_override(argument: str) -> Override:
    """Split an argument such as `++workload.train.epochs=3` into its parts. Raises UsageError."""
    if argument in ("-m", "--multirun"):
        raise config_error(argument, ONE_RUN)
    if len(argument) > _MAX_CHARACTERS:
        raise UsageError(f"An override has over {_MAX_CHARACTERS:,} characters. Put its value in a workload file.")
    head = _PREFIX_AND_KEY.match(argument)
    if not head or not (head["equals"] or head["prefix"] == "~"):
        shown = shorten(mask_title(argument).partition("=")[0].partition(" ")[0])
        raise UsageError(f"{shown!r} is not an override. Write workload=NAME or ++workload.SECTION.KEY=VALUE.")
    prefix, key = "++" if head["prefix"] == "--" else head["prefix"], tuple(re.split(r"[./]", head["key"]))
    place = f"Override {head['prefix']}{head['key'][:_SHOWN_KEY_CHARACTERS]}"
    if len(key) > MAX_DEPTH:
        raise config_error(place, f"the key is nested more than {MAX_DEPTH} deep. Check its name.")
    text = argument[head.end() :]
    if key == ("workload",) and text.endswith((".yaml", ".yml")) and os.path.exists(text):
        return Override(prefix, key, Node(text, place), place)  # `copy (2).yaml` needs no second pair of quotes
    return Override(prefix, key, parse_value(text, place) if head["equals"] else None, place)


def parse_value(text: str, place: str) -> Node:
    """Parse the text that follows an override's `=`. Raises UsageError."""
    if function := _FUNCTION.match(text):
        raise config_error(place, f"Hydra's {function[1]}() is not supported, nor are multirun sweeps. Give one value.")
    return _ValueParser(text, place).parse() if text.strip(" \t") else Node("", place)


def _closing_brace(text: str, start: int) -> int | None:
    """Return the index of the brace that closes the `${` at `start`."""
    depth = 0
    for brace in _BRACE.finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.start()
    return None


class _ValueParser:
    """A recursive-descent parser for a scalar, a list or a map. Interpolations stay as they are written."""

    def __init__(self, text: str, place: str) -> None:
        self._text, self._place, self._position = text, place, 0

    def parse(self) -> Node:
        node = self._element(0)
        if self._consume(","):
            raise config_error(self._place, f"values with commas between them are a sweep. {ONE_RUN} A list is [a,b].")
        if self._position < len(self._text):
            raise self._syntax_error("the end")
        return node

    def _element(self, depth: int) -> Node:
        if depth > MAX_DEPTH:
            raise config_error(
                self._place, f"the value is nested more than {MAX_DEPTH} deep. No key takes such a value."
            )
        if self._consume("["):
            items: list[Node] = []
            while self._has_next_item("]", is_first=not items):
                items.append(self._element(depth + 1))
            return Node(items, self._place)
        if self._consume("{"):
            return self._map(depth)
        if quoted := self._match(_QUOTED):
            # Backslashes are escapes only where a quote follows them.
            quote = quoted[0][0]
            inner = re.sub(r"(\\+)(.?)", lambda run: _unescape_quote(run, quote), quoted[0][1:])
            return Node(inner[:-1], self._place)
        return self._bare()

    def _map(self, depth: int) -> Node:
        entries: dict[str, Node] = {}
        while self._has_next_item("}", is_first=not entries):
            key = self._match(_MAP_KEY)
            if not key:
                raise self._syntax_error("KEY:VALUE")
            if key[1].strip() in entries:
                raise config_error(self._place, f"the map has {shorten(key[1].strip())!r} twice. Remove one.")
            entries[key[1].strip()] = self._element(depth + 1)
        return Node(entries, self._place)

    def _bare(self) -> Node:
        start, parts = self._position, []
        if self._text.startswith("~/", start):
            raise config_error(self._place, "the shell does not expand ~ here. Write $HOME in its place.")
        while True:
            if run := self._match(_BARE):
                parts.append(run[0])
            elif self._text.startswith("${", self._position) and (end := _closing_brace(self._text, self._position)):
                parts.append(self._text[self._position : end + 1])
                self._position = end + 1
            else:
                break
        if not parts:
            raise self._syntax_error("a value")
        written = "".join(parts)
        kept = written.rstrip(" \t")
        if (len(kept) - len(kept.rstrip("\\"))) % 2:
            kept = written[: len(kept) + 1]  # an escape_interpolations space at the end stays
        return Node(_ESCAPE.sub(r"\1", kept), self._place) if "\\" in kept else parse_scalar(kept, self._place)

    def _has_next_item(self, closer: str, *, is_first: bool) -> bool:
        if self._consume(closer):
            return False
        if not is_first and not self._consume(","):
            raise self._syntax_error(f"a comma or {closer}")
        return True

    def _consume(self, sign: str) -> bool:
        self._match(_SPACE)
        if not self._text.startswith(sign, self._position):
            return False
        self._position += len(sign)
        return True

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self._text, self._position):
            self._position = match.end()
        return match

    def _syntax_error(self, what: str) -> UsageError:
        return config_error(self._place, f"expected {what} at character {self._position + 1} of the value. {_QUOTING}")


def _unescape_quote(run: re.Match[str], quote: str) -> str:
    return run[1][: len(run[1]) // 2] + quote if run[2] == quote else run[0]
