"""The part of a collective's handle with which an operator governs it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from acc_ray.client import agents
from acc_ray.client.channel import Channel
from acc_ray.client.grants import Grants
from acc_ray.client.setpoints import LiveRole
from acc_ray.config.project import StrPath
from acc_ray.core.rules import Rule
from acc_ray.core.values import JsonObject
from acc_ray.governance.evidence import PROGRAMS
from acc_ray.journal.journal import Journal
from acc_ray.journal.verify import Verification, verify

if TYPE_CHECKING:
    from acc_ray.client.compliance import Scan
    from acc_ray.client.drive import Drive
    from acc_ray.client.evals import Evals
    from acc_ray.client.packs import Packs
    from acc_ray.client.policy import Explanation
    from acc_ray.client.quarantine import Quarantine
    from acc_ray.client.versions import Version
    from acc_ray.governance.replay import Replay


class Governing:
    """What loads the gate is imported on first use."""

    _channel: Channel
    _journal: Journal

    def role(self, name: str) -> LiveRole:
        return LiveRole(self._channel, name)

    def agent(self, id: str) -> agents.AgentHandle:
        return agents.AgentHandle(self._channel, id)

    @cached_property
    def drive(self) -> "Drive":
        from acc_ray.client.drive import Drive

        return Drive(self._channel)

    @property
    def quarantine(self) -> "Quarantine":
        from acc_ray.client.quarantine import Quarantine

        return Quarantine(self._channel)

    @property
    def packs(self) -> "Packs":
        from acc_ray.client.packs import Packs

        return Packs(self._channel)

    @property
    def evals(self) -> "Evals":
        from acc_ray.client.evals import Evals

        return Evals(self._channel)

    @property
    def grants(self) -> Grants:
        return Grants(self._channel)

    def history(self, role: str) -> list["Version"]:
        from acc_ray.client import versions

        return versions.history(self._journal, role)

    def rollback(self, role: str, version: int | None = None, *, by: str | None = None) -> int:
        """Sign an earlier version, by default the last, as the next one. Returns its number."""
        from acc_ray.client import versions

        return versions.infuse(self._channel, versions.from_the_past(self._journal, role, version, by))[role]

    def rotate_key(self, name: str, *, by: str | None = None) -> str:
        """Of the arbiter, the operator or an agent. Returns the new public key."""
        from acc_ray.client import versions

        return versions.rotate(self._journal, name, by)

    def replay(
        self,
        role: str | None = None,
        *,
        rules: Sequence[Rule] = (),
        setpoints: Mapping[str, object] | None = None,
        policy: StrPath | None = None,
        after: int = 0,
    ) -> "Replay":
        """Which past decisions these would have changed. With none, which defy the policy of their day."""
        from acc_ray.client.policy import try_on_history

        return try_on_history(self._journal, role, rules, setpoints or {}, Path(policy) if policy else None, after)

    def explain(self, task_id: str) -> list["Explanation"]:
        from acc_ray.client.policy import explain

        return explain(self._journal, task_id)

    def ingest_evidence(
        self,
        events: Iterable[JsonObject],
        *,
        enforce: bool = False,
        programs: Sequence[str] = (),
        by: str | None = None,
    ) -> agents.Ingested:
        """`programs` are the beginnings of more paths that may be run."""
        return agents.ingest(self._journal, events, enforce, (*PROGRAMS, *programs), by)

    def scan(self, *frameworks: StrPath, propose: bool = False) -> "Scan":
        """Shipped frameworks by name, and others by their files. With none, all that are shipped."""
        from acc_ray.client.compliance import scan

        return scan(self._journal, [*map(str, frameworks)], propose)


def verified(journal: Journal, seals: Sequence[StrPath], policy: bool) -> Verification:
    found = verify(journal, [Path(seal) for seal in seals])
    if not (policy and found.ok):
        return found
    from acc_ray.governance.replay import Candidate, replay

    replayed = replay(journal, Candidate())
    for change in replayed.changes[:1]:
        problem = f"it records {change.was} for {change.action}, and the policy of its day says {change.would_be}"
        return Verification(False, change.event - 1, 0, change.event, f"{problem}, by {[*change.rule_ids]}")
    return replace(found, decisions=replayed.decisions, unchecked=replayed.unchecked)
