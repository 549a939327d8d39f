"""The loop in which a service does a chore, whatever became of the last try."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from acc_ray.core.errors import AccError

LONGEST_PAUSE = 30.0
log = logging.getLogger(__name__)


async def repeat(who: str, chore: Callable[[], Awaitable[None]], pause: float) -> None:
    failures = 0
    while True:
        try:
            await chore()
            failures = 0
        except Exception as error:
            log.warning("The %s will try again: %s", who, error, exc_info=not isinstance(error, AccError | OSError))
            failures += 1
        await asyncio.sleep(min(pause * 2 ** min(failures, 10), LONGEST_PAUSE))
