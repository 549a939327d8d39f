"""The link to one peer: what waits to be sent, whether it is up, and by which way."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Mapping

import msgspec

from acc_ray.bridge.envelope import Identity
from acc_ray.bridge.freshness import Body, Clocks
from acc_ray.bridge.messages import Message, Question
from acc_ray.core.events import Card

Way = Callable[
    [str, bytes, bool], Awaitable[None]
]  # a peer's name, an envelope, whether it matters. Raises ConnectionError.
SILENCE = 5.0  # after which a link is down
QUIET, PING_EVERY = 1.5, 0.4
BATCH_BYTES = 200_000


def now() -> float:
    """It goes on while the machine sleeps, and nobody can set it."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class Contact:
    def __init__(self, me: Identity, card: Card, epoch: int, ways: Mapping[str, Way]) -> None:
        self._me, self.card, self._ways = me, card, ways
        self._clocks = Clocks(epoch)
        self.ticket = b""
        self.way, self.problem = "", ""
        self.their_epoch = 0
        self._since, self._heard_at, self._pinged_at = now(), -SILENCE, 0.0
        self._queue: OrderedDict[tuple[bool, str], Message] = OrderedDict()
        self._to_greet: Body | None = None
        self._owes_word = self._wants_word = False
        self._sending: asyncio.Task[None] | None = None

    @property
    def is_up(self) -> bool:
        return now() - self._heard_at < SILENCE

    @property
    def is_down(self) -> bool:
        """Just after a start it is neither."""
        return not self.is_up and now() - self._since > SILENCE

    def send(self, message: Message) -> None:
        """In place of one on the same task that has yet to go, or a slow link would fill with repeats."""
        self._queue[isinstance(message, Question), message.id] = message
        self._flush()

    def withdraw(self, task_id: str) -> None:
        self._queue.pop((True, task_id), None)

    def keep_in_touch(self) -> None:
        if now() - self._heard_at > QUIET and now() - self._pinged_at > PING_EVERY:
            self._pinged_at, self._wants_word = now(), True
            self._flush()

    def hear(self, body: Body, way: str) -> float | None:
        """How old it is at most, or None if it is not fresh. Raises Unacceptable."""
        age, self.way = self._clocks.age_of(body, now()), way
        if age is None:
            self._to_greet = body
        else:
            self._heard_at, self.their_epoch, self.problem = now(), body.sent.epoch, ""
            self._owes_word |= body.wants_reply
        self._flush()
        return age

    def close(self) -> None:
        if self._sending:
            self._sending.cancel()

    def _flush(self) -> None:
        self._sending = self._sending or asyncio.create_task(self._send_all())

    async def _send_all(self) -> None:
        """One at a time, so that they arrive in order. What comes up meanwhile shares the next."""
        try:
            while self._queue or self._to_greet or self._owes_word or self._wants_word:
                if greeted := self._to_greet:
                    self._to_greet = None
                    await self._transmit(self.way, self._clocks.greeting(now(), greeted), False)
                    continue
                batch, size, wants_word = [], 0, self._wants_word
                while self._queue and size < BATCH_BYTES:
                    batch.append(msgspec.json.encode(self._queue.popitem(last=False)[1]))
                    size += len(batch[-1])
                self._owes_word = self._wants_word = False
                for way in [self.way] if self.is_up or not wants_word else self._ways:
                    await self._transmit(way, self._clocks.body(now(), batch, wants_word), bool(batch))
        finally:
            self._sending = None

    async def _transmit(self, way: str, body: bytes, matters: bool) -> None:
        try:
            if way in self._ways:
                await self._ways[way](self.card.name, self._me.seal(self.card, body, self.ticket), matters)
        except ConnectionError as error:
            self.problem = str(error)
            self._queue.clear()  # all of it is asked for again
