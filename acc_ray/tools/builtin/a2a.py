"""Handing a task to an agent elsewhere, over A2A."""

import asyncio
import ssl
from contextlib import suppress
from typing import TYPE_CHECKING

from acc_ray.core.a2a import A2aAgent
from acc_ray.core.errors import OutcomeUnknown, ToolError
from acc_ray.core.hosts import place_of
from acc_ray.core.roles import ask_tool
from acc_ray.governance import secrets
from acc_ray.tools.tool import AnyTool, Context, Tool

if TYPE_CHECKING:
    import httpx2
    from a2a.client import Client

FIRST_PAUSE, LONGEST_PAUSE, REQUEST_TIMEOUT = 0.05, 2.0, 30.0
_TURNED_AWAY = (400, 401, 403, 404, 413, 429)


def a2a_tool(agent: A2aAgent) -> AnyTool:
    async def ask(ctx: Context, task: str) -> str:
        import httpx2
        from a2a.utils.errors import A2AError

        from acc_ray.models.endpoint import proxy_for

        headers = {"Idempotency-Key": ctx.idempotency_key}
        if agent.token_env:
            if not (token := secrets.read(agent.token_env)):
                raise ToolError(secrets.missing(agent.token_env))
            headers["Authorization"] = f"Bearer {token}"
        timeout = httpx2.Timeout(REQUEST_TIMEOUT, read=agent.timeout)
        trust, proxy = ssl.create_default_context(), proxy_for(agent.url)
        async with httpx2.AsyncClient(
            headers=headers, timeout=timeout, trust_env=False, verify=trust, proxy=proxy
        ) as http:
            client = await _connect(agent, http)
            try:
                return await _see_through(agent, client, task, ctx.idempotency_key)
            except (A2AError, httpx2.HTTPError, ValueError) as error:
                raise OutcomeUnknown(f"{agent.name} may have the task, and was lost: {error!s:.300}") from None

    description = f"Give a task to {agent.name}, who sees nothing else of yours. Its job: {agent.purpose}"
    declared = {"effect": agent.effect, "risk": agent.risk, "timeout": agent.timeout, "destination": agent.url}
    return Tool(ask, name=ask_tool(agent.name), description=description, untrusted_output=True, **declared)


async def _connect(agent: A2aAgent, http: "httpx2.AsyncClient") -> "Client":
    from a2a.client import A2ACardResolver, ClientConfig, ClientFactory
    from a2a.utils.errors import A2AError

    try:
        card = await A2ACardResolver(http, agent.url).get_agent_card(http_kwargs={"timeout": REQUEST_TIMEOUT})
        here = [each for each in card.supported_interfaces if place_of(each.url) == place_of(agent.url)]
        if not here:  # the token and the task go only where the operator said
            raise ToolError(f"The card of {agent.name} names another host than {agent.url}. Nothing was sent.")
        card.ClearField("supported_interfaces")
        card.supported_interfaces.extend(here)
        config = ClientConfig(False, True, http, supported_protocol_bindings=["JSONRPC", "HTTP+JSON"])
        return ClientFactory(config).create(card)
    except (A2AError, ValueError) as error:
        raise ToolError(f"{agent.name} cannot be reached, and nothing was sent: {error!s:.300}") from None


async def _see_through(agent: A2aAgent, client: "Client", text: str, key: str) -> str:
    from a2a.client.errors import A2AClientError
    from a2a.types import GetTaskRequest, Message, Part, Role, SendMessageRequest, TaskState
    from a2a.utils.errors import A2AError, InternalError

    message = Message(message_id=key, role=Role.ROLE_USER, parts=[Part(text=text)])
    try:
        (reply,) = [each async for each in client.send_message(SendMessageRequest(message=message))]
    except A2AError as error:
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        if isinstance(error, A2AClientError | InternalError) and status not in _TURNED_AWAY:
            raise
        raise ToolError(f"{agent.name} did not take the task: {error!s:.300}") from None
    if reply.HasField("message"):
        return _text(reply.message)
    task, pause = reply.task, FIRST_PAUSE
    going_on = (TaskState.TASK_STATE_SUBMITTED, TaskState.TASK_STATE_WORKING, TaskState.TASK_STATE_AUTH_REQUIRED)
    while task.status.state in going_on:
        await asyncio.sleep(pause := min(pause * 1.5, LONGEST_PAUSE))
        with suppress(A2AClientError):  # the task is there, and the tool's timeout ends the asking
            task = await client.get_task(GetTaskRequest(id=task.id, history_length=0))
    if task.status.state == TaskState.TASK_STATE_COMPLETED:
        return "\n".join(map(_text, task.artifacts)) or _text(task.status.message)
    state = TaskState.Name(task.status.state).removeprefix("TASK_STATE_").lower()
    raise ToolError(f"The task of {agent.name} is {state}. {_text(task.status.message)}")


def _text(holder: object) -> str:
    from google.protobuf.json_format import MessageToJson

    return "".join(
        part.text
        if part.HasField("text")
        else MessageToJson(part.data, indent=None)
        if part.HasField("data")
        else f"[Left out: the file {part.filename or part.url}.]"
        for part in getattr(holder, "parts", ())
    )
