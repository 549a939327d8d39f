"""Roles: as users declare them, and as the arbiter pins and signs them."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from acc_ray.core.a2a import A2aAgent
from acc_ray.core.answers import is_closed
from acc_ray.core.errors import BadInput, suggest
from acc_ray.core.hosts import Place, place_of
from acc_ray.core.mcp import McpServer
from acc_ray.core.models import Model, ModelChoice
from acc_ray.core.pii import Pii, PiiChoice
from acc_ray.core.rules import Rule
from acc_ray.core.spec import LOWER, NAMES, Effect, Risk, SecretName, Spec
from acc_ray.core.values import JsonObject, digest_of

MODES = ("PLAN", "ASK_PERMISSIONS", "ACCEPT_EDITS", "AUTO")
DEFAULT_AGREEMENT = 0.97
MAX_REPLICAS = 100
BENCHED = 9  # among `levels`: the agent takes no work
RUN_PLAN = "run_plan"
SPAWN, UPDATE, INFUSE = PROPOSALS = ("propose_spawn", "propose_role_update", "propose_infuse")
PACK_NAME = r"@[a-z0-9][a-z0-9-]*/[a-z0-9][a-z0-9_-]*"
ANY_PACK = "@any/required"  # stands for whichever installed pack has the role
EVERY_ROLE, ANY_ROLE = "*", "auto"
READ_RESULT = "read_result"  # the runtime's own tool, which pages through an oversized result


def checked_mode(mode: object) -> str:
    if (name := str(mode).upper()) not in MODES:
        raise BadInput(f"{mode!r} is not a mode. {suggest(name, MODES)}")
    return name


def narrower(one: str, other: str | None) -> str:
    return min(one, other or one, key=MODES.index)


def ask_tool(role: str) -> str:
    return f"ask_{role}".replace("/", "_")[:64]


def _checked_aim(given: object) -> object:
    if not (isinstance(given, bool) or (isinstance(given, float) and 0.5 <= given < 1)):
        raise ValueError(f"it takes true, false, or the agreement to aim for, such as 0.97, not {given!r:.40}.")
    return given


Mode = Annotated[str, BeforeValidator(checked_mode)]
PathText = Annotated[str, BeforeValidator(lambda path: str(path) if hasattr(path, "__fspath__") else path)]


class Budget(Spec):
    """What one task may spend, with all its children. Time spent waiting is free."""

    steps: Annotated[int, Field(ge=1, le=10_000)] = 25
    tokens: Annotated[int, Field(ge=1, le=10**12)] = 500_000
    seconds: Annotated[float, Field(gt=0, le=10**7)] = 1800


class Setpoints(Spec):
    """Category B: typed and bounded."""

    rate_limit_rpm: Annotated[float, Field(ge=0)] = 0  # model calls a minute for the role; 0 is no limit
    oversight_timeout_s: Annotated[float, Field(gt=0, le=10**8)] = 86_400
    max_result_chars: Annotated[int, Field(ge=200, le=10**6)] = 16_000
    max_repairs: Annotated[int, Field(ge=0, le=10)] = 2
    memory_top_k: Annotated[int, Field(ge=0, le=50)] = 5
    recall_tokens: Annotated[int, Field(ge=20, le=100_000)] = 600
    genomes_top_k: Annotated[int, Field(ge=0, le=10)] = 2
    max_healers: Annotated[int, Field(ge=0, le=3)] = 3
    max_repeats: Annotated[int, Field(ge=1, le=1000)] = 3
    max_hops: Annotated[int, Field(ge=1, le=16)] = 4
    peer_timeout_s: Annotated[float, Field(gt=0, le=10**8)] = 30
    peer_expiry_s: Annotated[float, Field(gt=0, le=10**8)] = 7 * 86_400
    max_queued: Annotated[int, Field(ge=1, le=10**8)] = 100_000
    max_level: Annotated[int, Field(ge=0, le=5)] = 5  # of the ladder, for the arbiter's own moves
    ladder_dwell_s: Annotated[float, Field(ge=0, le=10**7)] = 60
    max_generation: Annotated[int, Field(ge=0, le=1000)] = 10
    tune_every: Annotated[int, Field(ge=10, le=10**6)] = 100  # tasks


class Sandbox(Spec):
    """What one command may use."""

    seconds: Annotated[float, Field(gt=0, le=10**6)] = 60
    memory_mb: Annotated[int, Field(ge=16, le=10**7)] = 2048
    processes: Annotated[int, Field(ge=1, le=10_000)] = 128  # threads count too
    output_bytes: Annotated[int, Field(ge=1, le=32 * 2**20)] = 2**20
    file_mb: Annotated[int, Field(ge=1, le=10**7)] = 1024
    read: Sequence[PathText] = ()  # more files and folders that it may read


class Code(Spec):
    """A function or class by import path or as a pickled artifact, an MCP server's tool or a skill. Else a built-in."""

    digest: str
    path: str | None = None
    artifact: str | None = None
    server: str | None = None
    remote: str | None = None  # the server's name for the tool
    is_skill: bool = False  # of a pack. The digest is then that of its program, an artifact.

    @property
    def is_users(self) -> bool:
        return bool(self.path or self.artifact)


