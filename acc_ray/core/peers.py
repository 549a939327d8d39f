"""Other collectives: the names of their roles, and how they are reached."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from acc_ray.core.roles import PathText, PinnedRole
from acc_ray.core.spec import Spec
from acc_ray.core.steps import Write, end
from acc_ray.core.task import TaskState

BRIDGE = "bridge"  # the actor, and its key
SERVER_FILE, SETTINGS_FILE = "nats.conf", "client.json"  # in a folder from `acc bridge init`
EXPIRY = 7 * 86_400.0
OVERDUE = "overdue"


class Nats(Spec):
    """A server to connect to, or a folder from `acc bridge init`, which says the rest."""

    url: str | None = None
    folder: PathText | None = None
    run_server: bool = False
    seed_path: PathText | None = None
    ca_path: PathText | None = None
    domain: Annotated[str | None, Field(pattern=r"^[\w-]+$")] = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.folder or (self.url and not self.run_server)):
            raise ValueError(
                "NATS needs a url, or a folder from `acc bridge init`. To run the server, it needs the folder."
            )
        if "@" in (self.url or ""):
            raise ValueError("a password in the URL of NATS would be journaled. Use an NKey, with seed_path.")
        return self


class RemoteRole(PinnedRole):
    """`peer/role`, as this side sees it. The bridge is its agent, and its open tasks are the outbox."""

    name: str

    @property
    def agent_ids(self) -> list[str]:
        return [BRIDGE]


def peer_of(role: str) -> str:
    return role.partition("/")[0]


def taint_of(peer: str) -> str:
    return f"peer ({peer})"


def guest_prefix(peer: str) -> str:
    """Of the ids of the tasks that a peer has asked for."""
    return f"peer:{peer}:"


def abandoned(task: TaskState, role: PinnedRole) -> Write:
    """The ending of a task whose peer was removed."""
    detail = f"{peer_of(task.request.role)} is no longer a peer." + " It may have run there." * task.has_left
    return end(task, role, "failed", "peer_removed", detail)
