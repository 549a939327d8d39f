"""Another runtime, through Agent Controller's contract: a compiled spec in, and lines of JSON out.

It passes no gate, so its events are kept and shown as its own word.
"""

import asyncio
import os
import shutil
import signal
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from pathlib import Path

from acc_ray.adl.events import envelope, failure
from acc_ray.adl.roles import KEY_OF
from acc_ray.adl.spec import Agent, RuntimeBinding
from acc_ray.client.channel import Channel
from acc_ray.core import events as ev
from acc_ray.core.errors import BadInput
from acc_ray.core.values import JsonObject, as_text, parse_json
from acc_ray.governance import secrets

MAX_LINE_BYTES, KILL_AFTER, LOOK_EVERY = 2**20, 5.0, 0.2
TOPIC = "adapter"
_HANDED_ON = ("PATH", "HOME", "LANG", "TMPDIR", "TRACEPARENT", "NODE_EXTRA_CA_CERTS", "SSL_CERT_FILE")
_FAMILIES = ("XDG_", "OTEL_", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")


class Adapter:
    def __init__(self, agent: Agent, binding: RuntimeBinding | None) -> None:
        self._compiled, self._provider = agent.compiled(), agent.spec.model.provider
        folder = agent.spec.runtime.type.replace("local", "runtime").removesuffix("-pi")
        named = (binding and binding.spec.target.runtimeCommand) or os.environ.get("AGENT_CONTROLLER_RUNTIME")
        path = named or f"{folder}/dist/index.js"
        is_script = path.endswith((".js", ".mjs", ".cjs"))
        if not (Path(path).is_file() if is_script else shutil.which(path)):
            raise BadInput(f"There is no adapter at {path}. Install it, and name it in AGENT_CONTROLLER_RUNTIME.")
        if is_script and not shutil.which("node"):
            raise BadInput(f"The adapter {path} needs Node.js. Install it.")
        self._command = [*["node"] * is_script, path]

    async def turn(self, channel: Channel, principal: str, session: str, task: str) -> AsyncGenerator[JsonObject]:
        """It always ends with `session.ended`."""
        secrets.learn([KEY_OF[self._provider], *channel.control().secret_names()])
        async with aclosing(self._run(channel, session, task)) as envelopes:
            async for each in envelopes:
                data = {"session": session, "agent": self._compiled["metadata"]["name"], "data": each["data"]}
                await channel.loop.wait(channel.report([ev.Reported(principal, TOPIC, each["type"], data)]))
                yield each | {"selfReported": True}

    async def _run(self, channel: Channel, session: str, task: str) -> AsyncGenerator[JsonObject]:
        ending, problem = None, "STOP ALL is in force. `acc resume` lifts it." if channel.control().stop else ""
        if not problem:
            process = await self._start(session, task)
            stopping = asyncio.create_task(_end_at_stop(channel, process))
            try:
                assert process.stdout
                async for line in process.stdout:
                    if not line.strip():
                        continue
                    if (each := _parsed(line, session))["type"] == "session.ended":
                        ending = each
                        break
                    yield each
                with suppress(TimeoutError):
                    await asyncio.wait_for(process.wait(), KILL_AFTER)
            except ValueError as error:
                problem = f"The adapter wrote a line that is no event: {error!s:.200}"
            finally:
                stopping.cancel()
                await asyncio.shield(_end(process))  # or a reader that has left would cut its grace short
            if not problem and not ending:
                why = " under STOP ALL" if channel.control().stop else ""
                problem = f"The adapter exited with {process.returncode}{why}, before its session had ended."
        for each in [ending] if ending else failure(session, problem):
            yield each

    async def _start(self, session: str, task: str) -> asyncio.subprocess.Process:
        """Of our secrets, it gets only its model's key."""
        own = (*_HANDED_ON, KEY_OF[self._provider], f"{self._provider.upper()}_BASE_URL")
        environment = {
            name: value
            for name, value in os.environ.items()
            if name in own or (name.upper().startswith(_FAMILIES) and not name.endswith("_HEADERS"))
        }
        pipe = asyncio.subprocess.PIPE
        try:
            process = await asyncio.create_subprocess_exec(
                *self._command, stdin=pipe, stdout=pipe, env=environment, limit=MAX_LINE_BYTES, start_new_session=True
            )
        except OSError as error:
            raise BadInput(f"The adapter {self._command[-1]} cannot be started: {error.strerror}.") from None
        assert process.stdin
        process.stdin.write(as_text(self._compiled | {"task": task, "sessionId": session}).encode())
        process.stdin.close()
        return process


def _parsed(line: bytes, session: str) -> JsonObject:
    match secrets.mask_json(parse_json(line)):
        case {"v": 1, "type": str(type)} as given if type.isprintable() and isinstance(given.get("data") or {}, dict):
            return {**envelope(type, session, {}), **given, "sessionId": session, "data": given.get("data") or {}}
    raise ValueError("an event is an object with a `v` of 1, a `type` and `data`")


async def _end_at_stop(channel: Channel, process: asyncio.subprocess.Process) -> None:
    while not channel.control().stop:
        await asyncio.sleep(LOOK_EVERY)
    await _end(process)


async def _end(process: asyncio.subprocess.Process) -> None:
    try:
        with suppress(ProcessLookupError, TimeoutError):
            os.killpg(process.pid, signal.SIGINT)
            await asyncio.wait_for(process.wait(), KILL_AFTER)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
