"""The keys of `acc-config.yaml`. They keep ACC's names, so that its files load as they are."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from acc_ray.core.errors import BadInput
from acc_ray.core.roles import Model
from acc_ray.core.spec import Spec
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
    unused_keys: ClassVar = keys("heartbeat_interval_s peer_collectives hub_collective_id bridge_enabled peer_a2a_urls")

    collective_id: str | None = None
    role: str | None = None


class AgentEntry(Spec):
    unused_keys: ClassVar = keys("cluster_id model extra_env agent_id_prefix")

    role: str
    replicas: Annotated[int | None, Field(ge=0, le=100)] = None
    purpose: str | None = None


class Llm(Spec):
    unused_keys: ClassVar = keys(
        "ollama_base_url ollama_model anthropic_model embedding_model embedding_model_path enable_prompt_cache"
    )

    backend: str | None = None
    model: str | None = None
    base_url: str | None = None
    vllm_inference_url: str | None = None
    llama_stack_url: str | None = None
    api_key_env: str | None = None
    temperature: float | None = None
    max_tokens: int | None = None
    context_window: int | None = None
    tool_calls: str | None = None
    request_timeout_s: float | None = None
    max_retries: int | None = None

    def to_model(self) -> Model:
        backend = (self.backend or ("openai_compat" if self.base_url else "embedded")).lower()
        if backend in ("ollama", "anthropic"):
            raise BadInput(f"this release has no {backend} backend. Use openai_compat with a base_url, or embedded.")
        server = {"vllm": self.vllm_inference_url, "llama_stack": self.llama_stack_url}.get(backend)
        url = self.base_url or (server and server.rstrip("/").removesuffix("/v1") + "/v1")
        fields = {name: getattr(self, name) for name in Model.model_fields} | {"backend": backend, "base_url": url}
        return Model().but(**{name: value for name, value in fields.items() if value not in (None, "")})


class Compliance(Spec):
    unused_keys: ClassVar = keys(
        "enabled frameworks hipaa_mode owasp_enforce cat_a_enforce runtime_evidence_enabled runtime_enforce "
        "cat_a_wasm_path audit_backend audit_file_path audit_kafka_topic audit_kafka_bootstrap audit_retention_days "
        "oversight_risk_threshold injection_distance_threshold evidence_signing_key_env disabled_guardrails"
    )

    oversight_timeout_s: Annotated[float | None, Field(gt=0)] = None
    oversight_headless: bool | None = None


class JournalSection(Spec):
    url: str | None = None


class RaySection(Spec):
    address: str | None = None


_Signaling = _unused_section("backend nats_url hub_url")
_VectorDb = _unused_section("backend lancedb_path milvus_uri milvus_collection_prefix turbovec_path turbovec_bit_width")
_Observability = _unused_section("backend otel_service_name")
_WorkingMemory = _unused_section("url password")
_Security = _unused_section("arbiter_verify_key arbiter_signing_key signing_mode spiffe nkey")
_RoleSync = _unused_section("role_source conflict_window_s events_subject")


class Settings(Spec):
    unused_keys: ClassVar = keys("operator_mode models")

    deploy_mode: Literal["standalone", "edge", "rhoai"] = "standalone"
    agent: AgentSection = Field(default_factory=AgentSection)
    agents: tuple[AgentEntry, ...] = ()
    role_definition: JsonObject = Field(default_factory=dict)  # laid over the role that `agent.role` names
    llm: Llm = Field(default_factory=Llm)
    compliance: Compliance = Field(default_factory=Compliance)
    journal: JournalSection = Field(default_factory=JournalSection)
    ray: RaySection = Field(default_factory=RaySection)
    signaling: _Signaling = None  # type: ignore[valid-type]
    vector_db: _VectorDb = None  # type: ignore[valid-type]
    observability: _Observability = None  # type: ignore[valid-type]
    working_memory: _WorkingMemory = None  # type: ignore[valid-type]
    security: _Security = None  # type: ignore[valid-type]
    role_sync: _RoleSync = None  # type: ignore[valid-type]

    @property
    def ray_address(self) -> str | None:
        """All that `deploy_mode` decides: on OpenShift AI a cluster must exist, and elsewhere one may be started."""
        return self.ray.address or ("auto" if self.deploy_mode == "rhoai" else None)
