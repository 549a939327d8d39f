"""An agent's chain of models, and the one layer of retries."""

import asyncio
import random
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from acc_ray.core import events as ev
from acc_ray.core.errors import ModelBusy, ModelError, ModelUnavailable
from acc_ray.core.models import Model
from acc_ray.core.prompts import Backend, OnText, Prompt, Reply

LONGEST_BACKOFF = 10.0
PromptFor = Callable[[Model], Prompt]  # models differ in their windows and their settings
OnHop = Callable[[ev.ModelFailedOver], None]


def out_of_zone(chain: Sequence[Model], zones: Collection[str]) -> list[Model]:
    """The models that the chain may not fail over to."""
    return [model for model in chain if model.zone != chain[0].zone and model.zone not in zones]


@dataclass(frozen=True)
class Failover:
    chain: Sequence[Model]
    backends: Sequence[Backend]
    barred: Collection[Model]

    async def reply(self, prompt_for: PromptFor, on_text: OnText | None, on_hop: OnHop) -> Reply:
        """Every try starts from the top, so traffic returns by itself to a model that has come back."""
        attempt = 0
        while True:
            try:
                return await self._walk(prompt_for, on_text, on_hop)
            except ModelUnavailable as error:
                # After a rate limit the task waits in the journal, where it holds no slot and spends no budget.
                if isinstance(error, ModelBusy) or attempt == self.chain[0].max_retries:
                    raise
                backoff = min(0.5 * 2**attempt, LONGEST_BACKOFF) * random.uniform(0.75, 1.25)
                await asyncio.sleep(max(backoff, error.retry_after or 0))
                attempt += 1

    async def _walk(self, prompt_for: PromptFor, on_text: OnText | None, on_hop: OnHop) -> Reply:
        failures: list[tuple[Model, ModelUnavailable]] = []
        for model, backend in zip(self.chain, self.backends, strict=True):
            if failures:
                source, cause = failures[-1]
                on_hop(ev.ModelFailedOver(str(source), str(model), str(cause), refused=model in self.barred))
                if model in self.barred:
                    continue
            try:
                return await backend.reply(prompt_for(model), on_text)
            except ModelUnavailable as error:
                failures.append((model, error))
        raise self._summed_up([error for _, error in failures])

    def _summed_up(self, errors: list[ModelUnavailable]) -> ModelError:
        refusals = (f"{model} is in zone {model.zone!r}, which failover_zones does not allow." for model in self.barred)
        message = " ".join([*map(str, errors), *refusals])
        busy = [error for error in errors if isinstance(error, ModelBusy)]
        pauses = [error.retry_after for error in busy or errors if error.retry_after is not None]
        return (type(busy[0]) if busy else ModelUnavailable)(message, min(pauses, default=None))
