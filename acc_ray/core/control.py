"""The collective's control state: the newest control event of each subject, at one version."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import assert_never

import msgspec

from acc_ray.core import events as ev
from acc_ray.core.errors import JournalDamaged, NotFound, suggest
from acc_ray.core.keys import ARBITER, Key, is_signed
from acc_ray.core.roles import PinnedRole
from acc_ray.core.values import JsonObject, digest_of


def subject_of(event: ev.ControlEvent) -> str:
    """A later event replaces an earlier one of the same subject."""
    match event:
        case ev.KeyRegistered(name=name) | ev.RoleSigned(name=name) | ev.AgentStarted(agent=name):
            return f"{event.kind}/{name}"
        case _:
            return event.kind


@dataclass
class Control:
    version: int = 0
    name: str = ""
    uuid: str = ""
    keys: dict[str, str] = field(default_factory=dict)
    roles: dict[str, ev.RoleSigned] = field(default_factory=dict)
    settings: ev.Configured | None = None
    stop: ev.StopChanged | None = None  # set while STOP ALL is in force

    @classmethod
    def of(cls, records: Iterable[ev.Record]) -> "Control":
        control = cls()
        for record in records:
            assert isinstance(record.body, ev.ControlEvent)
            control.apply(record.seq, record.body)
        return control

    def apply(self, seq: int, event: ev.ControlEvent) -> None:
        self.version = seq
        match event:
            case ev.CollectiveCreated():
                self.name, self.uuid, self.keys[ARBITER] = event.name, event.uuid, event.public_key
            case ev.KeyRegistered():
                self.keys[event.name] = event.public_key
            case ev.RoleSigned():
                self.roles[event.name] = event
            case ev.Configured():
                self.settings = event
            case ev.StopChanged():
                self.stop = event if event.stopped else None
            case ev.AgentStarted() | ev.CheckpointRestored() | ev.CheckpointsPruned():
                pass
            case _:
                assert_never(event)

    def role(self, name: str) -> PinnedRole:
        signed = self.roles.get(name)
        if signed is None:
            raise NotFound(f"Collective {self.name!r} has no role {name!r}. {suggest(str(name), self.roles)}")
        if not is_signed(self.keys[ARBITER], self._role_message(signed), signed.signature):
            raise JournalDamaged(f"Role {name!r} does not bear the arbiter's signature. Run `acc verify`.")
        return PinnedRole(**signed.definition)

    def secret_names(self) -> set[str]:
        return {name for role in map(self.role, self.roles) for name in role.secret_names}

    def sign_role(self, key: Key, definition: JsonObject, import_roots: tuple[str, ...]) -> ev.RoleSigned:
        name = definition["name"]
        version = self.roles[name].version + 1 if name in self.roles else 1
        unsigned = ev.RoleSigned(name, version, definition, import_roots, b"")
        return msgspec.structs.replace(unsigned, signature=key.sign(self._role_message(unsigned)))

    def _role_message(self, role: ev.RoleSigned) -> bytes:
        return digest_of(["role", self.uuid, role.name, role.version, role.definition, role.import_roots]).encode()
