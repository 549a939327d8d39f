"""What an agent's tasks work with: the journal, and the role, gate, tools and model at the newest control version."""

import asyncio
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from acc_ray.core.control import Control
from acc_ray.core.errors import CodeUnavailable
from acc_ray.core.prompts import Backend, system_text
from acc_ray.core.roles import Model, PinnedRole
from acc_ray.governance.gate import Gate
from acc_ray.governance.wasm import Policy
from acc_ray.journal.journal import Journal
from acc_ray.journal.writer import Writer
from acc_ray.models.backends import OpenBackend
from acc_ray.tools import oversized
from acc_ray.tools.code import Loader
from acc_ray.tools.toolbox import Toolbox

MAX_TOOL_THREADS = 4096  # made on demand; a call that queued could time out before it began


@dataclass(frozen=True)
class Kit:
    """One consistent view. A step takes it once and uses it throughout."""

    control: Control
    role: PinnedRole
    system: str
    gate: Gate
    backend: Backend
    loaded: Toolbox | str  # or why the role's code cannot run

    @property
    def toolbox(self) -> Toolbox:
        assert isinstance(self.loaded, Toolbox)
        return self.loaded


class Desk:
    def __init__(
        self, journal: Journal, writer: Writer, role: str, incarnation: str, load: Loader, open_backend: OpenBackend
    ) -> None:
        self.journal, self.writer, self.incarnation = journal, writer, incarnation
        self.halted = False
        self.threads = ThreadPoolExecutor(MAX_TOOL_THREADS, "tool")
        self._role, self._load, self._open_backend = role, load, open_backend
        self._policy = Policy.load(journal.home.path / "cache")
        self._backends: dict[Model, Backend] = {}
        self._model_calls: deque[float] = deque()
        self._pacing = asyncio.Lock()
        self.kit = self._assemble(None)

    def refresh(self, control_version: int) -> None:
        if control_version > self.kit.control.version:
            self.kit = self._assemble(self.kit)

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
        for backend in self._backends.values():
            await backend.close()
        self.threads.shutdown(wait=False)
        await self.writer.close()

    def _assemble(self, old: Kit | None) -> Kit:
        control = self.journal.control()
        same_role = old and old.control.roles[self._role] == control.roles[self._role]
        role = old.role if old and same_role else control.role(self._role)
        loaded = old.loaded if old and same_role and isinstance(old.loaded, Toolbox) else self._load_code(control, role)
        if not control.settings or control.settings.policy != self._policy.digest:
            loaded = "This agent's constitution is not the one in the journal. Run `acc down`, then `acc up`."
        if role.model not in self._backends:
            self._backends[role.model] = self._open_backend(role.model)
        gate = Gate(self._policy, role, control)
        return Kit(control, role, system_text(role), gate, self._backends[role.model], loaded)

    def _load_code(self, control: Control, role: PinnedRole) -> Toolbox | str:
        reader = oversized.reader(self.journal, role.setpoints.max_result_chars)
        try:
            return Toolbox(role, control.roles[role.name].import_roots, self._load, reader)
        except CodeUnavailable as error:
            return str(error)
