"""Webhooks, as an operator sets them and as a signed request becomes a task."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from acc_ray.client.access import check_role
from acc_ray.client.channel import Channel, new_id, operator_name
from acc_ray.core import events as ev
from acc_ray.core.control import Control
from acc_ray.core.errors import AccError, BadInput, Conflict, NotFound, Unauthenticated, suggest
from acc_ray.core.hooks import SHORTEST_SECRET, Hook
from acc_ray.core.values import JsonObject, as_text, digest_of, parse_json
from acc_ray.governance import secrets
from acc_ray.governance.changes import change
from acc_ray.runtime import courier


@dataclass(frozen=True)
class HookInfo:
    name: str
    way: str  # "in" or "out"
    format: str
    target: str
    on: list[str]
    problem: str


class Hooks:
    """`team.hooks`."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._journal = channel, channel.journal

    def add(self, hook: Hook, *, by: str | None = None) -> None:
        """In place of any of the same name, whose unsent events it takes over."""
        if hook.secret_env and 0 < len(secrets.read(hook.secret_env) or "") < SHORTEST_SECRET:
            raise BadInput(f"{hook.secret_env} needs {SHORTEST_SECRET} characters. Try `openssl rand -hex 32`.")
        stored, who = hook.model_dump(mode="json", exclude_defaults=True), operator_name(by)

        def events(control: Control) -> Sequence[ev.Event]:
            if hook.role:
                check_role(control, hook.role)
            is_sending = (old := control.hooks.get(hook.name)) and not old.role
            since = control.signed_hooks[hook.name].since if is_sending else self._journal.head().seq
            return [ev.HookSigned(hook.name, stored, who, since)]

        change(self._journal, events)

    def remove(self, name: str, *, by: str | None = None) -> None:
        self._named(name)
        change(self._journal, lambda _: [ev.HookSigned(name, None, operator_name(by))])

    def test(self, name: str) -> None:
        """Send an outbound hook a `ping`, from this process."""
        if (hook := self._named(name)).role:
            raise BadInput(f"{name} is inbound. To try it, post a signed request to /hooks/{name}.")
        message = {"type": "ping", "collective": self._channel.control().name}
        try:
            self._channel.loop.block(courier.post(hook, new_id(), message))
        except ConnectionError as error:
            raise AccError(str(error)) from None

    async def receive(self, name: str, headers: Mapping[str, str], body: bytes) -> JsonObject:
        """A delivery's id is its task's, so one that comes again, however late, starts nothing."""
        hook = self._channel.control().hooks.get(name)
        secret = (hook and hook.role and hook.secret_env and secrets.read(hook.secret_env)) or ""
        if hook and hook.role and len(secret) < SHORTEST_SECRET:
            logging.getLogger(__name__).warning("The hook %s is shut, since %s is not set here.", name, hook.secret_env)
        if not (
            hook and hook.role and len(secret) >= SHORTEST_SECRET and hook.is_signed(secret, headers, body, time.time())
        ):
            raise Unauthenticated("There is no such hook, or the signature is wrong or over 5 minutes old.")
        id, text = headers.get("webhook-id"), body.decode(errors="replace")
        if hook.format == "slack":
            if not isinstance(sent := _json(body), dict):
                raise BadInput("Slack's events are JSON objects, and this body is not one.")
            if sent.get("type") == "url_verification":
                return {"challenge": sent.get("challenge")}
            if not isinstance(event := sent.get("event"), dict) or event.get("bot_id"):  # else bots answer each other
                return {"ignored": True}
            id, text = sent.get("event_id") or text, as_text(event)
        options = {"id": f"h-{digest_of([name, id])[:32]}", "principal": f"hook:{name}", "mode": hook.mode}
        given = f"{hook.prompt}\n\n{text}" if hook.prompt else text
        submission = self._channel.submission(hook.role, given, False, options | {"untrusted": True})
        try:
            await self._channel.loop.wait(self._channel.submit(submission))
        except (Conflict, NotFound):  # the hook has changed since, or the task was forgotten
            if not self._journal.task_rows([submission.task_id]):
                raise
        return {"task_id": submission.task_id}

    def list(self) -> Sequence[HookInfo]:
        return [
            HookInfo(name, "in", hook.format, hook.role, [], "")
            if hook.role
            else HookInfo(name, "out", hook.format, hook.url or f"${hook.url_env}", [*hook.on], self._problem(name))
            for name, hook in self._channel.control().hooks.items()
        ]

    def _problem(self, name: str) -> str:
        return courier.progress_of(self._journal, self._channel.control().signed_hooks[name]).problem

    def _named(self, name: str) -> Hook:
        if name not in (hooks := self._channel.control().hooks):
            raise NotFound(f"There is no hook {name!r}. {suggest(name, hooks)}")
        return hooks[name]


def _json(body: bytes) -> object:
    try:
        return parse_json(body)
    except ValueError:
        return None
