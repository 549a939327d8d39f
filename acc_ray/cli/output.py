"""Everything that the commands print passes through here, so that no text can steer the terminal."""

import shutil
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from acc_ray.core.display import Table

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def say(text: str = "", end: str = "\n") -> None:
    from acc_ray.core.display import inert

    print(inert(text), end=end, flush=True)


def note(text: str) -> None:
    from acc_ray.core.display import inert

    print(inert(text), file=sys.stderr, flush=True)


class Redrawn:
    """Text on standard error that replaces itself."""

    def __init__(self) -> None:
        self._height = 0

    def draw(self, text: str) -> None:
        if sys.stderr.isatty():
            width, height = shutil.get_terminal_size()
            text = "\n".join(line[: width - 1] for line in text.split("\n")[: height - 2])
            print(f"\x1b[{self._height}F\x1b[J" if self._height else "", end="", file=sys.stderr)
            self._height = text.count("\n") + 1
        note(text)


def say_json(value: object, indent: int = 2) -> None:
    import msgspec

    from acc_ray.core.values import plain

    say(msgspec.json.format(msgspec.json.encode(value, enc_hook=plain), indent=indent).decode())


def say_rows(title: str, rows: Sequence[object], as_json: bool, if_none: str = "") -> None:
    """Records of one kind, as a table or as JSON."""
    import msgspec

    from acc_ray.core.display import Table

    records = msgspec.to_builtins(rows)
    if as_json:
        say_json(records)
    elif records:
        show([Table(title, [name.replace("_", " ") for name in records[0]], [[*each.values()] for each in records])])
    else:
        say(if_none)


def show(tables: Iterable["Table"]) -> None:
    from rich.console import Console
    from rich.table import Table as Drawn
    from rich.text import Text

    from acc_ray.core.display import inert

    console = Console(width=None if sys.stdout.isatty() else 10_000)
    for number, table in enumerate(table for table in tables if table.rows):
        drawn = Drawn(box=None, show_header=bool(table.columns), padding=(0, 0, 0, 2))
        for heading in table.columns or ("", ""):
            drawn.add_column(heading, overflow="fold")
        for row in table.cells():
            drawn.add_row(*map(Text, row))
        with console.capture() as capture:
            console.print(Text("\n" * bool(number) + inert(table.title), "bold"), drawn)
        print("\n".join(line.rstrip() for line in capture.get().splitlines()))


def read_line(prompt: str) -> str | None:
    try:
        return input(prompt).lstrip("\ufeff").strip()
    except EOFError:
        return None
