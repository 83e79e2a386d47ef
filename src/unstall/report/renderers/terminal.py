"""Render a document as text for a terminal."""

from __future__ import annotations

import io
from collections.abc import Iterator

import rich.table
from rich.console import Console, JustifyMethod, RenderableType
from rich.padding import Padding
from rich.text import Text

from unstall.common import units, words
from unstall.report.document import (
    Cell,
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

_STYLES = {"good": "bold green", "bad": "bold red", "unsure": "bold yellow", "plain": "bold"}
_INDENT = 2
_COLUMN_GAP = 2
_MIN_WIDTH = 20
# In a narrower terminal, every row of a table that folds would take several lines.
_MIN_WIDTH_TO_FOLD = 72
# More findings than this would push the verdict off the screen.
_MAX_FIXES = 4


def render(document: Document, *, width: int = 100, colour: bool = False) -> str:
    """Return the document as lines of at most `width` columns, with ANSI colours if `colour` is set."""
    output = io.StringIO()
    console = Console(
        file=output, width=max(width, _MIN_WIDTH), color_system="standard" if colour else None, force_jupyter=False
    )
    blocks = list(text_blocks(document.blocks))
    for index, block in enumerate(blocks):
        if index and _needs_blank_line(blocks[index - 1], block, follows_title=index == 1):
            console.print()
        for part in _render_block(block, width):
            console.print(part)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def _needs_blank_line(previous: TextBlock, block: TextBlock, *, follows_title: bool) -> bool:
    if isinstance(previous, Table | Drawing):
        return not isinstance(block, Hint)
    return isinstance(block, Verdict | Heading) or (follows_title and isinstance(block, Table))


def _render_block(block: TextBlock, width: int) -> Iterator[RenderableType]:
    match block:
        case Verdict():
            yield _title(block)
            yield from map(_text, block.remarks)
        case Heading():
            yield _title(block)
        case Note():
            yield Text.assemble(_text(f"{block.label}: ", "yellow"), _text(block.text))
        case Hint():
            yield _indented(_text(block.text, "dim"))
        case Table():
            yield _indented(_table(block, width))
        case Drawing():
            yield from (_indented(_text(line)) for line in block.lines)
        case Fixes():
            for fix in block.fixes[:_MAX_FIXES]:
                yield from _fix(fix)
            if rest := block.fixes[_MAX_FIXES:]:
                yield _indented(_text(f"In --json: {', '.join(fix.code for fix in rest)}.", "dim"))
        case str():
            yield _indented(_text(block))


def _title(block: Verdict | Heading) -> Text:
    has_punctuation = block.title.endswith(":") or block.text.startswith("(")
    return Text.assemble(_text(block.title, _STYLES[block.tone]), " " if has_punctuation else "  ", _text(block.text))


def _fix(fix: Fix) -> Iterator[RenderableType]:
    facts = [fix.place] if fix.place else []
    if fix.speedup:
        scope = " in its loop" if fix.speedup_is_local else ""
        facts.append(f"fixing it gains about {units.ratio(fix.speedup)}{scope}")
    yield _indented(Text.assemble(_text(fix.code, "bold yellow"), "  ", _text(", ".join(facts))))
    yield _indented(_text(fix.message), levels=2)
    yield _indented(_text(f"Fix: {fix.remedy}"), levels=2)


def _table(table: Table, width: int) -> rich.table.Table:
    columns = _columns_that_fit(table, width)
    grid = rich.table.Table(box=None, pad_edge=False, header_style="dim")
    for column in columns:
        justify: JustifyMethod = "left" if column in table.left else "right"
        grid.add_column(_text(table.columns[column]), justify=justify, overflow="fold")
    for row in table.rows:
        grid.add_row(*(_cell(row[column], width) for column in columns))
    return grid


def _columns_that_fit(table: Table, width: int) -> list[int]:
    """Return the indexes of the filled columns, less as many of the extra ones as the width demands."""
    if table.folds:
        return [column for column in table.filled_columns() if width >= _MIN_WIDTH_TO_FOLD or column not in table.extra]
    widths = {}
    for column in table.filled_columns():
        cells = [table.columns[column], *(row[column] for row in table.rows)]
        widths[column] = max(len(str(cell)) for cell in cells) + _COLUMN_GAP
    for column in table.extra:
        if sum(widths.values()) > width:
            widths.pop(column, None)
    return list(widths)


def _cell(cell: str | Cell, width: int) -> Text:
    if isinstance(cell, str):
        return _text(cell)
    text = _text(cell.text, _STYLES[cell.emphasis] if cell.emphasis else "")
    return text + _text(cell.detail, "dim not bold") if width >= _MIN_WIDTH_TO_FOLD else text


def _text(value: str, style: str = "") -> Text:
    """Wrap a string so that a name from the user's code cannot become markup or a terminal command."""
    return Text(words.printable(value), style, overflow="fold")


def _indented(part: RenderableType, levels: int = 1) -> Padding:
    return Padding(part, (0, 0, 0, levels * _INDENT), expand=False)
