"""From declared roles to what the arbiter is asked to sign. All that can be checked before any actor starts."""

import logging
from collections.abc import Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from acc_ray.bridge.server import find_program
from acc_ray.config.project import DEFAULT_ROLE, Project
from acc_ray.config.storage import check_outlasts_job, job_folder
from acc_ray.core import events as ev
from acc_ray.core.catalogs import Supply
from acc_ray.core.control import Control
from acc_ray.core.errors import BadInput, ModelError, ToolError, check_installed
from acc_ray.core.mcp import McpServer
from acc_ray.core.memories import Index
from acc_ray.core.models import Model, chain_of
from acc_ray.core.peers import Nats
from acc_ray.core.roles import PinnedRole, Role, ToolSpec
from acc_ray.core.serving import served
from acc_ray.core.telemetry import Telemetry
from acc_ray.journal.home import Home
from acc_ray.journal.journal import Journal
from acc_ray.runtime.deployment import Deployment
from acc_ray.runtime.holder import holder_of
from acc_ray.tools.bundle import pack
from acc_ray.tools.code import CodeStore, import_roots
from acc_ray.tools.pinning import Pinner, discover, output_class
from acc_ray.tools.reach import check_reach, secret_files

log = logging.getLogger("acc_ray")


@dataclass(frozen=True)
class Setup:
    name: str
    home: Home
    deployment: Deployment
    output_classes: dict[str, type[BaseModel]]
    served: list[Model]


@dataclass(frozen=True)
class Wishes:
    """What a start says of the collective as a whole."""

    headless: bool
    index: Index | None  # None: as it is
    rebuild_index: bool
    nats: Nats | None = None  # these two likewise
    bridge_enabled: bool | None = None
    telemetry: Telemetry = field(default_factory=Telemetry)
    is_shared: bool = False  # the cluster is not one that acc-ray starts, and so may have other nodes
    supply: Supply | None = None
    packs: Sequence[str] = ()  # that must be installed
    is_of_project: bool = False  # its defaults are those of the project's files


def make_setup(
    name: str, home: Home, roles: Sequence[Role], model: Any, store: CodeStore, wishes: Wishes, project: Project | None
) -> Setup:
    from acc_ray.governance import rego
    from acc_ray.governance.gate import check_patterns
    from acc_ray.governance.wasm import Policy
    from acc_ray.models.embedded.files import prepare

    roles, installed, artifacts = with_packs(home, roles, wishes.supply, wishes.packs, wishes.is_of_project)
    pinned = pin_all(home, roles, model, store, project, has_catalogs=bool(wishes.supply and wishes.supply.catalogs))
    roots = dict.fromkeys([role.name for role in pinned if role.code], import_roots())
    if project:
        project.check_storage(home, [(f"The workspace of {role.name!r}", role.workspace) for role in pinned])
        if (home.database and wishes.is_shared) or job_folder(Path.cwd()):
            pinned = [*map(_for_any_node, pinned)]
            private = [path.resolve() for path in (home.path, *project.files, *secret_files(pinned))]
            roots = {role.name: pack(role, store.artifacts, import_roots(), private) for role in pinned}
    for what, path in _read_by_actors(wishes):
        check_outlasts_job(what, Path(path))
    every_role = (signed_roles(home) | {role.name: role for role in pinned}).values()
    used = [model for role in every_role for model in role.models]
    to_serve = served([*used, *(project.served_models() if project else ())])
    home.create()
    policy = Policy.load(home.path / "cache")
    for each in pinned:
        check_patterns(policy, each)
        for embedded in (model for model in each.models if model.backend == "embedded"):
            prepare(embedded.model)  # here, where a person sees the download's progress
        if each.workspace:
            _create_workspace(Path(each.workspace))
    settings = _settings(home, policy.digest, wishes, any(role.needs_memory for role in pinned))
    if own_policy := rego.built(project.folder / rego.FOLDER) if project else None:
        rego.check_is_users(own_policy, home.path / "cache")
    definitions = [each.model_dump(mode="json") for each in pinned]
    deployment = Deployment(definitions, roots, [*store.artifacts, *artifacts], settings, own_policy, packs=installed)
    classes = {role.name: found for role in roles if (found := output_class(role))}
    return Setup(name, home, deployment, classes, to_serve)


