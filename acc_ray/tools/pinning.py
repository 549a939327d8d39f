"""From a role with Python objects in it to one that is plain data."""

import inspect
import re
import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from acc_ray.core.errors import BadInput, ToolError, check_installed, suggest
from acc_ray.core.hosts import check_destination
from acc_ray.core.mcp import McpServer
from acc_ray.core.models import Model, chain_of
from acc_ray.core.roles import EVERY_ROLE, RUN_PLAN, Code, PinnedRole, Role, ToolSpec, ask_tool
from acc_ray.core.rules import Rule
from acc_ray.core.values import JsonObject, as_text, checked_input, digest_of
from acc_ray.governance import secrets
from acc_ray.tools.builtin import team
from acc_ray.tools.builtin.catalog import BUILTINS, COMMANDS, FETCH, NEED_WORKSPACE, builtin_tools
from acc_ray.tools.code import CodeStore, resolve
from acc_ray.tools.tool import AnyTool, Tool, schema_of

DEFAULT_WORKSPACE = "workspace"


@dataclass
class Pinner:
    store: CodeStore
    default_model: Any  # a model, or a chain of them
    folder: Path  # relative paths start here
    offered: Callable[[McpServer], list[ToolSpec]]
    purposes: dict[str, str]  # of all the collective's roles
    offers: dict[str, str] = field(default_factory=dict)  # the same of its peers' roles
    has_catalogs: bool = False
    _tools_of: dict[str, list[ToolSpec]] = field(default_factory=dict)  # roles share servers

    def pin(self, role: Role) -> PinnedRole:
        try:
            skills = [tool for tool in role.tools if isinstance(tool, ToolSpec)]
            given = [t if t in BUILTINS else _tool(t) for t in role.tools if t not in (RUN_PLAN, *skills)]
            role = self._placed(role, given)
            builtins = _builtin_specs(role, [name for name in given if isinstance(name, str)])
            tools = [builtins[t] if isinstance(t, str) else t.spec.but(code=self.store.save(t)) for t in given]
            tools += [*skills, *(builtins[ask_tool(agent.name)] for agent in role.a2a)]
            servers = [placed_server(server, self.folder) for server in role.mcps]
            for server in servers:
                if server.digest not in self._tools_of:
                    self._tools_of[server.digest] = self.offered(server)
                tools += self._tools_of[server.digest]
            fields: JsonObject = {"mcps": servers, "rules": [*role.rules, *_pii_rules(role)]} | self._team(role, tools)
            pinned = PinnedRole(**dict(role) | fields | self._models(role) | self._output(_imported(role.output)))
            self._check_holds_no_secret(pinned)
            return pinned
        except (BadInput, ToolError) as error:
            raise type(error)(f"Role {role.name!r}: {error}") from None

    def _team(self, role: Role, tools: list[ToolSpec]) -> JsonObject:
        others = sorted(self.purposes.keys() - {role.name})
        named = [name for each in role.delegates for name in (others if each == EVERY_ROLE else [each])]
        delegates = [*dict.fromkeys([*named, *filter(None, [role.escalate_to])])]
        for name in (*delegates, *filter(None, [role.reviewer])):
            if name not in others and not re.fullmatch(r"[\w-]+/[\w-]+", name, re.ASCII):  # a peer may be joined later
                why = "itself" if name == role.name else f"{name!r}, which is no role of the collective"
                raise BadInput(f"it cannot hand work to {why}. {suggest(name, others) if others else ''}".strip())
        if role.escalate == "always" and not role.escalate_to:
            raise BadInput("escalate is always, and escalate_to names no role. Name one.")
        known = self.purposes | self.offers
        tools = tools + [team.ask_spec(name, known.get(name, "work that is too hard for you.")) for name in delegates]
        if RUN_PLAN in role.tools:
            # A plan must not be a way around a rule on handing work on.
            ruled = {rule.tool for rule in role.rules if rule.on == "tool" and rule.fields <= {"task"}}
            if free := [name for name in delegates if ruled.isdisjoint([ask_tool(name), None])]:
                tools.append(team.plan_spec(free))
            elif EVERY_ROLE not in role.delegates:
                raise BadInput(f"{RUN_PLAN} needs delegates that no rule speaks of. Name some.")
        peers = sorted(self.purposes) if role.proposes else []
        proposals = team.proposal_tools(peers, None, self.has_catalogs).values() if peers else ()
        return {"tools": tools + [each.spec.but(code=Code("")) for each in proposals], "peers": peers}

    def _placed(self, role: Role, tools: Sequence[Any]) -> Role:
        """With every path absolute, since agents run in another folder."""
        needs_one = any(tool in NEED_WORKSPACE if isinstance(tool, str) else tool.spec.edits for tool in tools)
        workspace = role.workspace or (DEFAULT_WORKSPACE if needs_one else None)
        read = [_path(self.folder, path).resolve() for path in role.sandbox.read]
        if absent := [path for path in read if not path.exists()]:
            raise BadInput(f"sandbox.read names {absent[0]}, which does not exist.")
        root = workspace and _path(self.folder, workspace).resolve()
        return role.but(workspace=root, sandbox=role.sandbox.but(read=read))

    def _models(self, role: Role) -> JsonObject:
        if len(role.agent_models) > max(role.replicas, 1):
            raise BadInput(f"agent_models names {len(role.agent_models)} models, and replicas is {role.replicas}.")
        first, *rest = map(_pin_model, chain_of(role.model or self.default_model))
        each = [[*map(_pin_model, chain_of(choice))] for choice in role.agent_models]
        return {"model": first, "fallbacks": rest, "agent_models": each}

    def _output(self, output: Any) -> JsonObject:
        if output is None:
            return {}
        if inspect.isclass(output) and issubclass(output, BaseModel):
            return {"output": schema_of(output), "output_code": self.store.save(output)}
        if not isinstance(output, dict) or not output:
            raise BadInput(f"output takes a pydantic model or a JSON Schema, not {output!r:.60}.")
        from acc_ray.tools.json_schema import check_schema

        check_schema(schema := checked_input(output))
        return {"output": schema}

    def _check_holds_no_secret(self, role: PinnedRole) -> None:
        secrets.learn(role.secret_names)
        for content in (as_text(role.model_dump(mode="json")).encode(), *self.store.artifacts):
            if label := secrets.found_in(content):
                raise BadInput(
                    f"its definition or a tool's global holds the value of {label}, which would be journaled. "
                    "Name it under secrets, and read it in the tool with ctx.secret."
                )