BUNDLE = "artifact:"  # begins an import root that is an archive in the journal


def bundle_in(import_roots: Sequence[str]) -> str | None:
    return next((root.removeprefix(BUNDLE) for root in import_roots if root.startswith(BUNDLE)), None)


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
    edits: str | None = None  # the parameter that holds the path, in the workspace, of the file that it changes
    timeout: Annotated[float | None, Field(gt=0)] = None
    code: Code | None = None
    to: tuple[str, ...] | None = None  # it runs no code, but a child task for one of these roles

    @cached_property
    def digest(self) -> str:
        """What an approval binds to. A pickle's bytes differ from run to run, so they are left out."""
        left_out = {"code", *(name for name in ("edits", "to") if not getattr(self, name))}  # as in stored approvals
        return digest_of([self.model_dump(mode="json", exclude=left_out), self.code and self.code.digest])

    @property
    def is_builtin(self) -> bool:
        return self.code is not None and not (self.code.is_users or self.code.server or self.code.is_skill)

    def place(self, args: JsonObject) -> Place:
        """Where a call with these arguments goes."""
        named = self.destination or ""
        return place_of(args.get(named) if named in self.parameters.get("properties", ()) else named)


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
    workspace: PathText | None = None
    trust_workspace: bool = False
    sandbox: Sandbox = Field(default_factory=Sandbox)
    secrets: Sequence[SecretName] | None = None
    pii: PiiChoice = Field(default_factory=Pii)
    invented_calls: Annotated[Literal["correct", "warn", "block", "allow"] | None, LOWER] = None
    failover_zones: Sequence[Annotated[str, LOWER]] = ()
    memory: bool = True
    reflexes: Annotated[bool | float, BeforeValidator(_checked_aim)] = False
    retention_days: Annotated[float | None, Field(gt=0)] = None
    delegates: Annotated[Sequence[str], NAMES] = ()
    a2a: Sequence[A2aAgent] = ()
    escalate_to: str | None = None
    escalate: Annotated[Literal["on_failure", "always"], LOWER] = "on_failure"
    wait_for_peer: bool = False
    task_types: Annotated[Sequence[str], NAMES] = ()
    reviewer: str | None = None
    max_iterations: Annotated[int, Field(ge=1, le=20)] = 3
    proposes: bool = False
    pack: Annotated[str | None, Field(pattern=f"^{PACK_NAME}$")] = None  # that its behaviour comes from
    awaited: Annotated[int, Field(ge=0, le=MAX_REPLICAS)] = 0  # the replicas of a dormant role, once its pack is there
    awaited_rules: Sequence[Rule] = ()  # and its own rules, which may name that pack's tools
    unlisted: bool = False  # it came with its pack, and follows the project's defaults
    private: bool = False  # the gateway offers it only to those whose grant names it
    tuned: bool = False
    pinned: Annotated[Sequence[str], NAMES] = ()  # setpoints that the tuner leaves alone
    replicas: Annotated[int, Field(ge=0, le=MAX_REPLICAS)] = 1
    min_replicas: Annotated[int, Field(ge=0, le=100)] = 0
    idle_timeout_s: Annotated[float, Field(gt=0)] = 600
    max_parallel_tasks: Annotated[int, Field(ge=1, le=10_000)] = 512
    resources: dict[str, Annotated[float, Field(ge=0.001)]] = {}  # of Ray, for each agent  # noqa: RUF012


