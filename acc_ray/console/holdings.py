"""Memory, genomes, packs, peers and the agents outside."""

import time

from acc_ray.client.board import Board, agent_of
from acc_ray.client.reports import Reports
from acc_ray.console.blocks import Badge, Block, Field, Figures, Form, Link, Note, listing, span, task_link
from acc_ray.console.seat import Seat
from acc_ray.console.watching import PAGE
from acc_ray.drive.holdings import TIERS


def memory(seat: Seat, role: str = "", principal: str = "", words: str = "") -> list[Block]:
    control = seat.channel.control()
    if not (roles := [each for each in map(control.role, control.roles) if each.memory]):
        return [Note("No role has memory.")]
    names, reflexes = [each.name for each in roles], [(each, control.reflex_of(each)) for each in roles]
    fields = [
        Field("role", "Role", role, names),
        Field("principal", "Principal", principal),
        Field("words", "Words", words),
    ]
    hits = seat.team.memory(role or names[0], principal or None).recall(words, 20) if words.strip() else []
    rows = ((f"{m.score:.2f}", m.kind, m.text, m.citation, ", ".join(m.taint)) for m in hits)
    learned = (
        (r.name, signed.reason if signed else "none yet" if r.reflexes else "not asked for") for r, signed in reflexes
    )
    return [
        Form("memory", ["Search"], fields),
        *listing("Memories", "score, kind, text, source, taint", rows, "None is found." * bool(words)),
        *listing("Reflexes", "role, reflex", learned),
    ]


def genomes(seat: Seat, words: str = "") -> list[Block]:
    entries, held = seat.team.drive.entries(), seat.team.quarantine.list(limit=PAGE)
    best = seat.team.drive.query(words, PAGE) if words.strip() else sorted(entries, key=lambda e: (-e.stars, -e.entry))
    rows = (
        (
            f"{e.id}@{e.version}",
            f"{e.tier} {e.owner}",
            "★" * e.stars,
            f"{e.success_rate:.0%} of {e.encounters}" * bool(e.encounters),
            e.advice[:300],
        )
        for e in best[:PAGE]
    )
    waiting = (
        (Link(each.name or each.id, "inbox"), Badge(each.status), each.source, ", ".join(each.problems))
        for each in held
    )
    return [
        Figures({tier: f"{sum(each.tier == tier for each in entries):,}" for tier in TIERS}),
        *listing("In quarantine", "name, status, source, fails", waiting),
        Form("genomes", ["Search"], [Field("words", "Find those that fit a task", words)]),
        *listing("Genomes", "genome, tier, stars, succeeded, advice", rows, "There is none. See `acc drive scan`."),
    ]


def packs(seat: Seat) -> list[Block]:
    catalogs = supply.catalogs if (supply := seat.channel.control().supply) else ()
    installed = ((e.name, e.version, ", ".join(e.roles), e.signer or "unsigned", e.by) for e in seat.team.packs.list())
    listed = ((each.id, each.tier, each.path or each.url) for each in catalogs)
    actions = [
        Form("install", ["Install"], [Field("name", "@scope/name")]),
        *seat.jobs.shown("shop", "List their packs"),
    ]
    return [
        *listing("Packs", "pack, version, roles, signer, installed by", installed, "None is installed."),
        *listing("Catalogs", "catalog, tier, place", listed, "The collective was started with no .acc/catalogs.yaml."),
        *(actions if catalogs else ()),
    ]


def peers(seat: Seat) -> list[Block]:
    rows = (
        (p.name, Badge(f"{p.link} {p.via}"), p.outbox, ", ".join(p.we_may_call), ", ".join(p.it_may_call), p.problem)
        for p in seat.team.peers()
    )
    outbox = (
        (task_link(r.id), r.role, r.reason, span(time.time() - r.created_at)) for r in seat.journal.outbox()[:PAGE]
    )
    return [
        *listing(
            "Peers", "peer, link, outbox, we may call, it may call, problem", rows, "There is none. See `acc peers`."
        ),
        *listing("Outbox, the oldest first", "task, role, stage, age", outbox, "It is empty."),
    ]


def outside(seat: Seat) -> list[Block]:
    with seat.jobs.lock:
        seat.jobs.board = seat.jobs.board or Reports(seat.channel, "acp", Board)
        board = seat.jobs.board.now()
        activities = [*board.running.values(), *board.history][:PAGE]
    rows = (
        (agent_of(a), Badge(a["status"]), a["action"], a["target"], a["started"][:19].replace("T", " "))
        for a in activities
    )
    return [
        Note("Agents outside report this through ACP. None of it has passed the gate."),
        *listing("Activity", "agent, status, action, target, began", rows, "No agent has reported."),
        *listing("Todos", "todo, status", ((todo["content"], Badge(todo["status"])) for todo in board.todos)),
        *([Note(f"This nudge waits to be read: {board.nudge['message']}", "warn")] if board.nudge else []),
        Form("nudge", ["Nudge"], [Field("message", "A nudge for the primary agent")]),
    ]
