"""The inference tier on Ray Serve. These functions run on the cluster, where vLLM is installed."""

import json
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

import ray
from ray import serve
from ray.experimental.internal_kv import _internal_kv_del, _internal_kv_get, _internal_kv_put
from ray.serve.context import _get_global_client
from ray.serve.exceptions import RayServeException

from acc_ray.core.errors import BadInput
from acc_ray.core.models import Model
from acc_ray.core.serving import app_name, application
from acc_ray.core.values import JsonObject, digest_of
from acc_ray.models.served import EMBEDDED, Route, route_in
from acc_ray.runtime.holder import free_port, listens

PORT = 8000


def deploy(collective: str, models: Sequence[Model], had_gpu: bool, retry: bool) -> str:
    """Does not wait. It restarts all the models if one has changed or, on a retry, failed. Returns the engine."""
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    engines = {model.serving.engine for model in models if model.serving} - {"auto"}
    if len(engines) > 1:
        raise BadInput("One route has one engine. Give every model's `serving` the same.")
    name, config = app_name(collective), application(collective, models)
    has_gpu = had_gpu or ray.cluster_resources().get("GPU") or _record(name).get("engine") == "vllm"
    engine = engines.pop() if engines else "vllm" if has_gpu else EMBEDDED
    record = {"engine": engine, "digest": digest_of(config), "models": [model.model for model in models]}
    if record != _record(name) or {route.state for route in routes(collective)} & {"down", "failed" * retry}:
        app = _embedded_app(config) if engine == EMBEDDED else _vllm_app(config)
        _start_proxy()
        target = serve.RunTarget(app, name, config["route_prefix"])
        serve.run_many([target], wait_for_ingress_deployment_creation=False, wait_for_applications_running=False)
        _internal_kv_put(name, json.dumps(record), namespace="acc-ray")
    return engine


def remove(collective: str) -> bool:
    name = app_name(collective)
    if is_there := name in serve.status().applications:
        serve.delete(name)
    _internal_kv_del(name, namespace="acc-ray")
    return is_there


def routes(collective: str) -> list[Route]:
    record = _record(name := app_name(collective))
    if not record or (app := serve.status().applications.get(name)) is None:
        return [Route(model, "down") for model in record.get("models", ())]
    url = f"http://{_head_address()}:{_get_global_client().http_config.port}/{collective}/v1"
    is_listening = listens(urlsplit(url).netloc)
    return [route_in(app, model, record["engine"], url, is_listening) for model in record["models"]]


def route_of(collective: str, model: str) -> Route:
    try:
        return next((route for route in routes(collective) if route.model == model), Route(model, "down"))
    except (RayServeException, ray.exceptions.RayError):
        return Route(model, "starting", problem="Serve's controller does not answer.")


def ingress(make_app: Callable[[], Any], replicas: int, at_once: int) -> Any:
    """Each replica makes the ASGI application for itself."""

    @serve.deployment(
        name="gateway", num_replicas=replicas, max_ongoing_requests=at_once, ray_actor_options={"num_cpus": 0}
    )
    @serve.ingress(lambda: make_app())
    class Gateway:
        pass

    return Gateway.bind()  # type: ignore[attr-defined]


def _vllm_app(config: JsonObject) -> Any:
    if not find_spec("vllm"):
        raise BadInput("vLLM is not installed on the cluster's nodes. In acc-ray's folder, run: pip install '.[vllm]'")
    from ray.serve.llm import build_openai_app

    try:
        return build_openai_app(config["args"])
    except ValueError as error:
        raise BadInput(f"Ray Serve does not take these `serving` settings: {error!s:.600}") from None


def _embedded_app(config: JsonObject) -> Any:
    from acc_ray.models.embedded.api import ChatApi

    configs = config["args"]["llm_configs"]
    sources = [each["model_loading_config"]["model_source"] for each in configs]
    scaling = [each["deployment_config"]["autoscaling_config"] for each in configs]
    bounds = {key: max(each[key] for each in scaling) for key in ("min_replicas", "max_replicas")}
    deployment = serve.deployment(ChatApi, name=EMBEDDED, autoscaling_config=bounds, ray_actor_options={"num_cpus": 0})
    weights = next((source for source in sources if "smollm2" in source.lower()), None)
    return deployment.bind([each["model_loading_config"]["model_id"] for each in configs], weights)


def _start_proxy() -> None:
    """On loopback if the cluster is. A Serve that runs already keeps its own settings."""
    with suppress(RayServeException):
        if _get_global_client():
            return
    head = _head_address()
    port = free_port() if listens(f"{head}:{PORT}") else PORT
    serve.start("HeadOnly", {"host": head if head.startswith("127.") else "0.0.0.0", "port": port})


def _head_address() -> str:
    heads = (node for node in ray.nodes() if node["Alive"] and "node:__internal_head__" in node["Resources"])
    return str(next(heads)["NodeManagerAddress"])


def _record(name: str) -> JsonObject:
    return dict(json.loads(_internal_kv_get(name, namespace="acc-ray") or "{}"))
