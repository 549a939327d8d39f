"""acc-config.yaml, ACC_* variables and role files."""

import pytest
from helpers import ROOT, write

import acc_ray as acc
from acc_ray.config.project import Project

ACC_CONFIG = """
deploy_mode: edge
operator_mode: prod
agent: {role: analyst, collective_id: sol-edge-01, heartbeat_interval_s: 30}
signaling: {backend: nats, nats_url: "nats://localhost:4222"}
llm:
  backend: vllm
  model: granite
  vllm_inference_url: http://vllm:8000
  ollama_model: llama3.2:3b
  api_key_env: ""
compliance: {enabled: true, oversight_timeout_s: 300}
working_memory:
"""
ACC_ROLE = """
role_definition:
  purpose: Find patterns.
  persona: formal
  seed_context: Cite your rows.
  task_types: [ANALYSE]
  default_operating_mode: ask_permissions
  memory_retrieval: false
  category_b_overrides: {token_budget: 4096.0, max_drift_score: 0.3}
"""


def test_accs_files_load_as_they_are_and_what_has_no_effect_is_listed():
    write("acc-config.yaml", ACC_CONFIG)
    write("roles/analyst/role.yaml", ACC_ROLE)
    write(
        "roles/_base/role.yaml", "role_definition: {max_parallel_tasks: 3, category_b_overrides: {rate_limit_rpm: 60}}"
    )
    project = Project.load()
    role = project.completed(project.role(*project.role_names()))

    assert (project.collective(None), project.model().base_url) == ("sol-edge-01", "http://vllm:8000/v1")
    assert (role.mode, role.memory, role.max_parallel_tasks) == ("ASK_PERMISSIONS", False, 3)
    assert (role.budget.tokens, role.setpoints.rate_limit_rpm, role.setpoints.oversight_timeout_s) == (4096, 60, 300)
    assert role.instructions == "Write formally.\n\nCite your rows."
    assert sorted(project.unused) == [
        "agent.heartbeat_interval_s",
        "category_b_overrides.max_drift_score",
        "compliance.enabled",
        "llm.ollama_model",
        "operator_mode",
        "signaling.backend",
    ]


def test_the_short_names_of_python_are_valid_yaml_as_windows_saves_it():
    text = (
        "purpose: Sort.\nreplicas: 2\nbudget: {steps: 3}\nrules:\n- {id: r, on: output, when: {text: no}, then: ask}\n"
    )
    write("roles/sorter/role.yaml", "\ufeff" + text.replace("\n", "\r\n"))
    rule = acc.Rule("r", on="output", when={"text": "no"}, then="ask")
    found = Project.load().role("sorter")
    assert (
        found.model_dump()
        == acc.Role("sorter", purpose="Sort.", replicas=2, budget={"steps": 3}, rules=[rule]).model_dump()
    )


def test_variables_override_the_file(monkeypatch):
    write("acc-config.yaml", ACC_CONFIG)
    write("roles/analyst/role.yaml", ACC_ROLE)
    given = {
        "COLLECTIVE_ID": "x",
        "LLM_MODEL": "y",
        "ROLE_TOKEN_BUDGET": "7",
        "OVERSIGHT_HEADLESS": "1",
        "NATS_HUB_URL": "z",
    }
    for name, value in (given | {"SERVICE_HOST": "set by Kubernetes"}).items():
        monkeypatch.setenv(f"ACC_{name}", value)
    project = Project.load()
    assert (project.collective(None), project.model().model, project.role("analyst").budget.tokens) == ("x", "y", 7)
    assert project.settings.compliance.oversight_headless
    assert "ACC_NATS_HUB_URL" in project.unused


def test_a_misspelt_variable_is_an_error(monkeypatch):
    monkeypatch.setenv("ACC_OVERSIGHT_HEADLES", "1")
    with pytest.raises(acc.BadInput, match="Did you mean ACC_OVERSIGHT_HEADLESS"):
        Project.load()


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}, *a{n}]\n" for n in range(20))


