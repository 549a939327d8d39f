"""`status`, `logs` and `verify`. They read the journal, and need nothing running."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import acc_ray as acc
from acc_ray.cli.output import AsJson, say, say_json, show

if TYPE_CHECKING:
    from acc_ray.core.events import Record

LINE_CHARS = 200


def status(
    metrics: Annotated[bool, typer.Option("--metrics", help="Add the observer's figures for the last minute.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show agents, tasks and open decisions. Exits with 1 unless all is up."""
    import msgspec

    from acc_ray.core.display import Table

    with acc.connect(attach=metrics) as team:
        found, figures = team.status(), msgspec.to_builtins(team.metrics()) if metrics else []
    if as_json:
        say_json(msgspec.to_builtins(found) | {"healthy": found.healthy} | ({"metrics": figures} if metrics else {}))
    else:
        show(
            [*found.tables(), Table("Last minute", [*figures[0]] if figures else (), [[*f.values()] for f in figures])]
        )
    raise typer.Exit(0 if found.healthy else 1)


def logs(
    task: Annotated[str | None, typer.Argument(help="Show this task's events, all of them.")] = None,
    last: Annotated[int, typer.Option("--last", "-n", min=0, help="How many of the newest events.")] = 40,
    after: Annotated[int | None, typer.Option(min=0, max=2**62, help="Every event past this number.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on as events come.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one whole event a line.")] = False,
) -> None:
    """Show the journal's events."""
    from acc_ray.client.follow import gist
    from acc_ray.core.display import clock

    team = acc.connect(attach=False)
    source = team.task(task) if task else team
    cursor = after if after is not None else 0 if task else max(team.status().events - last, 0)
    records: Iterable[Record] = source.follow(cursor) if follow else source.events(cursor)
    for record in records:
        if as_json:
            place = {"seq": record.seq, "at": record.at, "task_id": record.task_id, "writer": record.writer}
            say_json(place | {"kind": record.kind, "body": record.body}, indent=-1)
        else:
            what = " ".join(gist(record.body)[:LINE_CHARS].split())
            say(f"{record.seq:>6}  {clock(record.at)}  {record.task_id or '-':<25}  {record.kind:<21}  {what}".rstrip())


def verify(
    seal: Annotated[list[Path] | None, typer.Option(help="Also check against this exported seal.")] = None,
    export_seal: Annotated[Path | None, typer.Option(help="If it verifies, write a seal of its head here.")] = None,
    policy: Annotated[bool, typer.Option("--policy", help="Also ask the gate of the day about each decision.")] = False,
    as_json: AsJson = False,
) -> None:
    """Check the journal's chain, signatures and seals, offline."""
    found = acc.verify(seals=seal or (), policy=policy)
    if found.ok and export_seal:
        acc.connect(attach=False).export_seal(export_seal)
    say_json(found) if as_json else say(str(found))
    raise typer.Exit(0 if found.ok else 1)
