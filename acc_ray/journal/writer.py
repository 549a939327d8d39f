"""Group commit for an event loop: the writes that arrive during one commit share the next."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from acc_ray.core.errors import AccError, BadInput, JournalError
from acc_ray.core.keys import Key
from acc_ray.journal.commit import Write
from acc_ray.journal.journal import Journal


class Writer:
    def __init__(self, journal: Journal, key: Key, alone: Callable[[], bool] = lambda: False) -> None:
        """While `alone()` holds, nothing else needs the loop, and a local commit is quicker with no hop to a thread."""
        self._journal, self._key, self._alone = journal, key, alone
        self._queue: list[tuple[Write, asyncio.Future[int]]] = []
        self._flushing: asyncio.Task[None] | None = None
        self._thread = ThreadPoolExecutor(1, "journal")

    def write(self, write: Write) -> asyncio.Future[int]:
        """Resolves to the control version once the write is on disk. Writes commit in the order of the calls."""
        done: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._queue.append((write, done))
        if self._flushing is None:
            self._flushing = asyncio.create_task(self._flush())
        return done

    async def _flush(self) -> None:
        try:
            while self._queue:
                group, self._queue = self._queue, []
                await self._commit(group)
        finally:
            self._flushing = None

    async def _commit(self, group: list[tuple[Write, asyncio.Future[int]]]) -> None:
        writes, loop = [write for write, _ in group], asyncio.get_running_loop()
        errors: list[Exception | None]
        try:
            commit = partial(self._journal.commit, self._key, writes)
            receipt = (
                commit()
                if self._alone() and not self._journal.home.database
                else await loop.run_in_executor(self._thread, commit)
            )
            control, errors = receipt.control, [*receipt.refusals]
        except AccError as error:
            if isinstance(error, BadInput) and len(group) > 1:  # the database cannot hold one of them
                for each in group:
                    await self._commit([each])
                return
            control, errors = 0, [error] * len(group)
        except Exception as error:  # noqa: BLE001 - it goes to every writer in the group, who would else wait for ever
            control, errors = 0, [JournalError(repr(error))] * len(group)
        for (_, done), failure in zip(group, errors, strict=True):
            if done.cancelled():
                continue
            if failure:
                done.set_exception(failure)
            else:
                done.set_result(control)

    async def close(self) -> None:
        if self._flushing:
            await self._flushing
        self._thread.shutdown()
