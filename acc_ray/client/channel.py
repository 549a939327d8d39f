"""What every handle of one collective shares: its journal, its actors if any, and the client's loop."""

import asyncio
import getpass
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, TypedDict, Unpack
from weakref import WeakKeyDictionary

import msgspec
from msgspec.structs import replace
from pydantic import BaseModel

from acc_ray.client.follow import Bell
from acc_ray.client.images import ImageSource, read_images
from acc_ray.client.loop import Loop
from acc_ray.client.routing import Router
from acc_ray.core import events as ev
from acc_ray.core.control import Control
from acc_ray.core.errors import BadInput, NotFound, NotRunning, suggest
from acc_ray.core.keys import OPERATOR, Key
from acc_ray.core.results import Result
from acc_ray.core.roles import ANY_ROLE, PinnedRole, checked_mode
from acc_ray.core.values import JsonObject, checked_input, checked_name, checked_seconds
from acc_ray.governance import secrets
from acc_ray.journal.chain import artifact_digest
from acc_ray.journal.commit import Write
from acc_ray.journal.journal import Journal
from acc_ray.journal.writer import Writer
from acc_ray.runtime.crew import Crew
from acc_ray.runtime.dispatch import Dispatcher
from acc_ray.runtime.intake import Intake, Submission, check_same
from acc_ray.telemetry.context import callers_traceparent

ROLES_FRESH_FOR = 1.0


class _Handling(TypedDict, total=False):
    mode: str | None  # can narrow the role's mode, and never widens it
    untrusted: bool  # the input taints the task


class _OfOneRole(_Handling, total=False):
    require: Sequence[str]  # tools that must have run before the task can complete
    wait_for_peer: bool  # however long a peer takes, instead of falling back on local work
    expires_in: float | None  # seconds for which work for a peer may wait in the outbox


class PlanOptions(_Handling, total=False):
    principal: str | None


class TurnOptions(_OfOneRole, total=False):
    id: str | None
    images: Sequence[ImageSource]  # paths or bytes
    instructions: str  # the caller's, which rank below the role's
    history: Sequence[tuple[str, str]]  # earlier questions and answers, if the caller keeps them
    output: JsonObject | None  # a JSON Schema for this one answer
    folder: str | None  # for the tools of a spec's --workspace


class MapOptions(_OfOneRole, PlanOptions, total=False):
    task_type: str | None  # by which "auto" picks a role


class Options(TurnOptions, MapOptions, total=False):
    session: str | None


