"""`acc doctor`: what would keep the collective from working, found by trying it."""

import asyncio
import stat
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Literal

from acc_ray.client.inference import Inference
from acc_ray.client.lint import pin_each
from acc_ray.client.peers import peers_of
from acc_ray.client.setup import Wishes, amended_roles, check_nats, default_roles, index_for, signed_roles
from acc_ray.client.status import status_of
from acc_ray.config.project import Project
from acc_ray.core.errors import AccError, ModelBusy, ModelUnavailable, NotRunning
from acc_ray.core.keys import OPERATOR
from acc_ray.core.models import Model
from acc_ray.core.proposals import AMENDABLE
from acc_ray.core.roles import PinnedRole, Sandbox
from acc_ray.governance import rego, secrets
from acc_ray.governance.wasm import Policy
from acc_ray.journal.chain import artifact_digest
from acc_ray.journal.home import Home
from acc_ray.journal.journal import Journal
from acc_ray.memory.embedders import open_embedder
from acc_ray.memory.stores.store import open_store
from acc_ray.models.embedded.files import EMBEDDER, is_ready
from acc_ray.models.failover import out_of_zone
from acc_ray.models.failures import api_key
from acc_ray.models.probe import probe
from acc_ray.tools.builtin.catalog import runs_commands
from acc_ray.tools.pinning import discover
from acc_ray.tools.sandbox.run import landlock_abi, run

Level = Literal["OK", "DRIFTED", "DEGRADED", "BROKEN"]


@dataclass(frozen=True)
class Finding:
    level: Level
    check: str
    detail: str


def examine(call_models: bool) -> Iterator[Finding]:
    """Of the project in the current folder, and of its collective if there is one. It changes neither."""
    try:
        project = Project.load()
        home, policy = project.home(None, None), Policy.load()
        signed, _ = signed_roles(home), project.registry
    except AccError as error:
        yield Finding("BROKEN", "configuration", str(error))
        return
    roles = dict(signed)
    for name, role in pin_each(project, home, default_roles(project, home), policy).items():
        if isinstance(role, AccError):
            yield Finding("BROKEN", f"role {name}", str(role))
        else:
            roles[name] = role
            yield _drift(role, signed, name in amended_roles(home))
    try:
        built = rego.built(project.folder / rego.FOLDER)
        if signed and (built and artifact_digest(built)) != Journal.open(home).control().users_policy:
            yield Finding("DRIFTED", "policy", "The one in force is not the project's. See `acc policy apply`.")
    except AccError as error:
        yield Finding("BROKEN", "policy", str(error))
    idle = project.without_effect(roles)
    yield Finding("DEGRADED" if "misspelt" in idle else "OK", "configuration", idle or "It loads.")
    active = [role for role in roles.values() if role.replicas]
    yield from _collective(home, policy)
    yield from _bridge(project, home)
    yield from _secrets(active)
    yield from _servers(active)
    yield _sandbox(active)
    if any(role.needs_memory for role in active):
        yield _memory(project, home, call_models)
    yield from _models(active, call_models)
    if call_models and any(model.backend == "serve" for role in active for model in role.models):
        yield from _served()


def _drift(role: PinnedRole, signed: dict[str, PinnedRole], is_amended: bool) -> Finding:
    check = f"role {role.name}"
    if signed and role.name not in signed:
        return Finding("DRIFTED", check, "It is in the files and not in the collective. Run `acc up`.")
    now, then = role.model_dump(mode="json"), signed.get(role.name, role).model_dump(mode="json")
    if changed := [key for key in now if now[key] != then[key] and not (is_amended and key in AMENDABLE)]:
        return Finding("DRIFTED", check, f"Changed since it was signed: {', '.join(changed)}. Run `acc up`.")
    return Finding("OK", check, f"Its tools: {', '.join(role.tool_named) or 'none'}.")


def _collective(home: Home, policy: Policy) -> Iterator[Finding]:
    if not Journal.exists(home):
        yield Finding("OK", "collective", f"It has not been started. Its home will be {home.path}.")
        return
    journal = Journal.open(home)
    status, settings = status_of(journal), journal.control().settings
    try:
        journal.vault.key(OPERATOR)
    except AccError as error:
        yield Finding("BROKEN", "keys", str(error))
    if home.path.exists() and stat.S_IMODE(home.path.stat().st_mode) & 0o077:
        yield Finding("DEGRADED", "home", f"Other users can get into {home.path}. `acc up` makes it private again.")
    if status.running and settings and settings.policy != policy.digest:
        yield Finding("DRIFTED", "constitution", "The agents run another release's. Run `acc down`, then `acc up`.")
    for agent in (agent for agent in status.agents if agent.level or agent.state == "isolated"):
        yield Finding("DEGRADED", f"agent {agent.id}", f"It is {agent.state}, at level {agent.level}. {agent.why}")
    if status.stopped:
        yield Finding("DEGRADED", "collective", f"STOP ALL was {status.stopped} `acc resume` lifts it.")
    elif status.nats_problem:
        yield Finding("BROKEN", "bridge", status.nats_problem)
    elif status.lost or (status.running and not status.healthy):
        yield Finding("DEGRADED", "collective", "Actors are down, or cannot load their code. See `acc status`.")
    else:
        yield Finding("OK", "collective", f"It runs on {status.cluster}." if status.running else "It is not running.")


