"""The overview, the inbox and the audit chain."""

import difflib
import time
from contextlib import suppress

from acc_ray.client.follow import gist
from acc_ray.client.oversight import Decision
from acc_ray.console.blocks import (
    Badge,
    Block,
    Card,
    Diff,
    Field,
    Figures,
    Form,
    Link,
    Links,
    Note,
    line,
    listing,
    span,
    task_link,
    when,
)
from acc_ray.console.seat import Seat
from acc_ray.core import events as ev
from acc_ray.core.display import Table, clock
from acc_ray.core.errors import AccError, BadInput
from acc_ray.core.roles import UPDATE
from acc_ray.governance import secrets
from acc_ray.journal import news
from acc_ray.tools.workspace import Workspace

SAMPLE, PAGE, MAX_DIFF_CHARS = 1000, 50, 200_000


def overview(seat: Seat) -> list[Block]:
    status, found = seat.team.status(), list[Block]()
    if status.stopped:
        found.append(
            Note(f"STOP ALL is in force, {status.stopped if seat.caller.is_operator else 'and tasks wait.'}", "bad")
        )
    if not status.running:
        found.append(Note("The collective is not running. Run `acc up`, and open tasks go on.", "warn"))
    found += [
        Note(f"The {name} is down.", "bad") for name, pid in status.services.items() if status.running and not pid
    ]
    tasks = status.tasks
    counts = {
        "need a person": status.decisions,
        "open tasks": sum(count for state, count in tasks.items() if state not in ev.ENDED),
        "completed": tasks.get("completed", 0),
        "failed or blocked": tasks.get("failed", 0) + tasks.get("blocked", 0),
    }
    found.append(Figures({name: f"{count:,}" for name, count in counts.items()} | _pace(seat)))
    rows = (
        (
            a.id,
            Badge(a.state),
            a.tasks,
            "-" if a.drift is None else f"{a.drift:.2f}",
            a.level,
            a.why * seat.caller.is_operator,
        )
        for a in status.agents
    )
    stop = (
        Form("resume", ["Resume"])
        if status.stopped
        else Form("stop", ["STOP ALL"], [Field("reason", "Reason")], is_grave=True)
    )
    return (
        found
        + [stop] * seat.caller.is_operator
        + listing("Agents", "agent, state, tasks, drift, level, why", rows, "No role has agents.")
    )


def _pace(seat: Seat) -> dict[str, str]:
    """Of the tasks that ended in the last hour, or of the newest thousand."""
    now, found = time.time(), news.newest_endings(seat.journal, SAMPLE)
    recent = [(at, seconds, ended) for at, seconds, is_child, ended in found if at > now - 3600 and not is_child]
    minute = [at for at, *_ in found if at > now - 60]
    window = max(now - min(minute), 0.01) if len(minute) == SAMPLE else 60
    times = sorted(seconds for _, seconds, _ in recent)
    p50, p95 = (span(times[int(len(times) * share)]) if times else "-" for share in (0.5, 0.95))
    return {
        "tasks a minute": f"{len(minute) * 60 / window:,.0f}",
        f"latency (p95 {p95})": p50,
        f"tokens, last {len(recent):,} tasks": f"{sum(ended.usage.total_tokens for *_, ended in recent):,}",
        "of those, calls saved": f"{sum(ended.source == 'reflex' for *_, ended in recent):,}",
    }


def inbox(seat: Seat) -> list[Block]:
    waiting = seat.visit.decisions(limit=PAGE + 1)
    more = [Note(f"These are the oldest {PAGE}. More come as you answer.")] * (len(waiting) > PAGE)
    return [*(card_of(seat, each) for each in waiting[:PAGE]), *more] or [Note("Nothing needs you.", "good")]


def card_of(seat: Seat, decision: Decision) -> Card:
    task, args, diff = seat.journal.task(decision.task_id), decision.args, _diff(seat, decision)
    facts = {
        "why": decision.summary,
        **{
            f"· {name}": "(empty)" if value == "" else "null" if value is None else value
            for name, value in args.items()
        },
        "rules": ", ".join(decision.rule_ids),
        "taint": ", ".join(task.taint),
        "chain": " → ".join(decision.chain),
        "asked by": decision.principal,
        "task": task_link(decision.task_id) if seat.caller.is_operator else decision.task_id,
        "expires": decision.expires_at and clock(decision.expires_at),
    }
    buttons = ["Run it", "It is done", "Fail the task"] if decision.kind == "in_doubt" else ["Approve", "Reject"]
    form = Form("answer", buttons, [Field("reason", "Reason")], {"id": decision.id})
    title = f"{decision.kind.replace('_', ' ').capitalize()}: {decision.tool}"
    return Card(title, [Table.of("", facts, whole=True), *[Diff(diff)] * bool(diff), form])


def _diff(seat: Seat, decision: Decision) -> str:
    """Of what an edit would change, where that can be told."""
    args, before, after = decision.args, "", ""
    with suppress(AccError, OSError, LookupError):
        if decision.tool == UPDATE:
            role = seat.channel.role(args["role"])
            before = f"{role.purpose}\n\n{role.instructions}"
            after = "\n\n".join(
                getattr(role, key) if args.get(key) is None else args[key] for key in ("purpose", "instructions")
            )
        elif (role := seat.channel.role(decision.role)).workspace and role.tool_named[decision.tool].is_builtin:
            if decision.tool == "fs_edit":
                before, after = args["old"], args["new"]
            elif decision.tool == "fs_write":
                before, after = (
                    (Workspace(role.workspace).load(args["path"])[0] or b"").decode(errors="replace"),
                    args["content"],
                )
    if len(before) + len(after) > MAX_DIFF_CHARS:
        return ""
    return "\n".join(
        difflib.unified_diff(secrets.mask(before).splitlines(), after.splitlines(), "now", "if approved", lineterm="")
    )


def audit(seat: Seat, before: str = "") -> list[Block]:
    head = seat.journal.head().seq
    last = min(number_in(before) - 1, head) if before else head
    records = reversed(seat.journal.records_at(range(max(last - PAGE + 1, 1), last + 1)))
    rows = (
        (
            r.seq,
            when(r.at),
            r.kind,
            r.writer,
            task_link(r.task_id, f"…{r.task_id[-7:]}" * (len(r.task_id) > 8)) if r.task_id else "",
            line(gist(r.body), 70),
            _hash(seat, r),
        )
        for r in records
    )
    older = [Link("Older", "audit", before=str(last - PAGE + 1))] * (last > PAGE)
    return [
        Card(f"Verification of {head:,} events", seat.jobs.shown("verify", "Verify the chain")),
        *listing("Events", "event, time, kind, writer, task, what, hash", rows),
        Links([Link("Newest", "audit")] * bool(before) + older),
    ]


def _hash(seat: Seat, record: ev.Record) -> str:
    return (seat.journal.hash_at(record.seq) or b"").hex()[:8]


def number_in(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 18):
        raise BadInput(f"{text!r:.40} is no whole number.")
    return int(text)
