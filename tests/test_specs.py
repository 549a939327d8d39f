"""ADL specs and Agent Controller's sessions."""

import asyncio
import json
import os
import signal
import stat
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path

import httpx2
import pytest
from doors import chat, frames
from helpers import ACC, ROOT, ChatServer, cli, completion, said, until, write
from hypothesis import given
from hypothesis import strategies as st

import acc_ray as acc
from acc_ray.adl.inputs import interpolated, read_inputs
from acc_ray.adl.runner import Runner
from acc_ray.runtime.holder import free_port, listens
from acc_ray.testing import call

pytestmark = pytest.mark.own_engine
HEAD = {"apiVersion": "agent-controller.dev/v1alpha1", "metadata": {"name": "clerk"}}
SCHEMA = {"type": "object", "required": ["team"]}


def spec(**more):
    fields = {"model": {"provider": "openai", "name": "m"}, "task": "Do ${inputs.what}", "tools": []}
    return write(
        "spec.yaml", json.dumps(HEAD | {"kind": "Agent", "spec": fields | {"runtime": {"type": "local"}} | more})
    )


def binding(strict=False, type="local", **capabilities):
    fields = {
        "selector": {"runtimeType": type, "capabilities": capabilities},
        "target": {"type": "local", "strict": strict},
    }
    return write("binding.yaml", json.dumps(HEAD | {"kind": "RuntimeBinding", "spec": fields}))


def events(*words, **options):
    return [*map(json.loads, cli("run", "spec.yaml", "--ndjson-stdout", *words, **options).stdout.splitlines())]


@pytest.fixture(scope="module")
def standing(tmp_path_factory):
    folder = tmp_path_factory.mktemp("standing")
    where = {"cwd": folder, "env": {n: v for n, v in os.environ.items() if n[:4] != "ACC_"} | {"RAY_ADDRESS": "local"}}
    write(folder / "acc-config.yaml", "agents: [{role: analyst, replicas: 0}]")
    with ChatServer() as server:
        cli("up", "--home", "home", **where)
        yield server, folder / "home"
        cli("down", "--home", "home", **where)


@pytest.fixture
def up(standing, monkeypatch):
    monkeypatch.setenv("ACC_HOME", str(standing[1]))
    monkeypatch.setenv("OPENAI_BASE_URL", standing[0].url)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    standing[0].script.clear()
    return standing[0]


@pytest.fixture
def adapter(monkeypatch):
    path = write("adapter", f"#!{sys.executable}\n{(ROOT / 'tests/adapter.py').read_text()}").absolute()
    path.chmod(0o700)
    monkeypatch.setenv("AGENT_CONTROLLER_RUNTIME", str(path))
    return spec(runtime={"type": "local-codex"}, outputSchema=SCHEMA)


def test_the_example_runs_on_a_real_model(weights, up):
    words = [
        "run",
        ROOT / "examples/schedulers/ticket.yaml",
        "--output-file",
        "out/team.json",
        "--skip-if-output-exists",
    ]
    shown = cli(*words, "--input", "text=I lost my card.").stdout
    written = Path("out/team.json")
    assert json.loads(written.read_text())["team"] in ("cards", "transfers", "other")
    assert (written.read_text()[:4], stat.S_IMODE(written.stat().st_mode)) == ("{\n  ", 0o600)
    assert shown.splitlines()[-1].startswith('[session.ended] {"reason":"completed"')
    assert cli(*words).stdout == ""


def test_a_failed_run_leaves_no_output_file(up):
    spec(outputSchema=SCHEMA)
    *_, error, ending = events("--input", "what=x", "--output-file", "out.json", "--raw-out", "raw", code=1)
    assert (error["data"]["kind"], ending["data"]["reason"]) == ("invalid_output", "error")
    assert events("--input", "what=x", "--raw-out", "raw")[-2]["data"]["text"] == "answer: Do x"  # the schema is inert
    assert (sorted(map(str, Path().iterdir())), Path("raw").read_text().count("session.ended")) == (
        ["raw", "spec.yaml"],
        2,
    )


