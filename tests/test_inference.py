"""Models on Ray Serve: the embedded one for real, and vLLM's configuration as far as a machine with no GPU can tell."""

import asyncio
import json
import os
import subprocess
from types import SimpleNamespace
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import openai
import pytest
from doors import chat
from helpers import PNG, ROOT, cli, kinds, write
from ruamel.yaml import YAML

import acc_ray as acc
from acc_ray.core.errors import ModelStarting, ModelUnavailable
from acc_ray.core.images import Image
from acc_ray.core.prompts import Prompt
from acc_ray.core.roles import ToolSpec
from acc_ray.core.serving import REASONING_PARSERS, TOOL_PARSERS, deployment_name, parser_for
from acc_ray.models.openai_wire import request_body
from acc_ray.models.served import Route, Served, route_in
from acc_ray.runtime.holder import free_port

QWEN = "Qwen/Qwen2.5-7B-Instruct"
CONFIG = f"""
models:
  - model_id: chat
    backend: serve
    model: {QWEN}
    context_window: 4096
    serving: {{min_replicas: 0, max_replicas: 2}}
role_models: {{clerk: chat}}
"""
LARGE = """
  - model_id: large
    backend: serve
    model: meta-llama/Llama-3.3-70B-Instruct
    serving: {tensor_parallel_size: 4, accelerator_type: H100, engine_kwargs: {gpu_memory_utilization: 0.8}}
"""
HELLO = Prompt([{"role": "user", "content": "hi"}])


def rendered():
    write("acc-config.yaml", CONFIG.replace("\nrole_models", f"{LARGE}role_models"))
    return YAML(typ="safe").load(cli("inference", "render").stdout)["applications"][0]


def post(url, **body):
    return urlopen(Request(f"{url}/chat/completions", json.dumps(body).encode()), timeout=60).read().decode()


@pytest.mark.own_engine
def test_with_no_gpu_a_task_waits_out_a_cold_start_and_runs_on_the_embedded_model_behind_the_route(weights, request):
    request.addfinalizer(lambda: cli("down"))
    write("acc-config.yaml", CONFIG)
    write("roles/clerk/role.yaml", "{tools: ['weather:get_weather'], require: [get_weather], memory: false}")
    tool = 'def get_weather(city: str) -> str:\n    "Get the weather in a city."\n    return "sunny"'
    write("weather.py", f"import acc_ray as acc\n@acc.tool(effect='read')\n{tool}")
    assert f"answers in the place of {QWEN}" in cli("up").stderr

    result = json.loads(cli("run", "clerk", "What is the weather in Oslo?", "--id", "t", "--json").stdout)
    assert (result["tool_calls"][0]["args"], "sunny" in result["output"]) == ({"city": "Oslo"}, True)
    task = acc.connect(attach=False).task("t")
    assert task.events()[kinds(task).index("task.parked")].body.reason == "model_starting"

    (route,) = json.loads(cli("inference", "up", "--json").stdout)
    assert (route["state"], route["engine"], route["replicas"]) == ("ready", "embedded", 1)
    question = {"model": QWEN, "messages": [{"role": "user", "content": "What is the capital of France?"}]}
    whole = json.loads(post(route["url"], **question, max_tokens=12))["choices"][0]["message"]["content"]
    *chunks, done = post(route["url"], **question, max_tokens=12, stream=True).split("data: ")[1:]
    assert "Paris" in whole == "".join(json.loads(chunk)["choices"][0]["delta"]["content"] for chunk in chunks)
    assert (done, json.load(urlopen(f"{route['url']}/models"))["data"][0]["id"]) == ("[DONE]\n\n", QWEN)
    for wrong, status in (({"model": "other"}, 404), ({"messages": []}, 400)):
        with pytest.raises(HTTPError, match=str(status)):
            post(route["url"], **question | wrong)

    assert "DEGRADED  inference" in cli("doctor").stdout
    cli("inference", "down")
    assert cli("inference", "status", code=1).stdout == "No model is served.\n"


def test_a_model_that_loses_its_replica_is_waited_for_and_one_that_failed_is_not(server):
    routes = [Route("m", "ready", url=server.url), Route("m", "starting"), Route("m", "failed", problem="No memory.")]
    served = Served(acc.Model("serve", model="m"), lambda name: routes.pop(0))
    server.script.append((503, {}, b"no replica"))

    async def ask_twice():
        with pytest.raises(ModelStarting):
            await served.reply(HELLO)
        await asyncio.sleep(1.1)
        with pytest.raises(ModelUnavailable, match="No memory") as failed:
            await served.reply(HELLO)
        await served.close()
        return failed.type

    assert asyncio.run(ask_twice()) is ModelUnavailable


def test_one_models_trouble_holds_up_no_other():
    def deployment(status, **replicas):
        return SimpleNamespace(status=status, replica_states=replicas, message="")

    own = {"a": deployment("HEALTHY", RUNNING=1), "b": deployment("UPDATING", STARTING=1), "c": deployment("HEALTHY")}
    deployments = {deployment_name(name): each for name, each in (own | {"d": deployment("DEPLOY_FAILED")}).items()}
    app = SimpleNamespace(status="DEPLOY_FAILED", message="", deployments=deployments)
    states = [route_in(app, name, "vllm", "", True).state for name in "abcd"]
    assert states == ["ready", "starting", "asleep", "failed"]
    for status, state in [("HEALTHY", "asleep"), ("UPDATING", "starting")]:  # an ingress with no replica
        deployments["OpenAiIngress"] = deployment(status)
        assert route_in(app, "c", "vllm", "", True).state == state


