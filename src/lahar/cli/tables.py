"""Plain tables on stdout."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from lahar.protocol.graph.text import printable


def layer_span(layers: tuple[int, int] | None) -> str:
    return f"{layers[0]} to {layers[1]}" if layers else "-"


def print_table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*(Column(title, overflow="fold") for title in titles), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console()
    console.width = console.width if console.is_terminal else 200
    console.print(table)
