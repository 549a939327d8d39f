"""What a gateway's routes share, and what each gets of its request."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Annotated, Any, TypeVar

import msgspec
from fastapi import Header, Request
from prometheus_client import CollectorRegistry, Gauge
from sse_starlette import EventSourceResponse
from starlette.responses import Response

from acc_ray.adl.runner import Runner
from acc_ray.client.collective import Collective, channel_of
from acc_ray.client.visit import Visit
from acc_ray.config.gateway import Gateway
from acc_ray.config.project import DEFAULT_ROLE
from acc_ray.core.errors import BadInput, NotRunning, Unauthenticated
from acc_ray.core.values import JsonObject, as_text, plain
from acc_ray.gateway.errors import body_of, explained
from acc_ray.gateway.identity import Identities
from acc_ray.gateway.web.login import Logins

Key = Annotated[str | None, Header(alias="Idempotency-Key", description="The same key gives the same task.")]
Cursor = Annotated[int, Header(alias="Last-Event-ID", ge=0, description="The id of the last event that was read.")]
STREAM: dict[int | str, JsonObject] = {200: {"content": {"text/event-stream": {}}}}
_CALL = {
    "jsonrpc": {"const": "2.0"},
    "id": {"type": "integer"},
    "method": {"type": "string"},
    "params": {"type": "object"},
}
JSON_RPC = {"requestBody": {"content": {"application/json": {"schema": {"type": "object", "properties": _CALL}}}}}
CHECK_EVERY = 1.0
_T = TypeVar("_T")


class State:
    def __init__(self, team: Collective, settings: Gateway, runner: Runner | None) -> None:
        self.team, self.channel, self.settings, self.runner = team, channel_of(team), settings, runner
        self.identities, self.registry = Identities(team.access, settings), CollectorRegistry()
        self.card_secret = self.channel.journal.vault.secret("agent-card", create=True)
        self.logins = Logins(self.channel.journal.vault.secret("console", create=True), self.channel.control().uuid)
        self.in_flight, self.is_draining, self.is_cut = 0, False, False
        self.waits: set[asyncio.Timeout] = set()
        gauge = Gauge("acc_http_in_flight", "Requests that are being answered.", registry=self.registry)
        gauge.set_function(lambda: self.in_flight)

    def default_role(self, visit: Visit) -> str:
        named = self.settings.role or (self.runner and self.runner.role)
        if named and visit.caller.may("requester", named):
            return named
        if len(roles := [*visit.roles()]) != 1 and DEFAULT_ROLE not in roles:
            raise BadInput(f"Name a `role`: one of {', '.join(roles) or 'none, since you may call none'}.")
        return roles[0] if len(roles) == 1 else DEFAULT_ROLE


def visit_of(request: Request) -> Visit:
    state, caller, headers, _ = request.scope["acc"]
    if caller is None:
        raise Unauthenticated("This needs a token.")
    return Visit(
        state.channel,
        caller,
        headers.get("traceparent", ""),
        state.waits,
        state.runner.role if state.runner else state.settings.role or "",
    )


def json_response(value: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(value, enc_hook=plain), status, headers, "application/json")


async def while_admitted(request: Request, items: AsyncIterator[_T]) -> AsyncIterator[_T]:
    """A stream may outlast its caller's grant, or the gateway."""
    state, _, headers, address = request.scope["acc"]
    due = time.monotonic() + CHECK_EVERY
    while not state.is_cut:
        try:
            async with asyncio.timeout(None) as wait:
                state.waits.add(wait)
                item = await anext(items)
        except StopAsyncIteration:
            return
        except TimeoutError:
            break
        finally:
            state.waits.discard(wait)
        if time.monotonic() > due:
            due = time.monotonic() + CHECK_EVERY
            await state.identities.of_request(headers, address)
        yield item
    raise NotRunning("This gateway is shutting down. The task goes on: ask for it again, with Last-Event-ID.")


def event_stream(request: Request, events: AsyncIterator[Any], after: int, status: int = 200) -> Response:
    """Events are numbered, so a client that comes back with Last-Event-ID gets the rest."""

    async def frames() -> AsyncIterator[JsonObject]:
        number = 0
        try:
            async for event in while_admitted(request, events):
                if (number := number + 1) > after or isinstance(event, Unnumbered):
                    name = {"event": event["type"]} if isinstance(event, dict) and "type" in event else {}
                    yield (
                        name | {"data": as_text(event)} | ({} if isinstance(event, Unnumbered) else {"id": str(number)})
                    )
        except Exception as error:  # noqa: BLE001 - the status has gone out, so this is the only way to tell
            yield {"event": "error", "data": as_text(body_of(*explained(error)))}

    return EventSourceResponse(frames(), status, sep="\n")


class Unnumbered(str):
    """The data of a closing event that a later reading may not have in that place."""