class Channel:
    def __init__(self, journal: Journal, crew: Crew | None, headless: bool) -> None:
        self.journal, self.crew, self.headless = journal, crew, headless
        self.output_classes: dict[str, type[BaseModel]] = {}
        self._intake = Intake(journal, lambda: self._writer)
        self._dispatcher = Dispatcher(journal, self._intake, crew.call if crew else None)
        self.watcher = self._dispatcher.watcher
        self._router: Router | None = None
        self._roles: dict[str, tuple[float, PinnedRole]] = {}
        self._secrets_as_of = 0
        self._control = Control()
        self._bells: WeakKeyDictionary[asyncio.AbstractEventLoop, Bell] = WeakKeyDictionary()

    @cached_property
    def loop(self) -> Loop:
        return Loop()

    @cached_property
    def key(self) -> Key:
        return self.journal.vault.key(OPERATOR)

    @cached_property
    def _writer(self) -> Writer:
        return Writer(self.journal, self.key)

    def role(self, name: str) -> PinnedRole:
        if not isinstance(name, str):
            raise BadInput(f"Name the role with a string, not a {type(name).__name__}.")
        if name not in self._roles or self._roles[name][0] < time.monotonic():
            control = self.control()
            self._roles[name] = (time.monotonic() + ROLES_FRESH_FOR, control.role(name))
            if control.version != self._secrets_as_of:  # this process may be the one that stores the input
                self._secrets_as_of = control.version
                secrets.learn(control.secret_names())
        return self._roles[name][1]

    def control(self) -> Control:
        """As it is now."""
        if self.journal.head().control != self._control.version:
            self._control = self.journal.control()
        return self._control

    def bell(self) -> Bell:
        return self._bells.setdefault(asyncio.get_running_loop(), Bell(self.journal))

    def forget_roles(self) -> None:
        self._roles = {}

    def chosen_role(self, name: str, input: object, task_type: str | None, task_id: str | None = None) -> str:
        """What "auto" stands for. A task that exists keeps its role, whatever would be chosen now."""
        if name != ANY_ROLE:
            return name
        if not self._router or self._router.version != self.journal.head().control:
            self._router = Router(self.journal.control())
        if ANY_ROLE in self._router.names:
            return name
        known = self.journal.task_rows([task_id]) if task_id else []
        return known[0].role if known and known[0].role else self._router.choose(checked_input(input), task_type)

    def request(
        self,
        role: str,
        input: object,
        require: Sequence[str] = (),
        session: str | None = None,
        batch: str | None = None,
        wait_for_peer: bool = False,
        expires_in: float | None = None,
        **options: Unpack[PlanOptions],
    ) -> ev.Request:
        """Raises BadInput before anything is stored."""
        tools = self.role(role).tool_named
        required = (require,) if isinstance(require, str) else tuple(require)
        for name in required:
            if name not in tools:
                raise NotFound(f"Role {role!r} has no tool {name!r} to require. {suggest(str(name), tools)}")
        session = None if session is None else checked_name("session's id", session)
        request = ev.Request(role, checked_input(input), *handling(**options), required, session, batch)
        if wait_for_peer or expires_in is not None:
            expiry = None if expires_in is None else checked_seconds("expires_in", expires_in)
            request = replace(request, wait_for_peer=bool(wait_for_peer), expires_in=expiry)
        return request

    def submission(self, role: str, input: object, wait: bool, options: Mapping[str, Any]) -> Submission:
        rest = dict(options)
        task_id = new_id() if (given := rest.pop("id", None)) is None else checked_name("task's id", given)
        images = read_images(rest.pop("images")) if "images" in rest else ()
        frame = _frame({key: rest.pop(key) for key in rest.keys() & ev.Frame.__struct_fields__})
        folder = rest.pop("folder", None)
        chosen = self.chosen_role(role, input, rest.pop("task_type", None), given)
        if chosen != role and rest.get("session"):
            raise BadInput(f"A session belongs to one role, so {ANY_ROLE!r} cannot pick it. Name the role.")
        request = self.request(chosen, input, **rest)
        if (images or frame) and "/" in chosen:
            what = "Images are" if images else "A history, instructions or a schema is"
            raise BadInput(f"{what} not sent to a peer. Give the task to a role of this collective.")
        if images or frame or folder:
            request = replace(request, images=tuple(map(artifact_digest, images)), frame=frame, folder=folder or "")
        return Submission(task_id, request, wait, self.headless, images=images, trace=callers_traceparent())

    async def submit(self, submission: Submission) -> None:
        await self._dispatcher.submit(submission, self.role(submission.request.role))

    async def store(self, submission: Submission) -> None:
        """Unless an agent has done so."""
        if self.journal.task_rows([submission.task_id]):
            check_same(self.journal.task(submission.task_id), submission.request)
        else:
            await self._intake.accept(submission, self.role(submission.request.role), owner=None)

    async def run(self, submission: Submission) -> Result:
        """The task once it has ended or needs a person."""
        role = self.role(submission.request.role)
        if not role.replicas:
            raise NotRunning(f"{role.why_idle} Or queue work with submit.")
        if role.levels and not role.working_ids:
            raise NotRunning(
                f"Every agent of {role.name!r} is isolated. See `acc agent list`, or queue work with submit."
            )
        return self.typed(await self._dispatcher.run(submission, role))

    def typed(self, result: Result) -> Result:
        """An output as its pydantic class, where this process knows the class."""
        if result.state == "completed" and (output_class := self.output_classes.get(result.role)):
            with suppress(ValueError):  # the task may have ended under an earlier version of the role
                return replace(result, output=output_class.model_validate_json(msgspec.json.encode(result.output)))
        return result

    async def report(self, events: Sequence[ev.Reported]) -> None:
        await self._writer.write(Write(None, [replace(event, data=secrets.mask_json(event.data)) for event in events]))

    def close(self) -> None:
        """The journal stays open, so that handles can still read it."""
        self.crew = None
        if "loop" in vars(self):
            self.loop.block(self._wind_down())
            vars(self).pop("loop").close()
        self._dispatcher.close()

    async def _wind_down(self) -> None:
        self._dispatcher.close()
        if "_writer" in vars(self):
            await vars(self).pop("_writer").close()


def _frame(given: JsonObject) -> ev.Frame | None:
    if not (given := {key: value for key, value in given.items() if value or value == {}}):
        return None
    if "output" in (given := checked_input(given)):
        from acc_ray.tools.json_schema import checked_callers

        given["output"] = checked_callers(given["output"])
    try:
        return msgspec.convert(given, ev.Frame)
    except msgspec.ValidationError:
        raise BadInput("instructions takes text, and history a list of pairs of texts.") from None


def handling(
    principal: str | None = None, mode: str | None = None, untrusted: bool = False
) -> tuple[str, str | None, bool]:
    return (
        checked_name("principal", principal) if principal else "",
        None if mode is None else checked_mode(mode),
        bool(untrusted),
    )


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
