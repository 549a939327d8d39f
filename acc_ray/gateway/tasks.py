"""Tasks, decisions, memory and the stop: what the other protocols have no words for."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, ConfigDict, Field
from starlette.responses import Response

from acc_ray.adl.events import Narrator
from acc_ray.client.task import Task
from acc_ray.client.visit import Visit
from acc_ray.gateway.identity import described
from acc_ray.gateway.state import STREAM, Cursor, Key, State, event_stream, json_response, visit_of


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class NewTask(Body):
    role: str
    input: Any
    session: str | None = None
    mode: str | None = None
    untrusted: bool = False


class Answer(Body):
    answer: Literal["approve", "reject", "retry", "done", "fail"]
    reason: Annotated[str, Field(max_length=2000)] = ""


class Stop(Body):
    reason: Annotated[str, Field(max_length=2000)] = ""


def narrated(state: State, request: Request, visit: Visit, task: Task, after: int) -> Response:
    role = task.request.role
    started = state.runner.started if state.runner and state.runner.role == role else {"agentName": role}
    return event_stream(request, Narrator(started, visit.may_watch(role), visit.detail).tell(task, wait=True), after)


def routes(state: State) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["Tasks"])

    @router.get("/whoami")
    async def whoami(request: Request) -> Response:
        return json_response(described(visit_of(request).caller))

    @router.post("/tasks", status_code=202)
    async def submit(request: Request, body: NewTask, key: Key = None) -> Response:
        """Answers once the task is on disk."""
        visit = visit_of(request)
        task = await visit.submit(visit.submission(**dict(body), wait=False, key=key))
        return json_response(shown := visit.shown(task.peek()), 202, {"Location": shown["location"]})

    @router.get("/tasks")
    def list_tasks(
        request: Request, session: str | None = None, limit: Annotated[int, Query(ge=1, le=1000)] = 100
    ) -> Response:
        """Your own, the newest first."""
        names = ("role", "state", "reason", "session", "created_at", "ended_at")
        rows = visit_of(request).rows(session, limit)
        return json_response([{"task_id": row.id} | {name: getattr(row, name) for name in names} for row in rows])

    @router.get("/tasks/{id}")
    async def get_task(request: Request, id: str) -> Response:
        visit = visit_of(request)
        return json_response(visit.shown(visit.task(id).peek()))

    @router.get("/tasks/{id}/events", responses=STREAM)
    async def follow(request: Request, id: str, after: Cursor = 0) -> Response:
        """Until it ends, through approvals too."""
        visit = visit_of(request)
        return narrated(state, request, visit, visit.task(id), after)

    @router.post("/tasks/{id}/cancel")
    async def cancel(request: Request, id: str) -> Response:
        visit = visit_of(request)
        await (task := visit.task(id)).acancel(visit.caller.principal)
        return json_response(visit.shown(task.peek()))

    @router.get("/decisions")
    def list_decisions(request: Request) -> Response:
        return json_response(visit_of(request).decisions())

    @router.post("/decisions/{id}")
    def answer(request: Request, id: str, body: Answer) -> Response:
        choice = {"approve": "approved", "reject": "rejected"}.get(body.answer, body.answer)
        return json_response({"id": id, "answer": choice, "task_id": visit_of(request).answer(id, choice, body.reason)})

    @router.get("/memory")
    def recall(request: Request, role: str, q: str, k: Annotated[int, Query(ge=1, le=100)] = 10) -> Response:
        """What a role remembers of you."""
        found = visit_of(request).recall(role, q, k)
        return json_response([{name: getattr(m, name) for name in ("id", "kind", "text", "score")} for m in found])

    @router.post("/stop")
    def stop_all(request: Request, body: Stop | None = None) -> Response:
        (caller := visit_of(request).caller).need("operator")
        state.team.stop_all(body.reason if body else "", by=caller.principal)
        return json_response({"stopped": True})

    @router.post("/resume")
    def resume(request: Request) -> Response:
        (caller := visit_of(request).caller).need("operator")
        state.team.resume(by=caller.principal)
        return json_response({"stopped": False})

    return router
