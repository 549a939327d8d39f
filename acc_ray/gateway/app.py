"""The application: all protocols behind one guard."""

from collections.abc import Callable
from functools import cache, partial
from importlib.metadata import version

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from prometheus_client import generate_latest
from starlette.exceptions import HTTPException
from starlette.responses import PlainTextResponse, Response

from acc_ray.core.errors import NotRunning
from acc_ray.core.values import JsonObject
from acc_ray.gateway import a2a_routes, openai, sessions, tasks
from acc_ray.gateway.acp.routes import Acp
from acc_ray.gateway.errors import response_to
from acc_ray.gateway.guard import PUBLIC, SIGNED, Guard
from acc_ray.gateway.state import State, json_response, visit_of
from acc_ray.gateway.web import routes as console
from acc_ray.runtime.holder import holder_of
from acc_ray.runtime.observer import agent_states
from acc_ray.telemetry.metrics import Metrics


def make_app(state: State) -> FastAPI:
    # No page of docs, which would load its scripts from elsewhere.
    app = FastAPI(
        title="acc-ray",
        version=version("acc-ray"),
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        strict_content_type=False,  # curl's default is a form's. The guard is what stops other sites.
    )
    app.add_middleware(Guard, state=state)
    acp, journal = Acp(state), state.channel.journal
    for router in (
        *(view.routes(state) for view in (openai, tasks, sessions, console)),
        acp.routes(),
        a2a_routes.routes(state, acp),
    ):
        app.include_router(router)
    counters = Metrics(journal, partial(agent_states, journal), lambda: None)

    @app.exception_handler(HTTPException)
    @app.exception_handler(RequestValidationError)
    async def refuse(request: Request, error: Exception) -> Response:
        return response_to(request.url.path, error)

    @app.post("/hooks/{name}", tags=["Webhooks"], status_code=202)
    async def receive(request: Request, name: str) -> Response:
        """It needs a signature, and no token."""
        taken = await state.team.hooks.receive(name, request.headers, await request.body())
        return json_response(taken, 202 if "task_id" in taken else 200)

    @app.get("/healthz", tags=["Health"], response_class=PlainTextResponse)
    async def health() -> str:
        return "ok"

    @app.get("/readyz", tags=["Health"], response_class=PlainTextResponse)
    def readiness() -> str:
        if state.is_draining or not (holder_of(journal) or (state.runner and state.runner.adapter)):
            raise NotRunning("It is draining, or the collective is not running.")
        return "ready"

    @app.get("/metrics", tags=["Health"], response_class=PlainTextResponse)
    async def metrics(request: Request) -> Response:
        visit_of(request).caller.need("monitor")
        counters.catch_up()
        text = generate_latest(state.registry) + generate_latest(counters.registry)
        return Response(text, media_type="text/plain; version=0.0.4")

    app.openapi = cache(partial(_secured, app.openapi))  # type: ignore[method-assign]
    return app


def _secured(plain: Callable[[], JsonObject]) -> JsonObject:
    document = plain()
    schemes = {scheme: {"type": "http", "scheme": scheme} for scheme in ("bearer", "basic")}
    document["components"]["securitySchemes"] = schemes
    for path, operations in document["paths"].items():
        for operation in operations.values():
            operation["security"] = (
                [] if path in PUBLIC or path.startswith(SIGNED) else [{name: []} for name in schemes]
            )
            operation["responses"].pop("422", None)
            operation["responses"]["default"] = {"description": "An error, whose message names the cause."}
    return document
