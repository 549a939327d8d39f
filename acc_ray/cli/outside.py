"""`serve`, `access` and `hooks`."""

import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import acc_ray as acc
from acc_ray.cli.output import AsJson, note, say, say_rows
from acc_ray.cli.specs import Binding
from acc_ray.cli.work import Mode, with_agents
from acc_ray.core.errors import BadInput, check_installed

Ranks = Annotated[
    list[str] | None,
    typer.Option("--role", help="requester, reviewer, reporter, monitor or operator; or one role for a requester."),
]
Roles = Annotated[list[str] | None, typer.Option("--only", metavar="ROLE", help="Keep it to these roles.")]
Untrusted = Annotated[bool, typer.Option("--untrusted", help="Its inputs taint their tasks.")]
Span = Annotated[str, typer.Option(metavar="SPAN", help="Such as 90s, 15m, 12h or 30d.")]
MaybeSpan = Annotated[str | None, typer.Option(metavar="SPAN", help="Such as 25s or 168h.")]


def serve(
    spec: Annotated[Path | None, typer.Argument(help="An ADL Agent to serve beside the collective's roles.")] = None,
    host: Annotated[str | None, typer.Option(help="127.0.0.1 unless you say otherwise.")] = None,
    port: Annotated[int | None, typer.Option(help="8080 unless you say otherwise.")] = None,
    role: Annotated[str | None, typer.Option(help="For sessions and A2A messages that name none.")] = None,
    tls_cert: str | None = None,
    tls_key: str | None = None,
    public_url: Annotated[str | None, typer.Option(help="Where callers reach it, for the agent card.")] = None,
    binding: Binding = None,
    max_concurrent_turns: int | None = None,
    max_sessions: int | None = None,
    session_ttl: MaybeSpan = None,
    shutdown_grace: MaybeSpan = None,
) -> None:
    """Serve the web console, OpenAI's API, A2A, sessions, ACP and webhooks."""
    for package in ("fastapi", "uvicorn", "a2a", "jinja2"):
        check_installed("gateway", package)
    from acc_ray.adl.runner import Runner
    from acc_ray.config.project import Project
    from acc_ray.gateway.server import Server

    given: dict[str, object] = {"host": host, "port": port, "role": role, "public_url": public_url}
    given |= {
        "tls_cert": tls_cert and str(Path(tls_cert).absolute()),
        "tls_key": tls_key and str(Path(tls_key).absolute()),
    }
    given |= {"max_sessions": max_sessions, "max_concurrent_turns": max_concurrent_turns}
    given |= {
        "session_ttl_s": session_ttl and seconds_in(session_ttl),
        "drain_s": shutdown_grace and seconds_in(shutdown_grace),
    }
    settings = Project.load().gateway().but(**{key: value for key, value in given.items() if value is not None})
    runner, server = Runner(spec, binding) if spec else None, Server(settings)

    def work(team: "acc.Collective") -> int:
        if settings.role:
            team.role(settings.role)
        for warning in runner.match.warnings if runner else ():
            note(warning["message"])
        if not team.access.list():
            note("Nobody has access yet. Run `acc access token NAME --role requester`.")
        if not (server.is_on_loopback or settings.tls_cert):
            note("Tokens travel unencrypted, unless a proxy in front adds TLS. See --tls-cert.")
        with team if runner and runner.adapter else acc.connect() as attached:  # the quick way to the agents
            server.run(attached, runner, lambda: say(f"{team.name} is served at {server.url}"))
        return 0

    runner.with_team(work) if runner else with_agents([settings.role] if settings.role else [], work)


def token(
    name: str, ranks: Ranks = None, only: Roles = None, expires: Span = "30d", untrusted: Untrusted = False
) -> None:
    """Print a new token. It is shown this once."""
    ranks, roles = _split(ranks, only)
    say(journal_handle().access.token(name, ranks, roles=roles, expires_in=seconds_in(expires), untrusted=untrusted))


def admit(
    principal: Annotated[str, typer.Argument(help="ISSUER:SUBJECT, proxy:USER or ISSUER:*")],
    ranks: Ranks = None,
    only: Roles = None,
    expires: Span = "365d",
    untrusted: Untrusted = False,
) -> None:
    """Let in someone for whom an issuer of JWTs, or the proxy, vouches."""
    from acc_ray.config.project import Project

    ranks, roles = _split(ranks, only)
    journal_handle().access.admit(principal, ranks, roles=roles, expires_in=seconds_in(expires), untrusted=untrusted)
    say(f"{principal} is admitted as {' and '.join(ranks)}.")
    settings, source = Project.load().settings.gateway, principal.partition(":")[0]
    if source not in (*(issuer.name for issuer in settings.issuers), "proxy" if settings.proxy else ""):
        note(f"That has no effect until the `gateway` settings name {source}.")


