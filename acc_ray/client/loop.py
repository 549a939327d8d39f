"""The client's own event loop, on its own thread. Blocking calls thus work inside a caller's running loop."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar

import uvloop

from acc_ray.core.errors import NotRunning

_T = TypeVar("_T")


class Loop:
    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="acc-client", daemon=True)
        self._thread.start()

    def block(self, work: Coroutine[Any, Any, _T], timeout: float | None = None) -> _T:
        future = self._start(work)
        try:
            return future.result(timeout)
        except CancelledError:
            raise NotRunning("The collective was closed while this call waited. Its tasks are safe.") from None
        finally:
            future.cancel()

    async def wait(self, work: Coroutine[Any, Any, _T]) -> _T:
        return await (work if asyncio.get_running_loop() is self._loop else asyncio.wrap_future(self._start(work)))

    def close(self) -> None:
        self.block(self._cancel_all())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _start(self, work: Coroutine[Any, Any, _T]) -> Future[_T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def _cancel_all(self) -> None:
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in others:
                task.cancel()
            await asyncio.wait(others, timeout=2)
