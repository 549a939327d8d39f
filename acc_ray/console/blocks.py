"""What a page is made of. All of it is text, which each console keeps inert in its own way."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from acc_ray.core.display import Table, clock
from acc_ray.core.drawing import Node

Tone = Literal["good", "busy", "warn", "bad", "plain"]
_TONES: dict[Tone, str] = {
    "good": "completed idle up ok allow pass covered approved",
    "busy": "running working accepted replied",
    "warn": "waiting ask isolated degraded drifted held pending invited medium",
    "bad": "failed blocked down deny broken fail denied rejected error high",
}
_TONE_OF = {word: tone for tone, words in _TONES.items() for word in words.split()}


def tone_of(word: str) -> Tone:
    return _TONE_OF.get(word.partition(" ")[0].lower(), "plain")


class Badge(str):
    """A state, coloured by its first word."""


class Link(str):
    page: str
    query: Mapping[str, str]

    def __new__(cls, text: str, page: str, **query: str) -> "Link":
        link = super().__new__(cls, text)
        link.page, link.query = page, query
        return link


class Bar(str):
    """A stretch of a waterfall, from 0 to 1."""

    start: float
    end: float
    tone: Tone

    def __new__(cls, start: float, end: float, tone: Tone, width: int = 20) -> "Bar":
        left = min(int(start * width), width - 1)
        bar = super().__new__(cls, ("·" * left + "█" * max(round(end * width) - left, 1)).ljust(width, "·"))
        bar.start, bar.end, bar.tone = start, end, tone
        return bar


@dataclass(frozen=True)
class Figures:
    figures: Mapping[str, str]


@dataclass(frozen=True)
class Note:
    text: str
    tone: Tone = "plain"


@dataclass(frozen=True)
class Links:
    links: Sequence[Link]
    current: str = ""


@dataclass(frozen=True)
class Diff:
    text: str


@dataclass(frozen=True)
class Graph:
    nodes: Sequence[Node]


@dataclass(frozen=True)
class Said:
    who: str
    text: str
    is_own: bool = False
    state: str = ""
    link: Link | None = None


@dataclass(frozen=True)
class Field:
    name: str
    label: str
    value: str = ""
    options: Sequence[str] = ()
    lines: int = 1


@dataclass(frozen=True)
class Form:
    """The button that is pressed is the action's `choice`. An action that names a page only leads there."""

    action: str
    buttons: Sequence[str]
    fields: Sequence[Field] = ()
    fixed: Mapping[str, str] = field(default_factory=dict)
    is_grave: bool = False


@dataclass(frozen=True)
class Card:
    title: str
    blocks: Sequence["Block"]


Block = Table | Figures | Note | Links | Diff | Graph | Said | Form | Card


def listing(title: str, columns: str, rows: Iterable[Sequence[object]], if_none: str = "") -> list[Block]:
    table = Table(title, columns.split(", "), [*rows])
    return [table] if table.rows else [Card(title, [Note(if_none)])] if if_none else []


def task_link(id: str, text: str = "") -> Link:
    return Link(text or id, "task", id=id)


def span(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    return (
        f"{seconds:.1f} s"
        if seconds < 120
        else f"{seconds / 60:.0f} min"
        if seconds < 7200
        else f"{seconds / 3600:.0f} h"
    )


def line(text: str, most: int) -> str:
    return text if len(text := " ".join(text[: 4 * most].split())) <= most else f"{text[: most - 1]}…"


def when(at: float) -> str:
    """Without the date, if that is today's."""
    return clock(at).removeprefix(clock(time.time())[:11])
