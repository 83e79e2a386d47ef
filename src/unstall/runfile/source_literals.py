"""Mask the literals and comments of Python source. Names and operators stay, and so does the number of each line."""

from __future__ import annotations

import keyword
import re
import tokenize
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from unstall.runfile import allow_list, masking

_STRING = re.compile(r"""(?s)([A-Za-z]*("{3}|'{3}|"|'))(.*)\2""")
_LOOK_UPS = ("get", "getenv", "pop", "setdefault", "add_argument", "option")  # their first argument is a name
_FIELD = re.compile(r"[a-z_]{1,12}")


@dataclass
class _Scope:
    """A statement, or the inside of a pair of brackets. Each field is the name that announces a secret, if one does."""

    whole: str = ""
    item: str = ""
    """This one holds only until the next comma."""


def masked(lines: Sequence[str], first: int, last: int) -> list[str]:
    """Lines `first` to `last`, counted from 1. Raises SyntaxError or TokenError if the source is no Python that far."""
    shown = list(lines[first - 1 : last])
    for token, secret in reversed(list(_literals(lines, last))):
        (top, left), (bottom, right) = token.start, token.end
        if bottom < first:
            break
        for number, text in enumerate(_masked(token, secret).split("\n"), top):
            if first <= number <= last:
                line = shown[number - first]
                before, after = line[:left] if number == top else "", line[right:] if number == bottom else ""
                shown[number - first] = before + text + after
    return shown


def _masked(token: tokenize.TokenInfo, secret: str) -> str:
    if token.type == tokenize.COMMENT:
        return masking.text(token.string)
    if (string := _STRING.fullmatch(token.string)) is None:
        return masking.value(secret, token.string)
    opening, quote, content = string.groups()
    is_field = secret == "key" and _FIELD.fullmatch(content)  # as in `for key in ("image", "label")`
    is_secret = secret and not is_field and any(map(str.isalnum, content.replace("\\n", "")))
    lines = (masking.value(secret if is_secret else "", line) for line in content.split("\n"))
    return opening + "\n".join(lines) + quote


def _literals(lines: Sequence[str], last: int) -> Iterator[tuple[tokenize.TokenInfo, str]]:
    """Each string, comment and secret number, with the name that announces it as a secret, or an empty one."""
    scopes, before, named = [_Scope()], ["", ""], ""
    for token in _tokens(lines, last):
        scope, text = scopes[-1], token.string
        secret = scope.item or scope.whole
        if token.type == tokenize.COMMENT:
            yield token, ""
        if token.type in (tokenize.COMMENT, tokenize.NL):
            continue
        if named and text == ",":  # as in `setdefault("HF_TOKEN", ...)` and `["--password", ...]`
            scope.whole = named
        elif named and text == "]" and len(scopes) > 1:  # as in `environ["HF_TOKEN"] = ...`
            scopes[-2].item = named
        elif named and text == ":":
            scope.item = named
        named = ""
        if token.type == tokenize.STRING:
            content = text.strip("\"'")
            is_subscript = before[1] == "[" and (before[0].isidentifier() or before[0] in (")", "]"))
            is_name = is_subscript or (before[1] == "(" and before[0] in _LOOK_UPS)
            yield token, "" if is_name and not keyword.iskeyword(before[0]) else secret
            named = content if re.fullmatch(r"[\w.-]+", content) and allow_list.is_secret(content) else ""
        elif token.type == tokenize.NUMBER and secret and before[1] in ("=", ":", "==") and len(text) > 3:
            yield token, secret
        elif token.type == tokenize.NAME and not keyword.iskeyword(text) and allow_list.is_secret(text):
            scope.item = secret or text
        elif text in ("(", "[", "{"):
            scopes.append(_Scope(whole=secret))
        elif text in (")", "]", "}") and len(scopes) > 1:
            scopes.pop()
        elif text == "," and len(scopes) > 1:
            scope.item = ""
        elif token.type == tokenize.NEWLINE:
            scopes = [_Scope()]
        before = [before[1], text]


def _tokens(lines: Sequence[str], last: int) -> Iterator[tokenize.TokenInfo]:
    """Those that begin up to the line `last`. An f-string is one token, as it is before Python 3.12."""
    openings: list[tuple[int, int]] = []
    for token in tokenize.generate_tokens((line + "\n" for line in lines).__next__):
        kind = tokenize.tok_name[token.type]
        if kind.endswith("STRING_START"):
            openings.append(token.start)
        elif kind.endswith("STRING_END") and len(openings) == 1:
            (top, left), (bottom, right) = start, _ = openings.pop(), token.end
            text = "\n".join([*lines[top - 1 : bottom - 1], lines[bottom - 1][:right]])[left:]
            yield tokenize.TokenInfo(tokenize.STRING, text, start, token.end, "")
        elif kind.endswith("STRING_END"):
            openings.pop()
        elif not openings:
            if token.start[0] > last:
                return
            if token.type == tokenize.ERRORTOKEN and token.string in "\"'":
                raise SyntaxError("a string is not closed")
            yield token
