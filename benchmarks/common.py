"""What the benchmarks share."""

import sys
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

ROOT = Path(__file__).resolve().parent.parent
BIN = Path(sys.executable).parent
UNSTALL = [sys.executable, "-m", "unstall"]


def print_table(columns: list[str], rows: list[list[str]]) -> None:
    """As Markdown, ready for docs/performance.md."""
    table = Table(*columns, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*row)
    Console(width=200, markup=False).print(table)


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
