"""A page as Markdown, for a pull request."""

from __future__ import annotations

import re

from unstall.common import words
from unstall.report.page import Drawing, Grid, Heading, Page

_MARKUP = re.compile(
    r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.|:(?=//)|^[-+=](?=\W)|(?<=\d)[.)](?= )(?<=^\d.)"
)
# GitHub turns these into mentions and links even when they are escaped.
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "@": "@&#8203;", "#": "&#35;&#8203;"})


def render(page: Page) -> str:
    """Names from the user's code and files stay text."""
    parts: list[str] = []
    for block in page:
        if isinstance(block, Heading):
            parts.append(f"**{_text(block.title)}** {_text(block.text)}".rstrip())
        elif isinstance(block, Grid):
            rule = [":--" if at in block.left else "--:" for at in range(len(block.columns))]
            rows = [list(map(_text, block.columns)), rule, *([_text(cell) for cell in row] for row in block.rows)]
            parts.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
        elif isinstance(block, Drawing):
            parts.append("\n".join(f"    {line}" for line in block.lines))
        elif parts and parts[-1].startswith("- "):
            parts[-1] += f"\n- {_text(block)}"
        else:
            parts.append(f"- {_text(block)}")
    return "\n\n".join(parts)


def _text(value: str) -> str:
    printable = words.printable(value.strip())
    return _MARKUP.sub(lambda found: "\\" + found[0], printable.translate(_ENTITIES))
