"""Build HTML in which every plain string is text."""

from __future__ import annotations

import html
import json
from collections.abc import Iterable
from typing import NamedTuple

from unstall.common import words


class Html(str):
    """Markup that is safe as it stands."""


Content = str | Iterable["Content"] | None


class Section(NamedTuple):
    """A part of the page. Without content it is left out."""

    title: str
    content: Html


def joined(*content: Content) -> Html:
    """One after another."""
    return Html("".join(map(_markup, content)))


def tag(name: str, *content: Content, **attributes: object) -> Html:
    """`name` may go on with classes, as in `p.note`. An attribute's `_` is `-`, and None leaves it out."""
    name, *classes = name.split(".")
    given = {"class": " ".join(filter(None, classes)) or None, **attributes}
    said = "".join(f' {key.replace("_", "-")}="{_text(str(v))}"' for key, v in given.items() if v is not None)
    return Html(f"<{name}{said}>{joined(*content)}</{name}>")


def data(value: object) -> Html:
    """Records for the page's script. Without a `<`, nothing in them can end the element."""
    text = json.dumps(value, default=vars, separators=(",", ":"), allow_nan=False)
    return tag("script", Html(text.replace("<", "\\u003c")), type="application/json")


def _markup(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Html) else _text(content)
    return "" if content is None else joined(*content)


def _text(value: str) -> str:
    return html.escape(words.printable(value))
