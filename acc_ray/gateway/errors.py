"""Errors as responses. One shape serves OpenAI's clients and Agent Controller's, and ACP has its own."""

import json
import logging

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from acc_ray.core import errors

ACP_PATHS = ("/api/", "/jsonrpc")
_STATUS_OF = {
    errors.Unauthenticated: 401,
    errors.Forbidden: 403,
    errors.NotFound: 404,
    errors.Conflict: 409,
    errors.Refused: 409,
    errors.QueueFull: 429,
    errors.OverLimit: 429,
    errors.BadInput: 400,
    errors.NotRunning: 503,
}
_TYPE_OF = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
log = logging.getLogger(__name__)


def explained(error: Exception) -> tuple[int, str]:
    """Only what is meant for a caller: other errors may name paths and servers."""
    if isinstance(error, HTTPException):
        return error.status_code, error.detail
    if isinstance(error, RequestValidationError) and isinstance(error.body, bytes):
        return 400, "The body must be JSON, with the header Content-Type: application/json."
    if isinstance(error, RequestValidationError):
        return 400, "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()[:5])
    if isinstance(error, UnicodeError):
        return 400, "The request holds text that is not valid Unicode."
    if status := next((_STATUS_OF[kind] for kind in type(error).__mro__ if kind in _STATUS_OF), None):
        return status, str(error)
    is_known = isinstance(error, errors.AccError)
    log.error("A request failed: %s", error, exc_info=None if is_known else error)
    return 503 if is_known else 500, "The collective cannot do this at present. The gateway's log has the cause."


def body_of(status: int, message: str) -> dict[str, object]:
    kind = _TYPE_OF.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"code": status, "message": message[:2000], "type": kind}}


def response_to(path: str, error: Exception) -> Response:
    status, message = explained(error)
    headers = {**(error.headers or {})} if isinstance(error, HTTPException) else {}
    headers |= {429: {"Retry-After": "1"}, 409: {"x-should-retry": "false"}}.get(status, {})
    is_acp = path.startswith(ACP_PATHS)
    if status == 401:
        headers["WWW-Authenticate"] = 'Basic realm="ACP"' if is_acp else "Bearer"
    body = {"success": False, "error": message[:2000]} if is_acp else body_of(status, message)
    return Response("" if is_acp and status == 401 else json.dumps(body), status, headers, "application/json")