@pytest.mark.parametrize(
    ("path", "text", "message"),
    [
        ("acc-config.yaml", "llm: {bakend: vllm}", r"llm: unknown key 'bakend'. Did you mean 'backend'"),
        ("acc-config.yaml", "signaling: {nats_ur: x}", "Did you mean 'nats_url'"),
        ("acc-config.yaml", "LLM: {backend: vllm}", "Did you mean 'llm'"),
        ("acc-config.yaml", "llm: {backend: olama}", "not 'olama'"),
        ("acc-config.yaml", "journal: {url: 'mysql://u:secret@db/acc'}", "must be like postgresql://"),
        ("acc-config.yaml", "a: 1\n\tb: 2", "line 2 is not valid YAML.*not tabs"),
        ("acc-config.yaml", "llm:\xa0\n  model: m", "no-break spaces"),
        ("acc-config.yaml", "llm: {}\nllm: {}", "duplicate key"),
        ("acc-config.yaml", "- a list", "key: value"),
        ("acc-config.yaml", "a: 1".encode("utf-16"), "Save it as UTF-8"),
        ("acc-config.yaml", BOMB, "aliases"),
        ("acc-config.yaml", "a: " + "[" * 5000, "not valid YAML"),
        ("acc-config.yaml", "agents: [{role: asistant}]", "Did you mean 'assistant'"),
        (
            "roles/a/role.yaml",
            "role_definition: {purpos: x}",
            r"role.yaml: unknown key 'purpos'. Did you mean 'purpose'",
        ),
        ("roles/a/role.yaml", "category_b_overrides: {token_budgt: 1}", "Did you mean 'token_budget'"),
        ("roles/a/role.yaml", "rules: []\nrole_definition: {rules: []}", "both at the top and under"),
        ("roles/a/role.yaml", "replicas: many", "replicas: Input should be a valid integer"),
    ],
    ids=lambda value: str(value)[:30],
)
@pytest.mark.own_engine
def test_a_bad_file_is_named_with_its_cause_before_anything_starts(path, text, message, home):
    write(path, text)
    with pytest.raises(acc.BadInput, match=message):
        acc.start(home=home)
    assert not home.exists()


def test_openshift_mode_never_starts_a_cluster_of_its_own(monkeypatch):
    assert Project.load().settings.ray_address is None
    monkeypatch.setenv("ACC_DEPLOY_MODE", "rhoai")
    assert Project.load().settings.ray_address == "auto"


def test_a_delegates_own_file_is_read_at_every_start_and_a_shipped_one_replaces_no_role():
    write("roles/billing/role.yaml", "purpose: Bill.")
    desk = acc.Role("desk", delegates=["billing"], reviewer="reviewer")
    assert [role.name for role in Project.load().named_by([desk], ())] == ["billing", "reviewer"]
    assert [role.name for role in Project.load().named_by([desk], ["billing", "reviewer"])] == ["billing"]


def test_the_shipped_roles_work_together(embedder):
    plan = acc.testing.call("run_plan", steps=[{"step_id": "a", "role": "analyst", "task_description": "Look."}])
    model = acc.testing.ScriptedModel([plan, "Sales fell.", "They fell."])
    with acc.testing.start(sorted(Project.load().startable_roles()), model) as team:
        assert (len(team.roles()), len(team.agents())) == (9, 7)
        assert team.run("auto", "Go.", task_type="plan").tool_calls[0].result == "Sales fell."


def test_the_edges_project_loads_and_its_role_is_sound(embedder):
    with acc.testing.start(
        [Project.load(ROOT / "clusters/edge/acc-config.yaml").role("sorter")], acc.testing.ScriptedModel(["card"])
    ) as team:
        result = team.run("sorter", "I lost my card")
    assert (result.output, "Join one with" in result.tool_calls[0].result) == ("card", True)
