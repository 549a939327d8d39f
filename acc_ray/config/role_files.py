"""`roles/<id>/role.yaml`, in ACC's format or with the short names of `acc.Role`."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from acc_ray.config.files import merged, named_files, read_mapping, unused_in
from acc_ray.config.settings import keys
from acc_ray.core.errors import BadInput, NotFound, near, suggest
from acc_ray.core.roles import EVERY_ROLE, Mode, Role, Setpoints
from acc_ray.core.rules import Rule
from acc_ray.core.spec import Spec
from acc_ray.core.values import JsonObject
from acc_ray.shipped import SHIPPED
from acc_ray.tools.builtin.catalog import BUILTINS, DOCUMENTS, READERS

_PERSONAS = {
    "concise": "Be concise.",
    "formal": "Write formally.",
    "exploratory": "Explore alternatives before you settle on one.",
    "analytical": "Reason from the evidence, step by step.",
}


class _Overrides(Spec):
    unused_keys: ClassVar = keys(
        "min_health_for_sync max_drift_score memory_sync_batch_size min_quorum_agents max_gpu_hours_per_day "
        "icl_confidence_threshold heartbeat_interval_s max_task_queue_depth progress_reporting_interval_ms "
        "queue_status_broadcast_interval_s queue_status_staleness_warning_ms max_scratchpad_ttl_s "
        "token_budget_warning_threshold health_score_eval_weight pattern_min_cluster centroid_update_interval_s "
        "knowledge_index_max_items plan_max_steps plan_max_parallel_steps eval_outcome_retention_days "
        "backpressure_hysteresis_pct learned_rule_promotion reflection_interval_s"
    )

    token_budget: Annotated[int, Field(ge=0)] = 0
    max_task_duration_ms: Annotated[float, Field(ge=0)] = 0
    rate_limit_rpm: Annotated[float, Field(ge=0)] = 0
    max_llm_calls_per_minute: Annotated[float, Field(ge=0)] = 0


class RoleFile(Role):
    unused_keys: ClassVar = keys(
        "domain_id eval_rubric_hash memory_sensitivity_clearance version allowed_actions domain_receptors "
        "default_skills default_mcps max_skill_risk_level "
        "max_mcp_risk_level memory_reflection reasoning_trace "
        "memory_domain_scoping index_knowledge_packs proactive_wakeup orchestration_hint "
        "policy_contextual perception_profile wakeup_interval_s policy_drift_cap "
        "estimator parent_role progress_reporting_interval_ms queue_backpressure_threshold "
        "queue_backpressure_resume_threshold knowledge_tags eval_rubric_ref can_nominate_episodes "
        "can_spawn_sub_collective plan_participant"
    )

    seed_context: str = ""
    persona: Literal["concise", "formal", "exploratory", "analytical"] | None = None
    default_operating_mode: Mode | None = None
    memory_retrieval: bool | None = None
    allowed_skills: Sequence[str] = ()
    allowed_mcps: Sequence[str] = ()
    workspace_access: bool = False
    os_basics: bool = False
    can_route: bool = False
    policy_enabled: bool = False
    policy_pinned: Sequence[str] = ()
    policy_update_every_n_tasks: int = 100
    document_store: bool = False
    category_b_overrides: _Overrides = Field(default_factory=_Overrides)

    def to_role(self, servers: Collection[str]) -> Role:
        """Where both spellings of a setting are given, the short one wins."""
        acc = self.category_b_overrides
        budget = {"tokens": acc.token_budget, "seconds": acc.max_task_duration_ms / 1000}
        rate = acc.rate_limit_rpm or acc.max_llm_calls_per_minute
        from_acc = {
            "mode": self.default_operating_mode or "AUTO",
            "memory": self.memory_retrieval is not False,
            "delegates": (EVERY_ROLE,) * self.can_route,
            "budget": {name: limit for name, limit in budget.items() if limit},
            "setpoints": {"rate_limit_rpm": rate, "tune_every": max(self.policy_update_every_n_tasks, 10)},
            "tuned": self.policy_enabled,
            "pinned": tuple(name for name in self.policy_pinned if name in Setpoints.model_fields),
        }
        short = self.model_dump(include=set(Role.model_fields), exclude_unset=True)
        parts = (_PERSONAS.get(self.persona or "", ""), self.seed_context.strip(), self.instructions.strip())
        skills = [*self.allowed_skills, *("fs_read", "fs_write") * self.workspace_access, *READERS * self.os_basics]
        skills += DOCUMENTS * self.document_store
        return Role(**merged(from_acc, short)).but(
            instructions="\n\n".join(filter(None, parts)),
            tools=(*self.tools, *(name for name in BUILTINS if name in skills and name not in self.tools)),
            mcps=(*self.mcps, *(name for name in servers if name in self.allowed_mcps and name not in self.mcps)),
        )

    def not_here(self, servers: Collection[str]) -> list[str]:
        """ACC's lists allow what may not be installed."""
        skills = (
            f"allowed_skills.{name}{near(name, BUILTINS)}" for name in self.allowed_skills if name not in BUILTINS
        )
        return [
            *skills,
            *(f"allowed_mcps.{name}{near(name, servers)}" for name in self.allowed_mcps if name not in servers),
        ]


