"""State that is made of what programs outside have reported, on one topic."""

from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from acc_ray.client.channel import Channel
from acc_ray.core import events as ev
from acc_ray.core.values import JsonObject


class Fold(Protocol):
    def apply(self, at: float, event: ev.Reported | ev.StopChanged) -> None: ...


_F = TypeVar("_F", bound=Fold)


class Reports(Generic[_F]):
    """Every gateway folds the same events, and so they agree. For use on one event loop."""

    def __init__(self, channel: Channel, topic: str, begin: Callable[[], _F]) -> None:
        self._channel, self._topic, self._begin = channel, topic, begin
        self._state, self._cursor, self._erased_at = begin(), 0, 0

    def now(self) -> _F:
        if (erased_at := self._channel.control().seqs.get("memory.forgotten", 0)) != self._erased_at:
            self._state, self._cursor, self._erased_at = self._begin(), 0, erased_at
        for record in self._channel.journal.reports(self._cursor, ("outside.reported", "stop.changed")):
            self._cursor, event = record.seq, record.body
            if isinstance(event, ev.StopChanged) or (isinstance(event, ev.Reported) and event.topic == self._topic):
                self._state.apply(record.at, event)
        return self._state

    async def add(self, principal: str, what: str, data: JsonObject) -> _F:
        """Returns the state once it is on disk."""
        await self._channel.loop.wait(self._channel.report([ev.Reported(principal, self._topic, what, data)]))
        return self.now()
