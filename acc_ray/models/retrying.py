"""The one layer of retries."""

import asyncio
import random
from dataclasses import dataclass

from acc_ray.core.errors import ModelBusy, ModelUnavailable
from acc_ray.core.prompts import Backend, OnText, Prompt, Reply

LONGEST_BACKOFF = 10.0


@dataclass(frozen=True)
class Retrying:
    backend: Backend
    max_retries: int

    async def reply(self, prompt: Prompt, on_text: OnText | None = None) -> Reply:
        for attempt in range(self.max_retries):
            try:
                return await self.backend.reply(prompt, on_text)
            except ModelBusy:
                raise  # the task waits in the journal, where it holds no slot and spends no budget
            except ModelUnavailable as error:
                backoff = min(0.5 * 2**attempt, LONGEST_BACKOFF) * random.uniform(0.75, 1.25)
                await asyncio.sleep(max(backoff, error.retry_after or 0))
        return await self.backend.reply(prompt, on_text)

    async def close(self) -> None:
        await self.backend.close()