def role_paths(folder: Path) -> dict[str, Path]:
    return named_files(folder, "role")


def load_role(name: str, folder: Path, over: JsonObject, servers: Collection[str]) -> tuple[Role, list[str]]:
    """The role, from the project or else as shipped, and the keys in it that have no effect."""
    own = role_paths(folder)
    paths = role_paths(SHIPPED / "roles") | own
    if over.get("pack"):
        paths = own
    elif name not in paths and not over.get("purpose") and over.get("replicas") != 0:
        raise NotFound(f"There is no {folder / name / 'role.yaml'}. {suggest(name, paths.keys() - {'_base'})}")
    base = _definition(own["_base"]) if "_base" in own else {}
    given = merged(_definition(paths[name]) if name in paths else {}, over)
    given = given if given.get("pack") else merged(base, given)
    try:
        if given.setdefault("name", name) != name:
            raise BadInput(f"a role takes its name from its folder, so it cannot be called {given['name']!r}.")
        parsed = RoleFile(**given)
        return parsed.to_role(servers), [*unused_in(parsed, given), *parsed.not_here(servers)]
    except BadInput as error:
        raise BadInput(f"{paths.get(name, 'role_definition')}: {error}") from None


def base_rules(folder: Path) -> Sequence[Rule]:
    if (path := role_paths(folder).get("_base")) is None:
        return ()
    try:
        return Role("base", rules=_definition(path).get("rules", ())).rules
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None


def role_from_pack(name: str, given: JsonObject) -> tuple[Role, list[str], list[str]]:
    """The role, the skills that it wants, and the keys that are unknown here. Its installer cannot mend those."""

    def known(spec: type[Spec], fields: JsonObject) -> JsonObject:
        return {key: value for key, value in fields.items() if key in spec.model_fields or key in spec.unused_keys}

    kept = known(RoleFile, given)
    unknown = given.keys() - kept.keys()
    if isinstance(overrides := kept.get("category_b_overrides"), dict):
        kept["category_b_overrides"] = known(_Overrides, overrides)
        unknown |= overrides.keys() - kept["category_b_overrides"].keys()
    parsed = RoleFile(name, **kept)
    return parsed.to_role(()), [*parsed.allowed_skills], sorted(unknown)


def _definition(path: Path) -> JsonObject:
    return definition_in(read_mapping(path), path)


def definition_in(found: JsonObject, path: Path | str) -> JsonObject:
    inner = found.pop("role_definition", {})
    if not isinstance(inner, dict):
        raise BadInput(f"{path}: role_definition must hold lines of `key: value`.")
    if twice := sorted(found.keys() & inner.keys()):
        raise BadInput(f"{path}: {twice[0]!r} stands both at the top and under role_definition. Keep one.")
    return found | inner
