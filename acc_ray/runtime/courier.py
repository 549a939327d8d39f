"""Sending the journal's events to an outbound hook: in order, and at least once."""

import asyncio
import logging
import time
from html import escape
from itertools import islice

import aiohttp
import msgspec

from acc_ray.core import events as ev
from acc_ray.core.control import Control
from acc_ray.core.hooks import Hook, signed_headers
from acc_ray.core.values import JsonObject, as_text, digest_of
from acc_ray.governance import secrets
from acc_ray.journal.journal import Journal

TIMEOUT, AT_ONCE = 10.0, 200
_UNWANTED = (400, 413, 415, 422)  # the receiver will never take this one message
log = logging.getLogger(__name__)


class Progress(ev.Value, frozen=True):
    cursor: int = 0
    problem: str = ""


class Unwanted(ConnectionError):
    pass


def progress_of(journal: Journal, signed: ev.HookSigned) -> Progress:
    stored = msgspec.json.decode(journal.db.read_file(_file(signed.name)) or b"{}", type=Progress)
    return stored if stored.cursor >= signed.since else Progress(signed.since)


class Courier:
    def __init__(self, journal: Journal, control: Control, name: str) -> None:
        self._journal, self._control, self._hook = journal, control, control.hooks[name]
        self._progress = progress_of(journal, control.signed_hooks[name])
        self._kinds = [*{"task.ended" if topic.startswith("task.") else topic for topic in self._hook.on}]

    async def catch_up(self) -> None:
        """Raises ConnectionError, and goes on from there the next time."""
        while (head := self._journal.head().seq) > self._progress.cursor:
            records = [*islice(self._journal.records(self._progress.cursor, kinds=self._kinds), AT_ONCE)]
            for record in records:
                if (message := self._message(record))["type"] in self._hook.on:
                    await self._send(record.seq, message)
            if len(records) < AT_ONCE:
                self._progress = Progress(max([head, *(record.seq for record in records)]), self._progress.problem)
                return
            self._progress = Progress(records[-1].seq, self._progress.problem)
            await asyncio.sleep(0)

    async def _send(self, seq: int, message: JsonObject) -> None:
        try:
            await post(self._hook, f"msg_{digest_of([self._control.uuid, seq])[:32]}", message)
            self._keep(Progress(seq))
        except Unwanted as error:
            log.error("Event %d was dropped: %s", seq, error)
            self._keep(Progress(seq, f"Event {seq} was dropped. {error}"))
        except ConnectionError as error:
            self._keep(Progress(seq - 1, str(error)))
            raise

    def _keep(self, progress: Progress) -> None:
        self._journal.db.write_file(_file(self._hook.name), msgspec.json.encode(progress))
        self._progress = progress

    def _message(self, record: ev.Record) -> JsonObject:
        """It says what happened and where to look, and holds no input, argument or answer."""
        kind, facts = record.kind, JsonObject()
        match event := record.body:
            case ev.DecisionRequested():
                rule_ids = event.ruling.rule_ids if event.ruling else ()
                facts = {"decision_id": event.id, "kind": event.type, "tool": event.tool, "rule_ids": rule_ids}
            case ev.TaskEnded():
                kind, facts = f"task.{event.state}", {"reason": event.reason}
            case ev.StopChanged():
                facts = {"stopped": event.stopped, "by": event.by}
            case ev.DriveChanged():
                facts = {"what": event.what, "count": event.count, "by": event.by}
            case ev.AgentMoved():
                facts = {"agent": event.agent, "level": event.level, "by": event.by}
        for row in self._journal.task_rows([record.task_id]) if record.task_id and kind in self._hook.on else ():
            facts |= {"task_id": row.id, "role": row.role}
        return {"type": kind, "collective": self._control.name, "cursor": record.seq, "at": record.at} | facts


async def post(hook: Hook, id: str, message: JsonObject) -> None:
    """Raises ConnectionError, whose text leaves the URL out, since that may be a secret."""
    if absent := [name for name in hook.secret_names if not secrets.read(name)]:
        raise ConnectionError(secrets.missing(absent[0]))
    if hook.format == "slack":
        words = ", ".join(f"{key} {as_text(value)}" for key, value in message.items() if key not in ("cursor", "at"))
        message = {"text": escape(words.removeprefix("type "), quote=False), "mrkdwn": False}
    body, headers = msgspec.json.encode(message), {"Content-Type": "application/json", "User-Agent": "acc-ray"}
    if hook.secret_env:
        headers |= signed_headers(secrets.read(hook.secret_env) or "", id, str(int(time.time())), body)
    url = hook.url or secrets.read(hook.url_env or "") or ""
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(TIMEOUT)) as session,
            session.post(url, data=body, headers=headers, allow_redirects=False) as response,
        ):
            status = response.status
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        raise ConnectionError(f"The receiver of {hook.name} cannot be reached ({type(error).__name__}).") from None
    if status >= 300:
        raise (Unwanted if status in _UNWANTED else ConnectionError)(f"The receiver of {hook.name} answered {status}.")


def _file(name: str) -> str:
    return f"hook-{name}.cursor"
