"""What a project's roles may reach: models, hosts and secrets. It starts nothing, and connects to nothing."""

import socket
from dataclasses import dataclass

from acc_ray.client.setup import default_roles, signed_roles
from acc_ray.config.project import Project
from acc_ray.core.errors import BadInput, NotFound, suggest
from acc_ray.core.hosts import is_listed, may_connect, place_of
from acc_ray.core.roles import PinnedRole
from acc_ray.governance import secrets
from acc_ray.governance.scope import hidden_from
from acc_ray.models.failover import out_of_zone
from acc_ray.tools.builtin.catalog import BUILTINS, FETCH
from acc_ray.tools.code import PortableCode
from acc_ray.tools.pinning import Pinner


@dataclass(frozen=True)
class ModelUse:
    agent: str
    order: int
    model: str
    backend: str
    zone: str | None
    allowed: bool  # not if it is in a zone that the role may not fail over to


@dataclass(frozen=True)
class SecretUse:
    role: str
    secret: str
    goes_to: str
    is_set: bool


@dataclass(frozen=True)
class Egress:
    role: str
    verdict: str  # allow, ask or deny
    why: str


class Survey:
    """The roles as their files stand, and any others as they were last signed."""

    def __init__(self, only: str | None = None) -> None:
        project = Project.load()
        home = project.home(None, None)
        pinner = Pinner(PortableCode(), project.model(), project.folder, offered=lambda server: [], purposes={})
        self._all = signed_roles(home)
        for name in default_roles(project, home):
            role = project.completed(project.role(name))
            outline = role.but(tools=[tool for tool in role.tools if tool in BUILTINS], rules=(), require=())
            outline = outline.but(output=None, delegates=(), reviewer=None, escalate_to=None, reflexes=False)
            self._all[name] = pinner.pin(outline)
        if only is not None and only not in self._all:
            raise NotFound(f"There is no role {only!r}. {suggest(only, self._all)}")
        self._roles = [role for name, role in self._all.items() if only in (None, name)]

    def models(self) -> list[ModelUse]:
        return [
            ModelUse(
                agent,
                order,
                str(model),
                model.backend,
                model.zone,
                model not in out_of_zone(chain, role.failover_zones),
            )
            for role in self._roles
            for agent in role.agent_ids
            for chain in [role.chain(agent)]
            for order, model in enumerate(chain, 1)
        ]

    def secrets(self) -> list[SecretUse]:
        named = {name for role in self._all.values() for name in role.secret_names}
        uses = []
        for role in self._roles:
            hidden = hidden_from(role, named)
            takers = [(name, "its tools") for name in role.secrets or ()]
            takers += [(_key_name(model.key_names), f"model {model}") for model in role.models if model.key_names]
            takers += [(name, f"MCP server {server.name}") for server in role.mcps for name in server.secret_names]
            in_reach = {name.removesuffix("_FILE") for name in {*secrets.credentials()} - hidden}
            takers += [
                (name, "its Python tools, though unnamed") for name in sorted(in_reach - {*(role.secrets or ())})
            ]
            uses += [SecretUse(role.name, name, taker, bool(secrets.read(name))) for name, taker in takers]
        return uses

    def egress(self, url: str) -> list[Egress]:
        """It looks the name up, and makes no connection to it."""
        from acc_ray.tools.builtin.fetch import checked_url

        try:
            url = checked_url(url if "://" in url else f"https://{url}")
        except ValueError as error:
            raise BadInput(f"{url!r:.200} cannot be fetched: {error}.") from None
        fetching = [role for role in self._roles if FETCH in role.tool_named] or self._roles
        return [Egress(role.name, *_judge(role, url)) for role in fetching]


def _judge(role: PinnedRole, url: str) -> tuple[str, str]:
    if FETCH not in role.tool_named:
        return "deny", f"The role does not have {FETCH}."
    host, port = place = place_of(url)
    try:
        addresses = sorted({str(found[4][0]) for found in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)})
    except (OSError, UnicodeError):
        addresses = []
    where = f"It is at {', '.join(addresses)}." if addresses else "Its name cannot be looked up from here."
    if addresses and not any(may_connect(host, address, port or 0, role.destinations) for address in addresses):
        return "deny", f"{where} An address that is not public must itself be in the role's destinations."
    if is_listed(place, role.destinations):
        return "allow", f"The role's destinations list it. {where}"
    if role.destinations:
        return "ask", f"The role's destinations do not list it. {where}"
    return "ask", f"The role has no destinations, so only a task that has read nothing untrusted goes unasked. {where}"


def _key_name(names: tuple[str, ...]) -> str:
    return next(filter(secrets.read, names), names[-1])
