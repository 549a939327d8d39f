"""One connection to an MCP server, made when it is needed and again after it breaks."""

import asyncio
import logging
import os
import threading
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, contextmanager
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
from acc_ray.tools.oversized import MAX_RESULT_BYTES

ANSWER_SECONDS = 30  # to start, and to list its tools
MAX_TOOLS = 1000
log = logging.getLogger(__name__)


class _Link:
    """The SDK wants one task to enter and leave its client, and cancels that task when the transport fails."""

    def __init__(self, client: AbstractAsyncContextManager[mcp.Client]) -> None:
        self.opened: asyncio.Future[mcp.Client] = asyncio.get_running_loop().create_future()
        self.users, self.retired = 0, False
        self._done = asyncio.Event()
        self.holder = asyncio.create_task(self._hold(client))

    def end_if_unused(self) -> None:
        if self.retired and not self.users:
            self._done.set() if self.opened.done() else self.holder.cancel()

    async def _hold(self, client: AbstractAsyncContextManager[mcp.Client]) -> None:
        try:
            async with client as entered:
                self.opened.set_result(entered)
                await self._done.wait()
        except Exception as error:  # noqa: BLE001 - it goes to whoever waits
            if not self.opened.done():
                self.opened.set_exception(error)
                self.opened.exception()  # nobody may be waiting any more


class Connection:
    def __init__(self, server: McpServer) -> None:
        self.server = server
        self._link: _Link | None = None
        self._holders: set[asyncio.Task[None]] = set()
        self._said: deque[str] = deque(maxlen=3)

    @asynccontextmanager
    async def checked(self) -> AsyncIterator[tuple[mcp.Client, dict[str, Offered]]]:
        """A client that has just worked, and the tools as they are now. Raises ToolError."""
        if unset := [name for name in self.server.secret_names if not secrets.read(name)]:
            raise ToolError(f"MCP server {self.server.name!r} needs the secret {unset[0]}, which is not set.")
        for may_be_stale in (self._link is not None and self._link.opened.done(), False):
            with self._using() as link:
                try:
                    async with asyncio.timeout(ANSWER_SECONDS):
                        client = await asyncio.shield(link.opened)
                        tools = await _all_tools(client)
                except Exception as error:  # noqa: BLE001 - the SDK passes on those of its transports
                    link.retired = True
                    if may_be_stale:
                        continue
                    said = f" It said: {' '.join(self._said)}" if self._said else ""
                    raise ToolError(
                        f"MCP server {self.server.name!r} does not answer: {_cause(error)}.{said}"
                    ) from None
                yield client, tools
                return

    async def call(self, client: mcp.Client, name: str, arguments: JsonObject) -> CallToolResult:
        try:
            return await client.call_tool(name, arguments)
        except Exception as error:  # noqa: BLE001 - as above
            if isinstance(error, mcp.MCPError) and error.code in (INVALID_PARAMS, METHOD_NOT_FOUND):
                raise ToolError(f"MCP server {self.server.name!r} refused the call: {error}") from None
            raise OutcomeUnknown(f"MCP server {self.server.name!r} gave no result: {_cause(error)}.") from None

    def retire(self) -> None:
        """Calls in flight finish first. A later one connects afresh."""
        if self._link:
            self._link.retired = True
            self._link.end_if_unused()

    async def close(self) -> None:
        self.retire()
        if self._holders:
            await asyncio.wait(self._holders, timeout=10)

    @contextmanager
    def _using(self) -> Iterator[_Link]:
        if (link := self._link) is None or link.retired:
            self._said.clear()
            link = self._link = _Link(self._client())
            self._holders.add(link.holder)
            link.holder.add_done_callback(self._holders.discard)
        link.users += 1
        try:
            yield link
        finally:
            link.users -= 1
            link.end_if_unused()

    @asynccontextmanager
    async def _client(self) -> AsyncIterator[mcp.Client]:
        server = self.server
        given = {name: secrets.read(name) or "" for name in server.secret_names}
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
                transport = streamable_http_client(
                    server.url, http_client=http, keep_open_on_network_error=True, max_sse_event_size=MAX_RESULT_BYTES
                )
            else:
                program, *words = server.command
                start = mcp.StdioServerParameters(command=program, args=words, env=server.env | given, cwd=server.cwd)
                transport = stdio_client(start, stack.enter_context(self._error_log()))
            yield await stack.enter_async_context(mcp.Client(transport, cache=None, validate_tool_results=False))

    async def _note_refusal(self, response: httpx2.Response) -> None:
        """The SDK's errors leave the status out."""
        if response.is_error:
            hints = {401: " Check token_env.", 403: " Check token_env.", 404: " Most such URLs end in /mcp."}
            hint = hints.get(response.status_code, "")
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