def test_skills_subagents_a_shared_folder_and_resuming(up):
    write("skills/tidy/SKILL.md", "---\r\nname: tidy\r\n---\r\nBe tidy.")
    write("agents/helper.md", "---\ndescription: Helps.\n---\nYou help.")
    spec(skills=[{"name": "tidy"}], subagents=[{"name": "helper"}], persona={"role": "Clerk."})
    up.script.append(
        completion(calls=[("workspace_remember", {"key": "k", "value": "v"}), ("ask_clerk-helper", {"task": "t"})])
    )
    first = events("--task", "begin", "--workspace", "shared")
    assert [each["type"] for each in first].count("tool.result") == 2
    assert up.requests[-1]["messages"][0]["content"] == "Clerk.\n\nBe tidy."
    for folder, kept in (("shared", '{"k":"v"}'), ("other", "{}")):
        events(
            "--task", "workspace_recall", "--workspace", folder, "--resume", first[0]["sessionId"], "--output-file", "o"
        )
        assert (Path("o").read_text(), up.requests[-1]["messages"][1]["content"]) == (f"answer: {kept}\n", "begin")
    assert cli("chat", "spec.yaml", input="hello\n/exit\n").stdout == "answer: hello\n"


def test_invented_calls_are_blocked_and_a_wait_can_be_rejoined(up):
    spec(tools=[{"name": "write"}])
    up.script.append(completion('<invoke name="x">'))
    assert events("--task", "go", code=1)[-2]["data"]["kind"] == "hallucinated_tool_call"
    words = ["--task", 'fs_write {"path": "a", "content": "b"}', "--mode", "ASK_PERMISSIONS", "--id", "step-1"]
    asked = next(each["data"] for each in events(*words, "--output-file", "o", code=1) if each["type"] == "warning")
    assert not Path("o").exists()
    cli("oversight", "approve", asked["decisionId"])
    events(*words, "--output-file", "o")
    assert (Path("o").exists(), Path("workspace/a").read_text()) == (True, "b")


def test_sigterm_cancels_with_130(up):
    spec()
    up.script.append(lambda _: time.sleep(20))
    before = len(up.requests)
    with subprocess.Popen([ACC, "run", "spec.yaml", "--task", "go", "--id", "slow", "--output-file", "o"]) as run:
        until(lambda: len(up.requests) > before)
        run.send_signal(signal.SIGTERM)
    assert (run.returncode, acc.connect(attach=False).task("slow").state, Path("o").exists()) == (
        130,
        "cancelled",
        False,
    )


def test_a_bindings_requirements(up):
    spec(
        runtime={"type": "local", "requirements": dict.fromkeys(["streaming", "sandbox", "gpu", "spark", "CPU"], True)}
    )
    found = events("--task", "go", "--binding", binding(streaming=True, sandbox=True, gpu=True, CPU=True))
    assert [each["data"]["requirement"] for each in found if each["type"] == "warning"] == ["spark", "gpu"]
    assert acc.connect(attach=False)._journal.control().role("clerk").resources == {"CPU": 0.001}
    assert "strict" in cli("run", "spec.yaml", "--binding", binding(True), code=1).stderr
    assert "is for local-codex" in cli("run", "spec.yaml", "--binding", binding(type="local-codex"), code=1).stderr


