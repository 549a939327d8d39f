"""An Agent of `runtime.type: local` as roles of ours."""

import os
import re
from pathlib import Path

from acc_ray.adl.spec import BUILTINS, Agent, McpEntry, ModelRef, front_and_body
from acc_ray.config.project import Project
from acc_ray.core.errors import BadInput
from acc_ray.core.mcp import McpServer
from acc_ray.core.models import EMBEDDED_MODEL, Model, ModelChoice
from acc_ray.core.roles import Role
from acc_ray.core.values import JsonObject
from acc_ray.governance import secrets
from acc_ray.tools.builtin.catalog import HANDOFF

KEY_OF = {"anthropic": "ANTHROPIC_API_KEY", "openai": "OPENAI_API_KEY", "google": "GEMINI_API_KEY"}
_URL_OF = {"openai": "https://api.openai.com/v1", "google": "https://generativelanguage.googleapis.com/v1beta/openai"}
_OF_SUBAGENTS = BUILTINS | {"grep": "grep_text", "find": "find_files", "ls": "ls_dir"}
_ELSEWHERE = "To run it on Pi, set runtime.type to local-pi."


def roles_of(agent: Agent, project: Project, shares_folder: bool) -> list[Role]:
    """Its own first, then its subagents'."""
    spec, compiled = agent.spec, agent.compiled()
    foreign = [each.name for each in (*spec.extensions, *spec.tools) if each.name not in BUILTINS]
    if foreign := [*foreign, *spec.installs]:
        raise BadInput(f"{foreign[0]} is JavaScript for Pi, and `local` runs on acc-ray's own loop. {_ELSEWHERE}")
    # A run with --workspace has more tools, and must not take them from a run without it, or give them to one.
    name = _role_name(agent.metadata.name, "-shared" * shares_folder)
    common: JsonObject = {"memory": False, "invented_calls": spec.guardrails.hallucinationDetector}
    common["private"] = True
    common["model"] = model_of(spec.model, project.registry.of_role.get(agent.metadata.name), project)
    helpers = [_subagent(agent, each, common) for each in compiled["subagents"]]
    skills = (front_and_body(Path(each["entrypoint"]))[1] for each in compiled["skills"])
    own = Role(
        name,
        purpose=spec.persona.role,
        instructions="\n\n".join(filter(None, [spec.persona.instructions, *skills])),
        tools=[*(BUILTINS[tool.name] for tool in spec.tools), *HANDOFF * shares_folder],
        mcps=[*map(_server, spec.mcpServers)],
        delegates=[helper.name for helper in helpers],
        **common,
    )
    for role in (own, *helpers):
        if role.name in project.role_names():
            raise BadInput(f"This project has a role {role.name!r} of its own. Change the spec's metadata.name.")
    return [own, *helpers]


def model_of(ref: ModelRef, of_role: ModelChoice, project: Project) -> ModelChoice:
    """What the project says outranks the provider's public server."""
    if of_role or ref.name in project.registry.entries:
        return of_role or ref.name
    given: JsonObject = {"model": ref.name, "temperature": ref.temperature}
    if ref.name in ("embedded", EMBEDDED_MODEL):
        return Model(model=project.embedded_model(), temperature=ref.temperature)
    key, url = KEY_OF[ref.provider], os.environ.get(f"{ref.provider.upper()}_BASE_URL") or None
    if ref.provider == "openai" and not url and project.model().backend not in ("embedded", "anthropic"):
        return project.model().but(**{name: value for name, value in given.items() if value is not None})
    if not url and not secrets.read(key):
        raise BadInput(
            f"The spec's model needs {key}. Set it, or name another model for the spec under role_models, "
            "or call the model `embedded`."
        )
    given |= {"api_key_env": key if secrets.read(key) else None, "base_url": url or _URL_OF.get(ref.provider)}
    return Model("anthropic" if ref.provider == "anthropic" else "openai_compat", **given)


def _role_name(name: str, ending: str) -> str:
    return ("a" * name[0].isdigit() + name)[: 63 - len(ending)] + ending


def _subagent(agent: Agent, ref: JsonObject, common: JsonObject) -> Role:
    front, body = front_and_body(path := Path(ref["entrypoint"]))
    tools = re.findall(r"[\w-]+", str(front.get("tools", "")))
    if unknown := [tool for tool in tools if tool not in _OF_SUBAGENTS]:
        raise BadInput(f"{path}: the tool {unknown[0]} is not one of {', '.join(_OF_SUBAGENTS)}. {_ELSEWHERE}")
    name = _role_name(agent.metadata.name, "-" + re.sub(r"[^A-Za-z0-9_-]", "_", ref["name"][:40]))
    purpose = str(front.get("description", ""))
    return Role(name, purpose=purpose, instructions=body, tools=[_OF_SUBAGENTS[tool] for tool in tools], **common)


def _server(entry: McpEntry) -> McpServer:
    """A secret is written `${NAME}`, and only its name is kept."""
    if entry.transport == "stdio":
        named = [name for name, value in entry.env.items() if value in (f"${{{name}}}", f"${name}")]
        env = {name: value for name, value in entry.env.items() if name not in named}
        return McpServer(entry.name, command=[entry.command or "", *entry.args], env=env, secrets=named)
    headers = "".join(f"{name.lower()}: {value}" for name, value in entry.headers.items())
    if entry.transport == "sse" or not (found := re.fullmatch(r"|authorization: Bearer \$\{(\w+)\}", headers)):
        raise BadInput(
            f"MCP server {entry.name}: `local` takes stdio or streamable-http, and no header but "
            f"`Authorization: Bearer ${{VARIABLE}}`. {_ELSEWHERE}"
        )
    return McpServer(entry.name, url=entry.url, token_env=found[1])
