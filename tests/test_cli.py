"""The `acc` command, as a user runs it."""

import csv
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest
from helpers import ACC, ChatServer, by_habit, cli, completion, sql, until, write

import acc_ray as acc

TOOLS = '''
import acc_ray as acc

@acc.tool(effect="write")
def refund(cents: int) -> str:
    """Refund."""
    return f"refunded {cents}"
'''
ROLE = """
purpose: Help.
knowledge_tags: [SUPPORT]
tools: ["shop_tools:refund"]
rules: [{id: big-refund, when: {cents: {gt: 10000}}, then: ask}]
"""
LARGE = 'refund {"cents": 20000}'


def make_project(folder, url):
    write(folder / "acc-config.yaml", f"llm: {{model: m, base_url: '{url}'}}")
    write(folder / "roles/clerk/role.yaml", ROLE)
    write(folder / "shop_tools.py", TOOLS)


def json_of(*words, **options):
    return json.loads(cli(*words, "--json", **options).stdout)


@pytest.fixture
def project(server, tmp_path, home, monkeypatch):
    make_project(tmp_path, server.url)
    monkeypatch.setenv("ACC_HOME", str(home))


@pytest.fixture(scope="module")
def standing(tmp_path_factory):
    folder = tmp_path_factory.mktemp("standing")
    where = {"cwd": folder, "env": {n: v for n, v in os.environ.items() if n[:4] != "ACC_"} | {"RAY_ADDRESS": "local"}}
    with ChatServer() as server:
        make_project(folder, server.url)
        assert cli("up", "--home", "home", **where).stderr.count("knowledge_tags") == 1
        try:
            agent = psutil.Process(json_of("status", "--home", "home", **where)["agents"][0]["pid"])
            launcher = agent.parent().parent()
            family = [launcher, *launcher.children(recursive=True)]
            yield server, folder / "home"
        finally:
            cli("--home", "home", "down", **where)
    until(lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in family))


@pytest.fixture
def up(standing, monkeypatch):
    """The standing collective, from a folder that has none of its files."""
    monkeypatch.setenv("ACC_HOME", str(standing[1]))
    monkeypatch.delenv("ACC_JOURNAL_URL", raising=False)  # it outlasts each test's database, and so is on SQLite
    return standing[0]


def test_help_imports_nothing_heavy():
    code = "import sys, acc_ray.cli.main; print(sorted({'ray', 'pydantic', 'rich', 'msgspec'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
    assert "oversight" in cli("--help").stdout


def test_init_writes_a_project_and_keeps_what_is_there():
    cli("init")
    write("roles/assistant/role.yaml", "purpose: Mine.")
    assert cli("init").stdout.count("Kept") == 2
    assert Path("roles/assistant/role.yaml").read_text() == "purpose: Mine."


def test_run_prints_the_answer_and_the_listings_show_it(up):
    assert cli("run", "clerk", "-", input="from a pipe").stdout == "answer: from a pipe\n"
    result = json_of("run", "clerk", "--id", "t-1", 'refund {"cents": 5}')
    assert (result["output"], result["tool_calls"][0]["args"]) == ("answer: refunded 5", {"cents": 5})
    events = [json.loads(line) for line in cli("logs", "t-1", "--json").stdout.splitlines()]
    assert (events[0]["kind"], events[-1]["kind"]) == ("task.accepted", "task.ended")
    assert "clerk-1" in cli("status").stdout
    assert json_of("status", "--metrics")["metrics"][0]["ended"] >= 2


def test_a_session_carries_over_between_commands(up):
    cli("run", "clerk", "first", "--session", "s")
    cli("run", "clerk", "second", "--session", "s")
    assert [m["content"] for m in up.requests[-1]["messages"]] == ["Help.", "first", "answer: first", "second"]


def test_an_approval_is_listed_answered_once_and_its_result_fetched(up):
    assert "big-refund" in cli("run", "clerk", LARGE, "--id", "t-2", code=1).stderr
    (decision,) = json_of("oversight", "pending")
    assert "20000" in cli("oversight").stdout
    cli("oversight", "approve", decision["id"], "--by", "ada")
    assert cli("result", "t-2").stdout == "answer: refunded 20000\n"
    assert "closed" in cli("oversight", "reject", decision["id"], code=1).stderr


def test_headless_rejects_at_once(up):
    assert "headless-auto" in cli("run", "clerk", LARGE, env=os.environ | {"ACC_OVERSIGHT_HEADLESS": "1"}).stdout


def test_stop_holds_and_resume_releases(up):
    cli("stop", "--reason", "drill")
    assert "A-stop" in cli("run", "clerk", "held", "--id", "t-3", code=1).stderr
    assert "drill" in cli("status").stdout
    cli("resume")
    assert cli("result", "t-3").stdout == "answer: held\n"


def test_ctrl_c_cancels_the_task_and_exits_with_130(up):
    with subprocess.Popen([ACC, "run", "clerk", LARGE, "--wait", "--id", "t-4"], stderr=subprocess.PIPE) as run:
        until(acc.connect(attach=False).decisions)
        run.send_signal(signal.SIGINT)
        assert (run.wait(20), b"Traceback" in run.stderr.read()) == (130, False)
    assert json_of("result", "t-4", code=130)["state"] == "cancelled"


