"""The two kinds of ADL file, and what an Agent compiles to."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

import msgspec
from pydantic import AfterValidator, Field, StrictBool, model_validator

from acc_ray.config.files import mapping_in, read_mapping, read_text
from acc_ray.core.errors import BadInput
from acc_ray.core.spec import Spec
from acc_ray.core.values import JsonObject

RuntimeType = Literal["local", "local-pi", "local-opencode", "local-codex", "local-claude"]
Text = Annotated[str, Field(min_length=1)]
Flags = Annotated[dict[str, StrictBool], Field(default_factory=dict)]
BUILTINS = {"bash": "shell_exec", "read": "fs_read", "edit": "fs_edit", "write": "fs_write"}
_PLACES = {
    "tools": "tools/{}/manifest.yaml",
    "extensions": "extensions/{}/manifest.yaml",
    "skills": "skills/{}/SKILL.md",
    "subagents": "agents/{}.md",
}


class Metadata(Spec):
    name: Annotated[str, Field(pattern=r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$", max_length=63)]
    owner: str | None = None
    description: str | None = None


class ModelRef(Spec):
    provider: Literal["anthropic", "openai", "google"]
    name: Text
    temperature: Annotated[float | None, Field(ge=0, le=2)] = None


class Persona(Spec):
    role: str = ""
    instructions: str = ""


class Named(Spec):
    name: Annotated[str, Field(pattern=r"^[\w@][\w.@-]{0,127}$")]


class ToolRef(Named):
    config: JsonObject | None = None


class Extension(ToolRef):
    source: Text | None = None


class McpEntry(Spec):
    name: Text
    transport: Literal["stdio", "streamable-http", "sse"]
    lifecycle: Literal["eager", "lazy"] | None = None
    command: str | None = None
    args: tuple[str, ...] = ()
    env: dict[str, str] = Field(default_factory=dict)
    url: str | None = None
    headers: dict[str, str] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not getattr(self, needed := "command" if self.transport == "stdio" else "url"):
            raise ValueError(f"the transport {self.transport} needs a {needed}.")
        return self


class Runtime(Spec):
    type: RuntimeType
    requirements: Flags


class Guardrails(Spec):
    hallucinationDetector: Literal["block", "warn", "correct"] = "block"


class Observability(Spec):
    tracing: bool = False
    captureContent: bool = False


class AgentSpec(Spec):
    model: ModelRef
    task: Text
    tools: tuple[ToolRef, ...]
    runtime: Runtime
    persona: Persona = Field(default_factory=Persona)
    skills: tuple[Named, ...] = ()
    subagents: tuple[Named, ...] = ()
    extensions: tuple[Extension, ...] = ()
    installs: tuple[Text, ...] = ()
    mcpServers: tuple[McpEntry, ...] = ()
    outputSchema: Annotated[JsonObject | None, AfterValidator(msgspec.to_builtins)] = None  # YAML has dates
    guardrails: Guardrails = Field(default_factory=Guardrails)
    observability: Observability = Field(default_factory=Observability)

    @model_validator(mode="after")
    def _check(self) -> Self:
        for tool in self.tools:
            if tool.config and tool.name in BUILTINS:
                raise ValueError(f"the built-in tool {tool.name} takes no config, and would ignore it. Remove it.")
        return self


class _File(Spec):
    apiVersion: Literal["agent-controller.dev/v1alpha1"]
    metadata: Metadata


class Agent(_File):
    kind: Literal["Agent"]
    spec: AgentSpec

    def compiled(self) -> JsonObject:
        """With names resolved from the current folder."""
        spec = self.spec.model_dump(mode="json", exclude_unset=True)
        resolved = {key: [_resolved(key, each) for each in spec.get(key, ())] for key in _PLACES}
        return {"v": 1, "metadata": self.metadata.model_dump(exclude_none=True)} | spec | resolved


class Selector(Spec):
    runtimeType: RuntimeType
    capabilities: Flags


class SecretRef(Spec):
    name: Text
    keys: tuple[str, ...] = ()


class Kubernetes(Spec):
    secretRef: SecretRef
    namespace: str = "default"
    image: str | None = None


class Target(Spec):
    type: Literal["local", "kubernetes"]
    runtimeCommand: str | None = None
    strict: bool = False
    kubernetes: Kubernetes | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.type == "kubernetes" and not self.kubernetes:
            raise ValueError("a target of type kubernetes needs the key kubernetes.")
        return self


class BindingSpec(Spec):
    selector: Selector
    target: Target


class RuntimeBinding(_File):
    kind: Literal["RuntimeBinding"]
    spec: BindingSpec


_K = TypeVar("_K", bound=_File)


def load(path: Path, *kinds: type[_K]) -> _K:
    given, known = read_mapping(path), {kind.__name__: kind for kind in kinds}
    if not isinstance(kind := given.get("kind"), str) or kind not in known:
        raise BadInput(f"{path} must have `kind: {'` or `kind: '.join(known)}`, not {kind!r:.40}.")
    try:
        return known[kind](**given)
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None


def front_and_body(path: Path) -> tuple[JsonObject, str]:
    """Of a Markdown file, which may begin with YAML between lines of dashes."""
    found = re.fullmatch(r"\s*---[ \t]*\n(.*?)\n---[ \t]*(?:\n(.*))?", text := read_text(path), re.DOTALL)
    return (mapping_in(found[1], path), (found[2] or "").strip()) if found else ({}, text.strip())


def _resolved(key: str, given: JsonObject) -> JsonObject:
    if key == "tools" and given["name"] in BUILTINS:
        return given | {"builtin": True}
    if given.get("source"):
        return given
    if not (path := Path(_PLACES[key].format(given["name"])).absolute()).is_file():
        raise BadInput(f"The spec's {key} name {given['name']!r}, and there is no {path}. Run it from that project.")
    if path.suffix == ".yaml":
        spec: Any = read_mapping(path).get("spec")
        if not isinstance(entry := isinstance(spec, dict) and spec.get("entrypoint"), str):
            raise BadInput(f"{path} needs spec.entrypoint.")
        path = (path.parent / entry).resolve()
    return given | {"entrypoint": str(path)}
