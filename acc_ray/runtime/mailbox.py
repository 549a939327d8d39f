"""What an agent owes its clients. One call carries many submissions in and whatever notices are ready out."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from acc_ray.runtime import intake
from acc_ray.runtime.intake import Notice, Submission

LONGEST_CALL = 2.0
ABANDONED_AFTER = 60.0


@dataclass
class Mailbox:
    owed: int = 0
    visited: float = field(default_factory=time.monotonic)
    ready: list[Notice] = field(default_factory=list)
    calls: deque[asyncio.Future[None]] = field(default_factory=deque)

    def post(self, notice: Notice) -> None:
        self.owed -= 1
        self.ready.append(notice)
        if len(self.ready) == 1 or not self.owed:
            self._answer(1 if self.owed else len(self.calls))

    async def collect(self) -> list[Notice]:
        self.visited = time.monotonic()
        if self.owed and not self.ready:
            self.calls.append(call := asyncio.get_running_loop().create_future())
            await asyncio.wait([call], timeout=LONGEST_CALL)
            if not call.done():
                self.calls.remove(call)
        ready, self.ready = self.ready, []
        return ready

    @property
    def idle(self) -> bool:
        return not (self.owed or self.ready or self.calls)

    @property
    def abandoned(self) -> bool:
        return time.monotonic() - self.visited > ABANDONED_AFTER

    def _answer(self, count: int) -> None:
        for _ in range(min(count, len(self.calls))):
            self.calls.popleft().set_result(None)


class Mailboxes:
    def __init__(self) -> None:
        self._of: dict[str, Mailbox] = {}

    async def exchange(
        self,
        client: str,
        submissions: bytes,
        me: str,
        serve: Callable[[Mailbox, int, Submission], None],
        load: Callable[[], int],
    ) -> bytes:
        new = intake.decode_submissions(submissions)
        if not new and client not in self._of:  # it stayed away too long, and must read the journal
            return intake.encode(("", 0, []))
        mailbox = self._of.setdefault(client, Mailbox())
        for ticket, submission in new.items():
            mailbox.owed += 1
            serve(mailbox, ticket, submission)
        notices = await mailbox.collect()
        if mailbox.idle and self._of.get(client) is mailbox:
            del self._of[client]
        return intake.encode((me, load(), notices))

    def sweep(self) -> None:
        self._of = {client: mailbox for client, mailbox in self._of.items() if not mailbox.abandoned}
