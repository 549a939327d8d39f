"""`up`, `down`, `node`, `keep`, `journal migrate` and `models pull`."""

import signal
import threading
from pathlib import Path
from typing import Annotated

import typer

import acc_ray as acc
from acc_ray.cli.output import note, say
from acc_ray.cli.work import stop_for_good
from acc_ray.core.errors import AccError, BadInput, NotFound, NotRunning


def up(
    foreground: Annotated[bool, typer.Option("--foreground", help="Stay until SIGTERM, as systemd expects.")] = False,
    drain: Annotated[float, typer.Option(min=0, help="Seconds that running tasks get at SIGTERM.")] = 30,
) -> None:
    """Start the collective, or apply changed files to it."""
    from acc_ray.config.project import DEFAULT_ROLE, Project

    ending = threading.Event()
    if foreground:
        signal.signal(signal.SIGTERM, lambda *_: ending.set())
    team = acc.start(standing=not foreground)
    status = team.status()
    say(f"{team.name} is up on {status.cluster}, with {', '.join(agent.id for agent in status.agents) or 'no agents'}.")
    names = (project := Project.load()).role_names()
    named = (role.name for role in project.named_by([*map(project.role, names)], ()))
    names += [role for role in team.roles() if team._channel.role(role).pack]
    for role in sorted({agent.role for agent in status.agents} - {*names, *named, DEFAULT_ROLE}):
        note(f"Role {role!r} is from an earlier start. To retire it, list it under `agents` with `replicas: 0`.")
    if not foreground:
        if status.ends_with_its_starter:
            note("Another process started that cluster, and the collective ends when that process does.")
        return team.close()
    signal.signal(signal.SIGINT, lambda *_: ending.set())
    while not ending.wait(1):
        if not (status := team.status()).running:
            team.close()
            if not status.lost:
                return say(f"{team.name} was stopped.")
            raise AccError(f"The Ray cluster of {team.name} has gone. Its tasks go on at the next start.")
    stop_for_good(team, drain)
    return say(f"{team.name} is down.")


def down(drain: Annotated[float, typer.Option(min=0, help="Seconds that running tasks get.")] = 30) -> None:
    """Stop the collective. Open tasks go on at its next start."""
    try:
        team = acc.connect()
    except (NotRunning, NotFound):
        return say("The collective is not running.")
    stop_for_good(team, drain)
    return say(f"{team.name} is down.")


def node(context: typer.Context) -> None:
    """Run `ray start` with the options that follow, and with nothing that calls out."""
    from acc_ray.runtime.ray_start import ray_start

    ray_start(context.args)


def keep() -> None:
    """Stay connected to Ray, and start a collective that lost its last cluster again on this one."""
    from acc_ray.client import keeper

    ending = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: ending.set())
    keeper.keep(ending)


def migrate(
    to: Annotated[str | None, typer.Option(help="A postgresql:// URL, or sqlite. By default, journal.url.")] = None,
) -> None:
    """Move a stopped collective's journal and keys to another engine or server."""
    from acc_ray.client import migration
    from acc_ray.config.project import Project

    if not (target := to or Project.load().settings.journal.url):
        raise BadInput("Say where to: --to postgresql://USER@HOST/DATABASE, or --to sqlite.")
    say(migration.migrate(None if target.lower() == "sqlite" else target))


def pull(
    model: Annotated[str | None, typer.Argument(help="A SmolLM2 Instruct repository or folder.")] = None,
    to: Annotated[Path | None, typer.Option(help="Also copy it here, for a machine that is offline.")] = None,
    embedder: Annotated[bool, typer.Option("--embedder", help="The memory's embedder instead.")] = False,
) -> None:
    """Download and convert the embedded model."""
    from acc_ray.config.project import Project
    from acc_ray.models.embedded.files import copy_to, embedder_files, prepare

    ready = embedder_files(download=True) if embedder else prepare(model or Project.load().embedded_model())
    say(str(copy_to(ready, to) if to else ready))
