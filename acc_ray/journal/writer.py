"""Group commit for an event loop: the writes that arrive during one commit share the next."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from acc_ray.core.errors import AccError, BadInput, JournalError
from acc_ray.core.keys import Key
from acc_ray.journal.commit import Receipt, Write
from acc_ray.journal.journal import Journal

BUSY, LINGER = 4, 0.001  # after a group of so many writes, it pays to wait a moment for a fuller one
LONGEST_WAIT = 0.002  # for which a commit may hold the loop up, on average


class Writer:
    def __init__(self, journal: Journal, key: Key, alone: Callable[[], bool] = lambda: False) -> None:
        """While `alone()` holds, nothing else needs the loop."""
        self._journal, self._key, self._alone = journal, key, alone
        self._queue: list[tuple[Write, asyncio.Future[int]]] = []
        self._flushing: asyncio.Task[None] | None = None
        self._thread = ThreadPoolExecutor(1, "journal")
        self._last_size, self._mean_wait = 0, 0.0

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
                if self._last_size >= BUSY:
                    await asyncio.sleep(LINGER)
                group, self._queue, self._last_size = self._queue, [], len(self._queue)
                await self._commit(group)
        finally:
            self._flushing = None

    async def _commit(self, group: list[tuple[Write, asyncio.Future[int]]]) -> None:
        errors: list[Exception | None]
        try:
            receipt = await self._store([write for write, _ in group])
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

    async def _store(self, writes: list[Write]) -> Receipt:
        """Fighting a thread for the GIL costs more than waiting for a quick disk, and less than for a slow one."""
        self._mean_wait *= 15 / 16
        if not ((self._mean_wait < LONGEST_WAIT or self._alone()) and self._journal.db.is_at_hand()):
            return await asyncio.get_running_loop().run_in_executor(
                self._thread, self._journal.commit, self._key, writes
            )
        began = time.monotonic() - time.thread_time()
        receipt = self._journal.commit(self._key, writes)
        self._mean_wait += (time.monotonic() - time.thread_time() - began) / 16
        return receipt

    async def close(self) -> None:
        if self._flushing:
            await self._flushing
        self._thread.shutdown()
