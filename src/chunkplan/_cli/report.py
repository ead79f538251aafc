"""Tables and notes for the terminal."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from chunkplan._wording import printable

# In a pipe or a log nothing needs to be wrapped.
_UNLIMITED_COLUMNS = 200


def print_table(
    title: str, headings: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1
) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _UNLIMITED_COLUMNS
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for number, heading in enumerate(headings):
        table.add_column(
            heading, justify="left" if number < text_columns else "right", overflow="fold"
        )
    for row in rows:
        table.add_row(*map(printable, row))
    console.print(printable(title))
    console.print(table)


def note(text: str) -> None:
    print(f"note: {printable(text)}", file=sys.stderr)
