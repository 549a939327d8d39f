"""One connection to an MCP server, made when it is needed and again after it breaks."""

import asyncio
import logging
import os
import threading
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import TextIO

import httpx2
import mcp
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.types import INVALID_PARAMS, METHOD_NOT_FOUND, CallToolResult
from mcp.types import Tool as Offered

from acc_ray.core.errors import OutcomeUnknown, ToolError
from acc_ray.core.mcp import McpServer
from acc_ray.core.values import JsonObject
from acc_ray.governance import secrets
from acc_ray.models.endpoint import CONNECT_TIMEOUT, proxy_for

ANSWER_SECONDS = 30  # to start, and to list its tools
MAX_TOOLS = 1000
log = logging.getLogger(__name__)


class Connection:
    def __init__(self, server: McpServer) -> None:
        self.server = server
        self._opening: asyncio.Future[mcp.Client] | None = None
        self._holders: dict[asyncio.Future[mcp.Client], tuple[asyncio.Task[None], asyncio.Event]] = {}
        self._said: deque[str] = deque(maxlen=3)

    async def offered(self) -> tuple[mcp.Client, dict[str, Offered]]:
        """The tools as they are now, on a connection that has just worked. Raises ToolError."""
        for is_last in (not (self._opening and self._opening.done()), True):
            opening = self._opening = self._opening or self._open()
            try:
                async with asyncio.timeout(ANSWER_SECONDS):
                    client = await asyncio.shield(opening)
                    return client, await _all_tools(client)
            except Exception as error:  # noqa: BLE001 - the SDK passes on those of its transports
                self._drop(opening)
                if is_last:
                    said = f" It said: {' '.join(self._said)}" if self._said else ""
                    raise ToolError(
                        f"MCP server {self.server.name!r} does not answer: {_cause(error)}.{said}"
                    ) from None
        raise AssertionError("the last try returns or raises")

    async def call(self, client: mcp.Client, name: str, arguments: JsonObject) -> CallToolResult:
        try:
            return await client.call_tool(name, arguments)
        except Exception as error:  # noqa: BLE001 - as above
            if isinstance(error, mcp.MCPError) and error.code in (INVALID_PARAMS, METHOD_NOT_FOUND):
                raise ToolError(f"MCP server {self.server.name!r} refused the call: {error}") from None
            raise OutcomeUnknown(f"MCP server {self.server.name!r} gave no result: {_cause(error)}.") from None

    async def close(self) -> None:
        holders = [holder for holder, _ in self._holders.values()]
        for opening in [*self._holders]:
            self._drop(opening)
        await asyncio.gather(*holders, return_exceptions=True)

    def _open(self) -> asyncio.Future[mcp.Client]:
        """The SDK wants one task to enter and leave its client, and cancels that task when the transport fails."""
        opening: asyncio.Future[mcp.Client] = asyncio.get_running_loop().create_future()
        dropped = asyncio.Event()

        async def hold() -> None:
            try:
                async with self._client() as client:
                    opening.set_result(client)
                    await dropped.wait()
            except (Exception, asyncio.CancelledError) as error:  # noqa: BLE001 - it goes to whoever waits
                if not opening.done():
                    opening.set_exception(error if isinstance(error, Exception) else TimeoutError())
                    opening.exception()  # nobody may be waiting any more
            finally:
                del self._holders[opening]

        self._said.clear()
        self._holders[opening] = asyncio.create_task(hold()), dropped
        return opening

    def _drop(self, opening: asyncio.Future[mcp.Client]) -> None:
        if self._opening is opening:
            self._opening = None
        if opening in self._holders:
            holder, dropped = self._holders[opening]
            dropped.set() if opening.done() else holder.cancel()

    @asynccontextmanager
    async def _client(self) -> AsyncIterator[mcp.Client]:
        server = self.server
        given = {name: secrets.read(name) or "" for name in server.secret_names}
        if unset := [name for name, value in given.items() if not value]:
            raise ToolError(secrets.missing(unset[0]).rstrip("."))
        async with AsyncExitStack() as stack:
            if server.url:
                http = httpx2.AsyncClient(
                    headers={"Authorization": f"Bearer {given[server.token_env]}"} if server.token_env else {},
                    timeout=httpx2.Timeout(None, connect=CONNECT_TIMEOUT),
                    limits=httpx2.Limits(max_connections=None),
                    event_hooks={"response": [self._note_refusal]},
                    mounts={} if proxy_for(server.url) else {"all://" + httpx2.URL(server.url).host: None},
                )
                await stack.enter_async_context(http)
                transport = streamable_http_client(server.url, http_client=http, keep_open_on_network_error=True)
            else:
                program, *words = server.command
                start = mcp.StdioServerParameters(command=program, args=words, env=server.env | given, cwd=server.cwd)
                transport = stdio_client(start, stack.enter_context(self._error_log()))
            yield await stack.enter_async_context(mcp.Client(transport, cache=None, validate_tool_results=False))

    async def _note_refusal(self, response: httpx2.Response) -> None:
        """The SDK's errors leave the status out."""
        if response.is_error:
            hint = " Check token_env." if response.status_code in (401, 403) else ""
            self._said.clear()
            self._said.append(f"{response.status_code} {response.reason_phrase}.{hint}")

    @contextmanager
    def _error_log(self) -> Iterator[TextIO]:
        """What the program writes to its standard error goes to our log, masked."""
        outlet, inlet = os.pipe()

        def pump() -> None:
            with os.fdopen(outlet, errors="replace") as lines:
                while line := secrets.mask(lines.readline(2**16)):
                    self._said.append(line.strip()[:300])
                    log.info("MCP server %s: %s", self.server.name, line.rstrip())

        (reader := threading.Thread(target=pump, name="mcp-log", daemon=True)).start()
        try:
            with os.fdopen(inlet, "w") as file:
                yield file
        finally:
            reader.join(0.05)  # its last words explain a failed start


async def _all_tools(client: mcp.Client) -> dict[str, Offered]:
    tools: dict[str, Offered] = {}
    cursor = None
    while True:
        page = await client.list_tools(cursor=cursor)
        tools |= {tool.name: tool for tool in page.tools}
        if len(tools) > MAX_TOOLS:
            raise ToolError(f"it offers more than {MAX_TOOLS:,} tools")
        if not (cursor := page.next_cursor):
            return tools


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return secrets.mask(str(error))[:300] or f"nothing came in {ANSWER_SECONDS} s"
