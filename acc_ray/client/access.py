"""Granting and revoking access from outside, and telling who a caller is."""

import re
import secrets
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from acc_ray.client.channel import Channel, operator_name
from acc_ray.client.grants import Grants, new_grant_id
from acc_ray.core import events as ev
from acc_ray.core.access import TOKEN_PREFIX, Caller, capability, token_digest
from acc_ray.core.control import Control
from acc_ray.core.display import clock
from acc_ray.core.errors import BadInput, suggest
from acc_ray.core.grants import RANKS, is_in_force
from acc_ray.core.roles import EVERY_ROLE
from acc_ray.core.values import checked_name, checked_seconds
from acc_ray.governance.changes import change

TOKEN_LIFE, ADMISSION_LIFE = 30 * 86_400, 365 * 86_400
Names = str | Sequence[str]


@dataclass(frozen=True)
class Grant:
    id: str
    holder: str
    kind: str  # "token" or "admission"
    ranks: list[str]
    roles: list[str]
    untrusted: bool
    expires: str
    by: str


class Access:
    """`team.access`. A change holds from the next request on, at every gateway."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._version, self._held = 0, dict[str, Sequence[ev.GrantSigned]]()

    def token(
        self,
        name: str,
        rank: Names = "requester",
        *,
        roles: Names = (),
        expires_in: float = TOKEN_LIFE,
        untrusted: bool = False,
        by: str | None = None,
    ) -> str:
        """The secret, of which only a digest is kept. Its bearer's tasks have `name` as their principal."""
        if not re.fullmatch(r"[^\s:/*]+", checked_name("name", name)):  # those mark issuers, hooks and peers
            raise BadInput(f"A token's name has no space, colon, slash or star, unlike {name!r}.")
        token = TOKEN_PREFIX + secrets.token_urlsafe(32)
        self._sign(name, rank, roles, expires_in, untrusted, by, token_digest(token))
        return token

    def admit(
        self,
        principal: str,
        rank: Names = "requester",
        *,
        roles: Names = (),
        expires_in: float = ADMISSION_LIFE,
        untrusted: bool = False,
        by: str | None = None,
    ) -> None:
        """Let in someone for whom an issuer or the proxy vouches, as `ISSUER:SUBJECT`, or all of them as `ISSUER:*`."""
        if not re.fullmatch(r"[\w-]+:(\*|[^*]+)", checked_name("principal", principal)):
            raise BadInput(f"Admit ISSUER:SUBJECT, proxy:USER or ISSUER:*, not {principal!r}. Others need a token.")
        if "operator" in (name.lower() for name in _listed(rank)):
            raise BadInput("No admission makes an operator. Give that person a token, with `acc access token`.")
        self._sign(principal, rank, roles, expires_in, untrusted, by, "")

    def revoke(self, holder_or_id: str, *, by: str | None = None) -> int:
        """Returns the number of grants that it ended."""
        return Grants(self._channel).revoke(holder_or_id, by=by)

    def bearer(self, token: str) -> Caller | None:
        grants = self._grants().get(token_digest(token), [])
        return Caller.of(grants[0].holder, grants, time.time()) if grants else None

    def admitted(self, principal: str) -> Caller | None:
        held = self._grants()
        grants = [*held.get(principal, ()), *held.get(f"{principal.partition(':')[0]}:*", ())]
        return Caller.of(principal, grants, time.time())

    def list(self) -> Sequence[Grant]:
        """Those in force."""
        return [
            Grant(g.id, g.holder, "token" if g.token else "admission", c.ranks, c.roles, g.untrusted, until, g.by)
            for g in _of_the_gateway(self._channel.control())
            if (c := Caller.of(g.holder, [g], time.time())) and (until := clock(g.expires_at))
        ]

    def _grants(self) -> dict[str, Sequence[ev.GrantSigned]]:
        """By a token's digest, or by the principal that is admitted."""
        if (control := self._channel.control()).version != self._version:
            held = defaultdict(list)
            for grant in _of_the_gateway(control):
                held[grant.token or grant.holder].append(grant)
            self._version, self._held = control.version, {**held}
        return self._held

    def _sign(
        self, holder: str, rank: Names, roles: Names, seconds: float, untrusted: bool, by: str | None, token: str
    ) -> None:
        ranks, named = [name.lower() for name in _listed(rank)], _listed(roles)
        for name in ranks or [""]:
            if name not in RANKS:
                raise BadInput(f"{name!r} is no rank. {suggest(name, RANKS)}")
        if named and not {"requester", "reviewer"}.issuperset(ranks):
            raise BadInput("Only a requester or a reviewer can be kept to some roles. Make two grants.")
        uris = tuple(capability(name, role) for name in ranks for role in named or [EVERY_ROLE])
        until = time.time() + checked_seconds("expires_in", seconds)
        grant = ev.GrantSigned(new_grant_id(), holder, uris, until, operator_name(by), token, untrusted)

        def events(control: Control) -> Sequence[ev.Event]:
            for role in named:
                check_role(control, role)
            earlier = (g.id for g in _of_the_gateway(control) if g.holder == holder and not token)  # which it replaces
            return [replace(grant, id=next(earlier, grant.id))]

        change(self._channel.journal, events)


def _of_the_gateway(control: Control) -> list[ev.GrantSigned]:
    held = (grant for grant in control.grants.values() if is_in_force(control, grant, time.time()))
    return [grant for grant in held if grant.capabilities[0].startswith("gateway:")]


def check_role(control: Control, role: str) -> None:
    """Before a collective's first start, any name may yet become a role."""
    if control.roles or not re.fullmatch(r"[\w/-]+", role):
        control.role(role)


def _listed(names: Names) -> list[str]:
    return names.replace(",", " ").split() if isinstance(names, str) else [n for each in names for n in _listed(each)]
