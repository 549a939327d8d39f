"""The collective's control state: the newest control event of each subject, at one version."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import TypeVar, assert_never

import msgspec

from acc_ray.core import events as ev
from acc_ray.core.catalogs import Supply
from acc_ray.core.errors import BadInput, JournalDamaged, NotFound, suggest
from acc_ray.core.hooks import Hook
from acc_ray.core.keys import ARBITER, Key, is_signed
from acc_ray.core.ladder import on_level
from acc_ray.core.memories import Index
from acc_ray.core.peers import Nats, RemoteRole, peer_of
from acc_ray.core.roles import BENCHED, PinnedRole
from acc_ray.core.rules import Rule
from acc_ray.core.setpoints import with_values
from acc_ray.core.telemetry import Telemetry
from acc_ray.core.values import JsonObject, digest_of

Pattern = ev.NoteSigned | ev.ReflexSigned
Door = ev.GrantSigned | ev.HookSigned
Governing = ev.SetpointsSigned | ev.RuleSigned | ev.PolicySigned | ev.EvidenceSigned | ev.AgentMoved
Signed = Pattern | Door | Governing | ev.GenomeStored
_S = TypeVar("_S", bound=Signed)
_is_signed = lru_cache(1024)(is_signed)  # the same few are checked for task after task


@lru_cache(1024)
def _pinned(definition: bytes) -> PinnedRole:
    return PinnedRole(**msgspec.json.decode(definition))


def declared_digest(signed: ev.RoleSigned) -> str:
    """Of the role as a start last declared it, whatever has been approved since."""
    return signed.declared or digest_of([signed.definition, signed.import_roots])


def subject_of(event: ev.ControlEvent) -> str:
    """A later event replaces an earlier one of the same subject."""
    match event:
        case (
            ev.KeyRegistered(name=name)
            | ev.KeyRotated(name=name)
            | ev.RoleSigned(name=name)
            | ev.SetpointsSigned(role=name)
            | ev.EvidenceSigned(agent=name)
            | ev.GrantSigned(id=name)
            | ev.HookSigned(name=name)
            | ev.AgentMoved(agent=name)
            | ev.AgentStarted(agent=name)
            | ev.ReflexSigned(role=name)
            | ev.PauseChanged(task=name)
            | ev.PeerInvited(name=name)
            | ev.PeerPinned(card=ev.Card(name=name))
            | ev.PeerJoined(card=ev.Card(name=name))
            | ev.PeerRemoved(name=name)
            | ev.LinkChanged(name=name)
            | ev.PackInstalled(name=name)
        ):
            return f"{event.kind}/{name}"
        case ev.RuleSigned():
            return f"{event.kind}/{event.role}/{event.id}"
        case _:
            return event.kind


@dataclass
class Control:
    version: int = 0
    name: str = ""
    uuid: str = ""
    keys: dict[str, str] = field(default_factory=dict)
    roles: dict[str, ev.RoleSigned] = field(default_factory=dict)
    former_keys: dict[str, tuple[str, ...]] = field(default_factory=dict)
    setpoints: dict[str, ev.SetpointsSigned] = field(default_factory=dict)
    rules: dict[tuple[str, str], ev.RuleSigned] = field(default_factory=dict)  # by role and id
    policy: ev.PolicySigned | None = None
    evidence: dict[str, ev.EvidenceSigned] = field(default_factory=dict)
    grants: dict[str, ev.GrantSigned] = field(default_factory=dict)
    signed_hooks: dict[str, ev.HookSigned] = field(default_factory=dict)
    places: dict[str, ev.AgentMoved] = field(default_factory=dict)
    reflexes: dict[str, ev.ReflexSigned] = field(default_factory=dict)
    paused: dict[str, bool] = field(default_factory=dict)  # by task
    hosts: dict[str, ev.PeerJoined] = field(default_factory=dict)  # the peers that this one may call
    invites: dict[str, ev.PeerInvited] = field(default_factory=dict)
    guests: dict[str, ev.Card] = field(default_factory=dict)  # those that took up an invite
    redeemed: dict[str, str] = field(default_factory=dict)
    revoked: dict[str, ev.Card | None] = field(default_factory=dict)
    links: dict[str, ev.LinkChanged] = field(default_factory=dict)
    packs: dict[str, ev.PackInstalled] = field(default_factory=dict)
    restored: ev.Restored | None = None
    settings: ev.Configured | None = None
    stop: ev.StopChanged | None = None  # set while STOP ALL is in force
    seqs: dict[str, int] = field(default_factory=dict)  # by subject
    _in_force: dict[str, PinnedRole] = field(default_factory=dict)

    @classmethod
    def of(cls, records: Iterable[ev.Record]) -> "Control":
        control = cls()
        for record in records:
            assert isinstance(record.body, ev.ControlEvent)
            control.apply(record.seq, record.body)
        return control

    def apply(self, seq: int, event: ev.ControlEvent) -> None:
        self.version = self.seqs[subject_of(event)] = seq
        self._in_force.clear()
        match event:
            case ev.CollectiveCreated():
                self.name, self.uuid, self.keys[ARBITER] = event.name, event.uuid, event.public_key
            case ev.KeyRegistered():
                self.keys[event.name] = event.public_key
            case ev.RoleSigned():
                self.roles[event.name] = event
            case ev.KeyRotated():
                self.keys[event.name], self.former_keys[event.name] = event.public_key, event.former
            case ev.SetpointsSigned():
                self.setpoints[event.role] = event
            case ev.RuleSigned():
                self.rules[event.role, event.id] = event
            case ev.PolicySigned():
                self.policy = event
            case ev.EvidenceSigned():
                self.evidence[event.agent] = event
            case ev.GrantSigned():
                self.grants[event.id] = event
            case ev.HookSigned():
                self.signed_hooks[event.name] = event
            case ev.AgentMoved():
                self.places[event.agent] = event
            case ev.ReflexSigned():
                self.reflexes[event.role] = event
            case ev.PauseChanged():
                self.paused[event.task] = event.paused
            case ev.PeerInvited():
                self.invites[event.name] = event
            case ev.PeerPinned(card=card):
                self.guests[card.name], self.redeemed[card.name] = card, event.invite
            case ev.PeerJoined():
                self.hosts[event.card.name] = event
            case ev.PeerRemoved(name=name):
                self.revoked[name] = self.guests.pop(name, None)
                self.invites.pop(name, None)
                self.hosts.pop(name, None)
            case ev.LinkChanged():
                self.links[event.name] = event
            case ev.PackInstalled():
                self.packs[event.name] = event
            case ev.Restored():
                self.restored = event
            case ev.Configured():
                self.settings = event
            case ev.StopChanged():
                self.stop = event if event.stopped else None
            case (
                ev.AgentStarted()
                | ev.CheckpointRestored()
                | ev.CheckpointsPruned()
                | ev.Forgotten()
                | ev.DriveChanged()
            ):
                pass
            case _:
                assert_never(event)

    def role(self, name: str) -> PinnedRole:
        """As it is in force: with the live setpoints and rules, and with its agents as they stand."""
        if "/" in name:
            self.check_bridge()
            if name not in (offered := self.offers):
                fix = suggest(name, offered) if offered else "Join one with `acc peers join`."
                raise NotFound(f"No peer of {self.name!r} offers the role {name!r}. {fix}")
            return self.remote_role(name)
        if name not in self._in_force:
            self._in_force[name] = self._adjusted(self.declared_role(name))
        return self._in_force[name]

    def role_of(self, agent: str) -> PinnedRole:
        """As that agent runs it."""
        role = self.role(name := agent.rpartition("-")[0])
        return on_level(role, self.places[agent], self.roles[name].version) if agent in self.places else role

    def declared_role(self, name: str) -> PinnedRole:
        signed = self.roles.get(name)
        if signed is None:
            raise NotFound(f"Collective {self.name!r} has no role {name!r}. {suggest(str(name), self.roles)}")
        if not self.is_signed_by(ARBITER, self.role_message(signed), signed.signature):
            raise JournalDamaged(f"Role {name!r} does not bear the arbiter's signature. Run `acc verify`.")
        return _pinned(msgspec.json.encode(signed.definition))

    def _adjusted(self, role: PinnedRole) -> PinnedRole:
        if held := self.setpoints.get(role.name):
            role = with_values(role, self._checked(held).values)
        rules = (self._checked(signed).rule for (name, _), signed in self.rules.items() if name == role.name)
        role = role.with_rules(Rule(**rule) for rule in rules if rule)
        places = [self._checked(place) for id, place in self.places.items() if id.rpartition("-")[0] == role.name]
        if successors := {place.agent: place.successor for place in places if place.successor}:
            role = role.but(successors=successors)
        levels = {place.agent: BENCHED if place.isolated or place.successor else place.level for place in places}
        blocked = [id for id in role.agent_ids if self.broken_by(id) and self._checked(self.evidence[id]).enforced]
        if any(id not in blocked and levels.get(id) != BENCHED for id in role.agent_ids):  # else the gate denies them
            levels |= dict.fromkeys(blocked, BENCHED)
        if levels := {id: levels[id] for id in role.agent_ids if levels.get(id)}:
            role = role.but(levels=levels)
        return role.but(has_policy=True) if self.users_policy else role

    def _checked(self, event: _S) -> _S:
        if not self.is_arbiters(event):
            raise JournalDamaged(f"A {event.kind} event does not bear the arbiter's signature. Run `acc verify`.")
        return event

    @property
    def users_policy(self) -> str | None:
        return self._checked(self.policy).artifact if self.policy else None

    def version_of(self, role: str) -> int:
        return self.roles[role].version if role in self.roles else 0

    def setpoints_of(self, role: str) -> ev.SetpointsSigned:
        return self.setpoints.get(role) or ev.SetpointsSigned(role, {})

    def has_agent(self, agent: str) -> bool:
        return (name := agent.rpartition("-")[0]) in self.roles and agent in self.role(name).agent_ids

    def place_of(self, agent: str) -> ev.AgentMoved:
        if not self.has_agent(agent):
            known = (id for name in self.roles for id in self.role(name).agent_ids)
            raise NotFound(f"There is no agent {agent!r}. {suggest(agent, known)}")
        return self.places.get(agent) or ev.AgentMoved(agent)

    def must_restart(self, agent: str) -> bool:
        return agent in self.places and self.seqs.get(f"agent.started/{agent}", 0) <= self.places[agent].cleared_at

    def broken_by(self, agent: str) -> tuple[str, ...]:
        """The rules that runtime evidence shows it to have broken."""
        findings = self.evidence[agent].findings if agent in self.evidence else ()
        return tuple(sorted({finding.rule for finding in findings if finding.rule}))

    def baseline_from(self, role: str) -> int:
        """The event after which a role's answers show what it should be like."""
        vouched = (place.vouched_at for id, place in self.places.items() if id.rpartition("-")[0] == role)
        return max([self.seqs[f"role.signed/{role}"], *vouched])

    def keys_of(self, name: str) -> tuple[str, ...]:
        """What a former key signed in its time still holds."""
        return self.keys.get(name, ""), *self.former_keys.get(name, ())

    def is_signed_by(self, name: str, message: bytes, signature: bytes) -> bool:
        return any(_is_signed(key, message, signature) for key in self.keys_of(name))

    def remote_role(self, name: str) -> RemoteRole:
        """Whether or not it is still offered."""
        host = self.hosts.get(peer_of(name))
        fields: JsonObject = {"rules": host.rules if host else (), "memory": False, "max_parallel_tasks": 1024}
        return RemoteRole(name, **fields, has_policy=bool(self.users_policy))

    def grant_of(self, card: ev.Card) -> ev.PeerInvited | None:
        return self.invites.get(card.name) if self.guests.get(card.name) == card else None

    def check_bridge(self) -> None:
        if self.is_shut:
            raise BadInput(f"The bridge of {self.name!r} is shut. Set agent.bridge_enabled to true, and run `acc up`.")

    @property
    def offers(self) -> dict[str, str]:
        """The purpose of each `peer/role` that may be called."""
        return {f"{peer}/{role}": text for peer, host in self.hosts.items() for role, text in host.offers.items()}

    @property
    def is_shut(self) -> bool:
        return bool(self.settings and self.settings.bridge_shut)

    @property
    def nats(self) -> Nats | None:
        return Nats(**self.settings.nats) if self.settings and self.settings.nats else None

    @property
    def supply(self) -> Supply | None:
        return Supply(**self.settings.supply) if self.settings and self.settings.supply else None

    @property
    def has_genomes(self) -> bool:
        return "drive.changed" in self.seqs

    @cached_property
    def telemetry(self) -> Telemetry:
        return Telemetry(**(self.settings and self.settings.telemetry) or {})

    @property
    def nats_problem(self) -> str:
        return self.links[""].problem if "" in self.links else ""

    @property
    def needs_bridge(self) -> bool:
        has_work = self.hosts or self.invites or self.revoked or (self.nats and self.nats.run_server)
        return bool(has_work) and not self.is_shut

    def secret_names(self) -> set[str]:
        of_hooks = (hook.secret_names for hook in self.hooks.values())
        return self.index.secret_names.union(*(self.role(name).secret_names for name in self.roles), *of_hooks)

    @property
    def hooks(self) -> dict[str, Hook]:
        return {name: Hook(**hook) for name, each in self.signed_hooks.items() if (hook := self._checked(each).hook)}

    @property
    def index(self) -> Index:
        return Index(**self.settings.index) if self.settings and self.settings.index else Index()

    @property
    def index_name(self) -> str:
        return f"v{digest_of([self.uuid, self.index.identity, self.settings.rebuilds if self.settings else 0])[:24]}"

    def reflex_of(self, role: PinnedRole) -> ev.ReflexSigned | None:
        """The arbiter's last word on it, unless the role has since been told to behave otherwise."""
        signed = self.reflexes.get(role.name)
        return signed if signed and signed.behaviour == role.behaviour and self.is_arbiters(signed) else None

    def sign(self, key: Key, event: _S) -> _S:
        return msgspec.structs.replace(event, signature=key.sign(self._message(event)))

    def is_arbiters(self, event: Signed) -> bool:
        return self.is_signed_by(ARBITER, self._message(event), event.signature)

    def _message(self, event: Signed) -> bytes:
        as_read = ev.decode_event(ev.encode_event(msgspec.structs.replace(event, signature=b"")))  # 0 comes back as 0.0
        return digest_of([self.uuid, as_read]).encode()

    def sign_role(self, key: Key, definition: JsonObject, import_roots: tuple[str, ...]) -> ev.RoleSigned:
        name = definition["name"]
        version = self.version_of(name) + 1
        unsigned = ev.RoleSigned(name, version, definition, import_roots, b"")
        return msgspec.structs.replace(unsigned, signature=key.sign(self.role_message(unsigned)))

    def role_message(self, role: ev.RoleSigned) -> bytes:
        return digest_of(["role", self.uuid, role.name, role.version, role.definition, role.import_roots]).encode()
