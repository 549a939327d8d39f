"""`acc config`, profiles, schemas, ACC's collective.yaml and the command's help."""

import json
import os
from pathlib import Path

import jsonschema
import pytest
import typer
import yaml
from helpers import ROOT, cli, write
from hypothesis import given
from hypothesis import strategies as st

import acc_ray as acc
from acc_ray.cli.main import app
from acc_ray.client.configuration import change, schema_of, settings
from acc_ray.config.editing import with_key
from acc_ray.config.project import Project

CONFIG = """# Ours.
llm:
  model: "old"   # the small one
  base_url: http://127.0.0.1:1/v1

# The door.
gateway: {port: 1, host: localhost}
compliance:
role_definition:
  purpose: |
    Two
    lines.
"""


@pytest.mark.parametrize("form", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")], ids=["plain", "windows"])
@pytest.mark.parametrize(
    ("key", "value", "old", "new"),
    [
        ("llm.model", "3.10", '"old"', '"3.10"'),
        ("llm.model", "a: b # c", '"old"', '"a: b # c"'),
        ("llm.max_tokens", "5", "/v1\n", "/v1\n  max_tokens: 5\n"),
        ("gateway.port", "2", "port: 1", "port: 2"),
        ("gateway.drain_s", "2", "{port", "{drain_s: 2, port"),
        ("compliance.hipaa_mode", "true", "compliance:\n", "compliance:\n  hipaa_mode: true\n"),
        ("role_definition.purpose", "One", "|\n    Two\n    lines.", "One"),
        ("ray.address", "auto", "lines.\n", "lines.\nray:\n  address: auto\n"),
        ("llm.base_url", None, "  base_url: http://127.0.0.1:1/v1\n", ""),
        ("gateway.port", None, "port: 1, ", ""),
    ],
)
def test_a_change_touches_its_own_line_alone(form, key, value, old, new):
    path = write("acc-config.yaml", form(CONFIG))
    change(key, value)
    assert path.read_bytes().decode() == form(CONFIG.replace(old, new))


@given(
    st.sampled_from(["llm", "gateway", "compliance", "new"]),
    st.sampled_from(["model", "port", "x"]),
    st.text("a1:#'\"\n {-é", max_size=8),
)
def test_any_text_reads_back_as_it_was_set(section, key, value):
    wanted = yaml.safe_load(CONFIG)
    wanted[section] = (wanted.get(section) or {}) | {key: value}
    assert yaml.safe_load(with_key(CONFIG, [section, key], value)) == wanted


@pytest.mark.parametrize(
    ("key", "value", "why"),
    [
        ("llm.modle", "x", "Did you mean 'model'"),
        ("gateway.port", "many", "integer"),
        ("agent.collective_id", "bad name", "collective"),
        ("role_definition.purpos", "x", "Did you mean 'purpose'"),
        ("bridge.url", "nats://token@hub", "password"),
        ("ray.address", None, "does not set"),
        ("journal.url", "postgresql://me:hunter2@db/x", "password"),
    ],
)
def test_a_bad_change_leaves_the_file(key, value, why):
    path = write("acc-config.yaml", CONFIG)
    with pytest.raises(acc.BadInput, match=why):
        change(key, value)
    assert path.read_text() == CONFIG


def test_each_value_names_its_source(monkeypatch):
    write("acc-config.yaml", CONFIG)
    cli("config", "set", "llm.model", "large", "--profile", "hub")
    monkeypatch.setenv("ACC_JOURNAL_URL", "postgresql://me:hunter2@db/x")
    shown = {
        row["key"]: (row["value"], row["source"])
        for row in json.loads(cli("--profile", "hub", "config", "show", "--json").stdout)
    }
    assert [shown[key] for key in ("llm.model", "gateway.port", "journal.url", "deploy_mode")] == [
        ("large", "profiles/hub.yaml"),
        (1, "acc-config.yaml"),
        ("postgresql://me:***@db/x", "ACC_JOURNAL_URL"),
        ("standalone", "default"),
    ]
    assert settings("llm.model")[0].value == "old"


def test_accs_collective_file_is_read_as_it_is():
    agents = "agents:\n- {role: analyst, replicas: 2, cluster_id: a, extra_env: {A: b}, agent_id_prefix: x}"
    write("collective.yaml", f"collective_id: sol-02\nworker_pool: 4\nheartbeat_interval_seconds: 30\n{agents}")
    project = Project.load()
    assert (project.collective(None), project.role("analyst").replicas) == ("sol-02", 2)
    assert "worker_pool" in project.without_effect(["analyst"])


def test_the_schemas_take_real_files_and_catch_a_misspelling():
    for path in ROOT.glob("roles/*/role.yaml"):
        jsonschema.validate(yaml.safe_load(path.read_text()), schema_of("role"))
    jsonschema.validate({"llm": {"model": "m"}, "operator_mode": "prod"}, schema_of("config"))
    for kind in ("config", "role", "plan", "eval"):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate({"purpos": "x"}, schema_of(kind))


def test_help_lists_every_command_with_the_first_steps_first_and_a_shell_completes_them():
    listed = [
        line.split()[0]
        for line in cli("--help").stdout.partition("Start here:")[2].splitlines()
        if line[2:3].isalpha() and line[0] == " "
    ]
    assert (listed[:3], sorted(listed)) == (["demo", "init", "up"], sorted(typer.main.get_command(app).commands))
    assert "_ACC_COMPLETE=complete_bash" in cli("completion", "bash").stdout
    asked = {"_ACC_COMPLETE": "complete_bash", "COMP_WORDS": "acc config un", "COMP_CWORD": "2"}
    assert (cli(env=os.environ | asked).stdout.split(), Path("acc-config.yaml").exists()) == (["unset"], False)
