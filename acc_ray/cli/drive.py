"""`drive`, `quarantine` and `grants`. But for `evolve`, they need only the journal."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import acc_ray as acc
from acc_ray.cli.output import AsJson, note, say, say_json, say_rows, show
from acc_ray.cli.outside import Span, journal_handle, seconds_in
from acc_ray.cli.work import with_agents

if TYPE_CHECKING:
    from collections.abc import Sequence

    from acc_ray.client.drive import Entry, Ingested

Name = Annotated[str, typer.Argument(metavar="GENOME", help="Its id, id@version, hash or entry.")]
Tier = Annotated[str, typer.Option(help="swarm, personal or dna.")]
Agent = Annotated[str, typer.Option(help="Whose personal or dna tier.")]
Reason = Annotated[str, typer.Option(help="For the record.")]
Holder = Annotated[str, typer.Option("--to", help="An agent, or peer:NAME.")]


def status(as_json: AsJson = False) -> None:
    """Count the genomes, and show the last changes."""
    from acc_ray.core.display import Table

    found = (team := journal_handle()).drive.status()
    found["in quarantine"] = len(team.quarantine.list())
    if as_json:
        return say_json({key.replace(" ", "_"): value for key, value in found.items()})
    changes = [[line] for line in found.pop("changes")]
    return show([Table("Drive", (), [*found.items()]), Table("Changes", ("what",), changes)])


def list_genomes(tier: str | None = None, as_json: AsJson = False) -> None:
    """List the genomes."""
    _say_entries(journal_handle().drive.entries(tier), as_json, "The drive is empty.")


def add(
    id: str,
    advice: str,
    about: Annotated[list[str], typer.Option(help="The kind of input that it is for. Give it once for each.")],
    version: str = "1.0.0",
    tier: Tier = "swarm",
    agent: Agent = "",
) -> None:
    """Write a genome yourself."""
    added = journal_handle().drive.add(acc.Genome.of(id, advice, about=about, version=version), tier=tier, agent=agent)
    _say_entries(added, False, "The tier has that, or a newer version.")


def scan(role: str | None = None, as_json: AsJson = False) -> None:
    """Distil genomes from work that went well."""
    _say_entries(journal_handle().drive.scan(role), as_json, "There is nothing new to distil.")


def query(
    text: str, k: int = 5, agent: str | None = None, principal: str | None = None, as_json: AsJson = False
) -> None:
    """Find the genomes that fit a task."""
    _say_entries(journal_handle().drive.query(text, k, agent=agent, principal=principal), as_json, "None fits.")


def ingest(folder: Path, tier: Tier = "swarm", agent: Agent = "", as_json: AsJson = False) -> None:
    """Take in genomes. Those of others go to quarantine."""
    _say_ingested(journal_handle().drive.ingest(folder, tier=tier, agent=agent), as_json)


def export(folder: Path, genomes: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    """Write genomes, by default the swarm's, as signed folders."""
    say("\n".join(map(str, journal_handle().drive.export(folder, *genomes or ()))) or "The swarm tier is empty.")


def sync(folder: Path, as_json: AsJson = False) -> None:
    """Exchange the swarm tier with other collectives, through a shared folder."""
    _say_ingested(journal_handle().drive.sync(folder), as_json)


def pull(grant: str, as_json: AsJson = False) -> None:
    """Bring what a grant lets an agent have into quarantine."""
    _say_ingested(journal_handle().drive.pull(grant), as_json)


def promote(name: Name, to: Tier = "swarm", agent: Agent = "") -> None:
    """Propose that a genome go to another tier."""
    id = (team := journal_handle()).drive.promote(name, to, agent=agent)
    show(table for decision in team.decisions() if decision.id == id for table in decision.tables())
    say(f"To do it, run: acc oversight approve {id}")


def lineage(name: Annotated[str, typer.Argument(help="An agent or a genome.")], as_json: AsJson = False) -> None:
    """Show an agent's ancestors and their DNA, or a genome's versions."""
    say_rows(name, journal_handle().drive.lineage(name), as_json)


def remove(name: Name) -> None:
    """Take a genome out of its tiers."""
    say(f"Entries removed: {journal_handle().drive.remove(name)}.")


def evolve(
    name: Name,
    role: Annotated[str, typer.Option(help="The role that its cases run on.")],
    advice: Annotated[str | None, typer.Option(help="The variant, if no role is to write one.")] = None,
    proposer: Annotated[str | None, typer.Option(help="The role that writes it, if not --role.")] = None,
    as_json: AsJson = False,
) -> None:
    """Try other advice on a genome's cases, and keep it if it passes more."""

    def work(team: "acc.Collective") -> int:
        say_rows("Evolution", [team.drive.evolve(name, role, advice=advice, proposer=proposer)], as_json)
        return 0

    journal_handle().drive.find(name)
    with_agents([role, *filter(None, [proposer])], work)


