"""Who may do what from outside. A grant lists capability URIs, and whatever none of them covers is denied."""

from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import sha256

from acc_ray.core import events as ev
from acc_ray.core.errors import Forbidden
from acc_ray.core.grants import Rank, parse, wish_for
from acc_ray.core.roles import EVERY_ROLE

TOKEN_PREFIX = "acc_"


def capability(rank: str, role: str) -> str:
    return f"gateway:{rank}:role:{role}"


def token_digest(token: str) -> str:
    return sha256(token.encode(errors="replace")).hexdigest()


@dataclass(frozen=True)
class Caller:
    principal: str
    capabilities: frozenset[str] = frozenset()
    untrusted: bool = False  # its inputs taint their tasks
    expires_at: float = 0

    @classmethod
    def of(cls, principal: str, grants: Iterable[ev.GrantSigned], now: float) -> "Caller | None":
        """None if no grant is in force."""
        if not (held := [grant for grant in grants if grant.capabilities and now < grant.expires_at]):
            return None
        capabilities = frozenset(uri for grant in held for uri in grant.capabilities)
        return cls(principal, capabilities, any(g.untrusted for g in held), min(g.expires_at for g in held))

    @property
    def ranks(self) -> list[str]:
        return sorted({uri.split(":")[1] for uri in self.capabilities})

    @property
    def roles(self) -> list[str]:
        return sorted({uri.rpartition(":")[2] for uri in self.capabilities})

    @property
    def is_operator(self) -> bool:
        return capability("operator", EVERY_ROLE) in self.capabilities

    def may(self, rank: Rank, role: str | None = None) -> bool:
        """With no role named: for any."""
        if role is None:
            return self.is_operator or rank in self.ranks
        return any(parse(uri).covers(wish_for("gateway", rank, "role", role)) for uri in self.capabilities)

    def need(self, rank: Rank) -> None:
        if not self.may(rank):
            raise Forbidden(
                f"{self.principal} is no {rank}. An operator can run `acc access token NAME --role {rank}`."
            )
