"""How a model of the `serve` backend is deployed, and the configuration of Ray Serve that follows from it."""

import re
from collections.abc import Iterable, Mapping, Sequence

from acc_ray.core.errors import BadInput
from acc_ray.core.models import Model, Serving
from acc_ray.core.values import JsonObject

# vLLM's parser for each family, by the first pattern that its name matches. Any other calls tools under a schema.
TOOL_PARSERS = {
    "deepseek-r1-distill": None,
    r"qwen3-coder|qwen3\.[5-9]": "qwen3_coder",
    r"qwen2\.5|qwen3|qwq|hermes|granite-4": "hermes",
    "llama-?4": "llama4_pythonic",
    r"llama-?3\.[1-3]": "llama3_json",
    "mistral|mixtral|ministral|devstral": "mistral",
    "granite-3": "granite",
    "gpt-oss": "openai",
    r"deepseek-v3\.1": "deepseek_v31",
    r"deepseek-v3(?!\.)|deepseek-r1": "deepseek_v3",
    r"glm-4\.[56]": "glm45",
    "kimi-k2": "kimi_k2",
    "phi-4-mini": "phi4_mini_json",
}
# Without one, a model's thinking would be part of its answer.
REASONING_PARSERS = {"qwen3(?!-coder|.*instruct)": "qwen3", "deepseek-r1|qwq": "deepseek_r1", r"glm-4\.[56]": "glm45"}


def app_name(collective: str) -> str:
    return f"acc-{collective}"


def deployment_name(model: str) -> str:
    """As ray.serve.llm names it."""
    return "LLMServer:" + model.replace("/", "--").replace(".", "_")


def served(models: Iterable[Model]) -> list[Model]:
    """One of each name, with only what bears on its deployment."""
    found: dict[str | None, Model] = {}
    for model in (model for model in models if model.backend == "serve"):
        bare = Model(
            "serve", model=model.model, serving=model.serving or Serving(), context_window=model.context_window
        )
        if found.setdefault(model.model, bare) != bare:
            raise BadInput(
                f"{model.model} is declared twice, with different `serving` or context_window. Give both the same."
            )
    return sorted(found.values(), key=lambda model: model.model or "")


def application(collective: str, models: Sequence[Model]) -> JsonObject:
    """An entry of a Serve config's `applications`."""
    return {
        "name": app_name(collective),
        "route_prefix": f"/{collective}",
        "import_path": "ray.serve.llm:build_openai_app",
        "args": {"llm_configs": [*map(_llm_config, models)]},
    }


def parser_for(name: str, parsers: Mapping[str, str | None]) -> str | None:
    last = name.rstrip("/").rpartition("/")[2].lower()
    return next((parser for pattern, parser in parsers.items() if re.search(pattern, last)), None)


def _llm_config(model: Model) -> JsonObject:
    serving = model.serving or Serving()
    engine: JsonObject = {"tensor_parallel_size": serving.tensor_parallel_size, "enable_prefix_caching": True}
    if model.context_window:
        engine["max_model_len"] = model.context_window
    names = [*filter(None, [serving.source, model.model])]
    tools, reasoning = (
        next(filter(None, (parser_for(name, table) for name in names)), None)
        for table in (TOOL_PARSERS, REASONING_PARSERS)
    )
    if reasoning:
        engine["reasoning_parser"] = reasoning
    if parser := serving.tool_parser or tools:
        engine |= {"enable_auto_tool_choice": True, "tool_call_parser": parser}
    scaling = serving.model_dump(include={"min_replicas", "max_replicas", "target_ongoing_requests"})
    config: JsonObject = {
        "model_loading_config": {"model_id": model.model, "model_source": serving.source or model.model},
        "engine_kwargs": engine | serving.engine_kwargs,
        "deployment_config": {"autoscaling_config": scaling},
    }
    return config | ({"accelerator_type": serving.accelerator_type} if serving.accelerator_type else {})
