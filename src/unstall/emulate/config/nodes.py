"""A configuration whose every value knows where it was written."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from unstall.common.errors import UsageError

MAX_DEPTH, MAX_VALUES, MAX_CHARACTERS = 20, 20_000, 1 << 20
MAX_NUMBER_LENGTH = 100
_SHOWN_LENGTH = 60

Key = tuple[str, ...]


@dataclass
class Node:
    """A scalar, a list of nodes or a dict of nodes."""

    value: Any
    place: str
    """A file and line, or an override's key. Never a value, which could be a secret."""
    spelling: str | None = None
    """A number or boolean as it was written, so that a name such as `007` or `no` can stay text."""

    @property
    def is_scalar(self) -> bool:
        """Null included."""
        return not isinstance(self.value, dict | list)

    @property
    def text(self) -> str:
        """A scalar's."""
        return str(self.value) if self.spelling is None else self.spelling

    def child(self, name: str) -> Node | None:
        """A map's entry, or a list's by its number."""
        found: Node | None = None
        if isinstance(self.value, dict):
            found = self.value.get(name)
        elif isinstance(self.value, list) and name.isdecimal() and len(name) < 10 and int(name) < len(self.value):
            found = self.value[int(name)]
        return found

    def at(self, key: Key) -> Node | None:
        """The node that far below."""
        node: Node | None = self
        for name in key:
            node = node.child(name) if node else None
        return node

    def plain(self) -> Any:
        """Without the places."""
        if isinstance(self.value, dict):
            return {name: child.plain() for name, child in self.value.items()}
        return [child.plain() for child in self.value] if isinstance(self.value, list) else self.value

    def shown(self) -> str:
        """For a message."""
        if not self.is_scalar:
            return "a map" if isinstance(self.value, dict) else "a list"
        if self.value is None:
            return "empty"
        return repr(shortened(self.value)) if isinstance(self.value, str) else self.text


def node_of(value: Any, place: str) -> Node:
    """The reverse of `Node.plain`."""
    if isinstance(value, dict):
        return Node({name: node_of(child, place) for name, child in value.items()}, place)
    return Node([node_of(child, place) for child in value] if isinstance(value, list) else value, place)


def shortened(text: str) -> str:
    """Short enough for a message."""
    return text if len(text) <= _SHOWN_LENGTH else text[:_SHOWN_LENGTH] + "..."


def refusal(place: str, message: str) -> UsageError:
    """The error to raise."""
    return UsageError(f"{place}: {message}")


class Budget:
    """Counts what a configuration grows to, so that a few lines cannot expand without end."""

    def __init__(self, expanding: str) -> None:
        self._expanding = expanding
        self._values = self._characters = 0

    def spend(self, place: str, characters: int = 0) -> None:
        """On one value."""
        self._values += 1
        self._characters += characters
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            raise refusal(
                place,
                f"the workload is too large: with its {self._expanding} expanded, it has over {MAX_VALUES:,} keys and "
                f"values or {MAX_CHARACTERS:,} characters. Remove those that repeat each other.",
            )
