"""Minting, narrowing and revoking grants. The gateway's tokens are among them."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from acc_ray.client.channel import Channel, operator_name
from acc_ray.core import events as ev
from acc_ray.core.control import Control
from acc_ray.core.display import clock
from acc_ray.core.errors import BadInput, NotFound, suggest
from acc_ray.core.grants import MAX_DEPTH, Capability, allows, chain_of, is_in_force, parse
from acc_ray.core.values import checked_name, checked_seconds
from acc_ray.governance.changes import change

WEEK = 7 * 86_400
LIMITS = ("expires", "max_hops", "min_eval", "sub", "topic")


@dataclass(frozen=True)
class GrantInfo:
    id: str
    holder: str
    capabilities: list[str]
    parent: str
    expires: str
    by: str


def new_grant_id() -> str:
    return f"g-{secrets.token_hex(6)}"


class Grants:
    """`team.grants`."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def mint(self, uri: str, holder: str, *, expires_in: float = WEEK, by: str | None = None) -> str:
        """For an agent, or for `peer:NAME`. Returns its id."""
        return self._sign(parse(uri), holder, expires_in, by, "")

    def narrow(
        self, id: str, uri: str, holder: str | None = None, *, expires_in: float = WEEK, by: str | None = None
    ) -> str:
        """A grant that keeps all of that one's limits, and ends with it at the latest."""
        parent, wanted = self.in_force(id), parse(uri)
        for own in map(parse, parent.capabilities):
            if own.covers(narrower := wanted.under(own)):
                return self._sign(narrower, holder or parent.holder, expires_in, by, id)
        raise BadInput(f"{wanted} would allow more than {' '.join(parent.capabilities)}. Ask for less.")

    def allows(self, id: str, uri: str) -> bool:
        """Limits in the URI are the facts that the grant's own are held against."""
        control = self._channel.control()
        return id in control.grants and allows(control, control.grants[id], parse(uri), time.time())

    def revoke(self, holder_or_id: str, *, by: str | None = None) -> int:
        """Returns how many grants have ended, with those that were narrowed from them."""
        grants = self.list()
        if not (ids := [grant.id for grant in grants if holder_or_id in (grant.holder, grant.id)]):
            raise NotFound(f"{holder_or_id!r} has no grant. {suggest(holder_or_id, {g.holder for g in grants})}")
        who = operator_name(by)
        change(self._channel.journal, lambda c: [replace(c.grants[id], capabilities=(), by=who) for id in ids])
        return len(grants) - len(self.list())

    def in_force(self, id: str) -> ev.GrantSigned:
        control = self._channel.control()
        if id not in control.grants or not is_in_force(control, control.grants[id], time.time()):
            raise NotFound(f"No grant {id!r} is in force. `acc grants list` shows those that are.")
        return control.grants[id]

    def list(self) -> Sequence[GrantInfo]:
        control = self._channel.control()
        held = (grant for grant in control.grants.values() if is_in_force(control, grant, time.time()))
        return [GrantInfo(g.id, g.holder, [*g.capabilities], g.parent, clock(g.expires_at), g.by) for g in held]

    def _sign(self, capability: Capability, holder: str, seconds: float, by: str | None, parent: str) -> str:
        limits, control = dict(capability.limits), self._channel.control()
        if capability.scheme == "gateway":
            raise BadInput("A grant for the gateway needs a token or an admission. Use `acc access`.")
        for key in limits.keys() - {*LIMITS}:
            raise BadInput(f"Nothing would ever meet the limit {key!r}. {suggest(key, LIMITS)}")
        _check_holder(control, checked_name("holder", holder))
        above = [*chain_of(control, control.grants[parent])] if parent else []
        if len(above) >= MAX_DEPTH:
            raise BadInput(f"A grant can be narrowed {MAX_DEPTH - 1} times over. Narrow an earlier one.")
        ends = [time.time() + checked_seconds("expires_in", seconds), float(limits.get("expires", "inf"))]
        until = min(*ends, *(each.expires_at for each in above))
        grant = ev.GrantSigned(new_grant_id(), holder, (str(capability),), until, operator_name(by), parent=parent)
        change(self._channel.journal, lambda _: [grant])
        return grant.id


def _check_holder(control: Control, holder: str) -> None:
    peers = [f"peer:{name}" for name in (*control.hosts, *control.invites)]
    if holder not in (known := [*peers, *(id for name in control.roles for id in control.role(name).agent_ids)]):
        raise NotFound(
            f"A grant is for an agent or for peer:NAME, and there is no {holder!r}. {suggest(holder, known)}"
        )
