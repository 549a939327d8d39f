"""The inference tier, as `acc inference` and a start see it."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from acc_ray.client.setup import default_roles, signed_roles
from acc_ray.config.project import Project
from acc_ray.core.errors import BadInput, NotRunning, check_installed
from acc_ray.core.models import Model, chain_of
from acc_ray.core.serving import application, served
from acc_ray.core.values import JsonObject
from acc_ray.journal.home import Home
from acc_ray.journal.journal import Journal
from acc_ray.models.served import Route
from acc_ray.runtime.cluster import Cluster, is_available
from acc_ray.runtime.holder import holder_of

ENGINE = "engine"
log = logging.getLogger("acc_ray")


def deploy(cluster: Cluster, home: Home, collective: str, models: Sequence[Model], retry: bool = False) -> None:
    """GPU nodes come and go, and a model must not turn into a small one while there are none."""
    check_installed("serve", "fastapi")
    journal = Journal.open(home) if Journal.exists(home) else None
    had_gpu = bool(journal and journal.db.read_file(ENGINE) == b"vllm")
    engine = cluster.run("acc_ray.runtime.serve:deploy", collective, models, had_gpu, retry)
    if journal:
        journal.db.write_file(ENGINE, engine.encode())
    others = [str(model.model) for model in models if "smollm2" not in str(model.model).lower()]
    if engine == "embedded" and others:
        log.warning("The small embedded model answers in the place of %s, which needs a GPU.", ", ".join(others))


class Inference:
    """Of the project in the current folder."""

    def __init__(self) -> None:
        self._project = Project.load()
        self._home = self._project.home(None, None)
        self.collective = self._project.name_in(self._home)

    def models(self) -> list[Model]:
        """Those of its roles, and any other that its registry declares."""
        project, signed = self._project, signed_roles(self._home)
        roles = [project.completed(project.role(name)) for name in default_roles(project, self._home)]
        kept = (role for name, role in signed.items() if all(name != each.name for each in roles))
        choices = (choice for role in roles for choice in (role.model, *role.agent_models))
        used = [*(model for role in kept for model in role.models), *(m for each in choices for m in chain_of(each))]
        if not (found := served([*used, *project.served_models()])):
            raise BadInput("No model has `backend: serve`. Declare one under `llm` or `models` in acc-config.yaml.")
        return found

    def config(self) -> JsonObject:
        return {"applications": [application(self.collective, self.models())]}

    def up(self, timeout: float) -> list[Route]:
        """Returns once no model is starting, or the time is up."""
        models, deadline = self.models(), time.monotonic() + timeout
        with self._cluster() as cluster:
            deploy(cluster, self._home, self.collective, models, retry=True)
            while True:
                routes: list[Route] = cluster.run("acc_ray.runtime.serve:routes", self.collective)
                if time.monotonic() > deadline or all(route.state != "starting" for route in routes):
                    return routes
                time.sleep(1)

    def status(self) -> list[Route]:
        with self._cluster() as cluster:
            return list(cluster.run("acc_ray.runtime.serve:routes", self.collective))

    def down(self) -> bool:
        with self._cluster() as cluster:
            return bool(cluster.run("acc_ray.runtime.serve:remove", self.collective))

    @contextmanager
    def _cluster(self) -> Iterator[Cluster]:
        check_installed("serve", "fastapi")
        address, holder = self._project.settings.ray_address, None
        if Journal.exists(self._home):
            with closing(Journal.open(self._home)) as journal:
                holder = holder_of(journal)
        if not holder and not is_available(address):
            raise NotRunning("No Ray cluster is running. Name one in ray.address, or have `acc up` start one.")
        joined = Cluster.join(address, holder)
        try:
            yield joined
        finally:
            joined.leave()
