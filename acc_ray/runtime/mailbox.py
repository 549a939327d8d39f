"""What an agent owes its clients. One Ray call carries many submissions in and whatever notices are ready out."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass, field

from acc_ray.runtime.intake import Notice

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
