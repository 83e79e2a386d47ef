"""Render a document as Markdown, for a pull request or an issue."""

from __future__ import annotations

import re

from unstall.common import units, words
from unstall.report.document import (
    Document,
    Drawing,
    Fix,
    Fixes,
    Heading,
    Hint,
    Note,
    Table,
    TextBlock,
    Verdict,
    text_blocks,
)

_MARKUP = re.compile(
    r"""
      [\\`*\[\]|~$]                      # markup wherever it stands
    | (?<![^\W_])_ | _(?![^\W_])         # an underscore at the edge of a word
    | (?<=www)\. | :(?=//)               # an address that would become a link
    | ^[-+=](?=\W) | (?<=^\d)[.)](?=[ ]) # the start of a list
    """,
    re.VERBOSE,
)
# GitHub turns @ and # into mentions and links even when they are escaped. A zero-width space prevents that.
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "@": "@&#8203;", "#": "&#35;&#8203;"})
_BULLET = "- "


def render(document: Document) -> str:
    """Return the document as Markdown, in which paragraphs that follow one another form a bulleted list."""
    parts: list[str] = []
    for block in text_blocks(document.blocks):
        part = _render_block(block)
        if parts and parts[-1].startswith(_BULLET) and part.startswith(_BULLET):
            parts[-1] += "\n" + part
        else:
            parts.append(part)
    return "\n\n".join(parts)


def _render_block(block: TextBlock) -> str:
    match block:
        case Verdict():
            return "\n\n".join([_title(block.title, block.text), *map(_escape, block.remarks)])
        case Heading():
            return _title(block.title, block.text)
        case Note():
            return _title(f"{block.label}:", block.text)
        case Hint():
            return _BULLET + _escape(block.text)
        case Table():
            return _table(block)
        case Drawing():
            return "\n".join(f"    {words.printable(line)}" for line in block.lines)
        case Fixes():
            return "\n".join(map(_fix, block.fixes))
        case str():
            return _BULLET + _escape(block)


def _title(title: str, text: str) -> str:
    return f"**{_escape(title)}** {_escape(text)}".rstrip()


def _table(table: Table) -> str:
    alignments = [":--" if column in table.left else "--:" for column in range(len(table.columns))]
    header, *rows = ([_escape(str(cell)) for cell in row] for row in (table.columns, *table.rows))
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, alignments, *rows))


def _fix(fix: Fix) -> str:
    place = f"({fix.place}) " if fix.place else ""
    scope = " in its loop" if fix.speedup_is_local else ""
    gain = f" That gains about {units.ratio(fix.speedup)}{scope}." if fix.speedup else ""
    return _BULLET + _title(fix.code, f"{place}{fix.message} Fix: {fix.remedy}{gain}")


def _escape(text: str) -> str:
    """Escape a string so that a name from the user's code stays text."""
    return _MARKUP.sub(r"\\\g<0>", words.printable(text.strip()).translate(_ENTITIES))