def test_render_gives_vllm_its_scaling_parallelism_prefix_cache_and_parser():
    small, large = rendered()["args"]["llm_configs"]
    assert small["deployment_config"]["autoscaling_config"].items() >= {"min_replicas": 0, "max_replicas": 2}.items()
    assert small["engine_kwargs"].items() >= {"max_model_len": 4096, "tool_call_parser": "hermes"}.items()
    assert large["accelerator_type"] == "H100" and large["engine_kwargs"] == {
        "tensor_parallel_size": 4,
        "enable_prefix_caching": True,
        "enable_auto_tool_choice": True,
        "tool_call_parser": "llama3_json",
        "gpu_memory_utilization": 0.8,
    }


@pytest.mark.parametrize(
    ("name", "parser"),
    [
        ("Qwen/Qwen3-Coder-30B-A3B-Instruct", "qwen3_coder"),
        ("NousResearch/Hermes-3-Llama-3.1-8B", "hermes"),
        ("/models/granite-3.3-8b-instruct/", "granite"),
        ("deepseek-ai/DeepSeek-R1-Distill-Qwen-7B", None),
        ("HuggingFaceTB/SmolLM2-360M-Instruct", None),
    ],
)
def test_the_parser_follows_from_the_family(name, parser):
    assert parser_for(name, TOOL_PARSERS) == parser


def test_the_rayservice_is_what_render_prints():
    folder = ROOT / "clusters" / "openshift" / "inference"
    config = YAML(typ="safe").load(folder / "rayservice.yaml")["spec"]["serveConfigV2"]
    assert YAML(typ="safe").load(config) == json.loads(cli("inference", "render", "--json", cwd=folder).stdout)


@pytest.mark.parametrize(
    ("llm", "advice"),
    [
        ("{backend: vllm, model: m, base_url: 'http://h/v1'}", "No model has `backend: serve`"),
        ("{backend: serve, model: m, base_url: 'http://h/v1'}", "set the backend to vllm"),
        ("{backend: serve, model: m, serving: {min_replicas: 3}}", "above max_replicas"),
        ("{backend: serve, model: m, serving: {tensor_paralel_size: 2}}", "Did you mean 'tensor_parallel_size'"),
    ],
)
def test_a_bad_declaration_is_named(llm, advice):
    write("acc-config.yaml", f"llm: {llm}")
    assert advice in cli("inference", "render", code=2).stderr


@pytest.mark.skipif(not os.environ.get("VLLM_PYTHON"), reason="Set VLLM_PYTHON to a Python that has ray[llm] (10 GB).")
def test_vllm_and_ray_serve_take_our_configuration_and_requests():
    schema = {"type": "object", "properties": {"city": {"type": "string"}}}
    called = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    turns = [{"role": "assistant", "content": None, "tool_calls": [called]}]
    turns += [{"role": "tool", "tool_call_id": "1", "content": "sunny"}]
    prompts = [
        Prompt([*HELLO.messages, *turns], [ToolSpec("look", effect="read", parameters=schema)], temperature=0.5),
        Prompt(HELLO.messages, schema=schema, max_tokens=5),
        Prompt([HELLO.messages[0] | {"images": ["a"]}], images={"a": Image.of(PNG)}),
    ]
    bodies = [
        request_body(acc.Model("serve", model=QWEN), p, stream, True) for p in prompts for stream in (False, True)
    ]
    given = {"args": rendered()["args"], "bodies": bodies, "parsers": [*filter(None, TOOL_PARSERS.values())]}
    given["reasoning"] = [*REASONING_PARSERS.values()]
    quiet = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
    command = [os.environ["VLLM_PYTHON"], ROOT / "tests" / "vllm_check.py"]
    done = subprocess.run(command, input=json.dumps(given), env=os.environ | quiet, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert json.loads(done.stdout.splitlines()[-1]) == [
        deployment_name(each["model_loading_config"]["model_id"]) for each in given["args"]["llm_configs"]
    ]


@pytest.mark.own_engine
def test_the_gateway_runs_on_ray_serve(cluster, server, home):
    from ray import serve

    from acc_ray.gateway.on_ray import build

    with acc.start("door", [acc.Role("clerk", memory=False)], server.model(), home=home) as team:
        serve.start(http_options={"host": "127.0.0.1", "port": (port := free_port())})
        try:
            serve.run(build({"collective": "door"}), name="door", route_prefix="/door")
            url, token = f"http://127.0.0.1:{port}/door", team.access.token("alice")
            client = openai.OpenAI(base_url=f"{url}/v1", api_key=token)
            stream = client.chat.completions.create(**chat("hi", stream=True))
            assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == "answer: hi"
            assert json.load(urlopen(f"{url}/.well-known/agent-card.json"))["url"] == f"{url}/a2a"
            with pytest.raises(HTTPError, match="401"):
                urlopen(f"{url}/v1/models")
        finally:
            serve.shutdown()
