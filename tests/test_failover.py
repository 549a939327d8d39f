"""Chains of models, and the registry that names them."""

import json

import pytest
from harness import model_server
from helpers import cli, ending, kinds, write

import acc_ray as acc
from acc_ray.config.project import Project
from acc_ray.runtime.holder import free_port

DOWN = (503, {}, b"down")


def hops(team, task_id):
    return [record.body for record in team.task(task_id).events() if record.kind == "model.failed_over"]


@pytest.mark.parametrize("fault", [DOWN, (429, {"Retry-After": "60"}, b""), (200, {}, b"<html>")])
def test_a_passing_fault_moves_one_call_on_and_is_journaled(start, server, spare, shop, fault):
    server.script.append(fault)
    team = start(*shop.tools(), on=[server.model(), spare.model(temperature=1)])
    result = team.run("clerk", 'lookup {"key": "k"}')
    assert result.output == "answer: value-of-k"
    assert [r.get("temperature") for r in (*server.requests, *spare.requests)] == [None, None, 1]
    ((source, target),) = [(hop.source, hop.target) for hop in hops(team, result.task_id)]
    assert (source, target) == (f"m at {server.url}", f"m at {spare.url}")
    replies = [record.body for record in team.task(result.task_id).events() if record.kind == "model.replied"]
    assert [reply.fallback for reply in replies] == [target, ""]


@pytest.mark.parametrize("status", [400, 401, 403])
def test_a_lasting_fault_never_advances(start, server, spare, status):
    server.script.append((status, {}, b""))
    assert (ending(start(on=[server.model(), spare.model()])).reason, spare.requests) == ("model_error", [])


def test_when_all_are_down_the_chain_is_tried_again_from_the_top(start, server, spare):
    server.script.append(DOWN)
    spare.script.append(DOWN)
    assert start(on=[server.model(), spare.model()]).run("clerk", "go").state == "completed"
    assert (len(server.requests), len(spare.requests)) == (2, 1)


def test_a_rate_limit_on_a_chain_that_is_down_still_fails_no_task(start, server, spare):
    server.script.append((429, {"Retry-After": "0"}, b""))
    spare.script.append(DOWN)
    team = start(on=[server.model(max_retries=0), spare.model()])
    assert "task.parked" in kinds(team.task(team.run("clerk", "go").task_id))


@pytest.mark.parametrize("zones", [("edge", "cloud"), ("edge", None), (None, "cloud")])
def test_a_hop_to_another_zone_is_refused(start, server, spare, zones):
    server.script.append(DOWN)
    team = start(on=[server.model(zone=zones[0], max_retries=0), spare.model(zone=zones[1])])
    result = ending(team)
    assert ("failover_zones" in result.detail, spare.requests) == (True, [])
    assert [hop.refused for hop in hops(team, result.task_id)] == [True]


def test_unless_the_role_allows_that_zone(start, server, spare):
    server.script.append(DOWN)
    start(on=[server.model(zone="edge"), spare.model(zone="Cloud")], failover_zones=["cloud"]).run("clerk", "go")
    assert len(spare.requests) == 1


def test_each_agent_can_have_its_own_model(start, server, spare):
    team = start(on=server.model(), replicas=2, agent_models=[None, spare.model()])
    writers = [team.task(result.task_id).events()[-1].writer for result in team.map("clerk", ["go"] * 20)]
    assert (len(server.requests), len(spare.requests)) == (writers.count("clerk-1"), writers.count("clerk-2"))
    assert spare.requests


def test_killing_the_primary_under_load_loses_no_task_and_traffic_returns(start, shop):
    ports = free_port(), free_port()
    chain = [acc.Model("openai_compat", model="m", base_url=f"http://127.0.0.1:{port}/v1") for port in ports]
    team, tasks = start(*shop.tools(), on=chain), []

    def load(count):
        tasks.extend(team.submit("clerk", f"Please look up k{len(tasks)}") for _ in range(count))

    with model_server(20, ports[1]):
        with model_server(20, ports[0]):
            load(100)
        load(100)
        assert {task.result(30).state for task in tasks} == {"completed"}
        with model_server(20, ports[0]):
            load(50)
            assert {task.result(30).state for task in tasks} == {"completed"}
    moved = [bool(hops(team, task.id)) for task in tasks]
    assert (any(moved[:100]), all(moved[100:200]), any(moved[200:])) == (True, True, False)
    assert len(shop.lookups) == 250


REGISTRY = """
models:
  - {model_id: local, backend: ollama, model: "llama3.2:3b", label: Small, zone: edge, api_key_env: ""}
  - {model_id: big, backend: vllm, model: granite, base_url: "http://vllm:8000", zone: dc}
  - {model_id: elsewhere, backend: unheard-of}
role_models:
  clerk: [local, big]
"""


def test_accs_registry_gives_a_model_to_each_role_and_agent():
    write("models.yaml", REGISTRY)
    write("roles/clerk/role.yaml", "purpose: Help.")
    write("acc-config.yaml", "agents: [{role: clerk}, {role: clerk, model: big}, {role: assistant}]")
    assert [
        (use["agent"], use["model"], use["allowed"]) for use in json.loads(cli("models", "list", "--json").stdout)
    ] == [
        ("clerk-1", "llama3.2:3b at http://127.0.0.1:11434", True),
        ("clerk-1", "granite at http://vllm:8000/v1", False),
        ("clerk-2", "granite at http://vllm:8000/v1", True),
        ("assistant-1", "embedded HuggingFaceTB/SmolLM2-360M-Instruct", True),
    ]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("role_models: {assistant: locl}", "Did you mean 'local'"),
        ("role_models: {assistant: elsewhere}", "model 'elsewhere': backend"),
        ("models: [{model_id: a}, {model_id: a}]", "two models have the id 'a'"),
        ("models: [a, b]", "each with a model_id"),
    ],
)
def test_a_mistake_in_the_registry_is_named(config, message):
    write("models.yaml", REGISTRY)
    write("acc-config.yaml", config)
    with pytest.raises(acc.BadInput, match=message):
        acc.start()


def test_a_model_for_a_role_that_is_not_there_is_pointed_out():
    write("acc-config.yaml", "role_models: {asistant: local}")
    assert "no effect here: role_models.asistant (misspelt assistant?)" in cli("doctor", "--no-probe").stdout


def test_accs_keys_and_variables_choose_ollama_and_anthropic(monkeypatch):
    monkeypatch.setenv("ACC_OLLAMA_MODEL", "qwen")
    assert str(Project.load().model()) == "qwen at http://127.0.0.1:11434"
    write("acc-config.yaml", "llm: {backend: ollama, model: other}")
    assert Project.load().model().model == "qwen"
    write("acc-config.yaml", "llm: {backend: anthropic, enable_prompt_cache: false}")
    model = Project.load().model()
    assert (str(model), model.prompt_cache) == ("claude-sonnet-4-6 at https://api.anthropic.com", False)
