"""ACP's REST routes and JSON-RPC methods."""

import inspect
import time
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Request
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from acc_ray.client.board import Board, local_time
from acc_ray.client.reports import Reports
from acc_ray.core.errors import BadInput, Conflict, Forbidden, NotFound, OverLimit
from acc_ray.core.spec import explain
from acc_ray.core.values import JsonObject, parse_json
from acc_ray.gateway.acp import bodies, views
from acc_ray.gateway.acp.desk import Desk, Stopped
from acc_ray.gateway.state import JSON_RPC, State, json_response, visit_of

MAX_BYTES = 256 * 2**10
Operation = Callable[..., Awaitable[JsonObject] | JsonObject]  # of a desk and, if it takes one, a body
_IDENTITY = {
    "hint": "Name yourself in each activity.",
    "suggestion": "Set metadata.agent_name.",
    "example": {"metadata": {"agent_name": "my-agent"}},
    "purpose": "The first agent to report becomes the primary one, and gets the nudges.",
}
_EXPORT = {"message": "This is the summary.", "filepath": None, "note": "The gateway writes no file. Save it yourself."}
_STATE_OF = {"running": "RUNNING", "completed": "COMPLETED", "error": "FAILED", "cancelled": "CANCELED"}
_CODE_OF = {Stopped: -32001, NotFound: -32001, Conflict: -32002, BadInput: -32602, Forbidden: -32003, OverLimit: -32004}


def _get_activity(desk: Desk, given: bodies.ById) -> JsonObject:
    return {"activity": desk.activity(given.id)}


def _get_agent(desk: Desk, given: bodies.Named) -> JsonObject:
    return desk.agent(given.agent_name)


def _get_task(desk: Desk, given: bodies.ById) -> JsonObject:
    found = desk.activity(given.id)
    status = {"state": _STATE_OF[found["status"]], "timestamp": found.get("completed") or found["started"]}
    metadata = {key: found.get(key) for key in ("action", "target", "tokens_in", "tokens_out", "duration_ms")}
    return {"id": given.id, "status": status, "metadata": metadata}


async def _cancel_task(desk: Desk, given: bodies.ById) -> JsonObject:
    await desk.cancel(given.id)
    return _get_task(desk, given)


async def _send_message(desk: Desk, given: bodies.Message) -> JsonObject:
    message = given if "type" in given.model_fields_set else given.model_copy(update={"type": "request"})
    sent, status = await desk.send(message), {"state": "COMPLETED", "timestamp": local_time(time.time())}
    facts = {
        "history": [],
        "artifacts": [],
        "metadata": message.model_dump(include={"from_agent", "to_agent", "action"}),
    }
    return {"id": sent["message_id"], "contextId": given.contextId, "status": status} | facts


GET: dict[str, Operation] = {
    "status": lambda desk: views.status(desk.board),
    "all": lambda desk: views.status(desk.board) | {"history": [*desk.board.history], "todos": desk.board.todos},
    "whoami": lambda desk: views.who(desk.board) | {"identity": _IDENTITY},
    "running": lambda desk: {"running": [*desk.board.running.values()]},
    "history": lambda desk: {"history": [*desk.board.history]},
    "activity/{id}": _get_activity,
    "nudge": lambda desk: {"nudge": desk.board.nudge, "has_pending": bool(desk.board.nudge)},
    "todos": lambda desk: {"todos": desk.board.todos},
    "notes": lambda desk: {"notes": [*desk.board.notes]},
    "shell": lambda desk: {"shell_history": [*desk.board.shell]},
    "summary": lambda desk: {"summary": views.summary(desk.board)},
    "summary/export": lambda desk: _EXPORT | {"summary": views.as_markdown(desk.board)},
    "stats/duration": lambda desk: {"stats": views.durations(desk.board)},
    "session": lambda desk: {"session": views.session(desk.board)},
    "csrf-token": lambda desk: {"csrf_enabled": False, "csrf_token": None},
    "agents": Desk.agents,
    "agents/{agent_name}": _get_agent,
    "a2a/history": Desk.messages,
}
POST: dict[str, Operation] = {
    "action": Desk.start,
    "complete": Desk.complete,
    "activity/batch": Desk.batch,
    "stop": Desk.stop,
    "resume": Desk.resume,
    "reset": Desk.reset,
    "session/refresh": Desk.refresh,
    "nudge": Desk.nudge,
    "nudge/ack": Desk.acknowledge,
    "todos/update": Desk.set_todos,
    "todos/add": Desk.add_todo,
    "todos/toggle": Desk.toggle_todo,
    "todos/clear": Desk.clear_todos,
    "notes/add": Desk.add_note,
    "shell/add": Desk.add_shell,
    "agents/register": Desk.register,
    "agents/unregister": Desk.unregister,
    "a2a/send": Desk.send,
}
METHODS: dict[str, Operation] = {
    "GetAgents": Desk.agents,
    "RegisterAgent": Desk.register,
    "SendMessage": _send_message,
    "GetTask": _get_task,
    "CancelTask": _cancel_task,
    "activity/start": Desk.start,
    "activity/complete": Desk.complete,
    "todos/get": GET["todos"],
    "todos/update": Desk.set_todos,
    "status/get": GET["status"],
    "nudge/set": Desk.nudge,
    "stop/set": Desk.stop,
    "session/reset": Desk.reset,
}
_SAY_SUCCESS = ("todos/update", "nudge/set", "stop/set", "session/reset")