def snapshot(pin: Annotated[bool, typer.Option("--pin", help="Keep it for good.")] = False) -> None:
    """Mark what the tiers hold now."""
    say(str(journal_handle().drive.snapshot(pinned=pin)))


def snapshots(as_json: AsJson = False) -> None:
    """List the snapshots that are retained."""
    from acc_ray.core.display import clock

    rows = [asdict(each) | {"at": clock(each.at)} for each in journal_handle().drive.snapshots()]
    say_rows("Snapshots", rows, as_json, "There is no snapshot.")


def pin(snapshot: int, off: Annotated[bool, typer.Option("--off", help="Unpin it.")] = False) -> None:
    """Keep a snapshot for good."""
    journal_handle().drive.pin(snapshot, not off)


def restore(snapshot: int) -> None:
    """Make the tiers hold what they did at a snapshot."""
    say(f"Entries changed: {journal_handle().drive.restore(snapshot)}.")


def list_held(
    all: Annotated[bool, typer.Option("--all", help="The closed ones too.")] = False, as_json: AsJson = False
) -> None:
    """List what waits in quarantine."""
    held = journal_handle().quarantine.list(all)
    names = ("id", "status", "name", "source", "received")
    rows = [{key: getattr(each, key) for key in names} | {"fails": " ".join(each.problems)} for each in held]
    say_rows("Quarantine", held if as_json else rows, as_json, "Nothing is in quarantine.")


def show_held(id: str, as_json: AsJson = False) -> None:
    """Show an entry, with all that a model would be told of it."""
    from acc_ray.core.display import Table

    held = journal_handle().quarantine.show(id)
    say_json(held) if as_json else show([Table.of(id, asdict(held), whole=True)])


def validate(id: str, as_json: AsJson = False) -> None:
    """Run the checks again. Exits with 1 if one fails."""
    problems = journal_handle().quarantine.validate(id)
    say_json(problems) if as_json else say("\n".join(map(": ".join, problems.items())) or "It passes the checks.")
    raise typer.Exit(bool(problems))


def approve(
    id: str,
    reason: Reason = "",
    allow_unsigned: Annotated[bool, typer.Option("--allow-unsigned", help="For one that you ingested.")] = False,
) -> None:
    """Let it in, if it passes the checks."""
    journal_handle().quarantine.approve(id, reason, allow_unsigned=allow_unsigned)
    say(f"{id} is approved.")


def reject(
    id: str,
    reason: Reason = "",
    hostile: Annotated[bool, typer.Option("--hostile", help="Refuse this content for good, under any name.")] = False,
) -> None:
    """Keep it out."""
    journal_handle().quarantine.reject(id, reason, hostile=hostile)
    say(f"{id} is {'marked as hostile' if hostile else 'rejected'}.")


def hold(id: str, reason: Reason = "", release: Annotated[bool, typer.Option("--release")] = False) -> None:
    """Keep anyone from approving it for now."""
    journal_handle().quarantine.hold(id, reason, release=release)
    say(f"{id} is {'pending' if release else 'held'}.")


def mint(uri: str, holder: Holder, expires: Span = "7d") -> None:
    """Make a grant, and print its id."""
    say(journal_handle().grants.mint(uri, holder, expires_in=seconds_in(expires)))


def narrow(id: str, uri: str, holder: Holder = "", expires: Span = "7d") -> None:
    """Make a grant that allows part of what another does."""
    say(journal_handle().grants.narrow(id, uri, holder or None, expires_in=seconds_in(expires)))


def check(id: str, uri: str) -> None:
    """Say whether a grant allows something. Exits with 1 if not."""
    say("allowed" if (is_allowed := journal_handle().grants.allows(id, uri)) else "denied")
    raise typer.Exit(not is_allowed)


def revoke(id: Annotated[str, typer.Argument(help="A grant's id, or its holder.")]) -> None:
    """End a grant, and all that were narrowed from it."""
    say(f"Grants revoked: {journal_handle().grants.revoke(id)}.")


def list_grants(as_json: AsJson = False) -> None:
    """List the grants in force."""
    say_rows("Grants", journal_handle().grants.list(), as_json, "There is no grant.")


def _say_entries(entries: "Sequence[Entry]", as_json: bool, if_none: str) -> None:
    brief = [{key: value for key, value in asdict(each).items() if key not in ("hash", "match")} for each in entries]
    say_rows("Genomes", entries if as_json else brief, as_json, if_none)


def _say_ingested(found: "Ingested", as_json: bool) -> None:
    if as_json:
        return say_json(found)
    quarantine = journal_handle().quarantine
    for why in found.refused:
        note(why)
    for name in found.stored:
        say(f"Stored {name}.")
    for held in map(quarantine.show, found.quarantined):
        say(f"{held.id} {held.status}: {held.name or 'no genome'}. {' '.join(held.problems.values())}".strip())
    return note("See `acc quarantine show ID`." if found.quarantined else "" if found.stored else "Nothing is new.")