class Role(_Behaviour):
    """A definition of behaviour: `Role("clerk", purpose="...", tools=[lookup])`."""

    tools: Annotated[Sequence[Any], NAMES] = ()  # functions under @tool, "module:name", or the names of built-in tools
    mcps: Annotated[Sequence[McpServer | str], NAMES] = ()
    output: Any = None  # a pydantic model, "module:name" of one, or a JSON Schema
    model: ModelChoice = None
    agent_models: Sequence[ModelChoice] = ()  # for its first, second, ... agent; None leaves one on `model`


class PinnedRole(_Behaviour):
    """A role as plain data, with each tool's schema, effect and code digest fixed."""

    tools: tuple[ToolSpec, ...] = ()
    output: JsonObject | None = None
    output_code: Code | None = None
    model: Model = Field(default_factory=Model)
    fallbacks: tuple[Model, ...] = ()
    agent_models: tuple[tuple[Model, ...], ...] = ()
    mcps: tuple[McpServer, ...] = ()
    peers: tuple[str, ...] = ()  # the roles that its proposals may name
    # These three are not signed with it, but follow from the rest of the control state.
    successors: Annotated[dict[str, str], Field(exclude=True)] = {}  # of retired agents  # noqa: RUF012
    levels: Annotated[dict[str, int], Field(exclude=True)] = {}  # of the agents that are not healthy  # noqa: RUF012
    has_policy: Annotated[bool, Field(exclude=True)] = False

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        _check_unique("tool", [READ_RESULT, *(tool.name for tool in self.tools)])
        _check_unique("MCP server", [server.name for server in self.mcps])
        _check_unique("rule", [rule.id for rule in self.rules])
        for name in (*self.require, *(rule.tool for rule in self.rules if rule.tool)):
            if name not in self.tool_named:
                raise ValueError(f"it has no tool {name!r}. {suggest(name, self.tool_named)}")
        for name in self.pinned:
            if name not in Setpoints.model_fields:
                raise ValueError(f"pinned names no setpoint {name!r}. {suggest(name, Setpoints.model_fields)}")
        for rule in self.rules:
            problems = [rule.mismatch(schema) for schema in self._subjects(rule).values()]
            if all(problems):
                why = " Or ".join(dict.fromkeys(filter(None, problems))) or "the role has no tools."
                raise ValueError(f"rule {rule.id!r} can never apply: {why}")
        return self

    @model_validator(mode="after")
    def _check_reflexes(self) -> Self:
        if self.reflexes and not (self.memory and is_closed(self.output)):
            raise ValueError("reflexes need memory, and an output of enums or truth values only.")
        if self.reflexes and (self.require or self.delegates_here or any(tool.effect != "read" for tool in self.tools)):
            raise ValueError("a reflex calls no tool, so the role can have no effect, local delegate or required tool.")
        return self

    @property
    def reflex_target(self) -> float:
        return DEFAULT_AGREEMENT if self.reflexes is True else float(self.reflexes)

    @cached_property
    def behaviour(self) -> str:
        """Changes when earlier answers no longer show what the role would say."""
        return digest_of([self.purpose, self.instructions, self.output])[:16]

    @property
    def needs_memory(self) -> bool:
        return self.replicas > 0 and (
            self.memory or any(t.is_builtin and t.name.startswith("doc_") for t in self.tools)
        )

    @property
    def why_idle(self) -> str:
        """For a role with no replicas."""
        if self.awaited:
            return f"Role {self.name!r} is dormant. Run `acc pkg install {self.pack}`."
        return f"Role {self.name!r} has no agents. Raise its replicas, and start it again."

    @cached_property
    def tool_named(self) -> dict[str, ToolSpec]:
        return {tool.name: tool for tool in self.tools}

    @cached_property
    def ruled(self) -> frozenset[str]:
        """Which of tool, input and output have a rule."""
        return frozenset(("tool", "input", "output") if self.has_policy else (rule.on for rule in self.rules))

    @cached_property
    def rules_read_pii(self) -> bool:
        return any("pii" in rule.fields for rule in self.rules if rule.on != "tool")

    @cached_property
    def has_own_tools(self) -> bool:
        return any(tool.name not in PROPOSALS or not self.proposes for tool in self.tools)

    @cached_property
    def handed_to(self) -> tuple[str, ...]:
        return tuple(role for tool in self.tools for role in tool.to or ())

    @property
    def delegates_here(self) -> bool:
        return any("/" not in role for role in self.handed_to)

    @property
    def gives_verdicts(self) -> bool:
        return self.output is not None and "verdict" in self.output.get("properties", ())

    def tools_of(self, server: McpServer) -> list[ToolSpec]:
        return [tool for tool in self.tools if tool.code and tool.code.digest == server.digest]

    def chain(self, agent_id: str) -> tuple[Model, ...]:
        """The agent's model, then those that it fails over to."""
        return dict(zip(self.agent_ids, self.agent_models, strict=False)).get(agent_id) or (self.model, *self.fallbacks)

    @property
    def chains(self) -> list[tuple[Model, ...]]:
        return [*dict.fromkeys(map(self.chain, self.agent_ids))]

    @property
    def models(self) -> list[Model]:
        return [*dict.fromkeys(model for chain in self.chains for model in chain)]

    @property
    def secret_names(self) -> set[str]:
        """Those of its tools, its models, its MCP servers and its A2A agents."""
        models = (self.model, *self.fallbacks, *self.models)
        own = {*(self.secrets or ()), *(agent.token_env for agent in self.a2a if agent.token_env)}
        return own.union(*(m.key_names for m in models), *(s.secret_names for s in self.mcps))

    @property
    def agent_ids(self) -> list[str]:
        ids = [f"{self.name}-{number}" for number in range(1, self.replicas + 1)]
        while not self.successors.keys().isdisjoint(ids):
            ids = [self.successors.get(id, id) for id in ids]
        return ids

    @property
    def working_ids(self) -> list[str]:
        return [id for id in self.agent_ids if self.levels.get(id) != BENCHED]

    def with_rules(self, rules: Iterable[Rule]) -> Self:
        """But for those that do not fit it, such as on a tool that it no longer has."""
        role = self
        for rule in rules:
            with suppress(BadInput):
                if any(rule.id == other.id for other in role.rules):  # a namesake must not silence it
                    rule = rule.but(id=f"{rule.id[:59]}.live")
                role = role.but(rules=[*role.rules, rule])
                # A plan must not be a way around a rule on handing work on.
                tools = (role.tool_named[name] for name in role.subjects_of(rule) if rule.on == "tool")
                if any(tool.to and tool.name != RUN_PLAN for tool in tools):
                    role = role.but(rules=[*role.rules, Rule(f"{rule.id[:59]}.plan", tool=RUN_PLAN, then="ask")])
        return role

    @property
    def code(self) -> list[Code]:
        return [code for code in (*(tool.code for tool in self.tools), self.output_code) if code and code.is_users]

    def subjects_of(self, rule: Rule) -> list[str]:
        """The tools, or the input or output, to which a rule applies."""
        return [name for name, schema in self._subjects(rule).items() if rule.fields <= schema["properties"].keys()]

    def _subjects(self, rule: Rule) -> dict[str, JsonObject]:
        """The schema of what the rule would read in each."""
        if rule.on == "input":
            return {"input": {"properties": {"text": {}, "value": {}, "pii": {}}}}
        if rule.on == "output":
            value = {"value": self.output} if self.output else {}
            return {
                "output": {"properties": {"text": {}, "pii": {}} | value, "$defs": (self.output or {}).get("$defs", {})}
            }
        named = (tool for tool in self.tools if rule.tool in (None, tool.name))
        return {tool.name: {"properties": {}} | tool.parameters for tool in named}


def _check_unique(what: str, names: Iterable[str]) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise ValueError(f"the {what} name {name!r} is taken. Rename one.")
        seen.add(name)