def _bridge(project: Project, home: Home) -> Iterator[Finding]:
    try:
        if (nats := project.nats(None)) and nats.folder:
            check_nats(nats)
    except AccError as error:
        yield Finding("BROKEN", "bridge", str(error))
    for peer in peers_of(Journal.open(home)) if Journal.exists(home) else ():
        detail = f"Its link is {peer.link}, with {peer.outbox} tasks in the outbox. {peer.problem}".strip()
        yield Finding("DEGRADED" if peer.link == "down" else "OK", f"peer {peer.name}", detail)


def _secrets(roles: Sequence[PinnedRole]) -> Iterator[Finding]:
    for name in dict.fromkeys(name for role in roles for name in role.secrets or ()):
        if (value := secrets.read(name)) is None:
            yield Finding("BROKEN", f"secret {name}", f"Neither {name} nor {name}_FILE gives it a value here.")
        elif len(value) < secrets.SHORTEST_NAMED:
            yield Finding("DEGRADED", f"secret {name}", f"Under {secrets.SHORTEST_NAMED} characters, it is not masked.")
        else:
            yield Finding("OK", f"secret {name}", "It is set.")


def _servers(roles: Sequence[PinnedRole]) -> Iterator[Finding]:
    for server in {server.digest: server for role in roles for server in role.mcps}.values():
        try:
            offered = discover(server)
        except AccError as error:
            yield Finding("BROKEN", f"MCP {server.name}", str(error))
            continue
        stale = (role for role in roles if server in role.mcps and role.tools_of(server) != offered)
        if names := [role.name for role in stale]:
            yield Finding("DRIFTED", f"MCP {server.name}", f"Its tools have changed. Start {', '.join(names)} again.")
        else:
            yield Finding("OK", f"MCP {server.name}", f"It offers {len(offered)} tools.")


def _sandbox(roles: Sequence[PinnedRole]) -> Finding:
    try:
        done = asyncio.run(run(["/bin/sh"], "ls / 2>/dev/null || echo held", None, Sandbox()))
        if done.output != "held\n":
            raise AccError(f"A test command did not end as it should: {done}.")
    except AccError as error:
        if any(map(runs_commands, roles)):
            return Finding("BROKEN", "sandbox", str(error))
        return Finding("OK", "sandbox", f"No role needs it. {error}")
    return Finding("OK", "sandbox", f"It is enforced, with Landlock ABI {landlock_abi()} and seccomp.")


def _memory(project: Project, home: Home, call: bool) -> Finding:
    """Tasks go on without it, so a fault is a degradation, unless it keeps the collective from starting."""
    try:
        index = index_for(home, Wishes(False, project.index(), False))
    except AccError as error:
        return Finding("BROKEN", "memory", str(error))
    is_fetched = index.embedder.backend != "embedded" or index.embedder.model or is_ready(EMBEDDER)
    try:
        if call and is_fetched:
            with closing(open_embedder(index.embedder)) as embedder:
                embedder.embed(["A test."])
        if index.store != "lancedb":
            open_store(index, home.path, "doctor").close()
    except Exception as error:  # noqa: BLE001 - the stores' errors share no base
        return Finding("DEGRADED", "memory", secrets.mask(f"Tasks would go without recall: {error}"))
    return Finding(
        "OK", "memory", f"{index.identity}." + ("" if is_fetched else " The first start fetches the embedder.")
    )


def _models(roles: Sequence[PinnedRole], call: bool) -> Iterator[Finding]:
    """A model that fails is only a degradation while every agent that uses it has another."""
    found = {model: _try(model, call) for model in dict.fromkeys(model for role in roles for model in role.models)}
    stranded = set[Model]()
    for role in roles:
        for chain in role.chains:
            barred = out_of_zone(chain, role.failover_zones)
            for model in barred:
                detail = f"It will never fail over to {model}, since failover_zones lacks {model.zone!r}."
                yield Finding("DEGRADED", f"role {role.name}", detail)
            first = next((m for m in chain if m not in barred and not isinstance(found[m], ModelUnavailable)), None)
            if first is None or isinstance(found[first], AccError):
                stranded.update([first] if first else chain)
    for model, result in found.items():
        if isinstance(result, AccError):
            is_broken = model in stranded and not isinstance(result, ModelBusy)
            yield Finding("BROKEN" if is_broken else "DEGRADED", f"model {model.model or model.backend}", str(result))
        elif result is None:
            level: Level = "DEGRADED" if any(role.tools and model in role.models for role in roles) else "OK"
            detail = f"{model} answers, but did not make the tool call that it was asked for. Try tool_calls: schema."
            yield Finding(level, f"model {model.model or model.backend}", detail)
        else:
            yield Finding("OK", f"model {model.model or model.backend}", f"{model} {result}.")


def _served() -> Iterator[Finding]:
    try:
        routes = Inference().status()
    except AccError as error:
        yield Finding("OK" if isinstance(error, NotRunning) else "BROKEN", "inference", str(error))
        return
    if not routes:
        yield Finding("BROKEN", "inference", "No model is served. Run `acc inference up`.")
    for route in routes:
        is_stand_in = route.engine == "embedded" and "smollm2" not in route.model.lower()
        level: Level = "BROKEN" if route.state in ("failed", "down") else "DEGRADED" if is_stand_in else "OK"
        yield Finding(
            level, "inference", f"{route.model} is {route.state}, on the {route.engine} engine. {route.problem}"
        )


def _try(model: Model, call: bool) -> str | AccError | None:
    try:
        api_key(model)
        if model.backend == "embedded" and not is_ready(model.model):
            return "is not on this machine yet. The first start fetches it, as does `acc models pull`"
        if model.backend == "serve":
            return "was not called"
        if not call:
            return "was not called"
        how = asyncio.run(probe(model))
        return how and f"called a tool {how}"
    except AccError as error:
        return error
