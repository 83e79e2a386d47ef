"""Mask the literals and comments of Python source. Names, operators and line numbers stay as they are."""

from __future__ import annotations

import keyword
import re
import tokenize
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from unstall.common.masking import allow_list
from unstall.common.masking.text import mask_text, mask_value

_STRING = re.compile(r"""(?s)([A-Za-z]*("{3}|'{3}|"|'))(.*)\2""")
_LOOKUP_FUNCTIONS = ("get", "getenv", "pop", "setdefault", "add_argument", "option")  # their first argument is a name
_DATA_FIELD = re.compile(r"[a-z_]{1,12}")
_MIN_SECRET_DIGITS = 4  # as in a PIN


@dataclass
class _Scope:
    """A statement, or the inside of a pair of brackets, with the names that announce a secret in it."""

    scope_secret: str = ""
    """This name applies until the scope ends."""
    item_secret: str = ""
    """This name applies until the next comma."""


def mask_source_lines(lines: Sequence[str], first: int, last: int) -> list[str]:
    """Return the masked lines from `first` to `last`, counted from 1.

    Raise SyntaxError or TokenError if the source is not Python up to there.
    """
    excerpt = list(lines[first - 1 : last])
    # Going backwards keeps the columns of the earlier tokens valid.
    for token, secret_name in reversed(list(_find_literals(lines, last))):
        (top, left), (bottom, right) = token.start, token.end
        if bottom < first:
            break
        for number, masked in enumerate(_mask_token(token, secret_name).split("\n"), top):
            if first <= number <= last:
                line = excerpt[number - first]
                before, after = line[:left] if number == top else "", line[right:] if number == bottom else ""
                excerpt[number - first] = before + masked + after
    return excerpt


def _mask_token(token: tokenize.TokenInfo, secret_name: str) -> str:
    if token.type == tokenize.COMMENT:
        return mask_text(token.string)
    if (string := _STRING.fullmatch(token.string)) is None:
        return mask_value(secret_name, token.string)
    opening, quote, content = string.groups()
    is_data_field = secret_name == "key" and _DATA_FIELD.fullmatch(content)  # as in `for key in ("image", "label")`
    if is_data_field or not any(map(str.isalnum, content.replace("\\n", ""))):
        secret_name = ""
    return opening + "\n".join(mask_value(secret_name, line) for line in content.split("\n")) + quote


def _find_literals(lines: Sequence[str], last: int) -> Iterator[tuple[tokenize.TokenInfo, str]]:
    """Yield each string, comment and secret number, with the name that announces it as a secret, or with ""."""
    scopes = [_Scope()]
    second_previous, previous = "", ""
    quoted_secret = ""  # the previous token's content, if that is a string which names a secret
    for token in _tokenize(lines, last):
        scope, text = scopes[-1], token.string
        secret_name = scope.item_secret or scope.scope_secret
        if token.type == tokenize.COMMENT:
            yield token, ""
        if token.type in (tokenize.COMMENT, tokenize.NL):
            continue
        if quoted_secret and text == ",":  # as in `setdefault("HF_TOKEN", ...)` and `["--password", ...]`
            scope.scope_secret = quoted_secret
        elif quoted_secret and text == "]" and len(scopes) > 1:  # as in `environ["HF_TOKEN"] = ...`
            scopes[-2].item_secret = quoted_secret
        elif quoted_secret and text == ":":
            scope.item_secret = quoted_secret
        quoted_secret = ""
        if token.type == tokenize.STRING:
            yield token, "" if _is_lookup(second_previous, previous) else secret_name
            content = text.strip("\"'")
            quoted_secret = content if re.fullmatch(r"[\w.-]+", content) and allow_list.is_secret(content) else ""
        elif token.type == tokenize.NUMBER:
            if secret_name and previous in ("=", ":", "==") and len(text) >= _MIN_SECRET_DIGITS:
                yield token, secret_name
        elif token.type == tokenize.NAME and not keyword.iskeyword(text) and allow_list.is_secret(text):
            scope.item_secret = secret_name or text
        elif text in ("(", "[", "{"):
            scopes.append(_Scope(scope_secret=secret_name))
        elif text in (")", "]", "}") and len(scopes) > 1:
            scopes.pop()
        elif text == "," and len(scopes) > 1:
            scope.item_secret = ""
        elif token.type == tokenize.NEWLINE:
            scopes = [_Scope()]
        second_previous, previous = previous, text


def _is_lookup(target: str, bracket: str) -> bool:
    """Return whether a string after these two tokens is a key to look up, as after `environ[` or `getenv(`."""
    is_subscript = bracket == "[" and (target.isidentifier() or target in (")", "]")) and not keyword.iskeyword(target)
    return is_subscript or (bracket == "(" and target in _LOOKUP_FUNCTIONS)


def _tokenize(lines: Sequence[str], last: int) -> Iterator[tokenize.TokenInfo]:
    """Yield the tokens that begin up to line `last`. An f-string is one token, as it is before Python 3.12."""
    open_strings: list[tuple[int, int]] = []
    for token in tokenize.generate_tokens((line + "\n" for line in lines).__next__):
        kind = tokenize.tok_name[token.type]
        if kind.endswith("STRING_START"):
            open_strings.append(token.start)
        elif kind.endswith("STRING_END"):
            (top, left), (bottom, right) = open_strings.pop(), token.end
            if not open_strings:
                text = "\n".join([*lines[top - 1 : bottom - 1], lines[bottom - 1][:right]])[left:]
                yield tokenize.TokenInfo(tokenize.STRING, text, (top, left), token.end, "")
        elif not open_strings:
            line_number, _ = token.start
            if line_number > last:
                return
            if token.type == tokenize.ERRORTOKEN and token.string in "\"'":
                raise SyntaxError("a string is not closed")
            yield token
