"""Replace `${workload.a.b}`, `${now:%Y}` and `${oc.env:NAME,default}` with their values."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from datetime import datetime

from unstall.common.masking.allow_list import is_secret
from unstall.emulate.config import editing, keys, overrides
from unstall.emulate.config.nodes import Budget, Key, Node, refusal, shortened

MAX_STEPS = 100
"""Levels of nesting, and interpolations that lead to further ones, together."""

_OPENING = re.compile(r"(?<!\\)(\\*)\$\{")
_CALL = re.compile(r"(?s)([\w.]+)\s*:(.*)")
_MAX_FORMAT_LENGTH = 200
_SUPPORTED = "${workload.KEY}, ${now:FORMAT}, ${oc.env:NAME}, ${oc.decode:TEXT} or ${hydra:runtime.cwd}"


def escaped(text: str) -> str:
    """What resolves to exactly this text."""
    return _OPENING.sub(lambda opening: opening[1] * 2 + "\\${", text)


class Resolver:
    """Of one configuration, whose root has `workload` and `hydra`."""

    def __init__(self, root: Node, now: datetime) -> None:
        self._root, self._now = root, now
        self._budget = Budget("interpolations")
        self._open: list[Key] = []
        self._steps = 0

    def resolved(self, node: Node, key: Key) -> Node:
        """A copy of the node at this key, without interpolations."""
        if key in self._open:
            cycle = " -> ".join(".".join(one) for one in [*self._open[self._open.index(key) :], key])
            raise refusal(node.place, f"interpolations form a cycle: {cycle}. Give one of them a value.")
        self._budget.spend(node.place, len(node.text) if node.is_scalar else 0)
        self._open.append(key)
        if isinstance(node.value, dict):
            node = Node({name: self.resolved(one, (*key, name)) for name, one in node.value.items()}, node.place)
        elif isinstance(node.value, list):
            node = Node([self.resolved(one, (*key, str(at))) for at, one in enumerate(node.value)], node.place)
        elif node.value == "???":
            raise refusal(node.place, f"{'.'.join(key)} is ???, so it needs a value. Add {'.'.join(key)}=VALUE.")
        elif isinstance(node.value, str):
            node = self._text(node.value, key, node.place)
        self._open.pop()
        return Node(node.value, node.place, node.spelling)

    def _text(self, text: str, key: Key, place: str) -> Node:
        if len(self._open) + self._steps > MAX_STEPS:
            raise refusal(place, f"interpolations lead more than {MAX_STEPS} levels deep. Write the value out.")
        self._steps += 1
        parts = [part for part in self._parts(text, key, place) if part != ""]
        self._steps -= 1
        if len(parts) == 1 and isinstance(parts[0], Node):
            return Node(parts[0].value, place, parts[0].spelling)
        return Node("".join(part if isinstance(part, str) else _inside_text(part, place) for part in parts), place)

    def _parts(self, text: str, key: Key, place: str) -> Iterator[str | Node]:
        at = 0
        while opening := _OPENING.search(text, at):
            backslashes = len(opening[1])
            yield text[at : opening.start() + backslashes // 2]
            if backslashes % 2:
                at = opening.end()
                yield "${"
                continue
            end = overrides.closing_brace(text, opening.end() - 1)
            if end is None:
                raise refusal(place, "a ${ is not closed. Add the }, or write \\${ for the text itself.")
            self._budget.spend(place, end - opening.end())
            at, inner = end + 1, text[opening.end() : end].strip()
            call = _CALL.fullmatch(inner)
            yield self._call(call[1], call[2].strip(), key, place) if call else self._reference(inner, key, place)
        yield text[at:]

    def _reference(self, written: str, key: Key, place: str) -> Node:
        name = _inside_text(self._text(written, key, place), place)
        dots = len(name) - len(name.lstrip("."))
        target = (*(key[:-dots] if dots else ()), *re.findall(r"[^.\[\]]+", name))
        if any(map(is_secret, target)) and not is_secret(key[-1]):
            raise refusal(place, "a credential cannot be interpolated into another key, where it would be shown.")
        is_workload = target[:1] == ("workload",)
        found = editing.find(self._root.value["workload"], target[1:]) if is_workload else self._root.at(target)
        if found is None or not target:
            near = keys.nearest(".".join(target[1:-1]), shortened(target[-1])) if target else None
            advice = f"Did you mean ${{workload.{near}}}?" if near and near != ".".join(target[1:]) else "Set it first."
            raise refusal(place, f"{_shown(name, key)} names a key that the workload does not set. {advice}")
        return self.resolved(found, target)

    def _call(self, resolver: str, arguments: str, key: Key, place: str) -> Node:
        if resolver == "oc.env":
            name, comma, default = (part.strip() for part in arguments.partition(","))
            name = _inside_text(self._text(_unquoted(name), key, place), place)
            if name.isprintable() and name in os.environ:
                self._budget.spend(place, len(os.environ[name]))
                return Node(os.environ[name], place)
            if not comma:
                raise refusal(
                    place,
                    f"the environment variable {shortened(name)} is not set. Set it, or use ${{oc.env:NAME,default}}.",
                )
            return Node(None, place) if default.lower() == "null" else self._text(_unquoted(default), key, place)
        argument = _inside_text(self._text(_unquoted(arguments), key, place), place)
        if resolver == "oc.decode":
            return overrides.value_of(argument, place)
        if resolver == "now":
            if len(argument) > _MAX_FORMAT_LENGTH or not argument.isprintable():
                raise refusal(place, "${now:...} takes a short strftime format, such as %Y-%m-%d.")
            moment = self._now.strftime(argument)
            self._budget.spend(place, len(moment))
            return Node(moment, place)
        if (resolver, argument) == ("hydra", "runtime.cwd"):
            return Node(os.getcwd(), place)
        raise refusal(place, f"{_shown(f'{resolver}:{arguments}', key)} is not supported. Use {_SUPPORTED}.")


def _inside_text(node: Node, place: str) -> str:
    # MLPerf's root configuration names its folder after ${workload.model}, which was once the name itself.
    part = node.child("name") or node
    if not part.is_scalar:
        raise refusal(place, f"{node.shown()} cannot be interpolated into text. Name one of its values.")
    return "None" if part.value is None else part.text


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _shown(inner: str, key: Key) -> str:
    return "the ${...}" if is_secret(key[-1]) else f"${{{shortened(inner)}}}"