def with_packs(
    home: Home, roles: Sequence[Role], supply: Supply | None, required: Sequence[str] = (), renew: bool = False
) -> tuple[Sequence[Role], list[ev.PackInstalled], list[bytes]]:
    """The roles with their packs' behaviour, and the events and artifacts of what has yet to be installed."""
    if not (required or (renew and _control(home).packs) or any(getattr(role, "pack", None) for role in listed(roles))):
        return roles, [], []
    from acc_ray.drive.packs.pack import wish_in
    from acc_ray.runtime.installing import Installation

    _check_declared(roles)
    with closing(Journal.open(home)) if Journal.exists(home) else nullcontext() as journal:
        found = Installation(journal, supply or Supply(""), [*map(wish_in, required)], declared=roles, renew=renew)
    for note in found.notes if found.packs else ():
        log.warning(note)
    return found.roles, found.events("required_packages"), found.artifacts


def _for_any_node(role: PinnedRole) -> PinnedRole:
    """An MCP program of a job runs in the role's bundle, since the job's own folder goes."""
    servers = [_in_bundle(server) for server in role.mcps]
    programs = [server.command[0] for server in servers if server.command]
    for path in (*programs, *role.sandbox.read, *(model.model or "" for model in role.models)):
        if Path(path).is_absolute():
            check_outlasts_job(f"A path of role {role.name!r}", Path(path))
    return role.but(mcps=servers) if servers else role


def _in_bundle(server: McpServer) -> McpServer:
    folder = job_folder(Path(server.cwd)) if server.cwd else None
    return server.but(cwd=str(Path(server.cwd or "").relative_to(folder))) if folder else server


def _read_by_actors(wishes: Wishes) -> list[tuple[str, str]]:
    nats, embedder = wishes.nats, wishes.index and wishes.index.embedder
    paths = [("A path of NATS", path) for path in ((nats.folder, nats.seed_path, nats.ca_path) if nats else ())]
    paths.append(("The embedder", embedder.model if embedder and embedder.backend == "embedded" else None))
    return [(what, path) for what, path in paths if path]


def pin_all(
    home: Home,
    roles: Sequence[Role],
    model: Any,
    store: CodeStore,
    project: Project | None,
    beside: Sequence[Role] = (),
    has_catalogs: bool = False,
) -> list[PinnedRole]:
    if not (chain := chain_of(model)) or not all(isinstance(entry, Model) for entry in chain):
        raise BadInput(f'model takes acc.Model("openai_compat", model=..., base_url=...), not {model!r:.60}.')
    _check_declared(roles)
    signed = signed_roles(home)
    purposes = {role.name: role.purpose for role in (*signed.values(), *beside, *roles)}
    offers = _control(home).offers
    pinner = Pinner(
        store, model, project.folder if project else Path.cwd(), partial(_offered, home), purposes, offers, has_catalogs
    )
    pinned = [pinner.pin(role) for role in roles]
    check_reach([*(signed | {r.name: r for r in pinned}).values()], [home.path, *(project.files if project else ())])
    return pinned


def _check_declared(roles: Sequence[Role]) -> None:
    for role in listed(roles):
        if not isinstance(role, Role):
            raise BadInput(f"roles takes a list of acc.Role, and {role!r:.60} is not one.")
        if sum(role.name == getattr(other, "name", None) for other in roles) > 1:
            raise BadInput(f"Two roles are called {role.name!r}. Rename one.")


def listed(roles: Sequence[Role | str]) -> Sequence[Role | str]:
    if not isinstance(roles, list | tuple):
        raise BadInput(f"roles takes a list, not a {type(roles).__name__}.")
    return roles


