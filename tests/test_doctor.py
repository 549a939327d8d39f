"""`acc doctor`, and the offer that `acc init` makes."""

import json
import os
import pty
import subprocess

import pytest
from helpers import ACC, cli, completion, write

import acc_ray as acc
from acc_ray.client.doctor import examine
from acc_ray.config.project import Project
from acc_ray.tools.sandbox import run

CALLS = completion(calls=[("get_weather", {"city": "Oslo"})])


@pytest.fixture(autouse=True)
def project(server, spare):
    models = [
        {"model_id": n, "backend": "vllm", "model": n, "base_url": s.url} for n, s in (("a", server), ("b", spare))
    ]
    write("models.yaml", json.dumps({"models": models}))


def doctor(role, code=0):
    write("roles/clerk/role.yaml", role)
    findings = json.loads(cli("doctor", "--json", code=code).stdout)
    return {found["check"]: found["level"] for found in findings if found["level"] != "OK"}


def test_a_sound_setup_has_made_a_real_call_and_changed_nothing(server, tmp_path, sandbox):
    server.script.append(CALLS)
    assert doctor("{model: a, tools: [shell_exec, fs_read]}") == {}
    assert server.requests[0]["tools"][0]["function"]["name"] == "get_weather"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["models.yaml", "roles"]


def test_a_model_that_makes_no_call_is_degraded():
    assert doctor("{model: a, tools: [fs_read]}") == {"model a": "DEGRADED"}


@pytest.mark.parametrize(("status", "level"), [(503, "DEGRADED"), (401, "BROKEN")])
def test_a_failing_model_is_broken_unless_the_chain_gets_past_it(server, spare, status, level):
    server.script.append((status, {}, b""))
    spare.script.append(CALLS)
    assert doctor("model: [a, b]", code=int(level == "BROKEN")) == {"model a": level}


def test_what_is_missing_is_broken(server):
    server.script.append((503, {}, b""))
    assert doctor("{model: a, secrets: [NOT_SET]}", code=1) == {"model a": "BROKEN", "secret NOT_SET": "BROKEN"}
    assert doctor("tools: [fs_raed]", code=1) == {"role clerk": "BROKEN"}
    write("acc-config.yaml", "lmm: {}")
    assert doctor("", code=1) == {"configuration": "BROKEN"}


def test_a_sandbox_that_is_needed_and_not_enforced_is_broken(monkeypatch):
    monkeypatch.setattr(run, "landlock_abi", lambda: 0)
    write("roles/clerk/role.yaml", "{model: a, tools: [python_exec]}")
    assert [found.check for found in examine(call_models=False) if found.level == "BROKEN"] == ["sandbox"]


def test_a_file_that_changed_since_it_was_signed_has_drifted(server, home, monkeypatch):
    monkeypatch.setenv("ACC_HOME", str(home))
    write("roles/clerk/role.yaml", "model: a")
    project = Project.load()
    team = acc.testing.start([project.completed(project.role("clerk"))], acc.Model(), home=home)
    assert doctor("model: a") == {}
    team.stop_all()
    assert doctor("{model: a, purpose: New.}") == {"role clerk": "DRIFTED", "collective": "DEGRADED"}
    team.stop()


def test_init_offers_a_running_ollama(server, monkeypatch):
    assert "No Ollama answers" in cli("init", "--ollama", "qwen", code=2).stderr
    monkeypatch.setenv("OLLAMA_HOST", f"0.0.0.0:{server.server_port}")
    server.pages["/api/tags"] = {"models": [{"name": "nomic-embed-text"}, {"name": "qwen:4b"}]}
    assert "Did you mean 'qwen:4b'" in cli("init", "--ollama", "qwen", code=2).stderr
    assert "with qwen:4b" in cli("init", "unattended").stdout
    assert Project.load("unattended/acc-config.yaml").model().backend == "embedded"

    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"\n")
    subprocess.run([ACC, "init"], stdin=terminal, stdout=terminal, check=True, timeout=30)
    assert str(Project.load().model()) == f"qwen:4b at http://127.0.0.1:{server.server_port}"
