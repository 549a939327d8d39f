"""The console's pages as HTML, and its forms."""

import asyncio
import hmac
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import parse_qsl, urlencode

import jinja2
from fastapi import APIRouter, Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from acc_ray.console.blocks import Block, Link, Note, tone_of
from acc_ray.console.pages import PAGES, act, draw
from acc_ray.console.seat import Jobs, Seat
from acc_ray.core.display import inert
from acc_ray.core.drawing import lines, svg
from acc_ray.core.errors import AccError, BadInput, Forbidden, NotFound
from acc_ray.gateway.errors import explained
from acc_ray.gateway.state import State
from acc_ray.gateway.web.login import LIFE, ROOT

HERE = Path(__file__).parent
ASSETS = {"console.css": "text/css", "console.js": "text/javascript", "icon.svg": "image/svg+xml"}
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def href(page: str, query: Mapping[str, str]) -> str:
    """Relative, so that a proxy may put it under any prefix."""
    return f"./{page}?{urlencode({name: value for name, value in query.items() if value})}".removesuffix("?")


def routes(state: State) -> APIRouter:
    router, jobs, logins = APIRouter(include_in_schema=False), Jobs(), state.logins
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(HERE), autoescape=True, trim_blocks=True, lstrip_blocks=True, auto_reload=False
    )
    templates.finalize = lambda value: (
        inert(value) if isinstance(value, str) and not hasattr(value, "__html__") else value
    )
    templates.globals |= {"href": href, "tone_of": tone_of, "svg": svg, "lines": lines, "PAGES": PAGES, "zip": zip}
    templates.globals |= {"kind": lambda thing: type(thing).__name__, "collective": state.team.name}

    def seat_of(request: Request) -> Seat | None:
        return Seat(state.team, caller, jobs) if (caller := request.scope["acc"][1]) else None

    def html(
        request: Request, name: str, notes: Sequence[Block] = (), status: int = 200, typed: Mapping[str, str] = {}
    ) -> Response:
        if (seat := seat_of(request)) is None or name == "login":
            page = templates.get_template("page.html").render(name="login", title="Log in", notes=notes)
            return HTMLResponse(page, status if name == "login" else 401, HEADERS)
        try:
            blocks = draw(seat, name, request.query_params)
        except (AccError, UnicodeError) as error:
            (status, message), blocks = _explained(seat, error), []
            notes = [*notes, Note(message, "bad")]
        page = templates.get_template("page.html").render(
            name=name,
            title=PAGES[name].title if name in PAGES else "Not found",
            menu={key: each for key, each in PAGES.items() if each.group and seat.caller.may(each.rank)},
            blocks=blocks,
            notes=notes,
            typed=typed,
            here=href(name, request.query_params),
            is_live=bool(blocks) and PAGES[name].is_live,
            who=seat.by,
            proof=logins.proof(seat.by, request.headers),
            waiting=len(seat.journal.open_decisions()) if seat.caller.is_operator else 0,
            is_stopped=seat.channel.control().stop is not None,
        )
        return HTMLResponse(page, status, HEADERS)

    @router.get("/")
    @router.get(ROOT)
    async def enter() -> Response:
        return RedirectResponse(f".{ROOT}/")

    @router.get(ROOT + "/")
    async def home(request: Request) -> Response:
        allowed = (name for name, page in PAGES.items() if (seat := seat_of(request)) and seat.caller.may(page.rank))
        return RedirectResponse(f"./{next(allowed, 'login')}", 303)

    @router.get(ROOT + "/{name}")
    def get(request: Request, name: str) -> Response:
        if name in ASSETS:
            return Response(
                (HERE / name).read_bytes(), headers={"Cache-Control": "max-age=300"}, media_type=ASSETS[name]
            )
        return html(request, name)

    @router.post(ROOT + "/login")
    async def log_in(request: Request) -> Response:
        try:
            host = request.headers.get("origin", "").partition("://")[2]
            is_ours = host in (request.headers.get("host"), request.headers.get("x-forwarded-host"))
            if "origin" in request.headers and "sec-fetch-site" not in request.headers and not is_ours:
                raise Forbidden("Another site's page may not log you in.")
            await state.identities.of_token(token := (await _form(request)).get("token", "").strip())
        except AccError as error:
            return html(request, "login", [Note(explained(error)[1], "bad")], explained(error)[0])
        schemes = (request.url.scheme, request.headers.get("x-forwarded-proto"), (state.settings.public_url or "")[:5])
        response = RedirectResponse("./", 303)
        response.set_cookie(
            logins.cookie,
            logins.sealed(token),
            LIFE,
            path=None,
            secure="https" in schemes,
            httponly=True,
            samesite="strict",
        )
        return response

    @router.post(ROOT + "/{name}")
    async def post(request: Request, name: str) -> Response:
        """To the page that the form is on, which comes again with the outcome."""
        if (seat := seat_of(request)) is None:
            return html(request, name)
        given = await _form(request)
        try:
            if not hmac.compare_digest(
                given.pop("proof", "").encode(), logins.proof(seat.by, request.headers).encode()
            ):
                raise Forbidden("That form is not from this login's pages. Load the page, and try again.")
            if (action := given.pop("do", "")) == "logout":
                (response := RedirectResponse("./login", 303)).set_cookie(logins.cookie, max_age=0, path=None)
                return response
            if name not in PAGES:
                raise NotFound(f"There is no page {name!r:.40}.")
            outcome = await asyncio.to_thread(act, seat, action, given)
        except (AccError, UnicodeError) as error:
            status, message = _explained(seat, error)
            return await asyncio.to_thread(html, request, name, [Note(message, "bad")], status, given)
        if isinstance(outcome, Link):
            return RedirectResponse(href(outcome.page, outcome.query), 303)
        return await asyncio.to_thread(html, request, name, [Note(outcome, "good")] * bool(outcome))

    return router


def _explained(seat: Seat, error: Exception) -> tuple[int, str]:
    status, message = explained(error)
    return status, str(error) if seat.caller.is_operator else message


async def _form(request: Request) -> dict[str, str]:
    try:
        pairs = parse_qsl((await request.body()).decode(), keep_blank_values=True, max_num_fields=50)
    except ValueError:
        raise BadInput("That is no form.") from None
    return {name: value.replace("\r\n", "\n") for name, value in pairs}
