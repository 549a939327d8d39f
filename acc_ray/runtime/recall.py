"""An agent's way to the memory actor."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from acc_ray.core import events as ev
from acc_ray.core.control import Control
from acc_ray.core.errors import AccError, ToolError
from acc_ray.core.memories import MEMORY, Findings, Memory, Query
from acc_ray.journal.commit import Write
from acc_ray.journal.journal import Journal
from acc_ray.journal.writer import Writer
from acc_ray.memory import entries

Call = Callable[..., Awaitable[Any]]  # an actor's name, a method and its arguments. Raises ConnectionError.
BATCH = 32
PATIENCE = 10.0


class Recaller:
    """The questions that come up during one call share the next."""

    def __init__(self, journal: Journal, writer: Writer, call: Call, control: Callable[[], Control]) -> None:
        self._journal, self._writer, self._call, self._control = journal, writer, call, control
        self._queue: list[tuple[Query, asyncio.Future[Findings | str]]] = []
        self._asking: asyncio.Task[None] | None = None
        self._resting: tuple[float, str] = (0, "")

    async def consult(self, query: Query) -> Findings | str:
        """Or why the memory cannot be had."""
        if time.monotonic() < self._resting[0]:
            return self._resting[1]
        answer: asyncio.Future[Findings | str] = asyncio.get_running_loop().create_future()
        self._queue.append((query, answer))
        self._asking = self._asking or asyncio.create_task(self._ask())
        return await answer

    def load(self, query: Query, hits: Sequence[tuple[int, float]]) -> list[Memory]:
        return entries.hydrate(self._journal, self._control(), query, hits)

    async def find(self, query: Query) -> list[Memory]:
        if isinstance(found := await self.consult(query), str):
            raise ToolError(f"The documents cannot be searched now: {found}")
        return self.load(query, found.hits)

    async def keep(self, events: Sequence[ev.Remembered]) -> None:
        await self._writer.write(Write(None, events))
        try:
            await self._call(MEMORY, "settle")
        except (ConnectionError, AccError) as error:
            raise ToolError(f"It is stored, and can be searched once the memory is back: {error}") from None

    async def _ask(self) -> None:
        try:
            while self._queue:
                batch, self._queue = self._queue[:BATCH], self._queue[BATCH:]
                began = time.monotonic()
                try:
                    async with asyncio.timeout(PATIENCE):
                        answers = await self._call(MEMORY, "consult", [query for query, _ in batch])
                except Exception as error:  # noqa: BLE001 - each task goes on without recall, and journals why
                    why = "the memory actor is down." if isinstance(error, ConnectionError) else str(error)
                    if time.monotonic() - began > PATIENCE / 2:  # tasks should not each wait that long
                        why = why or f"the memory gave no answer in {PATIENCE:g} s."
                        self._resting = (time.monotonic() + 3 * PATIENCE, why)
                    batch, self._queue = batch + self._queue, []
                    answers = [why] * len(batch)
                for (_, waiting), answer in zip(batch, answers, strict=True):
                    if not waiting.done():
                        waiting.set_result(answer)
        finally:
            self._asking = None