class Acp:
    def __init__(self, state: State) -> None:
        self._team, self._reports = state.team, Reports(state.channel, "acp", Board)

    def routes(self) -> APIRouter:
        router = APIRouter(tags=["ACP"])
        for method, operations in (("GET", GET), ("POST", POST)):
            for path, operation in operations.items():
                extra = _documented(method, path, _body_of(operation))
                router.add_api_route(
                    f"/api/{path}", self._rest(operation), methods=[method], name=path, openapi_extra=extra
                )
        for path in ("/jsonrpc", "/api/jsonrpc"):
            router.add_api_route(path, self.call, methods=["POST"], openapi_extra=JSON_RPC)
        return router

    async def call(self, request: Request) -> Response:
        """JSON-RPC."""
        desk, sent = self._desk(request), await _read(request)
        method, params = sent.get("method"), sent.get("params") or {}
        outcome: JsonObject = {"error": {"code": -32601 if method else -32600, "message": "There is no such method."}}
        if isinstance(method, str) and method in METHODS:
            try:
                result = await _perform(METHODS[method], desk, params)
                outcome = {"result": ({"success": True} if method in _SAY_SUCCESS else {}) | result}
            except (*_CODE_OF,) as error:
                code = next(code for kind, code in _CODE_OF.items() if isinstance(error, kind))
                outcome = {"error": {"code": code, "message": str(error)}}
        return json_response({"jsonrpc": "2.0", "id": sent.get("id")} | outcome)

    def card(self, request: Request, url: str) -> Response:
        self._desk(request)
        skills = {"activity_tracking": "Report activities, todos and notes.", "a2a_messaging": "Message other agents."}
        modes = dict.fromkeys(["defaultInputModes", "defaultOutputModes"], ("application/json",))
        return json_response(
            {"name": self._team.name, "description": "Agents report their work here.", "url": url}
            | {"version": version("acc-ray"), "capabilities": {"streaming": False, "pushNotifications": False}}
            | {"skills": [{"id": id, "name": id, "description": text, "tags": []} for id, text in skills.items()]}
            | {"authentication": {"schemes": ["Basic"]}, **modes}
        )

    def _rest(self, operation: Operation) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(request: Request) -> Response:
            desk = self._desk(request)
            given = {**request.query_params, **request.path_params} if request.method == "GET" else await _read(request)
            return json_response({"success": True} | await _perform(operation, desk, given))

        return endpoint

    def _desk(self, request: Request) -> Desk:
        return Desk(self._team, self._reports, visit_of(request).caller)


async def _read(request: Request) -> JsonObject:
    """What cannot be parsed counts as empty."""
    if len(body := await request.body()) > MAX_BYTES:
        raise HTTPException(413, f"A report may have {MAX_BYTES:,} bytes. Give a long text's length as content_size.")
    try:
        return found if isinstance(found := parse_json(body), dict) else {}
    except ValueError:
        return {}


async def _perform(operation: Operation, desk: Desk, given: object) -> JsonObject:
    try:
        kind = _body_of(operation)
        found = (
            operation(desk, kind.model_validate(given if isinstance(given, dict) else {})) if kind else operation(desk)
        )
    except ValidationError as error:
        raise BadInput(explain(error)) from None
    return await found if inspect.isawaitable(found) else found


def _body_of(operation: Operation) -> type[BaseModel] | None:
    kinds = (hint for hint in operation.__annotations__.values() if isinstance(hint, type))
    return next((kind for kind in kinds if issubclass(kind, BaseModel)), None)


def _documented(method: str, path: str, kind: type[BaseModel] | None) -> JsonObject:
    schema = kind.model_json_schema(ref_template="{model}") if kind else {}
    if method == "POST":
        return {"requestBody": {"content": {"application/json": {"schema": _inlined(schema, schema.pop("$defs", {}))}}}}
    fields = ((name, f"{{{name}}}" in path, each) for name, each in schema.get("properties", {}).items())
    return {
        "parameters": [{"name": n, "in": "path" if on else "query", "required": on, "schema": s} for n, on, s in fields]
    }


def _inlined(schema: Any, named: JsonObject) -> Any:
    if not isinstance(schema, dict):
        return schema
    return named[schema["$ref"]] if "$ref" in schema else {key: _inlined(each, named) for key, each in schema.items()}
