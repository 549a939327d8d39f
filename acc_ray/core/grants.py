"""Capabilities, and the one check of whether a grant allows something."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, get_args

from acc_ray.core import events as ev
from acc_ray.core.control import Control
from acc_ray.core.errors import BadInput, suggest

Rank = Literal["requester", "reviewer", "reporter", "monitor", "operator"]
RANKS: tuple[str, ...] = get_args(Rank)
_OWN_WORDS = (
    ("read", "write", "exec", "pull", "command"),
    ("object", "swarm", "agent", "lineage", "peer", "default", "control"),
)
_WORDS = dict.fromkeys(["drive", "dna", "backup", "mission"], _OWN_WORDS) | {"gateway": (RANKS, ("role",))}
_INCLUDES = {"write": ("read", "pull"), "exec": ("read", "pull", "write"), "operator": RANKS}
_CEILINGS, _FLOORS = ("max_hops", "expires"), ("min_eval",)
MAX_URI_CHARS, MAX_DEPTH = 1000, 16


@dataclass(frozen=True)
class Capability:
    """`scheme:action:kind:id[:key=value]...`"""

    scheme: str
    action: str
    kind: str
    id: str
    limits: tuple[tuple[str, str], ...] = ()

    def __str__(self) -> str:
        return ":".join([self.scheme, self.action, self.kind, self.id, *map("=".join, sorted(self.limits))])

    def covers(self, other: "Capability") -> bool:
        """Whether the other is this or narrower. A wish is checked the same way, with its facts as its limits."""
        theirs = dict(other.limits)
        return (
            (self.scheme, self.kind) == (other.scheme, other.kind)
            and other.action in (self.action, *_INCLUDES.get(self.action, ()))
            and self.id in ("*", other.id)
            and all(key in theirs and _is_within(key, value, theirs[key]) for key, value in self.limits)
        )

    def under(self, parent: "Capability") -> "Capability":
        """With those of the parent's limits that it does not name."""
        limits = dict(parent.limits) | dict(self.limits)
        return Capability(self.scheme, self.action, self.kind, self.id, (*sorted(limits.items()),))


def _is_within(key: str, limit: str, value: str) -> bool:
    if key in _CEILINGS:
        return float(value) <= float(limit)
    return float(value) >= float(limit) if key in _FLOORS else value == limit


@lru_cache(4096)
def parse(uri: str) -> Capability:
    found = re.fullmatch(r"(\w+):(\w+):(\w+):([^=\s]+?)((?::\w+=[^:=\s]+)*)", _spelt_out(uri[:MAX_URI_CHARS]), re.ASCII)
    if not found or len(uri) > MAX_URI_CHARS or not uri.isprintable():
        raise BadInput(f"{uri!r:.100} is no capability. Write scheme:action:kind:id, and then any :key=value.")
    scheme, action, kind, id, rest = found.groups()
    actions, kinds = _WORDS.get(scheme, ((), ()))
    for what, word, known in (("scheme", scheme, _WORDS), ("action", action, actions), ("kind", kind, kinds)):
        if word not in known:
            raise BadInput(f"A capability has no {what} {word!r}. {suggest(word, known)}")
    limits = dict(pair.split("=") for pair in rest.split(":")[1:])
    if len(limits) < rest.count(":"):
        raise BadInput(f"{uri!r:.100} names a limit twice. Name it once.")
    for key in limits.keys() & {*_CEILINGS, *_FLOORS}:
        if not re.fullmatch(r"\d+(\.\d+)?", limits[key], re.ASCII) or math.isinf(float(limits[key])):
            raise BadInput(f"{key} takes a number, not {limits[key]!r:.40}.")
    return Capability(scheme, action, kind, id, (*sorted(limits.items()),))


def _spelt_out(uri: str) -> str:
    return re.sub(r"^(drive:\w+):personal(?=:\w+=|$)", r"\1:default:main", uri)


def chain_of(control: Control, grant: ev.GrantSigned) -> Iterator[ev.GrantSigned]:
    """It, and each that it was narrowed from."""
    for _ in range(MAX_DEPTH):
        yield grant
        if not grant.parent:
            return
        grant = control.grants.get(grant.parent) or ev.GrantSigned(grant.parent, "", (), 0, "")
    yield ev.GrantSigned("", "", (), 0, "")


def is_in_force(control: Control, grant: ev.GrantSigned, now: float) -> bool:
    return all(
        each.capabilities and now < each.expires_at and control.is_arbiters(each) for each in chain_of(control, grant)
    )


def allows(control: Control, grant: ev.GrantSigned, wish: Capability, now: float) -> bool:
    """Every grant of its chain must, so none can allow more than its parent, whatever it says."""
    wish = Capability(wish.scheme, wish.action, wish.kind, wish.id, (*wish.limits, ("expires", str(now))))
    covered = (any(parse(uri).covers(wish) for uri in each.capabilities) for each in chain_of(control, grant))
    return is_in_force(control, grant, now) and all(covered)


def wish_for(scheme: str, action: str, kind: str, id: str, facts: Mapping[str, object] | None = None) -> Capability:
    return Capability(scheme, action, kind, id, tuple((key, str(value)) for key, value in (facts or {}).items()))
