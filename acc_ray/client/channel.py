"""What every handle of one collective shares: its journal, its actors if any, and the client's loop."""

import getpass
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

import msgspec
from msgspec.structs import replace
from pydantic import BaseModel

from acc_ray.client.link import Link
from acc_ray.client.loop import Loop
from acc_ray.client.watcher import Watcher
from acc_ray.core import events as ev
from acc_ray.core.errors import BadInput, NotFound, NotRunning, suggest
from acc_ray.core.keys import OPERATOR, Key
from acc_ray.core.results import Result
from acc_ray.core.roles import PinnedRole, checked_mode
from acc_ray.core.values import checked_input, checked_name
from acc_ray.governance import secrets
from acc_ray.journal.journal import Journal
from acc_ray.journal.writer import Writer
from acc_ray.runtime.crew import Crew
from acc_ray.runtime.intake import Submission, accept

ROLES_FRESH_FOR = 1.0


class Channel:
    def __init__(self, journal: Journal, crew: Crew | None, headless: bool) -> None:
        self.journal, self.crew, self.headless = journal, crew, headless
        self.output_classes: dict[str, type[BaseModel]] = {}
        self.watcher = Watcher(journal)
        self._links: dict[str, Link] = {}
        self._roles: dict[str, tuple[float, PinnedRole]] = {}
        self._secrets_as_of = 0

    @cached_property
    def loop(self) -> Loop:
        return Loop()

    @cached_property
    def key(self) -> Key:
        return self.journal.home.key(OPERATOR)

    @cached_property
    def _writer(self) -> Writer:
        return Writer(self.journal, self.key)

    def role(self, name: str) -> PinnedRole:
        if not isinstance(name, str):
            raise BadInput(f"Name the role with a string, not a {type(name).__name__}.")
        if name not in self._roles or self._roles[name][0] < time.monotonic():
            control = self.journal.control()
            self._roles[name] = (time.monotonic() + ROLES_FRESH_FOR, control.role(name))
            if control.version != self._secrets_as_of:  # this process may be the one that stores the input
                self._secrets_as_of = control.version
                secrets.learn(control.secret_names())
        return self._roles[name][1]

    def request(
        self,
        role: str,
        input: object,
        principal: str | None = None,
        mode: str | None = None,
        untrusted: bool = False,
        require: Sequence[str] = (),
        session: str | None = None,
        batch: str | None = None,
    ) -> ev.Request:
        """Raises BadInput before anything is stored."""
        tools = self.role(role).tool_named
        required = (require,) if isinstance(require, str) else tuple(require)
        for name in required:
            if name not in tools:
                raise NotFound(f"Role {role!r} has no tool {name!r} to require. {suggest(str(name), tools)}")
        principal = checked_name("principal", principal) if principal else ""
        session = None if session is None else checked_name("session's id", session)
        mode = None if mode is None else checked_mode(mode)
        return ev.Request(role, checked_input(input), principal, mode, bool(untrusted), required, session, batch)

    async def submit(self, submission: Submission) -> Result | None:
        """Returns once the task is durable, or with its result if it was waited for and its agent saw it through."""
        link = self._link(submission.request.role)
        notice = await link.send(submission) if link else None
        if notice is None or notice.refused:
            await accept(self.journal, self._writer, submission, owner=None)
        return notice.result if notice else None

    async def run(self, submission: Submission) -> Result:
        """The task once it has ended or needs a person."""
        role = self.role(submission.request.role)
        if not role.replicas:
            raise NotRunning(f"Role {role.name!r} has no agents. Raise its replicas, or queue work with submit.")
        result = await self.submit(submission) or await self.watcher.settled(submission.task_id, patient=False)
        return self.typed(role.name, result)

    def typed(self, role: str, result: Result) -> Result:
        """An output as its pydantic class, where this process knows the class."""
        if result.state == "completed" and (output_class := self.output_classes.get(role)):
            with suppress(ValueError):  # the task may have ended under an earlier version of the role
                return replace(result, output=output_class.model_validate_json(msgspec.json.encode(result.output)))
        return result

    def close(self) -> None:
        """The journal stays open, so that handles can still read it."""
        self.crew = None
        if "loop" in vars(self):
            self.loop.block(self._wind_down())
            vars(self).pop("loop").close()
        self._links = {}

    async def _wind_down(self) -> None:
        self.watcher.fail(NotRunning("The collective's handle was closed while this call waited."))
        if "_writer" in vars(self):
            await vars(self).pop("_writer").close()

    def _link(self, role: str) -> Link | None:
        if self.crew is None:
            return None
        links = []
        for agent_id in self.role(role).agent_ids:
            if agent_id not in self._links:
                self._links[agent_id] = Link(self.crew, agent_id)
            links.append(self._links[agent_id])
        link = min(links, key=lambda link: link.load, default=None)
        return link if link and link.load < float("inf") else None


def new_id() -> str:
    """Ordered by time, so that the journal's indexes grow at one end."""
    return f"t-{time.time_ns() // 10**6:011x}{os.urandom(6).hex()}"


def operator_reason(journal: Journal, reason: object) -> str:
    secrets.learn(journal.control().secret_names() if reason else ())
    return str(checked_input(secrets.mask(str(reason)))) if reason else ""


def operator_name(by: str | None) -> str:
    if by is not None:
        return checked_name("name", by)
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a pod's arbitrary user has no name
        return f"uid-{os.getuid()}"
