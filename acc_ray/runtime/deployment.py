"""What a start or an infusion asks for, and the writes that make it so."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from acc_ray.core import events as ev
from acc_ray.core.control import Control, declared_digest
from acc_ray.core.errors import Refused
from acc_ray.core.keys import ARBITER
from acc_ray.core.peers import BRIDGE
from acc_ray.core.roles import PinnedRole, bundle_in
from acc_ray.core.values import JsonObject, digest_of
from acc_ray.governance.changes import change, new_keys
from acc_ray.journal.chain import artifact_digest
from acc_ray.journal.commit import Write
from acc_ray.journal.journal import Journal


@dataclass(frozen=True)
class Deployment:
    roles: list[JsonObject]  # pinned
    import_roots: dict[str, tuple[str, ...]]  # of each role that has code
    artifacts: list[bytes]
    settings: ev.Configured | None  # None: as they are
    policy: bytes | None = None  # the user's own. None: as it is.
    by: str = ""
    version: int | None = None  # of an update that is not from the files: the one that it must become
    overrides: bool = False  # an amendment or a rollback, though the files say nothing new
    packs: Sequence[ev.PackInstalled] = ()

    def overriding(self) -> "Deployment":
        return dataclasses.replace(self, overrides=True)

    def stale_actors(self, control: Control) -> set[str]:
        """Python cannot take back an import."""
        stale = (
            {BRIDGE} if control.settings and self.settings and control.settings.nats != self.settings.nats else set()
        )
        for definition in self._changed(control):
            if signed := control.roles.get(name := definition["name"]):
                old, roots = control.role(name), self.import_roots.get(name, ())
                new = PinnedRole(**definition)
                is_new = any(code.path and code not in old.code for code in new.code)
                is_new |= (bool(new.workspace), new.resources) != (bool(old.workspace), old.resources)  # for its node
                stale.update(old.agent_ids if is_new or bundle_in(signed.import_roots) != bundle_in(roots) else ())
        return stale

    def sign(self, journal: Journal) -> None:
        changed: dict[str, PinnedRole] = {}

        def events(control: Control) -> list[ev.Event]:
            found: list[ev.Event] = [self.settings] if self.settings and self.settings != control.settings else []
            found += [new for new in self.packs if getattr(control.packs.get(new.name), "artifact", "") != new.artifact]
            if self.policy and artifact_digest(self.policy) != (control.policy and control.policy.artifact):
                found.append(ev.PolicySigned(artifact_digest(self.policy), self.by))
            for definition in self._changed(control):
                found.append(self._signed(journal, control, definition))
                changed[definition["name"]] = PinnedRole(**definition)
            roles = {name: control.declared_role(name) for name in control.roles} | changed
            ids = [*(id for role in roles.values() for id in role.agent_ids), BRIDGE]
            return [*found, *new_keys(journal, control, ids)]

        change(journal, events, [*self.artifacts, *filter(None, [self.policy])])
        journal.commit(journal.key(ARBITER), _voided(journal, changed))

    def _changed(self, control: Control) -> list[JsonObject]:
        """An amendment or a rollback stands until the files say something new."""

        def is_new(definition: JsonObject) -> bool:
            if (signed := control.roles.get(name := definition["name"])) is None:
                return True
            same = [
                digest_of([signed.definition, signed.import_roots]),
                *[declared_digest(signed)] * (not self.overrides),
            ]
            return digest_of([definition, self.import_roots.get(name, ())]) not in same

        return [definition for definition in self.roles if self.version or is_new(definition)]

    def _signed(self, journal: Journal, control: Control, definition: JsonObject) -> ev.RoleSigned:
        old = control.roles.get(name := definition["name"])
        signed = replace(
            control.sign_role(journal.key(ARBITER), definition, self.import_roots.get(name, ())), by=self.by
        )
        if self.version not in (None, signed.version):
            raise Refused(f"Role {name!r} has changed meanwhile, and is left as it is. Look, and try again.")
        return replace(signed, declared=declared_digest(old)) if self.version and old else signed


def _voided(journal: Journal, changed: dict[str, PinnedRole]) -> list[Write]:
    """An approval was asked for certain code. Once that has changed, the task asks afresh."""
    writes = []
    for decision in journal.open_decisions() if changed else ():
        role = changed.get(journal.task_rows([decision.task])[0].role)
        asked = journal.record(decision.seq).body
        assert isinstance(asked, ev.DecisionRequested)
        if role and asked.type == "approval" and asked.pin:
            tool = role.tool_named.get(asked.tool)
            if tool is None or tool.digest != asked.pin:
                voided = ev.DecisionAnswered(asked.id, "voided", ARBITER, f"{asked.tool} has changed.")
                writes.append(Write(decision.task, [voided]))
    return writes
