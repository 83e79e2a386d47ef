"""Build HTML in which every plain string is escaped."""

from __future__ import annotations

import html
import json
from collections.abc import Iterable

from unstall.common import words


class Html(str):
    """Markup that is safe as it stands, and is not escaped again."""


Content = str | Iterable["Content"] | None


def join(*content: Content) -> Html:
    """Join nested content into one piece of markup. Plain strings are escaped, and None is left out."""
    return Html("".join(map(_to_markup, content)))


def tag(name: str, *content: Content, **attributes: object) -> Html:
    """Build an element. `name` may end with classes, as in `p.note`, and `_` in an attribute's name stands for `-`."""
    name, *classes = name.split(".")
    if classes:
        attributes = {"class": " ".join(classes), **attributes}
    attribute_text = "".join(f' {key.replace("_", "-")}="{_escape(str(value))}"' for key, value in attributes.items())
    return Html(f"<{name}{attribute_text}>{join(*content)}</{name}>")


def hint(text: str) -> Html:
    """Build a paragraph of small print, or nothing if the text is empty."""
    return tag("p.hint", text) if text else Html()


def script_data(value: object) -> Html:
    """Embed dataclasses as JSON for the page's script. With every `<` escaped, no name can end the element."""
    text = json.dumps(value, default=vars, separators=(",", ":"), allow_nan=False)
    return tag("script", Html(text.replace("<", "\\u003c")), type="application/json")


def _to_markup(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Html) else _escape(content)
    return "" if content is None else join(*content)


def _escape(text: str) -> str:
    return html.escape(words.printable(text))