def test_a_models_text_cannot_steer_the_terminal(up):
    up.script.append(completion("\x1b[2J[bold]hi\u202e"))
    assert cli("run", "clerk", "hi", "--id", "t-5").stdout == "\\u001b[2J[bold]hi\\u202e\n"
    assert "\x1b" not in cli("logs").stdout
    assert json_of("result", "t-5")["output"] == "\x1b[2J[bold]hi\u202e"


def test_map_keeps_every_row_and_column_and_retries_failures(up):
    write("in.jsonl", '{"q": "a", "output": 1}\n{"q": ""}\n{"q": "a"}\n{"q": {"n": 1}}\n')
    command = ["map", "clerk", "in.jsonl", "--column", "q", "--output", "out.parquet", "--concurrency", "1"]
    up.script.append((400, {}, b"no"))
    assert "1 failed" in cli(*command, code=1).stdout
    cli(*command, "--retry-failed")
    import pyarrow.parquet

    table = pyarrow.parquet.read_table("out.parquet").to_pydict()
    assert table["acc_output"] == ["answer: a", None, "answer: a", 'answer: {"n":1}']
    assert (table["output"][0], table["acc_state"][1]) == (1, "skipped")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "clrk", "hi"], "Did you mean 'clerk'"),
        (["run", "clerk", "hi", "--mode", "fast"], "not a mode"),
        (["run", "clerk"], "Give a role and its input"),
        (["oversight", "approve", "d-0"], "no decision"),
        (["logs", "t-0"], "no task"),
        (["map", "clerk", "no.csv", "--column", "a", "--output", "o.csv"], "cannot be read"),
        (["map", "clerk", "a.csv", "--column", "a", "--output", "a.csv"], "would replace"),
        (["status", "--home", "nowhere"], "no collective"),
        (["verify", "--seal", "nothing.json"], "not a seal"),
    ],
)
def test_bad_input_exits_with_2_and_says_why(up, words, message):
    assert message in cli(*words, code=2).stderr


def test_map_killed_half_way_finishes_without_redoing_a_finished_row(project, server, home):
    write("in.csv", "text\n" + "".join(f"row {n}\n" for n in range(60)))
    server.script.extend([by_habit] * 30 + [lambda request: time.sleep(60)] * 4)
    command = ["map", "clerk", "in.csv", "--column", "text", "--output", "out.csv", "--concurrency", "4"]
    with subprocess.Popen([ACC, *command], stderr=subprocess.DEVNULL) as first:
        until(lambda: not server.script, timeout=90)
        first.kill()

    # The four open rows resume as the collective starts, and may end before the command counts.
    assert re.search(r"\b3[0-4] rows come from an earlier run", cli(*command).stderr)
    with Path("out.csv").open() as file:
        assert [row["output"] for row in csv.DictReader(file)] == [f"answer: row {n}" for n in range(60)]
    asked = Counter(request["messages"][-1]["content"] for request in server.requests)
    assert Counter(asked.values()) == {1: 56, 2: 4}
    assert not json_of("status", code=1)["running"]

    cli("verify", "--export-seal", "seal.json")
    sql(home, "UPDATE events SET body = '{}' WHERE seq = 4")
    assert "Event 4:" in cli("verify", "--seal", "seal.json", code=1).stdout


@pytest.mark.parametrize(("how", "code"), [("sigterm", 0), ("down", 0), ("ray dies", 1)])
def test_up_in_the_foreground_ends_as_systemd_expects(project, how, code):
    with subprocess.Popen([ACC, "up", "--foreground"], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as up:
        assert "is up" in up.stdout.readline()
        if how == "sigterm":
            up.terminate()
        elif how == "down":
            assert "ends when that process does" in cli("up").stderr
            cli("down")
        else:
            next(p for p in psutil.Process(up.pid).children(recursive=True) if p.name() == "gcs_server").kill()
        assert (up.wait(60), "Traceback" in up.stderr.read()) == (code, False)
    assert json_of("status", code=1)["lost"] == bool(code)


def test_a_role_whose_file_is_gone_is_pointed_out_and_can_be_retired(project, server):
    write("roles/old/role.yaml", "purpose: Old.")
    cli("up")
    try:
        Path("roles/old/role.yaml").unlink()
        assert "replicas: 0" in cli("up").stderr
        write("acc-config.yaml", Path("acc-config.yaml").read_text() + "\nagents: [{role: old, replicas: 0}]")
        assert "old-1" not in cli("up").stdout
        assert "no agents" in cli("run", "old", "hi", code=2).stderr

        server.script.append((400, {}, b"no"))
        cli("run", "clerk", "hi", "--id", "t-1", code=1)
        assert cli("retry", "t-1").stdout == "answer: hi\n"
    finally:
        cli("down")


def test_a_command_that_waits_does_not_undo_a_stop(project, server):
    with subprocess.Popen([ACC, "up", "--foreground"], stdout=subprocess.PIPE, text=True) as up:
        assert "is up" in up.stdout.readline()
        server.script.append(lambda request: time.sleep(60))
        with subprocess.Popen([ACC, "run", "clerk", "hi"], stderr=subprocess.PIPE, text=True) as waiting:
            try:
                until(lambda: not server.script, timeout=30)
            finally:
                cli("down", "--drain", "0")
            assert "not running" in waiting.communicate(timeout=60)[1]
    assert (waiting.returncode != 0, len(server.requests)) == (True, 1)
