"""A role's code, loaded: it coerces the model's arguments, runs tools and checks outputs."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import TYPE_CHECKING, Any, Protocol

from acc_ray.core import events as ev
from acc_ray.core.answers import answer_in, json_in
from acc_ray.core.errors import CodeUnavailable, suggest
from acc_ray.core.mcp import McpServer
from acc_ray.core.prompts import RawCall
from acc_ray.core.roles import INFUSE, READ_RESULT, PinnedRole, ToolSpec
from acc_ray.core.text_calls import MAX_CALLS_PER_REPLY
from acc_ray.core.values import Json, JsonObject, parse_json
from acc_ray.governance.secrets import label_in
from acc_ray.tools.builtin import team
from acc_ray.tools.builtin.catalog import builtin_tools
from acc_ray.tools.code import Loader
from acc_ray.tools.function import FunctionTool, dump, validate
from acc_ray.tools.tool import AnyTool, Context, Tool
from acc_ray.tools.workspace import Workspace

if TYPE_CHECKING:
    from acc_ray.tools.builtin.documents import Shelves
    from acc_ray.tools.mcp.connection import Connection


class LoadedTool(Protocol):
    spec: ToolSpec

    def coerce(self, text: str) -> JsonObject:
        """What the model sent, in the schema's types. Raises ValueError."""

    def bind(self, args: JsonObject) -> dict[str, Any]:
        """The keyword arguments that the recorded ones stand for. Raises ValueError if they now mean others."""

    async def run(self, arguments: dict[str, Any], context: Callable[[], Context], pool: Executor) -> str: ...


class Servers:
    """An agent's connections to MCP servers, which outlast a change to its role."""

    def __init__(self) -> None:
        self._connections: dict[str, Connection] = {}

    def tool(self, spec: ToolSpec, server: McpServer) -> LoadedTool:
        from acc_ray.tools.mcp.connection import Connection
        from acc_ray.tools.mcp.remote import RemoteTool

        return RemoteTool(spec, self._connections.setdefault(server.digest, Connection(server)))

    def keep_only(self, servers: Sequence[McpServer]) -> None:
        for digest in self._connections.keys() - {server.digest for server in servers}:
            self._connections[digest].retire()

    async def close(self) -> None:
        for connection in self._connections.values():
            await connection.close()


class Toolbox:
    def __init__(
        self,
        role: PinnedRole,
        roots: Sequence[str],
        load: Loader,
        servers: Servers,
        shelves: "Shelves",
        reader: AnyTool,
        amend: team.Amend,
        artifact: Callable[[str], bytes],
    ) -> None:
        self._role = role
        servers.keep_only(role.mcps)
        self.workspace = Workspace(role.workspace) if role.workspace else None
        try:
            functions = builtin_tools(role, [spec.name for spec in role.tools if spec.is_builtin], shelves)
            functions |= team.proposal_tools(role.peers, amend, INFUSE in role.tool_named) if role.proposes else {}
            self.tools: dict[str, LoadedTool] = {}
            for spec in role.tools:
                assert spec.code
                if spec.code.server:
                    self.tools[spec.name] = servers.tool(spec, next(s for s in role.mcps if s.name == spec.code.server))
                elif spec.code.is_skill:
                    from acc_ray.tools.skills import Skill

                    self.tools[spec.name] = Skill(spec, artifact(spec.code.digest), role.sandbox)
                elif spec.code.is_users:
                    found = load(spec.code, roots)
                    functions[spec.name] = found if isinstance(found, Tool) else Tool(found, effect=spec.effect)
            self.tools |= {name: FunctionTool(tool) for name, tool in (functions | {READ_RESULT: reader}).items()}
            self._output_class = load(role.output_code, roots) if role.output_code else None
        except (Exception, SystemExit) as error:  # noqa: BLE001 - a user's module may raise anything
            raise CodeUnavailable(
                f"The code of role {role.name!r} cannot be loaded ({type(error).__name__}: {error}). "
                "Mend it and start the collective again, or run `acc role reload`."
            ) from None
        self._check_schema: Callable[[Json], None] | None = None
        if role.output and not self._output_class:
            from acc_ray.tools.json_schema import checker

            self._check_schema = checker(role.output)

    def calls_of(self, raws: Sequence[RawCall], step: int, truncated: bool) -> tuple[ev.Call, ...]:
        """Coerce by each tool's schema. From here on the gate, the reviewer and the tool see the same arguments."""
        problem = "the reply was cut off at the token limit. Make a shorter call." if truncated else ""
        if len(raws) > MAX_CALLS_PER_REPLY:
            raws, problem = raws[:1], f"a reply may hold {MAX_CALLS_PER_REPLY} calls, and this one has {len(raws)}."
        calls: list[ev.Call] = []
        for number, raw in enumerate(raws):
            ref = raw.ref if raw.ref and all(raw.ref != call.ref for call in calls) else f"c{step:05}{number:03}"
            calls.append(ev.Call(f"{step}.{number}", ref, raw.tool, *self._coerce(raw, problem), raw.routes))
        return tuple(calls)

    def _coerce(self, raw: RawCall, problem: str) -> tuple[JsonObject, str]:
        text = raw.arguments.strip() or "{}"
        try:
            args = parse_json(text)
            if not isinstance(args, dict):
                raise ValueError("it is not an object")
        except ValueError as error:
            return {}, problem or f"the arguments of {raw.tool} must be a JSON object: {error}."
        if problem:
            return args, problem
        spec = self._role.tool_named.get(raw.tool)
        if raw.tool not in self.tools and not spec:
            return args, f"there is no tool {raw.tool!r}. {suggest(raw.tool[:64], self._role.tool_named)}"
        if (label := label_in(text)) and spec and spec.effect != "read":
            advice = "Leave it out. To change a file that holds it, use fs_edit on the other passages."
            return args, f"{label} only stands for a hidden value, and would be written in its place. {advice}"
        try:
            return team.handover_args(spec, args) if spec and spec.to else self.tools[raw.tool].coerce(text), ""
        except ValueError as error:
            return args, f"bad arguments for {raw.tool}: {str(error).rstrip('.')}."

    def bind(self, call: ev.Call) -> dict[str, Any]:
        if (spec := self._role.tool_named.get(call.tool)) and spec.to:
            return team.handover_args(spec, call.args)
        if call.tool not in self.tools:
            raise ValueError(f"the role no longer has the tool {call.tool!r}")
        return self.tools[call.tool].bind(call.args)

    def parse_output(self, text: str, callers: JsonObject | None) -> Json:
        """The value that an answer stands for. Raises ValueError with advice for the model."""
        value = answer_in(text, self._role.output or callers)
        if self._check_schema:
            self._check_schema(value)
        elif self._role.output and self._output_class:
            value = dump(validate(self._output_class, json_in(text, self._role.output)))
        if callers:
            from acc_ray.tools.json_schema import check_callers

            check_callers(callers, value)
        return value
