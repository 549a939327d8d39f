"""The fast path to one agent: submissions and results share calls, by its shortcut or else by Ray."""

import asyncio
import itertools
import secrets
import time

from acc_ray.core.errors import AccError
from acc_ray.runtime import intake
from acc_ray.runtime.intake import Notice, Submission
from acc_ray.runtime.shortcut import Exchange, Shortcut

BUSY = 8  # tasks in flight from which it pays to wait a moment for a fuller Ray call, which costs a millisecond
LINGER_FOR_EACH, LONGEST_LINGER = 0.00025, 0.008
CALL_TIMEOUT = 10.0
NEWS_FRESH_FOR = 2.5
REST = 1.0  # after a failed call


class Link:
    def __init__(self, shortcut: Shortcut, by_ray: Exchange) -> None:
        self.shortcut, self._by_ray, self._name = shortcut, by_ray, secrets.token_hex(8)
        self._tickets = itertools.count()
        self._unsent: dict[int, Submission] = {}
        self._waiting: dict[int, asyncio.Future[Notice | None]] = {}
        self._calls: set[asyncio.Task[None]] = set()
        self._scheduled = False
        self._incarnation: str | None = None
        self._resting_until = 0.0
        self._others = (0.0, 0)  # until when it is believed, and the agent's tasks that nobody waits for here

    @property
    def load(self) -> float:
        now, (until, others) = time.monotonic(), self._others
        return float("inf") if now < self._resting_until else len(self._waiting) + (others if now < until else 0)

    def send(self, submission: Submission) -> asyncio.Future[Notice | None]:
        """Resolves to None if the agent was lost, before or after it accepted the task."""
        ticket = next(self._tickets)
        self._unsent[ticket] = submission
        self._waiting[ticket] = notice = asyncio.get_running_loop().create_future()
        self._schedule()
        return notice

    def _schedule(self) -> None:
        if not self._scheduled:
            self._scheduled = True
            count = 0 if self.shortcut.is_open else len(self._waiting)
            linger = min(count * LINGER_FOR_EACH, LONGEST_LINGER) if count >= BUSY else 0
            asyncio.get_running_loop().call_later(linger, self._flush)

    def _flush(self) -> None:
        self._scheduled = False
        if self._unsent or (self._waiting and not self._calls):
            batch, self._unsent = self._unsent, {}
            self._calls.add(asyncio.create_task(self._call(batch)))

    async def _call(self, batch: dict[int, Submission]) -> None:
        try:
            async with asyncio.timeout(CALL_TIMEOUT):
                exchange = self.shortcut.exchange if await self.shortcut.open() else self._by_ray
                reply = await exchange(self._name, intake.encode(batch))
        except (ConnectionError, TimeoutError, AccError):
            self._resting_until = time.monotonic() + REST
            self.shortcut.close()  # or it would lead to a frozen agent after a successor has come
            self.give_up()
            return
        finally:
            self._calls.discard(asyncio.current_task())
        incarnation, load, notices = intake.decode_notices(reply)
        for notice in notices:
            if (waiter := self._waiting.pop(notice.ticket, None)) and not waiter.done():
                waiter.set_result(notice)
        self._others = time.monotonic() + NEWS_FRESH_FOR, max(load - len(self._waiting), 0)
        if not incarnation or self._incarnation not in (None, incarnation):  # it knows nothing of the earlier tickets
            self.give_up()
        self._incarnation = incarnation
        if self._waiting:
            self._schedule()

    def give_up(self) -> None:
        waiting, self._waiting, self._unsent = self._waiting, {}, {}
        self._name = secrets.token_hex(8)  # so that no call that was given up on takes later notices away
        for waiter in waiting.values():
            if not waiter.done():
                waiter.set_result(None)
