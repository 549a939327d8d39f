"""A reply's text on its way to the journal, while the model still writes."""

import asyncio

from acc_ray.core import events as ev
from acc_ray.core.steps import may_show_early, watches_markup
from acc_ray.core.text_calls import before_markup, may_become_calls
from acc_ray.governance.secrets import mask_so_far
from acc_ray.journal.commit import Write
from acc_ray.runtime.ownership import Owned

STREAM_INTERVAL = 0.05
FIRST_AFTER = 0.002  # just long enough that a reply which came whole costs no write
MAX_EAGER_CHARS = 200  # what is still held back by then is likely a call


class Stream:
    """Journals text as it comes, in few events. Whatever a client has seen is then on disk."""

    def __init__(self, owned: Owned) -> None:
        self._owned = owned
        self._text = self._sent = ""
        self._timer: asyncio.TimerHandle | None = None

    def on_text(self, text: str) -> None:
        self._text = text
        if not self._timer:
            pause = STREAM_INTERVAL if self._sent or len(text) > MAX_EAGER_CHARS else FIRST_AFTER
            self._timer = asyncio.get_running_loop().call_later(pause, self._flush)

    def close(self, keep: bool) -> None:
        if self._timer:
            self._timer.cancel()
        if keep and (text := self._showable()):
            self._owned.note(ev.ModelStreamed(0, text))

    def _showable(self) -> str:
        kit = self._owned.desk.kit
        if (
            kit.control.stop
            or not may_show_early(kit.role)
            or (kit.role.has_own_tools and may_become_calls(self._text))
        ):
            return ""
        return mask_so_far(before_markup(self._text) if kit.role.tools or watches_markup(kit.role) else self._text)

    def _flush(self) -> None:
        self._timer = None
        if (text := self._showable()) and text != self._sent:
            offset = len(self._sent) if text.startswith(self._sent) else 0
            event, desk, self._sent = ev.ModelStreamed(offset, text[offset:]), self._owned.desk, text
            write = Write(self._owned.task.id, [event], desk.incarnation, desk.kit.control.version)
            desk.writer.write(write).add_done_callback(self._written)

    def _written(self, write: asyncio.Future[int]) -> None:
        if write.exception():
            self._sent = ""  # the next event starts the text afresh
