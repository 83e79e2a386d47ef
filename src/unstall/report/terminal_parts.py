"""The pieces that the screen is made of."""

from __future__ import annotations

import io
from collections.abc import Iterable

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from unstall.common import words


def printed(parts: Iterable[RenderableType], width: int, colour: bool) -> str:
    """The parts below one another."""
    output = io.StringIO()
    console = Console(
        file=output, width=max(width, 20), color_system="standard" if colour else None, force_jupyter=False
    )
    for part in parts:
        console.print(part)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def text(value: str, style: str = "") -> Text:
    """Names come from the user's code and files: they must not become markup or terminal commands."""
    return Text(words.printable(value), style, overflow="fold")


def indented(part: RenderableType, columns: int = 2) -> Padding:
    """The part, moved to the right."""
    return Padding(part, (0, 0, 0, columns), expand=False)


def new_table(*columns: str, left: tuple[int, ...]) -> Table:
    """Without rules; the columns whose numbers are not in `left` are set to the right."""
    table = Table(box=None, pad_edge=False, header_style="dim")
    for at, column in enumerate(columns):
        table.add_column(text(column), justify="left" if at in left else "right", overflow="fold")
    return table
