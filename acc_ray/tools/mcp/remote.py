"""A server's tools: pinned as the operator declares them, and called only while they are as pinned."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import cached_property
from typing import Any

from mcp import types

from acc_ray.core.errors import BadInput, ToolError, suggest
from acc_ray.core.mcp import McpServer, McpTool, local_name
from acc_ray.core.roles import Code, ToolSpec
from acc_ray.core.values import Json, JsonObject, as_text, parse_json
from acc_ray.tools.json_schema import WITHOUT_PATTERNS, checker, coerced
from acc_ray.tools.mcp.connection import Connection
from acc_ray.tools.tool import Context


def discover(server: McpServer) -> list[ToolSpec]:
    """Raises ToolError if the server does not answer."""

    async def ask() -> dict[str, types.Tool]:
        connection = Connection(server)
        try:
            async with connection.checked() as (_, offered):
                return offered
        finally:
            await connection.close()

    with ThreadPoolExecutor(1) as thread:  # the caller's thread may have a loop running
        offered = thread.submit(asyncio.run, ask()).result()
    for name in (*server.tools, *(server.allowed_tools or ()), *server.denied_tools):
        if name not in offered:
            raise BadInput(f"MCP server {server.name!r} has no tool {name!r}. {suggest(name, offered)}")
    allowed = offered if server.allowed_tools is None else server.allowed_tools
    return [_pinned(server, offered[name]) for name in sorted({*allowed} - {*server.denied_tools})]


def _pinned(server: McpServer, tool: types.Tool) -> ToolSpec:
    return ToolSpec(
        local_name(server.name, tool.name),
        description=tool.description or "",
        parameters=tool.input_schema,
        code=Code(server.digest, server=server.name, remote=tool.name),
        **dict(server.tools.get(tool.name) or McpTool()),
    )


class RemoteTool:
    def __init__(self, spec: ToolSpec, connection: Connection) -> None:
        self.spec, self._connection = spec, connection

    def coerce(self, text: str) -> JsonObject:
        return self.bind(coerced(parse_json(text), self.spec.parameters))

    def bind(self, args: JsonObject) -> dict[str, Any]:
        self._check(args)
        return args

    async def run(self, arguments: dict[str, Any], context: Callable[[], Context], pool: Executor) -> str:
        # Asking first also keeps a server that died while idle from casting doubt on a call that was never sent.
        assert self.spec.code and self.spec.code.remote
        async with self._connection.checked() as (client, offered):
            now = offered.get(self.spec.code.remote)
            if now is None or (now.description or "", now.input_schema) != (
                self.spec.description,
                self.spec.parameters,
            ):
                raise ToolError(f"Not run: the server has changed {self.spec.name}. An operator must run `acc up`.")
            result = await self._connection.call(client, now.name, arguments)
        text = "\n".join(map(_text, result.content)) or as_text(result.structured_content or "")
        if result.is_error:
            raise ToolError(text)
        return text

    @cached_property
    def _check(self) -> Callable[[Json], None]:
        return checker(self.spec.parameters, WITHOUT_PATTERNS)


def _text(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent(text=text) | types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return text
        case types.ResourceLink():
            return f"[{block.name}: {block.uri}]"
    return f"[Left out: content of type {block.type}.]"
