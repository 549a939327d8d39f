"""What every request passes before its route: who it is from, and the limits. A route is closed unless listed here."""

import asyncio
import time
from collections import Counter
from contextlib import suppress

from prometheus_client import Counter as Count
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from acc_ray.core.errors import Forbidden, OverLimit, Unauthenticated
from acc_ray.gateway.errors import response_to
from acc_ray.gateway.state import State
from acc_ray.gateway.web.login import ROOT

PROBES = ("/healthz", "/readyz")
CARD = "/.well-known/agent-card.json"
PUBLIC = (*PROBES, "/openapi.json", CARD, "/.well-known/jwks.json")
SIGNED = "/hooks/"  # these check a signature instead
BODY_TIMEOUT, MAX_ANONYMOUS_BYTES, MAX_REMEMBERED = 30.0, 2**20, 10_000
_ALWAYS = [(b"x-content-type-options", b"nosniff")]


class Guard:
    def __init__(self, app: ASGIApp, state: State) -> None:
        self._app, self._state, self._settings = app, state, state.settings
        self._allowance: dict[str, tuple[float, float]] = {}  # what is left, and as of when
        self._busy = Counter[str]()
        self._answered = Count("acc_http_requests", "Requests to the gateway.", ["status"], registry=state.registry)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send) if scope["type"] == "lifespan" else None
        has_begun = False

        async def counted(message: Message) -> None:
            nonlocal has_begun
            if message["type"] == "http.response.start":
                has_begun, message["headers"] = True, [*message.get("headers", ()), *_ALWAYS]
                self._answered.labels(message["status"]).inc()
            await send(message)

        try:
            await self._serve(scope, receive, counted)
        except Exception as error:
            if has_begun:
                raise
            await response_to(_path_of(scope), error)(scope, receive, counted)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        state, settings, path = self._state, self._settings, _path_of(scope)
        if path in PROBES:
            return await self._app(scope, receive, send)
        headers: dict[str, str] = {}
        for name, value in scope["headers"]:  # joined, so that one sent twice stands for neither
            key, text = name.decode("latin-1"), value.decode("latin-1")
            headers[key] = f"{headers[key]},\n{text}" if key in headers else text
        address = (scope.get("client") or ["unknown"])[0]
        who, caller = f"from {address}", None
        if scope["method"] != "GET" and headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            raise Forbidden("Another site's page may not send this, since a browser adds its user's login by itself.")
        try:
            if path in ("/", ROOT) or path.startswith(f"{ROOT}/"):  # which shows a stranger its login
                with suppress(Unauthenticated):
                    caller = await state.identities.of_request(state.logins.with_token(headers), address)
                    who = caller.principal
            elif not path.startswith(SIGNED) and (path not in PUBLIC or (path == CARD and "authorization" in headers)):
                caller = await state.identities.of_request(headers, address)
                who = caller.principal
        finally:
            self._take_turn(who)
        if state.is_draining and scope["method"] != "GET":
            raise HTTPException(503, "This gateway is shutting down. Try again.", {"Retry-After": "1"})
        counts = caller is not None and not caller.is_operator  # a flood must not keep an operator from a stop
        if self._busy[who] >= settings.max_concurrent or (counts and state.in_flight >= settings.max_concurrent_total):
            raise OverLimit("Too many requests are in flight. Try again when some have ended.")
        scope["acc"] = (state, caller, headers, address)
        self._busy[who] += 1
        state.in_flight += caller is not None
        try:
            most = settings.max_body_bytes if caller else min(settings.max_body_bytes, MAX_ANONYMOUS_BYTES)
            await self._app(scope, await _with_body(receive, headers, most), send)
        finally:
            state.in_flight -= caller is not None
            self._busy[who] -= 1
            if not self._busy[who]:
                del self._busy[who]

    def _take_turn(self, who: str) -> None:
        rate, now = self._settings.rate_per_second, time.monotonic()
        left, since = self._allowance.pop(who, (max(rate, 1), now))
        left = min(left + (now - since) * rate, max(rate, 1))
        self._allowance[who] = left - (left >= 1), now
        if len(self._allowance) > MAX_REMEMBERED:
            del self._allowance[next(iter(self._allowance))]
        if left < 1:
            raise OverLimit(f"The limit is {rate:g} requests a second. Slow down.")


def _path_of(scope: Scope) -> str:
    return str(scope["path"].removeprefix(scope.get("root_path", "").rstrip("/")))


async def _with_body(receive: Receive, headers: dict[str, str], most: int) -> Receive:
    """Reads it whole, within the limits, and gives a `receive` that hands it on."""
    body, more, stated = bytearray(), True, headers.get("content-length", "")
    size = int(stated[:20]) if stated.isdecimal() else 0
    try:
        async with asyncio.timeout(BODY_TIMEOUT):
            while more and max(size, len(body)) <= most:
                if (message := await receive())["type"] != "http.request":
                    raise HTTPException(400, "The request broke off.")
                body += message.get("body", b"")
                more = message.get("more_body", False)
    except TimeoutError:
        raise HTTPException(408, f"The body did not come within {BODY_TIMEOUT:g} s.") from None
    if max(size, len(body)) > most:
        raise HTTPException(413, f"The body is over the limit of {most:,} bytes.")
    unread: list[Message] = [{"type": "http.request", "body": bytes(body)}]

    async def again() -> Message:
        return unread.pop() if unread else await receive()

    return again
