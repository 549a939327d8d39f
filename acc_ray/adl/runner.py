"""A spec that is ready to take turns, on our loop or through its adapter."""

import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from acc_ray.adl.adapter import Adapter
from acc_ray.adl.binding import Match
from acc_ray.adl.roles import roles_of
from acc_ray.adl.spec import Agent, RuntimeBinding, load
from acc_ray.client import launch
from acc_ray.client.collective import Collective
from acc_ray.config.project import Project
from acc_ray.core.errors import BadInput, NoResource, NotRunning
from acc_ray.core.values import JsonObject


class Runner:
    def __init__(self, path: Path, binding: Path | None = None, shares_folder: bool = False) -> None:
        """All that can be checked is checked here, before anything starts."""
        self.agent, bound = load(path, Agent), load(binding, RuntimeBinding) if binding else None
        is_ours = self.agent.spec.runtime.type == "local"
        if shares_folder and not is_ours:
            raise BadInput("--workspace needs runtime.type: local.")
        self._roles = roles_of(self.agent, Project.load(), shares_folder) if is_ours else []
        self.match = Match.of(self.agent, bound, self._roles)
        self.adapter = None if is_ours else Adapter(self.agent, bound)
        self.role = self._roles[0].name if is_ours else self.agent.metadata.name

    @property
    def started(self) -> JsonObject:
        model = self.agent.spec.model.model_dump(exclude_none=True)
        return {"agentName": self.agent.metadata.name, "model": model}

    def with_team(self, work: Callable[[Collective], int]) -> int:
        """Work has fixed ids, so it can begin again if the collective was another command's and ended with that one."""
        if self.adapter:
            with launch.journal_of_project() as team:
                return work(team)
        with suppress(NotRunning), self._start() as team:
            return work(team)
        return self.with_team(work)

    def _start(self) -> Collective:
        try:
            return launch.start(roles=[role.but(resources=self.match.resources) for role in self._roles])
        except NoResource as error:
            self.match.lacks(error.resource)
            return self._start()


def new_session_id() -> str:
    return f"s_{time.time_ns() // 10**6:x}{secrets.token_hex(8)}"