def output_class(role: Role) -> type[BaseModel] | None:
    output = _imported(role.output)
    return output if inspect.isclass(output) and issubclass(output, BaseModel) else None


def placed_server(server: McpServer | str, folder: Path) -> McpServer:
    """With its program and its folder found now, since agents may have another PATH."""
    if isinstance(server, str):
        raise BadInput(f"MCP server {server!r} is known by name only to a project. Pass an acc.McpServer.")
    if not server.command:
        return server
    cwd, (program, *words) = (folder / (server.cwd or "")).resolve(), server.command
    beside_python = shutil.which(program, path=Path(sys.executable).parent)
    found = shutil.which(_path(cwd, program)) if "/" in program else shutil.which(program) or beside_python
    if not found:
        raise BadInput(f"MCP server {server.name!r}: there is no program {program!r}. Install it, or give its path.")
    return server.but(command=[str(Path(found).absolute()), *words], cwd=str(cwd))


def discover(server: McpServer) -> list[ToolSpec]:
    check_installed("mcp")
    from acc_ray.tools.mcp import remote

    return remote.discover(server)


def _path(folder: Path, given: str) -> Path:
    try:
        return folder / Path(given).expanduser()
    except RuntimeError:
        raise BadInput(f"{given!r} starts with the home of a user who does not exist.") from None


def _imported(thing: Any) -> Any:
    if not isinstance(thing, str):
        return thing
    try:
        return resolve(thing)
    except Exception as error:  # noqa: BLE001 - a user's module may raise anything
        raise BadInput(f"{thing!r} cannot be imported ({type(error).__name__}: {error}).") from None


def _tool(given: Any) -> AnyTool:
    if isinstance(given, str) and ":" not in given:
        raise BadInput(
            f"{given!r} is neither a built-in tool nor a package.module:name. {suggest(given, [*BUILTINS, RUN_PLAN])}"
        )
    if not isinstance(tool := _imported(given), Tool):
        raise BadInput(f'{getattr(tool, "__name__", tool)!r} is not a tool. Put @acc.tool(effect="...") above it.')
    return tool


def _builtin_specs(role: Role, names: Sequence[str]) -> dict[str, ToolSpec]:
    """An approval holds for a tool with these bounds, and no others."""
    for entry in role.destinations if FETCH in names else ():
        check_destination(entry)
    bounds: JsonObject = dict.fromkeys(BUILTINS, role.workspace) | {FETCH: [*role.destinations]}
    bounds |= dict.fromkeys(COMMANDS, (role.workspace, role.sandbox.model_dump(mode="json")))
    for agent in role.a2a:
        check_installed("a2a")
        bounds[ask_tool(agent.name)] = agent.model_dump(mode="json")
    return {name: t.spec.but(code=Code(digest_of(bounds[name]))) for name, t in builtin_tools(role, names).items()}


def _pii_rules(role: Role) -> list[Rule]:
    handlings = {"input": role.pii.input, "output": role.pii.output}
    ruled: dict[Any, Any] = {on: then for on, then in handlings.items() if then in ("ask", "deny")}
    return [Rule(f"pii-{on}", on=on, when={"pii": {"ne": ""}}, then=then) for on, then in ruled.items()]


def _pin_model(model: Model | str) -> Model:
    if isinstance(model, str):
        raise BadInput(f"model {model!r} is known by its id only to a project. Pass an acc.Model.")
    if model.backend == "anthropic":
        check_installed("anthropic")
    if model.backend == "embedded" and model.model and (folder := Path(model.model).expanduser()).is_dir():
        return model.but(model=str(folder.resolve()))
    return model