def default_roles(project: Project, home: Home) -> list[str]:
    return project.role_names() or ([] if signed_roles(home) else [DEFAULT_ROLE])


def signed_roles(home: Home) -> dict[str, PinnedRole]:
    control = _control(home)
    return {name: control.declared_role(name) for name in control.roles}


def amended_roles(home: Home) -> set[str]:
    return {name for name, signed in _control(home).roles.items() if signed.decision}


def _offered(home: Home, server: McpServer) -> list[ToolSpec]:
    """One server that is down must not keep a whole collective from starting again."""
    try:
        return discover(server)
    except ToolError as error:
        for role in signed_roles(home).values():
            if earlier := role.tools_of(server):
                log.warning("%s Its tools stay as they were last pinned.", error)
                return earlier
        raise


def index_for(home: Home, wishes: Wishes) -> Index:
    if not isinstance(wishes.index, Index | None):
        raise BadInput(f"index takes an acc.Index, not {wishes.index!r:.60}.")
    control = _control(home)
    index = wishes.index or control.index
    if (
        control.settings
        and control.settings.index
        and index.identity != control.index.identity
        and not wishes.rebuild_index
    ):
        raise BadInput(
            f"The memory's index is of {control.index.identity}, and the settings now say {index.identity}. "
            "Run `acc memory rebuild` to change it, or put the settings back."
        )
    return index


def _settings(home: Home, policy: str, wishes: Wishes, needs_memory: bool) -> ev.Configured:
    from acc_ray.models.embedded.files import embedder_files

    control, index = _control(home), index_for(home, wishes)
    rebuilds = control.settings.rebuilds if control.settings else 0
    if needs_memory and index.store == "milvus":
        check_installed("milvus", "pymilvus")
    if needs_memory and index.embedder.backend == "embedded":
        try:
            embedder_files(index.embedder.model, download=True)
        except ModelError as error:
            log.warning("%s Until then, tasks go on without recall.", error)
    is_recorded = needs_memory or wishes.index or (control.settings and control.settings.index)
    stored = index.model_dump(mode="json") if is_recorded else None
    is_shut = control.is_shut if wishes.bridge_enabled is None else not wishes.bridge_enabled
    if (nats := wishes.nats or control.nats) and not is_shut and (nats.folder or control.needs_bridge):
        check_nats(nats)
    link = nats.model_dump(mode="json", exclude_defaults=True) if nats else None
    telemetry = _telemetry(home, control, wishes.telemetry).model_dump(mode="json", exclude_defaults=True) or None
    supply = wishes.supply.model_dump(mode="json") if wishes.supply and wishes.supply.matters else None
    return ev.Configured(
        policy, wishes.headless, stored, rebuilds + wishes.rebuild_index, link, is_shut, telemetry, supply
    )


def _telemetry(home: Home, control: Control, wished: Telemetry) -> Telemetry:
    """A start that does not say leaves a running collective as it is. Traces begin where they were turned on."""
    before, head = control.telemetry, 0
    if control.version:
        with closing(Journal.open(home)) as journal:
            head = journal.head().seq
            if holder_of(journal):
                wished = before.but(**{name: getattr(wished, name) for name in wished.model_fields_set})
    since = before.tracing.since if before.tracing else head
    return wished.but(tracing=wished.tracing and wished.tracing.but(since=since))


def check_nats(nats: Nats) -> None:
    check_installed("nats")
    if nats.run_server:
        find_program()
    if nats.seed_path and not Path(nats.seed_path).is_file():
        raise BadInput(f"The NKey {nats.seed_path} is missing. Copy the whole folder from the hub again.")


def _control(home: Home) -> Control:
    if not Journal.exists(home):
        return Control()
    with closing(Journal.open(home)) as journal:
        return journal.control()


def _create_workspace(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"{path} cannot be a workspace: {error.strerror}. Name another folder.") from None
