"""What the forms do. Each returns what to tell the person, or where to lead them."""

from collections.abc import Callable
from contextlib import suppress

from acc_ray.client import versions
from acc_ray.client.channel import new_id
from acc_ray.console.blocks import Badge, Block, Link, Note, listing
from acc_ray.console.governing import examined
from acc_ray.console.seat import Seat
from acc_ray.console.watching import number_in
from acc_ray.console.work import ROLES_OWN
from acc_ray.core import events as ev
from acc_ray.core.display import Table
from acc_ray.core.errors import BadInput, NotFound
from acc_ray.core.values import checked_input, parse_json
from acc_ray.runtime.deployment import Deployment

_ANSWERS = {
    "Approve": "approved",
    "Reject": "rejected",
    "Run it": "retry",
    "It is done": "done",
    "Fail the task": "fail",
}


def stop(seat: Seat, choice: str, reason: str = "") -> str:
    seat.team.stop_all(reason, by=seat.by)
    return "No call starts until you resume."


def resume(seat: Seat, choice: str) -> str:
    seat.team.resume(by=seat.by)
    return "Resumed."


def answer(seat: Seat, choice: str, id: str, reason: str = "") -> str:
    seat.visit.answer(id, _ANSWERS.get(choice, ""), reason)
    return f"Decision {id}: {_ANSWERS[choice]}."


def say(seat: Seat, choice: str, role: str, message: str, mode: str = ROLES_OWN, session: str = "") -> Link:
    options = {"session": session or f"s{new_id()[1:]}", "mode": None if mode == ROLES_OWN else mode}
    seat.channel.loop.block(seat.visit.submit(seat.visit.submission(role, message, wait=False, key=None, **options)))
    return Link("", "chat", session=options["session"] or "", mode=mode)


def steer(seat: Seat, choice: str, id: str) -> str:
    task = seat.team.task(id)
    task.retry(seat.by) if choice == "Retry" else task.cancel(seat.by)
    return f"The task is {task.state}."


def withdraw(seat: Seat, choice: str, rule: str) -> str:
    role, _, id = rule.partition(" ")
    seat.team.role(role).remove_rule(id, by=seat.by)
    return f"{id} is withdrawn."


def setpoint(seat: Seat, choice: str, role: str, name: str, value: str = "") -> str:
    live, number = seat.team.role(role), value
    with suppress(ValueError):
        number = parse_json(value)
    if choice == "Set":
        live.set({name: number}, by=seat.by)
    else:
        (live.pin if choice == "Pin" else live.reset)(name, by=seat.by)
    return f"{name} is {live.get()[name].value:,g}."


def edit(
    seat: Seat, choice: str, name: str, version: str, replicas: str, purpose: str, instructions: str, mode: str
) -> str:
    changes = {"purpose": purpose, "instructions": instructions, "mode": mode, "replicas": number_in(replicas.strip())}
    return _infused(seat, versions.from_an_edit(seat.journal, name, number_in(version), changes, seat.by))


def reload(seat: Seat, choice: str, name: str) -> str:
    if choice == "Roll back":
        return _infused(seat, versions.from_the_past(seat.journal, name, None, seat.by))
    return _infused(seat, versions.from_files(seat.journal, [name], seat.by).overriding())


def _infused(seat: Seat, deployment: Deployment) -> str:
    signed = versions.infuse(seat.channel, deployment)
    return " ".join(f"{name} is at version {version}." for name, version in signed.items()) or "Nothing has changed."


def install(seat: Seat, choice: str, name: str) -> str:
    if not name.strip().startswith("@"):
        raise BadInput("Name a pack of the catalogs, as @scope/name.")
    done = seat.team.packs.install(name.strip(), by=seat.by)
    return " ".join([f"Installed {', '.join(done.packs) or 'nothing new'}.", *done.notes])


def nudge(seat: Seat, choice: str, message: str) -> str:
    if len(checked_input(message)) > 4000:
        raise BadInput("A nudge may have 4,000 characters.")
    data = {"message": message, "priority": "normal", "requires_ack": True}
    seat.channel.loop.block(seat.channel.report([ev.Reported(seat.by, "acp", "nudged", data)]))
    return "The nudge is queued."


def job(seat: Seat, choice: str, name: str) -> str:
    if name not in _JOBS:
        raise NotFound(f"There is no job {name!r:.40}.")
    seat.jobs.start(name, lambda: _JOBS[name](seat))
    return ""


def _verify(seat: Seat) -> list[Block]:
    return [Note(str(found := seat.team.verify()), "good" if found.ok else "bad")]


def _scan(seat: Seat) -> list[Block]:
    def marked(table: Table) -> Table:
        return Table(table.title, table.columns, [[*row[:2], Badge(row[2]), *row[3:]] for row in table.rows])

    return [*map(marked, seat.team.scan().tables())]


def _evaluate(seat: Seat) -> list[Block]:
    return [Note(f"Passed: {(done := seat.team.evals.run()).score}.", "good" if done.ok else "bad")]


def _shop(seat: Seat) -> list[Block]:
    from acc_ray.drive.packs.catalogs import Shop

    shop = Shop(supply.catalogs if (supply := seat.channel.control().supply) else ())
    rows = ((each.name, each.version, catalog.id) for catalog in shop.catalogs for each in shop.listings(catalog))
    return listing("On offer", "pack, version, catalog", rows, "The catalogs are empty.")


_JOBS: dict[str, Callable[[Seat], list[Block]]] = {
    "verify": _verify,
    "scan": _scan,
    "evaluate": _evaluate,
    "shop": _shop,
    "doctor": examined,
}