def revoke(holder: Annotated[str, typer.Argument(help="A name, an admitted principal or one grant's id.")]) -> None:
    """End grants, at once."""
    team = acc.connect(attach=False)
    say(f"Grants revoked: {team.access.revoke(holder)}.")
    if ":" in holder and team.access.admitted(holder):
        note(f"{holder} is still admitted, with all of {holder.partition(':')[0]}:*.")


def list_grants(as_json: AsJson = False) -> None:
    """List the grants in force."""
    say_rows("Grants", journal_handle().access.list(), as_json, "Nobody has access.")


def whoami(
    token: Annotated[str | None, typer.Argument(help="Or - for standard input. By default, ACC_TOKEN.")] = None,
    as_json: AsJson = False,
) -> None:
    """Say whom a token or a JWT stands for, and what it may do."""
    import asyncio

    from acc_ray.client.channel import operator_name
    from acc_ray.config.project import Project
    from acc_ray.governance import secrets

    if not (token := sys.stdin.readline().strip() if token == "-" else token or secrets.read("ACC_TOKEN")):
        owner = {"principal": operator_name(None), "ranks": ["operator"], "roles": ["*"], "by": "reading the home"}
        return say_rows("You", [owner], as_json)
    check_installed("gateway", "jwt")
    from acc_ray.gateway.identity import Identities, described

    caller = asyncio.run(Identities(acc.connect(attach=False).access, Project.load().gateway()).of_token(token))
    return say_rows("The token", [described(caller)], as_json)


def add_hook(
    name: str,
    role: Annotated[str | None, typer.Option(help="Inbound: the role that gets each request.")] = None,
    prompt: Annotated[str | None, typer.Option(help="Inbound: text that stands before the body.")] = None,
    mode: Mode = None,
    url: Annotated[str | None, typer.Option(help="Outbound: where events go.")] = None,
    url_env: Annotated[str | None, typer.Option(help="Outbound: the variable that holds a secret URL.")] = None,
    on: Annotated[
        list[str] | None, typer.Option(metavar="EVENT", help="Outbound: by default, decision.requested.")
    ] = None,
    secret_env: Annotated[str | None, typer.Option(help="The variable that holds the signing secret.")] = None,
    format: Annotated[str, typer.Option(help="generic or slack.")] = "generic",
) -> None:
    """Add or replace a webhook."""
    from acc_ray.governance import secrets

    given = {"role": role, "prompt": prompt, "mode": mode, "url": url, "url_env": url_env, "on": on and " ".join(on)}
    given |= {"format": format, "secret_env": secret_env}
    fields: dict[str, Any] = {key: value for key, value in given.items() if value}
    hook = acc.Hook(name, **fields)
    journal_handle().hooks.add(hook)
    say(
        f"`acc serve` takes its requests at /hooks/{name}."
        if role
        else f"{name} gets {', '.join(hook.on)} from now on."
    )
    for absent in (each for each in hook.secret_names if not secrets.read(each)):
        note(f"{absent} is not set here. Set it where you run `acc {'serve' if role else 'up'}`.")


def list_hooks(as_json: AsJson = False) -> None:
    """List the webhooks, with any problem in sending."""
    say_rows("Hooks", journal_handle().hooks.list(), as_json, "There are no hooks.")


def test(name: str) -> None:
    """Send an outbound hook a ping."""
    with acc.connect(attach=False) as team:
        team.hooks.test(name)
    say(f"{name} took the ping.")


def remove(name: str) -> None:
    """Remove a webhook."""
    acc.connect(attach=False).hooks.remove(name)
    say(f"Removed {name}.")


def journal_handle() -> "acc.Collective":
    from acc_ray.client.launch import journal_of_project

    return journal_of_project()


def _split(given: list[str] | None, only: list[str] | None) -> tuple[list[str], list[str]]:
    """What --role names is a rank, or else a role of the collective."""
    from acc_ray.config.project import Project
    from acc_ray.core.errors import suggest
    from acc_ray.core.grants import RANKS

    names = [name for each in given or () for name in each.replace(",", " ").split()]
    ranks, roles = [name for name in names if name.lower() in RANKS], [n for n in names if n.lower() not in RANKS]
    known = (
        {*journal_handle().roles(), *Project.load().startable_roles(), *Project.load().role_names()} if roles else ()
    )
    for name in (name for name in roles if name not in known):
        raise BadInput(f"{name!r} is neither a rank nor a role. {suggest(name, [*RANKS, *known])}")
    return ranks or ["requester"], [*roles, *(only or ())]


def seconds_in(span: str) -> float:
    units = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "": 1}
    if not re.fullmatch(r"(\d{1,9}(\.\d+)?[smhd])+|\d{1,9}", span := span.lower()):
        raise BadInput(f"{span!r:.40} is no span of time. Write it like 90s, 15m, 12h or 30d.")
    return sum(float(number) * units[unit] for number, unit in re.findall(r"([\d.]+)([smhd]?)", span))
