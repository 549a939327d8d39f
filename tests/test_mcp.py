"""A real MCP server, over both transports."""

import json
import logging
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
from helpers import ROOT, cli, serving, until, use, waiting, write
from hypothesis import given
from hypothesis import strategies as st

import acc_ray as acc
from acc_ray.core.mcp import local_name
from acc_ray.runtime.holder import free_port
from acc_ray.testing import call
from acc_ray.tools.json_schema import coerced
from acc_ray.tools.mcp import connection

COMMAND = [sys.executable, str(ROOT / "tests/mcp_server.py")]
SAVE = local_name("notes", "note.save")
STDIO = acc.McpServer("notes", command=COMMAND)


@pytest.fixture
def over_http():
    """Starts the server, or starts it again on the same port."""
    port = free_port()
    with ExitStack() as stack:

        def start():
            stack.close()
            stack.enter_context(serving([*COMMAND, port], port, stderr=subprocess.DEVNULL))
            return acc.McpServer("notes", url=f"http://127.0.0.1:{port}/mcp")

        yield start


@pytest.fixture(params=["stdio", "http"])
def notes(request, over_http):
    return STDIO if request.param == "stdio" else over_http()


def saved():
    return Path("notes.txt").read_text().split()


def test_its_tools_work_and_are_untrusted_writes_whatever_it_hints(start, model, notes):
    team = start(mcps=[notes])
    assert use(team, model, "notes__add", a="3", b=1).result == "4"
    assert use(team, model, "notes__add", a="three", b=1).status == "invalid"
    assert "The note is empty" in use(team, model, SAVE, text="").result
    model.will(call("notes__add", a=1, b=1), '[MCP: notes.note.save {"text": "hi"}]', "Done.")
    (decision,) = waiting(team).decisions
    assert (decision.rule_ids, "tool:notes__add" in decision.summary, saved()) == (["A-taint"], True, [])
    assert (team.approve(decision).result(30).output, saved()) == ("Done.", ["hi"])
    model.will(call("notes__add", a=1, b=1))
    assert waiting(team, mode="ACCEPT_EDITS").decisions[0].rule_ids == ["A-mode"]


def test_a_crash_mid_call_ends_in_doubt_and_not_in_a_repeat(start, model, notes, over_http):
    team = start(mcps=[notes])
    model.will(call(SAVE, text="crash"), "Done.")
    (decision,) = waiting(team).decisions
    assert "MCP server 'notes' gave no result" in decision.summary
    if notes.url:
        over_http()
    assert (decision.kind, team.resolve(decision, "done").result(30).output) == ("in_doubt", "Done.")
    assert (use(team, model, SAVE, text="next").result, saved()) == ("saved", ["crash", "next"])


def test_a_server_that_died_while_idle_casts_no_doubt(start, model):
    team = start(mcps=[STDIO])
    os.kill(int(json.loads(use(team, model, "notes__environment").result)["pid"]), signal.SIGKILL)
    assert use(team, model, SAVE, text="a").result == "saved"
    pid = int(json.loads(use(team, model, "notes__environment").result)["pid"])
    team.stop()
    assert not psutil.pid_exists(pid)


def test_a_busy_server_is_not_killed_under_a_call_in_flight(start, model, monkeypatch):
    team = start(mcps=[STDIO])
    use(team, model, SAVE, text="warm")
    monkeypatch.setattr(connection, "ANSWER_SECONDS", 0.3)
    model.will(call(SAVE, text="slow"), call("notes__add", a=1, b=1), "Done.", "Done.")
    slow = team.submit("clerk", "go")
    time.sleep(0.5)
    team.run("clerk", "go")
    assert (slow.result(20).tool_calls[0].result, saved()) == ("saved", ["warm", "slow"])


def test_the_operator_says_which_tools_read_and_which_exist(start, model):
    team = start(mcps=[STDIO.but(tools={"add": acc.McpTool(effect="read")}, denied_tools=["environment"])])
    model.will([call("notes__add", a=n, b=1) for n in range(20)], call("notes__add", a=20, b=1), "Done.")
    assert [int(each.result) for each in team.run("clerk", "go").tool_calls] == [*range(1, 22)]
    assert [tool.name for tool in model.prompts[0].tools] == ["notes__add", SAVE]


