"""Tables that both the terminal and a notebook draw, so that the two never disagree."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from html import escape

import msgspec

from acc_ray.core.values import plain

MAX_CELL_CHARS = 2000


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]  # none for a list of facts
    rows: Sequence[Sequence[object]]
    whole: bool = False  # never shorten a cell: a person decides on what it shows

    @classmethod
    def of(cls, title: str, facts: Mapping[str, object], whole: bool = False) -> "Table":
        return cls(title, (), [(name, fact) for name, fact in facts.items() if fact not in ("", None)], whole)

    def cells(self) -> list[list[str]]:
        return [[self._cell(value) for value in row] for row in self.rows]

    def _cell(self, value: object) -> str:
        text = "" if value is None else value if isinstance(value, str) else _json(value)
        return inert(text if self.whole or len(text) <= MAX_CELL_CHARS else text[:MAX_CELL_CHARS] + "…")

    def html(self) -> str:
        style = 'style="text-align:left;vertical-align:top;white-space:pre-wrap"'
        head = "".join(f"<th {style}>{escape(column)}</th>" for column in self.columns)
        rows = ("".join(f"<td {style}>{escape(cell)}</td>" for cell in row) for row in self.cells())
        body = "".join(f"<tr>{row}</tr>" for row in (head, *rows) if row)
        # The classes keep a notebook from reading text between dollar signs as mathematics.
        return (
            f'<table class="tex2jax_ignore mathjax_ignore"><caption {style}><b>{escape(self.title)}</b></caption>'
            f"{body}</table>"
        )


class Displayed:
    __slots__ = ()

    def tables(self) -> list[Table]:
        return []

    def _repr_html_(self) -> str:
        return "".join(table.html() for table in self.tables() if table.rows)


_CONTROLS = [*range(0x20), *range(0x7F, 0xA0), *range(0x202A, 0x202F), *range(0x2066, 0x206A)]
_SPELLED_OUT = {code: f"\\u{code:04x}" for code in _CONTROLS if chr(code) not in "\n\t"}


def inert(text: str) -> str:
    """Spell out the characters that would steer a terminal or reorder a line."""
    return text.replace("\r\n", "\n").translate(_SPELLED_OUT)


def _json(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value, enc_hook=plain), indent=0).decode()


def clock(at: float) -> str:
    return datetime.fromtimestamp(at).strftime("%Y-%m-%d %H:%M:%S")
