"""What an agent's tasks work with: the journal, and the role, gate, tools and model at the newest control version."""

import asyncio
import os
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Protocol

from acc_ray.core.control import Control
from acc_ray.core.errors import CodeUnavailable, JournalDamaged
from acc_ray.core.events import Request
from acc_ray.core.keys import ARBITER
from acc_ray.core.models import Model
from acc_ray.core.prompts import Backend, system_text
from acc_ray.core.roles import PinnedRole, bundle_in
from acc_ray.governance import secrets
from acc_ray.governance.gate import Gate, users_policy
from acc_ray.governance.scope import hidden_from
from acc_ray.governance.wasm import Policy
from acc_ray.journal.journal import Journal
from acc_ray.journal.writer import Writer
from acc_ray.models.backends import OpenBackend
from acc_ray.models.failover import Failover, out_of_zone
from acc_ray.runtime.dispatch import Dispatcher
from acc_ray.runtime.intake import Intake
from acc_ray.runtime.recall import Call, Recaller
from acc_ray.tools import oversized
from acc_ray.tools.bundle import unpack
from acc_ray.tools.code import Loader
from acc_ray.tools.toolbox import Servers, Toolbox

if TYPE_CHECKING:
    from acc_ray.drive.holdings import Holdings

COMMANDS_AT_ONCE = max(4, 2 * (os.cpu_count() or 1))
MAX_TOOL_THREADS = 4096  # made on demand; a call that queued could time out before it began


@dataclass(frozen=True)
class Kit:
    """One consistent view. A step takes it once and uses it throughout."""

    control: Control
    role: PinnedRole
    system: str
    gate: Gate
    models: Failover
    loaded: Toolbox | str  # or why the role's code cannot run
    takes_work: bool

    @property
    def toolbox(self) -> Toolbox:
        assert isinstance(self.loaded, Toolbox)
        return self.loaded


@dataclass(frozen=True)
class Outfit:
    """What differs between an agent in a process of its own and one in a test's."""

    load: Loader
    open_backend: OpenBackend
    call: Call
    owns_environment: bool


class Host(Protocol):
    """The agent, as a parent task needs it."""

    def may_linger(self) -> bool: ...

    def lingering(self, task_id: str) -> AbstractContextManager[None]: ...


class Desk:
    def __init__(
        self, journal: Journal, writer: Writer, agent_id: str, incarnation: str, outfit: Outfit, host: Host
    ) -> None:
        self.may_linger, self.lingering = host.may_linger, host.lingering
        self.intake = Intake(journal, lambda: writer)
        self.dispatcher = Dispatcher(journal, self.intake, outfit.call, in_actor=True)
        self._roles: dict[str, PinnedRole] = {}
        self.journal, self.writer, self.incarnation = journal, writer, incarnation
        self.halted = False
        self.threads = ThreadPoolExecutor(MAX_TOOL_THREADS, "tool")
        self.agent_id, self._role, self._outfit = agent_id, agent_id.rpartition("-")[0], outfit
        self.command_slots = asyncio.Semaphore(COMMANDS_AT_ONCE)
        self.recaller = Recaller(journal, writer, outfit.call, lambda: self.kit.control)
        self._servers = Servers()
        self._policy = Policy.load(journal.home.path / "cache")
        self._backends: dict[Model, Backend] = {}
        self._model_calls: deque[float] = deque()
        self._pacing = asyncio.Lock()
        self._holdings: Holdings | None = None
        self.kit = self._assemble(None)

    def refresh(self, control_version: int) -> None:
        if control_version > self.kit.control.version:
            self.kit, self._roles = self._assemble(self.kit), {}

    def role(self, name: str) -> PinnedRole:
        if name not in self._roles:
            self._roles[name] = self.kit.control.role(name)
        return self._roles[name]

    def kit_for(self, request: Request) -> Kit:
        """In a comparison, other words or models stand in. The gate and the tools stay those in force."""
        kit, check = self.kit, request.check
        if check is None or not check.side:
            return kit
        models = self._failover([Model(**each) for each in check.models], kit.role)
        return replace(kit, system=kit.system if check.system is None else check.system, models=models)

    def holdings(self) -> "Holdings | None":
        """None while the drive has never held anything, which then costs a task nothing."""
        if not self.kit.control.has_genomes:
            return None
        from acc_ray.drive.holdings import Holdings

        self._holdings = self._holdings or Holdings(self.journal)
        return self._holdings.catch_up(self.kit.control)

    async def pace_model_call(self) -> None:
        """Wait, first come first served, until this agent's share of the role's rate allows one more."""
        async with self._pacing:
            while rate := self.kit.role.setpoints.rate_limit_rpm / max(self.kit.role.replicas, 1):
                burst, now = max(1, int(rate)), time.monotonic()
                while self._model_calls and self._model_calls[0] < now - 60 * burst / rate:
                    self._model_calls.popleft()
                if len(self._model_calls) < burst:
                    return self._model_calls.append(now)
                await asyncio.sleep(0.05)

    async def close(self) -> None:
        self.dispatcher.close()
        for backend in self._backends.values():
            await backend.close()
        await self._servers.close()
        self.threads.shutdown(wait=False)
        await self.writer.close()

    def _assemble(self, old: Kit | None) -> Kit:
        control = self.journal.control()
        same_role = old and old.control.roles[self._role] == control.roles[self._role]
        role = control.role_of(self.agent_id)
        same_role = old and same_role and old.role.setpoints.max_result_chars == role.setpoints.max_result_chars
        secrets.learn(named := control.secret_names())
        if self._outfit.owns_environment:  # before any of the role's code is imported
            secrets.withhold(hidden_from(role, named))
        loaded = old.loaded if old and same_role and isinstance(old.loaded, Toolbox) else self._load_code(control, role)
        if not control.settings or control.settings.policy != self._policy.digest:
            loaded = "This agent's constitution is not the one in the journal. Run `acc down`, then `acc up`."
        models = self._failover(role.chain(self.agent_id), role)
        gate = Gate(self._policy, role, control, self.agent_id, users_policy(self.journal, control))
        return Kit(control, role, system_text(role), gate, models, loaded, self.agent_id in role.working_ids)

    def _failover(self, chain: Sequence[Model], role: PinnedRole) -> Failover:
        self._backends |= {model: self._outfit.open_backend(model) for model in {*chain} - self._backends.keys()}
        return Failover(chain, [self._backends[model] for model in chain], out_of_zone(chain, role.failover_zones))

    def _load_code(self, control: Control, role: PinnedRole) -> Toolbox | str:
        reader = oversized.reader(self.journal, role.setpoints.max_result_chars)
        try:
            roots, amend = control.roles[role.name].import_roots, partial(self._outfit.call, ARBITER, "amend")
            if bundle := bundle_in(roots):
                folder = unpack(self.journal.artifact, bundle, self.journal.home.path / "cache")
                roots = (str(folder), *roots[1:])
                if self._outfit.owns_environment:
                    os.chdir(folder)  # as in the job, for paths that are relative
            return Toolbox(
                role, roots, self._outfit.load, self._servers, self.recaller, reader, amend, self.journal.artifact
            )
        except (CodeUnavailable, JournalDamaged, OSError) as error:
            return str(error)
