"""Private clusters in processes of their own: how they begin, whom they talk to, and how they end."""

import os
import re
import subprocess
import sys
from collections import Counter
from contextlib import suppress

import chaos
import psutil
import pytest
from helpers import ACC, ROOT, cli, program, until, write

import acc_ray as acc

SCRIPT = """
import os, sys, threading
import acc_ray as acc

LIMIT = 100

@acc.tool(effect="write", risk="high")
def wire(cents: int) -> str:
    return f"sent {min(cents, LIMIT)}"

def begin():
    global team
    model = acc.Model("openai_compat", model="m", base_url=sys.argv[1])
    team = acc.start("s", [acc.Role("clerk", tools=[wire])], model, home="home")

thread = threading.Thread(target=begin)  # the cluster must outlive the thread that started it
thread.start()
thread.join()
if len(sys.argv) == 2:
    try:
        team.run("clerk", 'wire {"cents": 500}', id="t-1")
    except acc.TaskWaiting as waiting:
        print(waiting.decisions[0].id, flush=True)
    sys.stdin.read()
else:
    print(team.approve(sys.argv[2]).result(30).output)
"""


def gone(processes):
    return not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in processes)


def test_a_private_cluster_ends_with_its_killed_caller_and_an_approval_outlives_both(server, home):
    command = [sys.executable, write("script.py", SCRIPT), server.url]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as first:
        decision = first.stdout.readline().strip()
        family = psutil.Process(first.pid).children(recursive=True)
        names = {process.name() for process in family}
        first.kill()
    assert "raylet" in names and not [name for name in names if "Dashboard" in name]
    until(lambda: gone(family), timeout=15)
    assert acc.connect(home=home, attach=False).status().lost

    assert subprocess.check_output([*command, decision], text=True) == "answer: sent 100\n"
    status = acc.connect(home=home, attach=False).status()
    assert (status.running, status.lost) == (False, False)


@pytest.mark.own_engine
def test_the_demo_succeeds_and_touches_loopback_only(weights, tmp_path):
    trace = tmp_path / "trace"
    strace = [
        program("strace", "your distribution"),
        "-f",
        "-qq",
        "--seccomp-bpf",
        "-e",
        "connect,bind,sendto",
        "-o",
        trace,
    ]
    # Only the product's own switches are to count: no variable, and no file in the user's folder.
    kept = {name: os.environ[name] for name in ("PATH", "RAY_ADDRESS")}
    environment = kept | {"HOME": str(tmp_path), "ACC_CACHE": str(weights.parent.parent)}
    done = subprocess.run([*strace, ACC, "demo", "--home", "home"], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")

    places = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', trace.read_text()))
    assert "127.0.0.1" in places
    assert places <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert (tmp_path / ".ray/auth_token").exists()
    events = acc.connect(home="home", attach=False).events()
    assert [r.body.state for r in events if r.kind == "task.ended"] == ["completed"] * 3
    assert [r.body.answer for r in events if r.kind == "decision.answered"] == ["approved"]
    assert sum(r.kind == "agent.started" for r in events) == 2


def test_a_kill_of_each_kind_under_load_loses_and_repeats_nothing():
    counts, faults = chaos.run(["agent", "arbiter", "client", "agent", "cluster"])
    assert not any(faults.values()), faults
    assert counts["recoveries"] and counts["approvals"]


ATTACHED = """
import subprocess, sys, time
import acc_ray as acc
from acc_ray.runtime import cluster

cluster.WATCH_EVERY = 0.4
team = acc.connect()
subprocess.run([sys.argv[1], "down"], check=True, capture_output=True)
try:
    team.run("assistant", "late", id="t-1", timeout=20)
except acc.NotRunning:
    time.sleep(1)
assert sys.excepthook is sys.__excepthook__
print(sys.modules["ray"].is_initialized())
with acc.start() as again:
    print(again.task("t-1").result(30).output)
"""


def test_a_process_lets_go_of_a_cluster_that_has_gone_before_ray_would_end_it(server):
    write("acc-config.yaml", f"llm: {{model: m, base_url: '{server.url}'}}")
    cli("up")
    assert subprocess.check_output([sys.executable, "-c", ATTACHED, ACC], text=True) == "False\nanswer: late\n"


def test_the_example_finishes_after_its_cluster_is_killed_half_way(weights, home, monkeypatch):
    monkeypatch.setenv("ACC_HOME", str(home))
    command = [sys.executable, ROOT / "examples" / "incidents" / "run.py"]
    with subprocess.Popen(command) as first:
        until(home.joinpath("collective-id").exists, timeout=120)
        team = acc.connect(home=home, attach=False)
        until(lambda: team.status().tasks.get("completed", 0) >= 5, timeout=200)
        family = [psutil.Process(first.pid), *psutil.Process(first.pid).children(recursive=True)]
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    until(lambda: gone(family), timeout=15)
    assert team.status().tasks["completed"] < 10

    summary = subprocess.check_output(command, text=True)
    facts = {"Bergen": 4200, "Oslo": 900, "Tromso": 1500, "Trondheim": 700}
    # The model's words can differ from one processor to the next.
    assert sum(bool(re.search(f"{shop}.*{cost}", summary)) for shop, cost in facts.items()) >= 3
    replies = Counter(record.task_id for record in team.events() if record.kind == "model.replied")
    assert ([count for id, count in replies.items() if "sum-up" not in id], team.verify().ok) == ([1] * 8, True)