def test_serve_from_the_command_line(up):
    spec()
    token, port = cli("access", "token", "alice", "--role", "requester", "--expires", "1h").stdout.strip(), free_port()
    assert json.loads(cli("access", "whoami", token, "--json").stdout)[0]["ranks"] == ["requester"]
    assert "Did you mean 'reviewer'" in cli("access", "token", "x", "--role", "reviewr", code=2).stderr
    assert "operator" in cli("access", "admit", "sso:x", "--role", "operator", code=2).stderr
    with subprocess.Popen(
        [ACC, "serve", "spec.yaml", "--port", str(port)], stdout=subprocess.PIPE, text=True
    ) as served:
        try:
            url = served.stdout.readline().split()[-1]
            assert (url, listens(f"127.0.0.2:{port}")) == (f"http://127.0.0.1:{port}", False)
            alice = httpx2.Client(base_url=url, headers={"Authorization": f"Bearer {token}"})
            assert alice.post("/v1/sessions", json={"inputs": {"other": 1}}).status_code == 400
            id = alice.post("/v1/sessions", json={"inputs": {"what": "sums"}}).json()["id"]
            assert "answer: 1+1" in alice.post(f"/v1/sessions/{id}/turns", json={"input": "1+1"}).text
            assert up.requests[-1]["messages"][0]["content"] == "Do sums"
            assert "Pass another --port" in cli("serve", "--port", port, code=1).stderr
            cli("access", "revoke", "alice")
            assert alice.post("/v1/chat/completions", json=chat("hi")).status_code == 401
        finally:
            served.terminate()
    assert (served.returncode, cli("access", "list", "--json").stdout) == (0, "[]\n")


