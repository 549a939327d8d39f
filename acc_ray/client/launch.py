"""Starting a collective, and finding one that runs."""

import logging
import os
from collections.abc import Callable, Sequence

from acc_ray.client.channel import Channel
from acc_ray.client.collective import Collective
from acc_ray.client.governing import verified
from acc_ray.client.setup import Setup, Wishes, default_roles, listed, make_setup, signed_roles
from acc_ray.config.project import Project, StrPath
from acc_ray.config.telemetry import telemetry_of
from acc_ray.core.errors import AccError, NoResource, NotFound, NotRunning
from acc_ray.core.memories import Index
from acc_ray.core.models import Model
from acc_ray.core.peers import Nats
from acc_ray.core.roles import Role
from acc_ray.journal.home import Home
from acc_ray.journal.journal import Journal
from acc_ray.journal.leases import Leases
from acc_ray.journal.verify import Verification
from acc_ray.runtime import cluster
from acc_ray.runtime.crew import Crew, RayCrew, home_on_cluster
from acc_ray.runtime.holder import Holder, holder_of
from acc_ray.tools.code import PortableCode

log = logging.getLogger("acc_ray")


def start(
    name: str | None = None,
    roles: Sequence[Role | str] | None = None,
    model: Model | str | Sequence[Model | str] | None = None,
    *,
    home: StrPath | None = None,
    address: str | None = None,
    journal: str | None = None,
    config: StrPath | None = None,
    headless: bool | None = None,
    standing: bool = False,
    index: Index | None = None,
    rebuild_index: bool = False,
    nats: Nats | None = None,
    bridge_enabled: bool | None = None,
) -> Collective:
    """Start a collective, or bring a running one up to date with these roles. Open tasks go on.

    What is left out comes from `acc-config.yaml` and `ACC_*`; a role given by name comes from `roles/`.
    With no Ray cluster to attach to, a private one starts, and ends with this process unless `standing`.
    """
    project = Project.load(config)
    place = project.home(name, home, journal)
    name = project.name_in(place, name)
    roles = default_roles(project, place) if roles is None else roles
    declared = [project.role(role) if isinstance(role, str) else role for role in listed(roles)]
    declared += project.named_by([role for role in declared if isinstance(role, Role)], signed_roles(place))
    headless = project.settings.compliance.oversight_headless if headless is None else headless
    if headless is None:  # a start that does not say leaves a running collective as it is
        headless = _is_running(place) and bool((kept := Journal.open(place).control().settings) and kept.headless)
    declared = [project.completed(role, model is None) if isinstance(role, Role) else role for role in declared]
    default_model = project.model() if model is None else project.registry.resolve(model)
    index = index or project.index() or (Index() if rebuild_index else None)
    is_enabled = project.settings.agent.bridge_enabled if bridge_enabled is None else bridge_enabled
    address, telemetry = address or project.settings.ray_address, telemetry_of(project.settings.observability)
    is_shared = cluster.is_shared(address, _holder(place))
    packs = project.supply(default_model), project.settings.required_packages, model is None and project.config.exists()
    wishes = Wishes(headless, index, rebuild_index, project.nats(nats), is_enabled, telemetry, is_shared, *packs)
    setup = make_setup(name, place, declared, default_model, PortableCode(), wishes, project)
    if warning := project.without_effect([role.name for role in declared if isinstance(role, Role)]):
        log.warning(warning)
    return Collective(*launch(setup, crew_on_ray(setup, address, standing)))


def crew_on_ray(setup: Setup, address: str | None, standing: bool) -> Callable[[Holder | None, str], Crew]:
    def join(holder: Holder | None, uuid: str) -> Crew:
        _check_reachable(setup.name, holder)
        joined = cluster.Cluster.join(address, holder, standing)
        try:
            crew = RayCrew(joined, joined.holding(setup.home, uuid), setup.home, uuid, setup.name)
            _check_resources(setup, joined, crew.holder)
            if setup.served:
                from acc_ray.client import inference

                _check_free(setup.name, holder, crew.holder)
                inference.deploy(joined, setup.home, setup.name, setup.served)
            return crew
        except BaseException:
            joined.leave()
            raise

    return join


