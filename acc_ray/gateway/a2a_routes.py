"""Where A2A is served. ACP claims two of the same paths, and is told apart by its Basic login."""

import logging
from collections.abc import Awaitable, Callable

from a2a.server.context import ServerCallContext
from a2a.server.request_handlers.response_helpers import agent_card_to_dict
from a2a.server.routes import create_jsonrpc_routes, create_rest_routes
from a2a.server.routes.common import DefaultServerCallContextBuilder
from fastapi import APIRouter, Request
from starlette.responses import Response
from starlette.routing import Route

from acc_ray.core.errors import BadInput
from acc_ray.core.values import JsonObject, digest_of
from acc_ray.gateway.a2a import Handler
from acc_ray.gateway.acp.routes import Acp
from acc_ray.gateway.cards import REST, RPC, base_url, card_of, public_key
from acc_ray.gateway.guard import CARD
from acc_ray.gateway.state import JSON_RPC, State, json_response, visit_of

Endpoint = Callable[[Request], Awaitable[Response]]
_ANY_OBJECT = {"requestBody": {"content": {"application/json": {"schema": {"type": "object"}}}}}


class _WithRequest(DefaultServerCallContextBuilder):
    def build(self, request: Request) -> ServerCallContext:
        context = super().build(request)
        context.state["request"] = request
        return context


def routes(state: State, acp: Acp) -> APIRouter:
    router, handler, contexts = APIRouter(tags=["A2A"]), Handler(state), _WithRequest()
    logging.getLogger("a2a").setLevel(logging.CRITICAL)  # it logs callers' text, and a traceback for each bad request
    (rpc,) = create_jsonrpc_routes(handler, RPC, contexts, enable_v0_3_compat=True)

    @router.get(CARD)
    async def card(request: Request) -> Response:
        if _is_basic(request):
            return acp.card(request, base_url(state, request))
        caller = request.scope["acc"][1]
        roles = visit_of(request).roles() if caller and caller.may("requester") else {}
        shown = agent_card_to_dict(card_of(state, request, roles))
        tag = f'W/"{digest_of(shown | {"signatures": None})[:32]}"'
        headers = {"ETag": tag, "Cache-Control": "private, max-age=300", "Vary": "Authorization"}
        return (
            Response(None, 304, headers)
            if request.headers.get("if-none-match") == tag
            else json_response(shown, 200, headers)
        )

    @router.get("/.well-known/jwks.json")
    async def keys() -> Response:
        return json_response({"keys": [public_key(state)]})

    @router.post(RPC, openapi_extra=JSON_RPC)
    @router.post(f"{RPC}/", include_in_schema=False)
    @router.post("/", include_in_schema=False)
    async def call(request: Request) -> Response:
        """A2A 1.0 and 0.3 over JSON-RPC."""
        return await (acp.call if _is_basic(request) else _for_requesters(rpc.endpoint))(request)

    for route in create_rest_routes(handler, contexts, path_prefix=REST):
        if isinstance(route, Route):
            (method,) = (route.methods or set()) - {"HEAD"}
            names = [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                for name in route.param_convertors
            ]
            extra: JsonObject = {"parameters": names} | (_ANY_OBJECT if method == "POST" else {})
            endpoint = _for_requesters(route.endpoint, is_rest=True)
            router.add_api_route(route.path, endpoint, methods=[method], name=route.name, openapi_extra=extra)
    return router


def _is_basic(request: Request) -> bool:
    return request.headers.get("authorization", "").lower().startswith("basic ")


def _for_requesters(inner: Endpoint, is_rest: bool = False) -> Endpoint:
    async def endpoint(request: Request) -> Response:
        visit_of(request).caller.need("requester")
        response = await inner(request)
        if is_rest and response.status_code == 500 and b"unknown exception" in response.body:
            raise BadInput("The request cannot be read as A2A's.")  # the handler's own faults have other words
        return response

    return endpoint