def test_an_adapters_events_are_its_own_word(adapter, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-the-models-own")
    monkeypatch.setenv("BANK_KEY", "not-for-the-adapter")
    found = events("--task", "secrets")
    assert ({each["selfReported"] for each in found}, found[1]["data"]["text"]) == ({True}, "OPENAI_API_KEY")
    assert "self-reported" in cli("logs").stdout
    events("--task", '```json\n{"team": 1}\n```', "--output-file", "good")
    for task, why in (
        ("{}", "outputSchema"),
        ("crash", "exited with 3"),
        ("garbage", "no event"),
        ("flood", "no event"),
    ):
        assert why in events("--task", task, "--output-file", "bad", code=1)[-1]["data"]["message"]
    assert (Path("good").read_text(), Path("bad").exists(), acc.verify().ok) == ('{\n  "team": 1\n}\n', False, True)


def test_stop_all_ends_an_adapter(adapter):
    with subprocess.Popen([ACC, "run", "spec.yaml", "--task", "hang"], stdout=subprocess.PIPE, text=True) as run:
        run.stdout.readline()
        acc.connect(attach=False).stop_all()
        assert "STOP ALL" in run.stdout.read()
    assert (run.returncode, Path("interrupted").exists()) == (1, True)
    assert [each["type"] for each in events("--task", "go", code=1)] == ["error", "session.ended"]


def test_an_adapter_takes_a_sessions_turns(adapter, start, serve):
    alice = serve(start(), Runner(adapter)).caller()
    made = alice.post("/v1/sessions").json()
    turn = [data for _, data in frames(alice.post(f"/v1/sessions/{made['id']}/turns", json={"input": "hi"}))]
    assert (made["runtimeType"], turn[1]["data"]["text"], turn[1]["sessionId"]) == ("local-codex", "hi", made["id"])
    with alice.stream("POST", f"/v1/sessions/{made['id']}/turns", json={"input": "hang"}) as response:
        next(frames(response))
    until(Path("interrupted").exists)


@pytest.mark.parametrize(
    ("more", "why"),
    [
        ({"tool": []}, "Did you mean 'tools'"),
        ({"task": ""}, "task"),
        ({"tools": [{"name": "bash", "config": {"allow": []}}]}, "takes no config"),
        ({"tools": [{"name": "../x"}]}, "pattern"),
        ({"skills": [{"name": "absent"}]}, "skills/absent/SKILL.md"),
        ({"extensions": [{"name": "x", "source": "npm:x"}]}, "local-pi"),
        ({"mcpServers": [{"name": "x", "transport": "stdio"}]}, "needs a command"),
        (
            {"mcpServers": [{"name": "x", "transport": "stdio", "command": "x", "env": {"API_KEY": "sk-" + "a" * 30}}]},
            "journaled",
        ),
        ({"model": {"provider": "google", "name": "g"}}, "GEMINI_API_KEY"),
    ],
)
def test_a_spec_that_cannot_run_says_why(more, why, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:9")
    with pytest.raises(acc.BadInput, match=why):
        Runner(spec(**more))


def test_validate_and_compile():
    write("tools/clock/manifest.yaml", "spec: {entrypoint: ./main.ts}")
    assert cli("validate", binding()).stdout == "ok\n"
    compiled = json.loads(cli("compile", spec(tools=[{"name": "bash"}, {"name": "clock"}])).stdout)
    tools = [
        {"name": "bash", "builtin": True},
        {"name": "clock", "entrypoint": str(Path("tools/clock/main.ts").absolute())},
    ]
    assert (compiled["v"], compiled["metadata"], compiled["tools"]) == (1, {"name": "clerk"}, tools)
    assert "kind: Agent" in cli("compile", "binding.yaml", code=2).stderr


def test_inputs():
    file = write("in.json", '\ufeff{"n": 1.50, "b": true}')
    assert read_inputs(["a=x=y", f"f=@{write('f', 'text')}"], file) == {
        "a": "x=y",
        "f": "text",
        "n": "1.50",
        "b": "true",
    }
    for pairs, text in (
        (["n=1"], '{"n": 2}'),
        ([], '{"a": 1, "a": 2}'),
        ([], '{"a": {}}'),
        (["1a=x"], "{}"),
        ([], "[]"),
    ):
        with pytest.raises(acc.BadInput):
            read_inputs(pairs, write("in.json", text))
    for task in ("${inputs.absent}", "${inputs.a", "${inputs.}", "${inputs.empty}"):
        with pytest.raises(acc.BadInput):
            interpolated(task, {"a": "x", "empty": ""})


@given(st.lists(st.sampled_from(["${inputs.a}", "${inputs.b}", "\\1", "$", "{", "é"])).map("".join))
def test_a_value_is_never_read_as_a_placeholder(value):
    assert interpolated("<${inputs.a}|${HOME}>", {"a": value, "b": "!"}) == f"<{value}|${{HOME}}>"


def test_a_sessions_life(start, serve, model, shop):
    door = serve(team := start(*shop.tools()), max_sessions=1)
    alice, made = (who := door.caller()), who.post("/v1/sessions")
    url = f"/v1/sessions/{made.json()['id']}"
    assert (made.status_code, made.json()["status"], alice.post("/v1/sessions").status_code) == (201, "active", 429)
    model.will(call("refund", order="A"), "Refunded.", "Yes.")
    turn = [data for _, data in frames(alice.post(f"{url}/turns", json={"input": "refund A"}))]
    assert [each["type"] for each in turn if not each["type"].startswith("model.")] == [
        "session.started",
        "tool.call",
        "tool.result",
        "message",
        "session.ended",
    ]
    elsewhere = serve(team).caller()
    elsewhere.post(f"{url}/turns", json={"input": "sure?"})
    assert model.prompts[-1].messages[0]["content"] == "refund A"
    assert [alice.post(f"{url}/turns", json={}).status_code, elsewhere.delete(url).status_code] == [400, 204]
    assert alice.post(f"{url}/turns", json={"input": "x"}).json()["error"]["code"] == 404
    assert [len(alice.get(f"/v1/sessions?status={status}").json()) for status in ("active", "ended")] == [0, 1]
    brief = serve(team, session_ttl_s=0.05).caller()
    url = f"/v1/sessions/{brief.post('/v1/sessions').json()['id']}"
    until(lambda: brief.get(url).json()["status"] == "expired")


def test_a_turn_outlasts_its_connection_and_is_rejoined(start, serve):
    script = acc.testing.ScriptedModel([lambda prompt: asyncio.sleep(1, f"{said(prompt)} b c")], delay=0.1)
    alice = serve(start(on=script), max_concurrent_turns=1).caller()
    url, other = (f"/v1/sessions/{alice.post('/v1/sessions').json()['id']}" for _ in "ab")
    with alice.stream("POST", f"{url}/turns", json={"input": "a"}) as response:
        before = [*islice(frames(response), 1)]
    assert [alice.post(f"{each}/turns", json={"input": "x"}).status_code for each in (url, other)] == [409, 429]
    after = [*frames(alice.get(f"{url}/events", headers={"Last-Event-ID": before[-1][0]}))]
    assert before + after == [*frames(alice.get(f"{url}/events"))]
    assert after[-2][1]["data"]["text"] == "a b c"
