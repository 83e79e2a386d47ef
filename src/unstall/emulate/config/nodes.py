"""A configuration tree in which every value knows where it was written, so that errors can name the place."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from unstall.common.errors import UsageError

# Limits on a configuration, far above any real one.
MAX_DEPTH = 20
MAX_VALUES = 20_000
MAX_CHARACTERS = 1 << 20
MAX_NUMBER_CHARACTERS = 100
_SHOWN_CHARACTERS = 60

_DIGITS = r"[0-9](?:_?[0-9])*"
_WHOLE = r"(?:0|[1-9](?:_?[0-9])*)"
_INT = re.compile(rf"[+-]?{_WHOLE}")
_FLOAT = re.compile(
    rf"[+-]?(?:(?:{_WHOLE}\.?|{_WHOLE}?\.{_DIGITS})(?:e[+-]?{_DIGITS})?|inf|nan)", re.IGNORECASE | re.ASCII
)
_CONSTANTS = {"true": True, "false": False, "null": None}

Key = tuple[str, ...]


@dataclass
class Node:
    """A scalar, a list of nodes or a dict of nodes."""

    value: Any
    place: str
    """A file and line, or an override's key. It never holds a value, which could be a secret."""
    spelling: str | None = None
    """A number or boolean as it was written, so that a name such as `007` or `no` can stay text."""

    @property
    def is_scalar(self) -> bool:
        """Return whether the value is neither a list nor a map. Null is a scalar."""
        return not isinstance(self.value, dict | list)

    @property
    def text(self) -> str:
        """Return a scalar as it was written."""
        return str(self.value) if self.spelling is None else self.spelling

    def child(self, name: str) -> Node | None:
        """Return a map's entry by its name, or a list's item by its index."""
        children: dict[str, Node] = {}
        if isinstance(self.value, dict):
            children = self.value
        elif isinstance(self.value, list):
            children = {str(index): item for index, item in enumerate(self.value)}
        return children.get(name)

    def descendant(self, key: Key) -> Node | None:
        """Return the node that the parts of `key` lead to from this one."""
        node: Node | None = self
        for name in key:
            node = node.child(name) if node else None
        return node

    def plain(self) -> Any:
        """Return the value as ordinary dicts, lists and scalars."""
        if isinstance(self.value, dict):
            return {name: child.plain() for name, child in self.value.items()}
        return [child.plain() for child in self.value] if isinstance(self.value, list) else self.value

    def describe(self) -> str:
        """Return a few words for the value, to use in an error message."""
        if not self.is_scalar:
            return "a map" if isinstance(self.value, dict) else "a list"
        if self.value is None:
            return "empty"
        return repr(shorten(self.value)) if isinstance(self.value, str) else self.text


def build_node(value: Any, place: str) -> Node:
    """Wrap ordinary dicts, lists and scalars in nodes that all have the same place."""
    if isinstance(value, dict):
        return Node({name: build_node(child, place) for name, child in value.items()}, place)
    if isinstance(value, list):
        return Node([build_node(child, place) for child in value], place)
    return value if isinstance(value, Node) else Node(value, place)


def parse_scalar(text: str, place: str) -> Node:
    """Read unquoted text as Hydra does: as the number, boolean or null that it spells, or else as text."""
    if text.lower() in _CONSTANTS:
        return Node(_CONSTANTS[text.lower()], place, text)
    if len(text) <= MAX_NUMBER_CHARACTERS and _FLOAT.fullmatch(text):
        return Node(int(text) if _INT.fullmatch(text) else float(text), place, text)
    return Node(text, place)


def shorten(text: str) -> str:
    """Cut text to a length that fits in an error message."""
    return text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "..."


def config_error(place: str, message: str) -> UsageError:
    """Return the error for a fault at one place in a configuration."""
    return UsageError(f"{place}: {message}")


class ExpansionLimit:
    """Counts what a configuration grows to, so that a few lines of aliases or interpolations cannot fill memory."""

    def __init__(self, mechanism: str) -> None:
        self._mechanism = mechanism
        self._values = self._characters = 0

    def count_value(self, place: str, characters: int = 0) -> None:
        """Count one more value, and raise UsageError if the configuration is past a limit."""
        self._values += 1
        self._characters += characters
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            raise config_error(
                place,
                f"the workload is too large: with its {self._mechanism} expanded, it has over {MAX_VALUES:,} keys and "
                f"values or {MAX_CHARACTERS:,} characters. Remove those that repeat each other.",
            )
