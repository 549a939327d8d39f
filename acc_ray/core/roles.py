"""Roles: as users declare them, and as the arbiter pins and signs them."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, model_validator

from acc_ray.core.errors import BadInput, suggest
from acc_ray.core.rules import Rule
from acc_ray.core.spec import Spec
from acc_ray.core.values import JsonObject, digest_of

MODES = ("PLAN", "ASK_PERMISSIONS", "ACCEPT_EDITS", "AUTO")
EMBEDDED_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
READ_RESULT = "read_result"  # the runtime's own tool, which pages through an oversized result


def checked_mode(mode: object) -> str:
    if (name := str(mode).upper()) not in MODES:
        raise BadInput(f"{mode!r} is not a mode. {suggest(name, MODES)}")
    return name


_lower = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
Mode = Annotated[str, BeforeValidator(checked_mode)]
Effect = Annotated[Literal["read", "edit", "write"], _lower]
Risk = Annotated[Literal["low", "medium", "high", "critical"], _lower]


class Model(Spec):
    """Where a role's model calls go."""

    backend: Annotated[Literal["embedded", "openai_compat", "vllm", "llama_stack"], _lower] = "embedded"
    model: str | None = None  # for `embedded`: a SmolLM2 repository or a local folder
    base_url: str | None = None
    api_key_env: Annotated[str | None, Field(repr=False)] = None
    temperature: Annotated[float | None, Field(ge=0, le=2)] = None
    max_tokens: Annotated[int | None, Field(ge=1)] = None
    context_window: Annotated[int | None, Field(ge=256)] = None
    tool_calls: Literal["native", "schema"] = "native"
    request_timeout_s: Annotated[float, Field(gt=0)] = 120
    max_retries: Annotated[int, Field(ge=0, le=100)] = 3

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.api_key_env and not self.api_key_env.isidentifier():
            raise ValueError("api_key_env takes the name of an environment variable, not the key itself.")
        if self.backend == "embedded":
            if self.base_url:
                raise ValueError("the embedded model has no base_url. For a server, set the backend to openai_compat.")
            return self
        url = urlsplit(self.base_url or "")
        if not self.model or url.scheme not in ("http", "https") or not url.hostname:
            raise ValueError(f"{self.backend} needs a model and a base_url such as http://127.0.0.1:8000/v1.")
        if url.username or url.password or url.query:
            raise ValueError("base_url is journaled, so it cannot hold credentials or a query. Use api_key_env.")
        return self


class Budget(Spec):
    """What one task may spend. Time spent waiting is free."""

    steps: Annotated[int, Field(ge=1, le=10_000)] = 25
    tokens: Annotated[int, Field(ge=1, le=10**12)] = 500_000
    seconds: Annotated[float, Field(gt=0, le=10**7)] = 1800


class Setpoints(Spec):
    """Category B: typed and bounded."""

    rate_limit_rpm: Annotated[float, Field(ge=0)] = 0  # model calls a minute for the role; 0 is no limit
    oversight_timeout_s: Annotated[float, Field(gt=0, le=10**8)] = 86_400
    max_result_chars: Annotated[int, Field(ge=200, le=10**6)] = 16_000
    max_repairs: Annotated[int, Field(ge=0, le=10)] = 2
    max_repeats: Annotated[int, Field(ge=1, le=1000)] = 3


class Code(Spec):
    """A function or class, by import path or else as a pickled artifact."""

    digest: str
    path: str | None = None
    artifact: str | None = None


class ToolSpec(Spec):
    """What the model and the gate know of a tool."""

    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]
    effect: Effect
    parameters: JsonObject
    description: str = ""
    risk: Risk = "low"
    idempotent: bool = False
    polling: bool = False
    untrusted_output: bool = False
    destination: str | None = None  # the parameter that holds a URL or host, or a fixed host
    timeout: Annotated[float | None, Field(gt=0)] = None
    code: Code | None = None

    @cached_property
    def digest(self) -> str:
        """What an approval binds to. A pickle's bytes differ from run to run, so they are left out."""
        return digest_of([self.model_dump(mode="json", exclude={"code"}), self.code and self.code.digest])


class _Behaviour(Spec):
    name: Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_-]{0,62}$")]
    purpose: str = ""
    instructions: str = ""
    mode: Mode = "AUTO"
    rules: Sequence[Rule] = ()
    budget: Budget = Field(default_factory=Budget)
    setpoints: Setpoints = Field(default_factory=Setpoints)
    destinations: Sequence[str] = ()
    require: Sequence[str] = ()
    memory: bool = True
    replicas: Annotated[int, Field(ge=0, le=100)] = 1
    max_parallel_tasks: Annotated[int, Field(ge=1, le=10_000)] = 512


class Role(_Behaviour):
    """A definition of behaviour: `Role("clerk", purpose="...", tools=[lookup])`."""

    tools: Sequence[Any] = ()  # functions under @tool, or "module:name"
    output: Any = None  # a pydantic model, "module:name" of one, or a JSON Schema
    model: Model | None = None


class PinnedRole(_Behaviour):
    """A role as plain data, with each tool's schema, effect and code digest fixed."""

    tools: tuple[ToolSpec, ...] = ()
    output: JsonObject | None = None
    output_code: Code | None = None
    model: Model = Field(default_factory=Model)

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        _check_unique("tool", [READ_RESULT, *(tool.name for tool in self.tools)])
        _check_unique("rule", [rule.id for rule in self.rules])
        for name in (*self.require, *(rule.tool for rule in self.rules if rule.tool)):
            if name not in self.tool_named:
                raise ValueError(f"it has no tool {name!r}. {suggest(name, self.tool_named)}")
        for rule in self.rules:
            problems = [rule.mismatch(schema) for schema in self._subjects(rule).values()]
            if all(problems):
                why = " Or ".join(dict.fromkeys(filter(None, problems))) or "the role has no tools."
                raise ValueError(f"rule {rule.id!r} can never apply: {why}")
        return self

    @cached_property
    def tool_named(self) -> dict[str, ToolSpec]:
        return {tool.name: tool for tool in self.tools}

    @cached_property
    def ruled(self) -> frozenset[str]:
        """Which of tool, input and output have a rule."""
        return frozenset(rule.on for rule in self.rules)

    @property
    def agent_ids(self) -> list[str]:
        return [f"{self.name}-{number}" for number in range(1, self.replicas + 1)]

    @property
    def code(self) -> list[Code]:
        return [code for code in (*(tool.code for tool in self.tools), self.output_code) if code]

    def subjects_of(self, rule: Rule) -> list[str]:
        """The tools, or the input or output, to which a rule applies."""
        return [name for name, schema in self._subjects(rule).items() if rule.fields <= schema["properties"].keys()]

    def _subjects(self, rule: Rule) -> dict[str, JsonObject]:
        """The schema of what the rule would read in each."""
        if rule.on == "input":
            return {"input": {"properties": {"text": {}, "value": {}}}}
        if rule.on == "output":
            value = {"value": self.output} if self.output else {}
            return {"output": {"properties": {"text": {}} | value, "$defs": (self.output or {}).get("$defs", {})}}
        named = (tool for tool in self.tools if rule.tool in (None, tool.name))
        return {tool.name: {"properties": {}} | tool.parameters for tool in named}


def _check_unique(what: str, names: Iterable[str]) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise ValueError(f"the {what} name {name!r} is taken. Rename one.")
        seen.add(name)
