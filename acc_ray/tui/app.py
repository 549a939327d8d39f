"""The application: one page at a time, drawn again as it changes."""

import asyncio
from collections.abc import Iterator
from typing import ClassVar

from textual import on
from textual.app import App
from textual.binding import Binding, BindingType
from textual.containers import VerticalGroup, VerticalScroll
from textual.widget import Widget
from textual.widgets import Button, Input, OptionList, Static

from acc_ray.console.blocks import Block, Link, Note
from acc_ray.console.pages import PAGES, act, draw
from acc_ray.console.seat import Seat
from acc_ray.core.errors import AccError
from acc_ray.tui.widgets import Choices, Filled, text, widgets_of

TABS = ("overview", "inbox", "tasks", "chat", "peers", "doctor")
EVERY, EVERY_IN_CHAT = 4, 1  # ticks
TICK = 0.25


class _Drawn(VerticalGroup):
    def __init__(self, block: Block) -> None:
        super().__init__(*widgets_of(block))
        self.key = repr(block)


class Console(App[None]):
    ENABLE_COMMAND_PALETTE, AUTO_FOCUS = False, None
    CSS = """
    #tabs, #help { height: auto; max-height: 3; background: $panel; }
    _Drawn { margin-bottom: 1; }
    Button { margin-right: 1; min-width: 0; }
    Button:focus { text-style: bold reverse; }
    Select { width: 28; margin-right: 1; }
    Choices { max-height: 16; text-wrap: nowrap; text-overflow: ellipsis; }
    VerticalScroll { scrollbar-size-vertical: 1; padding-top: 1; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        *(Binding(f"{number},f{number}", f"open('{name}')") for number, name in enumerate(TABS, 1)),
        Binding("escape", "back"),
        Binding("q,ctrl+c", "quit"),
    ]

    def __init__(self, seat: Seat) -> None:
        super().__init__()
        self._seat, self._trail, self._ticks = seat, [Link("", TABS[0])], 0
        self._drawing = asyncio.Lock()

    def compose(self) -> Iterator[Widget]:
        yield Static(id="tabs")
        yield VerticalScroll()
        yield Static(id="help")

    async def on_mount(self) -> None:
        await self.action_open(TABS[0])
        self.set_interval(TICK, self._tick)

    async def action_open(self, name: str) -> None:
        self._trail = []
        await self._go(Link("", name))

    async def action_back(self) -> None:
        if isinstance(self.focused, Input) or len(self._trail) < 2:
            self.query_one(VerticalScroll).focus()
        else:
            self._trail.pop()
            await self._go(self._trail.pop())

    @on(OptionList.OptionSelected)
    async def _choose(self, event: OptionList.OptionSelected) -> None:
        if isinstance(event.option_list, Choices) and (link := event.option_list.links[event.option_index]):
            await self._go(link)

    @on(Button.Pressed)
    async def _press(self, event: Button.Pressed) -> None:
        if link := getattr(event.button, "link", None):
            await self._go(link)
        elif event.button.is_attached:
            await self._send(event.button.query_ancestor(Filled), event.button.name or "")

    @on(Input.Submitted)
    async def _submit(self, event: Input.Submitted) -> None:
        if not event.input.is_attached:  # Enter came twice, and the first has drawn the page afresh
            return
        filled = event.input.query_ancestor(Filled)
        await self._send(filled, filled.form.buttons[0]) if len(filled.form.buttons) == 1 else self.action_focus_next()

    async def _send(self, filled: Filled, choice: str) -> None:
        if (action := filled.form.action) in PAGES:
            return await self._go(Link("", action, **filled.values()))
        try:
            outcome = await asyncio.to_thread(act, self._seat, action, filled.values() | {"choice": choice})
        except AccError as error:
            return self._tell(str(error), "red")
        await self._go(outcome if isinstance(outcome, Link) else self._trail.pop())
        return self._tell(outcome, "green") if outcome else None

    async def _go(self, link: Link) -> None:
        self._trail.append(link)
        await self._draw(afresh=True)
        self._tell("1-6 or F1-F6 pages   Tab next   Enter choose   Esc back   q quit", "dim")
        first = self.query("Input" if link.page == "chat" else "Choices")
        (first.last() if first else self.query_one(VerticalScroll)).focus()

    async def _tick(self) -> None:
        self._ticks += 1
        if self._trail and self._ticks % (EVERY_IN_CHAT if self._trail[-1].page == "chat" else EVERY) == 0:
            await self._draw()

    async def _draw(self, afresh: bool = False) -> None:
        """A block that is as it was stays, with its focus and what was typed into it."""
        async with self._drawing:
            link, body = self._trail[-1], self.query_one(VerticalScroll)
            try:
                blocks = await asyncio.to_thread(draw, self._seat, link.page, link.query)
            except AccError as error:
                blocks = [Note(str(error), "bad")]
            keys, focused, at_end = [*map(repr, blocks)], self.focused, body.is_vertical_scroll_end
            with self.batch_update():
                await body.remove_children([each for each in body.query(_Drawn) if afresh or each.key not in keys])
                for place, (key, block) in enumerate(zip(keys, blocks, strict=True)):
                    if key not in [each.key for each in body.query(_Drawn)][place : place + 1]:
                        await body.mount(_Drawn(block), before=place if place < len(body.children) else None)
                await body.remove_children(body.children[len(blocks) :])
            if focused and not focused.is_attached:
                self._refocus(focused)
            if link.page == "chat" and link.query and (at_end or afresh):
                body.scroll_end(animate=False)
            self._show_tabs(link.page)

    def _refocus(self, lost: Widget) -> None:
        """Never on a button, where a key that was meant for another would press it."""
        if isinstance(lost, Choices) and lost.highlighted is not None and (lists := self.query(Choices)):
            new, row = lists.last().focus(), lost.links[lost.highlighted]
            new.highlighted = new.links.index(row) if row in new.links else None
        else:
            self.query_one(VerticalScroll).focus()

    def _show_tabs(self, page: str) -> None:
        line, waiting = text(""), len(self._seat.journal.open_decisions())
        for number, name in enumerate(TABS, 1):
            label = f" {number} {PAGES[name].title}{f' ({waiting})' * bool(waiting and name == 'inbox')} "
            line.append(label, "bold reverse" if name in (page, f"{page}s") else "")
        line.append(*(" STOPPED", "bold red") if self._seat.channel.control().stop else ("", ""))
        self.query_one("#tabs", Static).update(line)

    def _tell(self, message: str, style: str) -> None:
        self.query_one("#help", Static).update(text(message, style))