def _check_resources(setup: Setup, joined: cluster.Cluster, holder: Holder) -> None:
    """An agent that asks for what no node has would wait for ever."""
    for role in (role for role in setup.deployment.roles if role["resources"]):
        nodes = joined.resources(None if setup.home.database and not role["workspace"] else holder.node)
        for name, amount in role["resources"].items():
            if sum(node.get(name, 0) // amount for node in nodes) < role["replicas"]:
                raise NoResource(name, role["name"])


def connect(
    name: str | None = None,
    *,
    home: StrPath | None = None,
    address: str | None = None,
    journal: str | None = None,
    config: StrPath | None = None,
    attach: bool = True,
) -> Collective:
    """A handle on a running collective, which it leaves as it is.

    With `attach=False` the handle does not join Ray, and the collective need not be running.
    """
    project = Project.load(config)
    place, address = project.home(name, home, journal), address or project.settings.ray_address
    joined = None
    try:
        if (
            attach
            and not (home or os.environ.get("ACC_HOME"))
            and not (_is_running(place) and (not place.database or place.wrapping_key()))
            and cluster.is_available(address)
        ):
            joined = cluster.Cluster.join(address)
            theirs = home_on_cluster(project.collective(name)) or place
            place = (
                place
                if place.database and place.wrapping_key() and (journal or project.settings.journal.url)
                else theirs
            )
        opened = Journal.open(place)
        if (found := opened.control().name) != (name := project.name_in(place, name)):
            raise NotFound(f"{place.path} is the home of collective {found!r}, not of {name!r}.")
        crew = _attach(opened, name, address) if attach else None
        return Collective(Channel(opened, crew, bool(project.settings.compliance.oversight_headless)), created=False)
    finally:
        if joined:
            joined.leave()


def journal_of_project() -> Collective:
    """As `connect(attach=False)`, but it founds the collective if need be. Nothing is started."""
    project = Project.load()
    if not Journal.exists(place := project.home(None, None)):
        project.check_storage(place, ())
        place.create()
        with Journal.starting(place):
            Journal.create(place, project.name_in(place)).close()
    return connect(attach=False)


def verify(
    name: str | None = None,
    *,
    home: StrPath | None = None,
    journal: str | None = None,
    seals: Sequence[StrPath] = (),
    policy: bool = False,
) -> Verification:
    """Check a collective's journal offline. Unlike `connect`, it gets through a journal that is damaged anywhere."""
    return verified(Journal.open(Project.load().home(name, home, journal)), seals, policy)


def launch(setup: Setup, join: Callable[[Holder | None, str], Crew]) -> tuple[Channel, bool]:
    """Take or share the collective's lease and deploy. Also says whether the collective was not running before."""
    with Journal.starting(setup.home):
        return launch_in_turn(setup, join)


def launch_in_turn(setup: Setup, join: Callable[[Holder | None, str], Crew]) -> tuple[Channel, bool]:
    from acc_ray.governance.wasm import CONSTITUTION, kept_as

    settings = setup.deployment.settings
    assert settings
    journal = Journal.create(setup.home, setup.name)
    holder = holder_of(journal)
    crew = join(holder, journal.control().uuid)
    channel = Channel(journal, crew, settings.headless)
    channel.output_classes = setup.output_classes
    created = holder is None or holder.id != crew.holder.id
    try:
        _check_free(setup.name, holder, crew.holder)
        journal.db.write_file(kept_as(settings.policy), CONSTITUTION.read_bytes(), replace=False)
        Leases(journal).take_collective(crew.holder.lease())
        channel.loop.block(crew.command("deploy", setup.deployment))
    except BaseException:
        if created:
            Leases(journal).release_all(crew.holder.id)
        channel.close()
        crew.leave(stopped=created)
        raise
    return channel, created


def _attach(journal: Journal, name: str, address: str | None) -> Crew:
    if (holder := holder_of(journal)) is None:
        raise NotRunning(f"Collective {name!r} is not running. Start it with acc.start or `acc up`.")
    _check_reachable(name, holder)
    joined = cluster.Cluster.join(address, holder)
    if joined.holder.id != holder.id:
        joined.leave()
        raise AccError(_held(name, holder))
    return RayCrew(joined, holder, journal.home, journal.control().uuid, name)


def _check_free(name: str, holder: Holder | None, ours: Holder) -> None:
    if holder and holder.id != ours.id and not ours.has_replaced(holder):
        raise AccError(_held(name, holder))


def _check_reachable(name: str, holder: Holder | None) -> None:
    if holder and (holder.kind == "in-process" or (holder.ours and not holder.is_here)):
        raise AccError(_held(name, holder))


def _held(name: str, holder: Holder) -> str:
    return f"Collective {name!r} is held by {holder}. Use that one, or stop it there first with `acc down`."


def _is_running(home: Home) -> bool:
    return _holder(home) is not None


def _holder(home: Home) -> Holder | None:
    return holder_of(Journal.open(home)) if Journal.exists(home) else None
