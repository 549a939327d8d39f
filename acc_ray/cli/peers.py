"""`peers invite`, `join`, `list` and `remove`, and `bridge init`."""

from pathlib import Path
from typing import Annotated

import typer

import acc_ray as acc
from acc_ray.cli.output import AsJson, note, say, say_json, show
from acc_ray.cli.work import journal_with, text_of
from acc_ray.core.errors import BadInput

Name = Annotated[str, typer.Argument(metavar="PEER")]


def invite(
    name: Name,
    role: Annotated[list[str], typer.Option(help="A role that it may call. Give it once for each.")],
    rate: Annotated[float, typer.Option(help="Tasks a minute.")] = 60_000,
    days: Annotated[float, typer.Option(help="For how long the invite can be used.")] = 7,
) -> None:
    """Print a one-time invite for another collective. Keep it as you would a password."""
    say(journal_with(role).invite(name, role, rate_per_minute=rate, expires_in=days * 86_400))
    note(f"At {name}, run `acc peers join -` and paste that line.")


def join(invite: Annotated[str, typer.Argument(help="The invite, or - for standard input.")]) -> None:
    """Pin the key of the collective that made this invite, so that its roles can be called."""
    from acc_ray.bridge.invites import read_invite

    offers = read_invite(text := text_of(invite)).offers
    name = journal_with(()).join(text)
    say(f"Joined {name}. Its roles here: {', '.join(f'{name}/{role}' for role in offers)}.")
    note("If a role names these as delegates, `acc up` tells its model what they are for.")


def list_peers(as_json: AsJson = False) -> None:
    """Show each peer's link, grants and outbox."""
    peers = acc.connect(attach=False).peers()
    say_json([*peers]) if as_json else show(peers.tables()) if peers else say("There is no peer.")


def remove(name: Name) -> None:
    """Revoke a peer, cancel what it asked for, and fail what waits for it."""
    acc.connect(attach=False).remove_peer(name)
    say(f"{name} is removed.")


def init(
    edge: Annotated[list[str], typer.Option(help="An edge's collective. Give it once for each.")],
    host: Annotated[str, typer.Option(help="The name or address at which the edges reach this machine.")],
    into: Annotated[Path, typer.Option(help="Gets a folder for each collective.")] = Path("nats"),
    port: Annotated[int, typer.Option(min=1, max=65535, help="The hub's, on loopback.")] = 4222,
    leaf_port: Annotated[int, typer.Option(min=1, max=65535, help="The hub's, for the edges.")] = 7422,
    edge_port: Annotated[int, typer.Option(min=1, max=65535, help="Each edge's, on its loopback.")] = 4223,
) -> None:
    """On the hub: write NATS configurations for it and its edges, with keys, TLS and least rights."""
    from acc_ray.config.project import Project, checked_collective
    from acc_ray.core.errors import check_installed

    check_installed("nats", "nkeys")
    from acc_ray.bridge.nats_files import write_all

    hub = Project.load().collective(None)
    try:
        home, *edges = write_all(into, hub, [*map(checked_collective, edge)], host, port, leaf_port, edge_port)
    except OSError as error:
        raise BadInput(f"{error.filename} cannot be written: {error.strerror}. Choose another --into.") from None
    say(f"Wrote {home} for this hub, and {', '.join(map(str, edges))}. They hold secrets: copy each to its edge alone.")
    say(f"In each acc-config.yaml, name the folder, as here:\n\nsignaling:\n  folder: {home}\n  run_server: true")
