"""Replace `${workload.a.b}`, `${now:%Y}` and `${oc.env:NAME,default}` with their values.

OmegaConf parses and evaluates each text. Keys are looked up here, because an OmegaConf container would not know a
key's older names or its place, would show credentials in its errors, and has no limit on expansion.
"""

from __future__ import annotations

import os
import re
import warnings
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from unstall.common.masking.allow_list import is_secret
from unstall.emulate.config import keys
from unstall.emulate.config.editing import find_node
from unstall.emulate.config.nodes import ExpansionLimit, Key, Node, build_node, config_error, shorten
from unstall.emulate.config.overrides import parse_value

# OmegaConf's parser is recursive and slow, so these limits are checked before it runs.
_MAX_INTERPOLATIONS_IN_TEXT = 32
_MAX_PARSED_CHARACTERS = 65_536
_MAX_FORMAT_CHARACTERS = 200
_SUPPORTED = "${workload.KEY}, ${now:FORMAT}, ${oc.env:NAME}, ${oc.decode:TEXT} or ${hydra:runtime.cwd}"


def escape_interpolations(text: str) -> str:
    """Return the text that resolves to exactly `text`."""
    return re.sub(r"(?<!\\)(\\*)\$\{", lambda opening: opening[1] * 2 + "\\${", text)


@dataclass
class _Reference:
    """A node on its way through OmegaConf, which calls `str` on whatever stands inside a longer text."""

    node: Node
    place: str

    def __str__(self) -> str:
        # MLPerf's root configuration names its folder after ${workload.model}, and means the model's name.
        node = self.node.child("name") or self.node
        if not node.is_scalar:
            raise config_error(
                self.place, f"{node.describe()} cannot be interpolated into text. Name one of its values."
            )
        return "None" if node.value is None else node.text


