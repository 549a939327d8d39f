"""A page's blocks as widgets. Text is never read as markup, and its control characters are spelt out."""

from collections.abc import Iterator

from rich.table import Table as Grid
from rich.text import Text
from textual.containers import HorizontalGroup, VerticalGroup
from textual.events import Paste
from textual.widget import Widget
from textual.widgets import Button, Input, OptionList, Select, Static
from textual.widgets.option_list import Option

from acc_ray.console.blocks import Badge, Bar, Block, Card, Diff, Figures, Form, Graph, Link, Links, Note, Said, tone_of
from acc_ray.core.display import Table, inert
from acc_ray.core.drawing import lines

COLOURS = {"good": "green", "busy": "cyan", "warn": "yellow", "bad": "red", "plain": ""}


class Choices(OptionList):
    """Rows, of which Enter opens one."""

    def __init__(self, rows: list[tuple[Text, Link | None]]) -> None:
        super().__init__(*(Option(text, disabled=link is None) for text, link in rows), compact=True)
        self.links = [link for _, link in rows]


class _Line(Input):
    def on_paste(self, event: Paste) -> None:
        event.text = " ".join(event.text.splitlines())  # Input itself keeps only the first


class Filled(VerticalGroup):
    def __init__(self, form: Form) -> None:
        super().__init__()
        self.form = form

    def compose(self) -> Iterator[Widget]:
        small: list[Widget] = []
        for each in self.form.fields:
            if each.options:
                options = [(Text(f"{each.label}: {inert(value)}"), value) for value in each.options]
                value = each.value if each.value in each.options else each.options[0]
                small.append(Select(options, value=value, allow_blank=False, name=each.name, compact=True))
            else:
                yield _Line(each.value, each.label, name=each.name, compact=True)
        look = "error" if self.form.is_grave else "primary"
        buttons = (Button(label, look, name=label, compact=True) for label in self.form.buttons)  # type: ignore[arg-type]
        yield HorizontalGroup(*small, *buttons)

    def values(self) -> dict[str, str]:
        fields = (each for each in self.query("Input, Select") if isinstance(each, Input | Select))
        return {**self.form.fixed} | {each.name or "": str(each.value) for each in fields}


def text(given: str, style: str = "") -> Text:
    return Text(inert(given).expandtabs(4), style)


def widgets_of(block: Block) -> Iterator[Widget]:
    match block:
        case Table():
            yield from [Static(text(block.title, "bold"))] if block.title else ()
            yield _table(block)
        case Card():
            yield Static(text(block.title, "bold reverse"))
            yield from (widget for each in block.blocks for widget in widgets_of(each))
        case Figures():
            grid, cells = (
                Grid.grid(padding=(0, 2)),
                [(text(value, "bold"), text(name, "dim")) for name, value in block.figures.items()],
            )
            for left, right in zip(cells[:4], [*cells[4:], *[()] * 4], strict=False):
                grid.add_row(*left, *right)
            yield Static(grid)
        case Note():
            yield Static(text(block.text, COLOURS[block.tone]))
        case Links() if block.links:
            yield HorizontalGroup(*(_Leading(link, link == block.current) for link in block.links))
        case Diff():
            looks = {"+": "green", "-": "red"}
            yield Static(Text("\n").join(text(line, looks.get(line[:1], "")) for line in block.text.split("\n")))
        case Graph():
            yield Static(text("\n".join(lines(block.nodes))))
        case Said():
            who = text(
                f"{block.who}{f' ({block.state})' * bool(block.state)}: ", "bold cyan" if block.is_own else "bold"
            )
            yield Static(Text.assemble(who, text(block.text)))
        case Form():
            yield Filled(block)


class _Leading(Button):
    def __init__(self, link: Link, is_current: bool) -> None:
        super().__init__(text(link, "underline" * is_current), compact=True)
        self.link = link


def _table(table: Table) -> Widget:
    rows = [[_cell(*each) for each in zip(*pair, strict=True)] for pair in zip(table.rows, table.cells(), strict=True)]
    if table.columns and all(isinstance(row[0], Link) for row in table.rows):
        return _choices(table, rows)
    grid = Grid(box=None, show_header=bool(table.columns), header_style="dim", pad_edge=False, padding=(0, 1, 0, 0))
    for column in table.columns or ("", ""):
        grid.add_column(column, overflow="fold")
    for row in rows:
        grid.add_row(*row)
    return Static(grid)


def _choices(table: Table, rows: list[list[Text]]) -> Choices:
    """One line for each row, cut at the screen's edge."""
    rows = [[Text(column, "dim") for column in table.columns], *rows]
    for column in zip(*rows, strict=True):
        width = min(max(cell.cell_len for cell in column), 26)
        for cell in column:
            cell.plain = cell.plain.replace("\n", " ")
            cell.truncate(width, overflow="ellipsis", pad=True)
    links = [None, *(row[0] if isinstance(row[0], Link) else None for row in table.rows)]
    return Choices([(Text(" ").join(row), link) for row, link in zip(rows, links, strict=True)])


def _cell(value: object, shown: str) -> Text:
    return text(
        shown,
        COLOURS[value.tone if isinstance(value, Bar) else tone_of(value) if isinstance(value, Badge) else "plain"],
    )
