"""Agent Controller's sessions. One that has no turn yet, or has ended, is known by a report in the journal."""

import sys
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field
from starlette.responses import Response

from acc_ray.adl.events import timestamp
from acc_ray.adl.inputs import checked_inputs, interpolated
from acc_ray.adl.runner import new_session_id
from acc_ray.client.reports import Reports
from acc_ray.client.visit import Visit
from acc_ray.core import events as ev
from acc_ray.core.errors import BadInput, Conflict, NotFound, OverLimit
from acc_ray.core.values import JsonObject, as_text, checked_input
from acc_ray.gateway.state import STREAM, Cursor, Key, State, event_stream, json_response, visit_of
from acc_ray.gateway.tasks import narrated


class NewSession(BaseModel):
    inputs: dict[str, Any] | None = None
    role: str | None = None


class NewTurn(BaseModel):
    input: Annotated[str, Field(min_length=1)]


@dataclass
class Held:
    id: str
    role: str
    runtime: str
    opening: str  # what its inputs tell the first turn
    created: float
    expires: float
    has_ended: bool = False
    has_turns: bool = False

    @property
    def status(self) -> str:
        return "ended" if self.has_ended else "expired" if time.time() > self.expires else "active"

    def shown(self) -> JsonObject:
        names = {"id": self.id, "agentName": self.role, "runtimeType": self.runtime}
        return names | {"status": self.status, "createdAt": timestamp(self.created)}


class Register:
    def __init__(self) -> None:
        self.of: dict[str, dict[str, Held]] = {}  # by principal and id

    def apply(self, at: float, event: ev.Reported | ev.StopChanged) -> None:
        if not isinstance(event, ev.Reported):
            return
        own, data = self.of.setdefault(event.principal, {}), event.data
        if event.what == "opened":
            own[data["id"]] = Held(data["id"], data["role"], data["runtime"], data["opening"], at, at + data["ttl"])
        elif (held := own.get(data["id"])) and event.what == "used":
            held.expires, held.has_turns = at + data["ttl"], True
        elif held:
            held.has_ended = True


def routes(state: State) -> APIRouter:
    router, settings, runner = APIRouter(prefix="/v1/sessions", tags=["Sessions"]), state.settings, state.runner
    reports = Reports(state.channel, "session", Register)
    busy: set[str] = set()  # while a turn is being accepted, or runs in an adapter

    def own(visit: Visit) -> dict[str, Held]:
        visit.caller.need("requester")
        return reports.now().of.get(visit.caller.principal, {})

    def find(visit: Visit, id: str, active: bool = False) -> Held:
        if (held := own(visit).get(id)) is None or (active and held.status != "active"):
            raise NotFound(f"You have no {'active ' * active}session {id!r:.80}.")
        return held

    @contextmanager
    def one_turn(visit: Visit, held: Held, again: str | None) -> Iterator[None]:
        if held.id in busy or any(row.ended_at is None and row.id != again for row in visit.rows(held.id, 1)):
            raise Conflict("The session is in the middle of a turn. Read its events, or cancel its task.")
        if (most := settings.max_concurrent_turns) and len(busy) + state.channel.journal.open_turns() >= most:
            raise OverLimit(f"There are {most} turns in flight already. Try again when one has ended.")
        busy.add(held.id)
        try:
            yield
        finally:
            busy.discard(held.id)

    async def mark_used(visit: Visit, held: Held) -> None:
        ttl = settings.session_ttl_s
        if not held.has_turns or held.expires < time.time() + 0.99 * ttl:
            await reports.add(visit.caller.principal, "used", {"id": held.id, "ttl": ttl})

    @router.post("", status_code=201)
    async def create(request: Request, body: NewSession | None = None) -> Response:
        visit, body = visit_of(request), body or NewSession()
        if sum(held.status == "active" for held in own(visit).values()) >= settings.max_sessions:
            raise OverLimit(f"You have {settings.max_sessions} active sessions. Delete some.")
        role, inputs = body.role or state.default_role(visit), checked_inputs((body.inputs or {}).items())
        spec = runner.agent.spec if runner and runner.role == role and visit.caller.may("requester", role) else None
        if not spec:
            visit.check_role(role)
        opening = checked_input(interpolated(spec.task, inputs) if spec else as_text(inputs)) if inputs else ""
        data = {"id": (id := new_session_id()), "role": role, "runtime": spec.runtime.type if spec else "local"}
        await reports.add(visit.caller.principal, "opened", data | {"opening": opening, "ttl": settings.session_ttl_s})
        return json_response(find(visit, id).shown(), 201)

    @router.get("")
    async def list_sessions(request: Request, status: str | None = None) -> Response:
        held = reversed(own(visit_of(request)).values())
        return json_response([each.shown() for each in held if status in (None, "", each.status)])

    @router.get("/{id}")
    async def get_session(request: Request, id: str) -> Response:
        return json_response(find(visit_of(request), id).shown())

    @router.delete("/{id}", status_code=204)
    async def end(request: Request, id: str) -> Response:
        """It takes no more turns. Nothing is erased."""
        if not find(visit := visit_of(request), id).has_ended:
            await reports.add(visit.caller.principal, "ended", {"id": id})
        return Response(status_code=204)

    @router.post("/{id}/turns", responses=STREAM)
    async def take_turn(request: Request, id: str, body: NewTurn, key: Key = None, after: Cursor = 0) -> Response:
        held = find(visit := visit_of(request), id, active=True)
        if held.runtime != "local":
            if key or visit.caller.untrusted:
                raise BadInput(
                    "An adapter passes no gate and has no task, so it takes no Idempotency-Key or untrusted caller."
                )
            return await through_adapter(request, visit, held, checked_input(body.input))
        submission = visit.submission(held.role, body.input, wait=False, key=key, session=id)
        with one_turn(visit, held, submission.task_id):
            if held.opening and [row.id for row in visit.rows(id, sys.maxsize)[-1:]] in ([], [submission.task_id]):
                submission = visit.submission(
                    held.role, body.input, wait=False, key=key, session=id, instructions=held.opening
                )
            await mark_used(visit, held)
            task = await visit.submit(submission)
        return narrated(state, request, visit, task, after if key else 0)

    async def through_adapter(request: Request, visit: Visit, held: Held, text: str) -> Response:
        if not (runner and runner.adapter and runner.role == held.role and visit.caller.may("requester", held.role)):
            raise NotFound(f"This gateway does not serve {held.role} to you.")
        adapter, text = runner.adapter, text if held.has_turns else f"{held.opening}\n\n{text}".strip()

        async def envelopes() -> AsyncIterator[JsonObject]:
            with one_turn(visit, held, None):
                await mark_used(visit, held)
                async for each in adapter.turn(state.channel, visit.caller.principal, held.id, text):
                    yield each

        with one_turn(visit, held, None):  # so that a refusal has its status
            return event_stream(request, envelopes(), 0)

    @router.get("/{id}/events", responses=STREAM)
    async def follow(request: Request, id: str, after: Cursor = 0) -> Response:
        """Of its newest turn."""
        find(visit := visit_of(request), id)
        for row in visit.rows(id, 1):
            return narrated(state, request, visit, visit.task(row.id), after)
        raise NotFound("The session has no turn in the journal.")

    return router