class Resolver:
    """Resolves the interpolations of one configuration, whose root has the sections `workload` and `hydra`."""

    def __init__(self, root: Node, now: datetime) -> None:
        self._root, self._now = root, now
        self._limit = ExpansionLimit("interpolations")
        self._keys_in_progress: list[Key] = []
        self._parsed_characters = 0
        self._evaluated: dict[Key, Node] = {}

    def resolve(self, node: Node, key: Key) -> Node:
        """Return a copy of the node at `key` in which every interpolation is replaced. Raises UsageError."""
        try:
            return self._copy(node, key)
        except RecursionError:
            place = (self._root.descendant(self._keys_in_progress[-1]) or node).place
            raise config_error(place, "interpolations lead too many levels deep. Write the value out.") from None

    def _copy(self, node: Node, key: Key) -> Node:
        if key in self._keys_in_progress:
            cycle = [*self._keys_in_progress[self._keys_in_progress.index(key) :], key]
            path = " -> ".join(map(".".join, cycle))
            raise config_error(node.place, f"interpolations form a cycle: {path}. Give one of them a value.")
        if node.value == "???":
            name = ".".join(key)
            raise config_error(node.place, f"{name} is ???, so it needs a value. Add {name}=VALUE.")
        self._keys_in_progress.append(key)
        value, spelling = node.value, node.spelling
        if isinstance(value, dict):
            value = {name: self._copy(child, (*key, name)) for name, child in value.items()}
        elif isinstance(value, list):
            value = [self._copy(child, (*key, str(index))) for index, child in enumerate(value)]
        elif isinstance(value, str) and "${" in value:
            result = self._evaluated.get(key) or self._evaluate(value, key, node.place)
            if result.is_scalar:  # a list or a map is evaluated again, so that each copy of it is counted
                self._evaluated[key] = result
            value, spelling = result.value, result.spelling
        self._limit.count_value(node.place, len(value) if isinstance(value, str) else 0)
        self._keys_in_progress.pop()
        return Node(value, node.place, spelling)

    def _evaluate(self, text: str, key: Key, place: str) -> Node:
        # Most workloads have no interpolation, and need not wait for this import.
        from omegaconf import grammar_parser
        from omegaconf.errors import OmegaConfBaseException
        from omegaconf.grammar_visitor import GrammarVisitor

        self._parsed_characters += len(text)
        if text.count("${") > _MAX_INTERPOLATIONS_IN_TEXT or self._parsed_characters > _MAX_PARSED_CHARACTERS:
            raise config_error(
                place,
                f"there are too many interpolations: a value may have {_MAX_INTERPOLATIONS_IN_TEXT}, and such values "
                f"may have {_MAX_PARSED_CHARACTERS:,} characters in all. Write some out.",
            )

        def wrap(node: Node) -> Any:
            return node.value if isinstance(node.value, str) else _Reference(node, place)

        # Up to 2.3, OmegaConf gives a key's name as text. 2.4 gives a record with that text in `raw`.
        visitor = GrammarVisitor(
            node_interpolation_callback=lambda name, *_: wrap(self._look_up(getattr(name, "raw", name), key, place)),
            resolver_interpolation_callback=lambda name, args, **_: wrap(self._call(name, args, key, place)),
            memo=None,
        )
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # OmegaConf takes the empty default of ${oc.env:NAME,}, but warns
                result = visitor.visit(grammar_parser.parse(text))
        except OmegaConfBaseException:
            # OmegaConf's own message quotes the text, which could be a secret.
            raise config_error(
                place,
                "a ${...} is malformed or not closed. Check its braces, and quote an argument that has signs such as "
                "= or ~. To keep the text as it is, write \\${.",
            ) from None
        return result.node if isinstance(result, _Reference) else build_node(result, place)

    def _look_up(self, name: str, key: Key, place: str) -> Node:
        levels_up = len(name) - len(name.lstrip("."))
        target = (*(key[:-levels_up] if levels_up else ()), *re.findall(r"[^.\[\]]+", name))
        if any(map(is_secret, target)) and not is_secret(key[-1]):
            raise config_error(place, "a credential cannot be interpolated into another key, where it would be shown.")
        if target[:1] == ("workload",):
            node = find_node(self._root.value["workload"], target[1:])
        else:
            node = self._root.descendant(target)
        if node is None or not target:
            near = keys.nearest_key(".".join(target[1:-1]), shorten(target[-1])) if target else None
            advice = f"Did you mean ${{workload.{near}}}?" if near and near != ".".join(target[1:]) else "Set it first."
            raise config_error(place, f"{_quote(name, key)} names a key that the workload does not set. {advice}")
        return self._copy(node, target)

    def _call(self, resolver: str, arguments: tuple[Any, ...], key: Key, place: str) -> Node:
        match resolver, [str(argument) for argument in arguments]:
            case "oc.env", [name, *_] if name.isprintable() and name in os.environ:
                return Node(os.environ[name], place)
            case "oc.env", [_, default]:
                return Node(None if arguments[1] is None else default, place)
            case "oc.env", [name]:
                advice = "Set it, or use ${oc.env:NAME,default}."
                raise config_error(place, f"the environment variable {shorten(name)} is not set. {advice}")
            case "oc.decode", [text]:
                return Node(None, place) if arguments[0] is None else parse_value(text, place)
            case "now", [pattern] if len(pattern) <= _MAX_FORMAT_CHARACTERS and pattern.isprintable():
                return Node(self._now.strftime(pattern), place)
            case "now", _:
                raise config_error(place, "${now:...} takes one short strftime format, such as %Y-%m-%d.")
            case "hydra", ["runtime.cwd"]:
                return Node(os.getcwd(), place)
        call = f"{resolver}:{','.join(map(str, arguments))}"
        raise config_error(place, f"{_quote(call, key)} is not supported. Use {_SUPPORTED}.")


def _quote(interpolation: str, key: Key) -> str:
    """Return an interpolation as an error message shows it: not at all, if it is part of a credential."""
    return "the ${...}" if is_secret(key[-1]) else f"${{{shorten(interpolation)}}}"
