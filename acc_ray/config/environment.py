"""`ACC_*` variables, which override the file."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches

from acc_ray.config.files import merged
from acc_ray.config.settings import Llm, keys
from acc_ray.core.errors import BadInput
from acc_ray.core.values import JsonObject

KEY_OF = {
    "ACC_DEPLOY_MODE": "deploy_mode",
    "ACC_COLLECTIVE_ID": "agent.collective_id",
    "ACC_AGENT_ROLE": "agent.role",
    "ACC_VLLM_INFERENCE_URL": "llm.vllm_inference_url",
    "ACC_OLLAMA_BASE_URL": "llm.ollama_base_url",
    "ACC_OLLAMA_MODEL": "llm.ollama_model",
    "ACC_ANTHROPIC_MODEL": "llm.anthropic_model",
    "ACC_MILVUS_URI": "vector_db.milvus_uri",
    "ACC_ROLE_PURPOSE": "role_definition.purpose",
    "ACC_ROLE_PERSONA": "role_definition.persona",
    "ACC_ROLE_TOKEN_BUDGET": "role_definition.category_b_overrides.token_budget",
    "ACC_OVERSIGHT_HEADLESS": "compliance.oversight_headless",
    "ACC_OVERSIGHT_TIMEOUT_S": "compliance.oversight_timeout_s",
    "ACC_BRIDGE_ENABLED": "agent.bridge_enabled",
    "ACC_NATS_URL": "signaling.nats_url",
    "ACC_JOURNAL_URL": "journal.url",
    "ACC_METRICS_ADDRESS": "observability.metrics_address",
    "ACC_RAY_ADDRESS": "ray.address",
} | {f"ACC_LLM_{name.upper()}": f"llm.{name}" for name in Llm.model_fields if name != "serving"}
_READ_ELSEWHERE = keys(
    "ACC_HOME ACC_CONFIG ACC_CACHE ACC_PROFILE ACC_BACKUP_PASSPHRASE ACC_ANTHROPIC_API_KEY ACC_MLFLOW_TRACKING_URI"
)
_UNUSED = keys(
    "ACC_PEER_COLLECTIVES ACC_HUB_COLLECTIVE_ID ACC_NATS_HUB_URL ACC_LANCEDB_PATH "
    "ACC_METRICS_BACKEND ACC_ARBITER_VERIFY_KEY ACC_SIGNING_MODE ACC_NKEY_ENABLED ACC_NKEY_SEED_PATH "
    "ACC_SPIFFE_ENABLED ACC_SPIFFE_TRUST_DOMAIN ACC_A2A_PORT "
    "ACC_SEMANTIC_ROUTING ACC_POLICY_LAYER_ENABLED ACC_REFLECTION_INTERVAL_S ACC_ROLE_CONFIG_PATH ACC_TRACELOG_DIR "
    "ACC_POD_UID"
)


def overrides(environment: Mapping[str, str]) -> JsonObject:
    found: JsonObject = {}
    for name, key in KEY_OF.items():
        if value := environment.get(name, "").strip():
            *sections, last = key.split(".")
            nested: JsonObject = {last: value}
            for section in reversed(sections):
                nested = {section: nested}
            found = merged(found, nested)
    return found


def variable_of(key: str) -> str:
    return next(name for name, own in KEY_OF.items() if own == key)


def unused_variables(names: Collection[str]) -> list[str]:
    """Raises for a near miss only: Kubernetes and users set variables that start with ACC_ too."""
    known = {*KEY_OF, *_READ_ELSEWHERE, *_UNUSED}
    for name in names:
        is_ours = (
            name.startswith("ACC_") and name not in known and not name.endswith(("_KEY", "_TOKEN", "_FILE", "_PORT"))
        )
        if is_ours and (close := get_close_matches(name, known, n=1, cutoff=0.87)):
            raise BadInput(f"Unknown variable {name}. Did you mean {close[0]}?")
    return sorted(_UNUSED.intersection(names))
