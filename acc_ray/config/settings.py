"""The keys of `acc-config.yaml`. They keep ACC's names, so that its files load as they are."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from acc_ray.config.gateway import Gateway
from acc_ray.config.registry import ModelsFile
from acc_ray.core.models import Model, ModelChoice, Serving
from acc_ray.core.spec import LOWER, Spec
from acc_ray.core.values import JsonObject

DEFAULT_COLLECTIVE = "sol-01"


def keys(names: str) -> frozenset[str]:
    return frozenset(names.split())


def _unused_section(names: str) -> Any:
    """A section of ACC's that means nothing here. Its keys are still checked for spelling."""

    class Section(Spec):
        unused_keys: ClassVar = keys(names)

    return Section


class AgentSection(Spec):
    unused_keys: ClassVar = keys("heartbeat_interval_s peer_collectives hub_collective_id peer_a2a_urls")

    collective_id: str | None = None
    role: str | None = None
    bridge_enabled: bool | None = None


class AgentEntry(Spec):
    unused_keys: ClassVar = keys("cluster_id extra_env agent_id_prefix")

    role: str
    replicas: Annotated[int | None, Field(ge=0, le=100)] = None
    purpose: str | None = None
    pack: str | None = None
    model: ModelChoice = None


class Llm(Spec):
    backend: str | None = None
    model: str | None = None
    base_url: str | None = None
    vllm_inference_url: str | None = None
    llama_stack_url: str | None = None
    ollama_base_url: str | None = None
    ollama_model: str | None = None
    anthropic_model: str | None = None
    enable_prompt_cache: bool | None = None
    api_key_env: str | None = None
    temperature: float | None = None
    max_tokens: int | None = None
    context_window: int | None = None
    tool_calls: str | None = None
    request_timeout_s: float | None = None
    max_retries: int | None = None
    prompt_cache: bool | None = None
    zone: str | None = None
    serving: Serving | None = None
    embedding_model: str | None = None
    embedding_model_path: str | None = None
    embedding_base_url: str | None = None
    embedding_api_key_env: str | None = None

    @property
    def chosen(self) -> str:
        implied = "openai_compat" if self.base_url else "ollama" if self.ollama_model or self.ollama_base_url else None
        return (self.backend or implied or "embedded").lower()

    def of_other_backends(self) -> list[str]:
        given = (name for name, value in self if value and name.startswith(("ollama_", "anthropic_")))
        return [f"llm.{name}" for name in given if not name.startswith(self.chosen)]

    def to_model(self) -> Model:
        backend = self.chosen
        server = {"vllm": self.vllm_inference_url, "llama_stack": self.llama_stack_url}.get(backend)
        url = self.ollama_base_url if backend == "ollama" else server and server.rstrip("/").removesuffix("/v1") + "/v1"
        names = {"ollama": self.ollama_model or "llama3.2:3b", "anthropic": self.anthropic_model or "claude-sonnet-4-6"}
        fields = {name: getattr(self, name) for name in Model.model_fields} | {
            "backend": backend,
            "model": self.model or names.get(backend),
            "base_url": self.base_url or url,
            "prompt_cache": self.enable_prompt_cache if self.prompt_cache is None else self.prompt_cache,
        }
        return Model().but(**{name: value for name, value in fields.items() if value not in (None, "")})


class Compliance(Spec):
    unused_keys: ClassVar = keys(
        "enabled frameworks owasp_enforce cat_a_enforce runtime_evidence_enabled "
        "cat_a_wasm_path audit_backend audit_file_path audit_kafka_topic audit_kafka_bootstrap audit_retention_days "
        "oversight_risk_threshold injection_distance_threshold evidence_signing_key_env disabled_guardrails"
    )

    oversight_timeout_s: Annotated[float | None, Field(gt=0)] = None
    oversight_headless: bool | None = None
    hipaa_mode: bool = False
    runtime_enforce: bool = False
    runtime_programs: tuple[str, ...] = ()


class VectorDb(Spec):
    unused_keys: ClassVar = keys("lancedb_path turbovec_path turbovec_bit_width")

    backend: Annotated[Literal["lancedb", "milvus", "turbovec"] | None, LOWER] = None  # turbovec stands for lancedb
    milvus_uri: str | None = None
    milvus_collection_prefix: str = "acc_"
    milvus_token_env: str | None = None


class JournalSection(Spec):
    url: Annotated[str | None, Field(repr=False)] = None


class RaySection(Spec):
    address: str | None = None


class Signaling(Spec):
    unused_keys: ClassVar = keys("backend hub_url")

    nats_url: str | None = None
    folder: str | None = None
    run_server: bool = False
    seed_path: str | None = None
    ca_path: str | None = None
    domain: str | None = None


class Observability(Spec):
    model_config = ConfigDict(coerce_numbers_to_str=True)
    unused_keys: ClassVar = keys("backend")

    otel_service_name: str | None = None
    metrics_address: Annotated[str | None, BeforeValidator(lambda given: "off" if given is False else given)] = None


_WorkingMemory = _unused_section("url password")
_Security = _unused_section("arbiter_verify_key arbiter_signing_key signing_mode spiffe nkey")
_RoleSync = _unused_section("role_source conflict_window_s events_subject")


class Settings(ModelsFile):
    unused_keys: ClassVar = keys("operator_mode")

    deploy_mode: Literal["standalone", "edge", "rhoai"] = "standalone"
    agent: AgentSection = Field(default_factory=AgentSection)
    agents: tuple[AgentEntry, ...] = ()
    required_packages: tuple[str, ...] = ()
    role_definition: JsonObject = Field(default_factory=dict)  # laid over the role that `agent.role` names
    llm: Llm = Field(default_factory=Llm)
    compliance: Compliance = Field(default_factory=Compliance)
    journal: JournalSection = Field(default_factory=JournalSection)
    gateway: Gateway = Field(default_factory=Gateway)
    ray: RaySection = Field(default_factory=RaySection)
    signaling: Signaling = Field(default_factory=Signaling)
    vector_db: VectorDb = Field(default_factory=VectorDb)
    observability: Observability = Field(default_factory=Observability)
    working_memory: _WorkingMemory = None  # type: ignore[valid-type]
    security: _Security = None  # type: ignore[valid-type]
    role_sync: _RoleSync = None  # type: ignore[valid-type]

    @property
    def ray_address(self) -> str | None:
        """On OpenShift AI a cluster must exist, and elsewhere one may be started."""
        return self.ray.address or ("auto" if self.deploy_mode == "rhoai" else None)
