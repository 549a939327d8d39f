"""A model on the cluster's own Ray Serve: finding its route, and waiting out its cold start."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from acc_ray.core.errors import ModelError, ModelStarting, ModelUnavailable
from acc_ray.core.models import Model
from acc_ray.core.prompts import OnText, Prompt, Reply
from acc_ray.core.serving import deployment_name
from acc_ray.models.openai_compat import OpenAICompat

FRESH_FOR, LOOK_AGAIN = 5.0, 2.0
EMBEDDED = "embedded"
_KNOCK = Prompt([{"role": "user", "content": "Hello"}], max_tokens=1)


@dataclass(frozen=True)
class Route:
    model: str
    state: Literal["ready", "starting", "asleep", "failed", "down"]
    engine: str = ""
    replicas: int = 0
    url: str = ""
    problem: str = ""


def route_in(app: Any, model: str, engine: str, url: str, is_listening: bool) -> Route:
    """From Serve's status of an application. By the model's own deployment, so that no other holds it up."""
    own = app.deployments.get(EMBEDDED if engine == EMBEDDED else deployment_name(model))
    states, said = (own.replica_states, own.message.strip()) if own else ({}, app.message.strip())
    running, problem = states.get("RUNNING", 0), said.rpartition("\n")[2][:400]
    ingress = (each for name, each in app.deployments.items() if name.startswith("OpenAiIngress"))
    # Where every model may sleep, so does the ingress, and only a request wakes it.
    is_open = is_listening and all(each.replica_states.get("RUNNING") or each.status == "HEALTHY" for each in ingress)
    if app.status == "DELETING":
        return Route(model, "down")
    if (own or app).status == "DEPLOY_FAILED" and not running:
        return Route(model, "failed", engine, 0, url, problem)
    if not (own and is_open) or (not running and (own.status == "UPDATING" or any(states.values()))):
        return Route(model, "starting", engine, running, url, problem)
    return Route(model, "ready" if running else "asleep", engine, running, url)


class Served:
    def __init__(self, model: Model, find: Callable[[str], Route]) -> None:
        self._model, self._find = model, find
        self._servers: dict[str, OpenAICompat] = {}
        self._route, self._fresh_until = Route(model.model or "", "down"), 0.0
        self._finding = asyncio.Lock()
        self._knocking: asyncio.Task[None] | None = None

    async def reply(self, prompt: Prompt, on_text: OnText | None = None) -> Reply:
        server = await self._ready_server()
        try:
            return await server.reply(prompt, on_text)
        except ModelError as error:
            if type(error) not in (ModelError, ModelUnavailable):
                raise
            self._fresh_until = 0
            await self._ready_server()  # it may have lost its last replica
            raise

    async def close(self) -> None:
        if self._knocking:
            self._knocking.cancel()
        for server in self._servers.values():
            await server.close()

    async def _ready_server(self) -> OpenAICompat:
        async with self._finding:
            if time.monotonic() > self._fresh_until:
                self._route = await asyncio.to_thread(self._find, self._route.model)
                self._fresh_until = time.monotonic() + (FRESH_FOR if self._route.state == "ready" else LOOK_AGAIN / 2)
        route = self._route
        if route.state in ("failed", "down"):
            why = route.problem or "Run `acc inference up`."
            raise ModelUnavailable(f"The model {route.model} is not served on this cluster. {why}")
        if route.url and route.url not in self._servers:
            self._servers[route.url] = OpenAICompat(self._model.but(backend="vllm", base_url=route.url, serving=None))
        if route.state == "ready":
            return self._servers[route.url]
        if route.state == "asleep" and (self._knocking is None or self._knocking.done()):
            self._knocking = asyncio.create_task(self._knock(self._servers[route.url]))
        raise ModelStarting(f"The model {route.model} is starting. {route.problem}".strip(), LOOK_AGAIN)

    async def _knock(self, server: OpenAICompat) -> None:
        """Only a request in its queue makes Serve scale up from nothing."""
        with suppress(ModelError):
            await server.reply(_KNOCK)
