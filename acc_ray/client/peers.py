"""Peers, as a person invites, joins, lists and removes them. The journal is all that this needs."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass

from acc_ray.bridge.envelope import Identity
from acc_ray.bridge.invites import Invite, read_invite
from acc_ray.client.channel import Channel, operator_name
from acc_ray.config.project import checked_collective
from acc_ray.core import events as ev
from acc_ray.core.control import Control
from acc_ray.core.display import Displayed, Table, clock
from acc_ray.core.errors import BadInput, NotFound, check_installed, suggest
from acc_ray.core.peers import BRIDGE, RemoteRole, abandoned, guest_prefix, peer_of
from acc_ray.core.rules import Rule
from acc_ray.core.values import checked_seconds
from acc_ray.journal.cancelling import cancellations
from acc_ray.journal.commit import Write
from acc_ray.journal.journal import Journal
from acc_ray.journal.leases import Leases
from acc_ray.runtime.holder import holder_of


@dataclass(frozen=True)
class Peer:
    name: str
    link: str  # up, down, invited or shut
    via: str  # ray or nats
    we_may_call: list[str]
    it_may_call: list[str]
    rate_per_minute: float | None
    outbox: int
    oldest: str | None
    key: str | None
    problem: str


class Peers(list[Peer], Displayed):
    def tables(self) -> list[Table]:
        rows = [
            (
                p.name,
                f"{p.link} {p.via}".strip(),
                ", ".join(p.we_may_call),
                ", ".join(p.it_may_call),
                p.outbox,
                p.oldest,
                p.problem,
            )
            for p in self
        ]
        return [Table("Peers", ("peer", "link", "we may call", "it may call", "outbox", "oldest", "problem"), rows)]


def invite(channel: Channel, name: str, roles: Sequence[str], rate: float, expires_in: float, by: str | None) -> str:
    control, names = _open(channel.journal), [roles] if isinstance(roles, str) else [*roles]
    if checked_collective(name) == control.name:
        raise BadInput(f"{name!r} is this collective. Name the one that is to call it.")
    if not names or any("/" in str(role) for role in names):
        raise BadInput(f"Name the roles of this collective that {name} may call. {suggest('', control.roles)}")
    if isinstance(rate, bool) or not isinstance(rate, int | float) or not 0 < rate <= 10**9:
        raise BadInput(f"The rate takes a number of tasks a minute, above 0, and not {rate!r:.40}.")
    offers = {role: channel.role(role).purpose[:300] for role in names}
    made = Invite(_card(channel.journal, control), name, offers, os.urandom(32))
    expires_at = time.time() + checked_seconds("expires_in", expires_in)
    invited = ev.PeerInvited(name, made.key.public, (*offers,), float(rate), expires_at, operator_name(by))
    channel.journal.write(channel.key, Write(None, [invited]))
    return str(made)


def join(channel: Channel, text: str, rules: Sequence[Rule], by: str | None) -> str:
    from acc_ray.governance.gate import check_patterns
    from acc_ray.governance.wasm import Policy

    control, given = _open(channel.journal), read_invite(text)
    if given.guest != control.name:
        raise BadInput(f"That invite is for {given.guest!r}, and this is {control.name!r}. Ask for one in this name.")
    if (known := control.hosts.get(given.host.name)) and known.card != given.host:
        name = given.host.name
        raise BadInput(f"{name!r} is pinned with another key. If it is truly new, run `acc peers remove {name}` first.")
    checked = RemoteRole(checked_collective(given.host.name), rules=rules)
    if any(rule.on != "input" for rule in checked.rules):
        raise BadInput('A rule for a peer reads what is about to leave. Give it on="input".')
    if checked.rules:
        check_patterns(Policy.load(channel.journal.home.path / "cache"), checked)
    ticket, stored = (
        given.ticket_for(_card(channel.journal, control)),
        [r.model_dump(mode="json") for r in checked.rules],
    )
    joined = ev.PeerJoined(given.host, given.offers, ticket, (*stored,), operator_name(by))
    channel.journal.write(channel.key, Write(None, [joined]))
    channel.forget_roles()
    return given.host.name


def remove(channel: Channel, name: str, by: str | None) -> None:
    journal, who = channel.journal, operator_name(by)
    if name not in (known := [peer.name for peer in peers_of(journal)]):
        raise NotFound(f"There is no peer {name!r}. {suggest(str(name), known)}")
    theirs = journal.task_rows([task_id for task_id in journal.open_ids() if task_id.startswith(guest_prefix(name))])
    writes = [Write(None, [ev.PeerRemoved(name, who)]), *cancellations(journal, theirs, who)]
    for task in journal.tasks([row.id for row in journal.outbox() if peer_of(row.role) == name]):
        writes.append(Write(task.id, abandoned(task, RemoteRole(name))))
    journal.commit(channel.key, writes, patient=False)
    channel.forget_roles()


def peers_of(journal: Journal) -> Peers:
    control, found, outbox = journal.control(), Peers(), journal.outbox()
    is_running = holder_of(journal) is not None and BRIDGE in Leases(journal).live()
    hint = "" if control.nats or not is_running else ". For another cluster, set signaling.folder."
    for name in sorted({*control.hosts, *control.invites}):
        joined, invited = control.hosts.get(name), control.invites.get(name)
        link = control.links.get(name, ev.LinkChanged(name, ""))
        link = link if is_running else ev.LinkChanged(name, "", "Its bridge is not running.")
        card = joined.card if joined else control.guests.get(name)
        waiting = [row.created_at for row in outbox if peer_of(row.role) == name]
        peer = Peer(
            name=name,
            link="shut" if control.is_shut else "invited" if card is None else "up" if link.way else "down",
            via=link.way,
            we_may_call=[*joined.offers] if joined else [],
            it_may_call=[*invited.roles] if invited else [],
            rate_per_minute=invited.rate_per_minute if invited else None,
            outbox=len(waiting),
            oldest=clock(min(waiting)) if waiting else None,
            key=card.key if card else None,
            problem="" if link.way else (is_running and control.nats_problem) or (link.problem + hint if card else ""),
        )
        found.append(peer)
    return found


def _open(journal: Journal) -> Control:
    (control := journal.control()).check_bridge()
    if control.nats:
        check_installed("nats")
    return control


def _card(journal: Journal, control: Control) -> ev.Card:
    return Identity(control.name, journal.vault.key(BRIDGE, create=True)).card