def test_a_changed_tool_is_not_called_until_it_is_a_new_role_version(start, model, over_http):
    team = start(mcps=[notes := over_http()])
    model.will(call(SAVE, text="asked"))
    (old,) = waiting(team, untrusted=True).decisions
    write("changed", "")
    over_http()
    assert "has changed" in use(team, model, SAVE, text="a").result
    team.stop()
    team = start(mcps=[notes])
    assert [record.body.version for record in team.events() if record.kind == "role.signed"] == [1, 2]
    assert until(team.decisions)[0].id != old.id
    assert not Path("notes.txt").exists()


def test_a_server_that_is_down_stops_a_first_start_only(start, model, caplog):
    write("server.py", (ROOT / "tests/mcp_server.py").read_text())
    notes = acc.McpServer("notes", command=[sys.executable, "server.py"])
    start(mcps=[notes]).stop()
    write("server.py", "raise SystemExit('no licence')")
    result = use(team := start(mcps=[notes]), model, SAVE, text="a")
    assert (result.status, "no licence" in result.result, "last pinned" in caplog.text) == ("error", True, True)
    team.stop()
    with pytest.raises(acc.AccError, match="no licence"):
        start(mcps=[notes.but(env={"A": "b"})])


def test_a_program_gets_only_its_own_secrets_and_they_are_masked(start, model, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setenv("NOTES_TOKEN", "notes-secret")
    monkeypatch.setenv("OTHER_TOKEN", "other-secret")
    team = start(mcps=[STDIO.but(secrets=["NOTES_TOKEN"], env={"PAGE": 5})], secrets=["OTHER_TOKEN"])
    seen = json.loads(use(team, model, "notes__environment").result)
    assert (seen["NOTES_TOKEN"], seen["PAGE"], "OTHER_TOKEN" in seen) == ("[secret:NOTES_TOKEN]", "5", False)
    until(lambda: "my token is [secret:NOTES_TOKEN]" in caplog.text)


def test_a_token_is_sent_to_its_server(start, server, monkeypatch):
    monkeypatch.setenv("NOTES_TOKEN", "notes-secret")
    server.script.extend([(401, {}, b"")] * 5)
    with pytest.raises(acc.AccError, match="401"):
        start(mcps=[acc.McpServer("notes", url=server.url, token_env="NOTES_TOKEN")])
    assert server.headers[0]["Authorization"] == "Bearer notes-secret"


def test_the_command_line_adds_lists_tests_and_removes():
    assert "no program 'nope'" in cli("mcp", "add", "notes", "--", "nope", code=2).stderr
    assert "Did you mean 'add'" in cli("mcp", "add", "notes", "--read", "ad", "--", *COMMAND, code=2).stderr
    assert "under secrets" in cli("mcp", "add", "notes", "--env", "API_KEY=abc", "--", *COMMAND, code=2).stderr
    cli("mcp", "add", "notes", "--read", "add", "--", *COMMAND)
    write("roles/clerk/role.yaml", "allowed_mcps: [notes]")
    assert [row["roles"] for row in json.loads(cli("mcp", "list", "--json").stdout)] == [["clerk"]]
    tools = json.loads(cli("mcp", "test", "notes", "--json").stdout)
    assert [(tool["effect"], tool["untrusted"]) for tool in tools] == [("read", True), ("write", True), ("write", True)]
    assert "clerk" in cli("mcp", "remove", "notes").stderr
    assert "no MCP server 'notes'" in cli("mcp", "test", "notes", code=2).stderr


@given(st.integers(), st.booleans())
def test_arguments_are_coerced_by_the_schema_only(number, truth):
    optional = {"anyOf": [{"type": "boolean"}, {"type": "null"}]}
    properties = {"n": {"type": "array", "items": {"$ref": "#/$defs/n"}}, "id": {"type": "string"}, "b": optional}
    schema = {"properties": properties, "$defs": {"n": {"type": "integer"}}}
    wanted = {"n": [number], "id": str(number), "b": truth, "other": str(number)}
    assert coerced(wanted | {"n": [str(number)], "id": number, "b": json.dumps(truth)}, schema) == wanted
    assert coerced(wanted, schema) == wanted
