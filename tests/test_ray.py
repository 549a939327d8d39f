"""Real actors on a real Ray cluster, with real kills."""

import asyncio
import ctypes
import importlib
import os
import random
import signal
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import psutil
import pytest
from helpers import kinds, until, waiting, write
from pydantic import BaseModel

import acc_ray as acc
from acc_ray.journal.home import Home
from acc_ray.journal.journal import Journal

pytestmark = pytest.mark.usefixtures("cluster")


def kill(pid):
    os.kill(pid, signal.SIGKILL)


def lines(path):
    return path.read_text().split() if path.exists() else []


@pytest.fixture
def up(server, home, request):
    teams = []

    def up(*tools, **role):
        name = request.node.name[5:40].replace("[", "")
        teams.append(
            acc.start(name, [acc.Role("clerk", tools=tools, **{"memory": False} | role)], server.model(), home=home)
        )
        return teams[-1]

    yield up
    for team in reversed(teams):
        team.__exit__(None, None, None)


@pytest.fixture
def ledger(tmp_path):
    return tmp_path / "ledger"


@pytest.fixture
def pay(ledger):
    @acc.tool(effect="write")
    def pay(seconds: float = 0) -> str:
        with ledger.open("a") as file:
            print(os.getpid(), file=file)
        time.sleep(seconds)
        return "paid"

    return pay


def test_replicas_share_work_in_their_own_processes_and_the_journal_verifies(up, pay, ledger):
    team = up(pay, replicas=2)
    batch = team.map("clerk", ["pay"] * 200)
    assert {result.output for result in batch} == {"answer: paid"}
    assert set(map(int, lines(ledger))) == {agent.pid for agent in team.agents()}
    assert len(lines(ledger)) == team.metrics()[0].ended == 200
    assert team.verify().ok


def test_a_killed_agent_keeps_its_identity_and_its_effect_is_in_doubt_not_repeated(up, pay, ledger):
    team = up(pay)
    (before,) = team.agents()
    task = team.submit("clerk", 'pay {"seconds": 60}')
    until(lambda: lines(ledger))
    kill(before.pid)

    assert team.run("clerk", "sent while it is down").output == "answer: sent while it is down"
    (decision,), (after,) = until(team.decisions), team.agents()
    assert (decision.kind, decision.owner_dead) == ("in_doubt", True)
    assert (after.id, after.public_key) == (before.id, before.public_key) and after.pid != before.pid
    assert team.resolve(decision, "done").result(30).state == task.state == "completed"
    assert len(lines(ledger)) == 1


def test_a_task_that_kills_its_agent_fails_alone(up):
    @acc.tool(effect="read")
    def poison() -> str:
        time.sleep(0.3)
        os._exit(1)

    @acc.tool(effect="read")
    def slow() -> str:
        time.sleep(1)
        return "fine"

    batch = up(poison, slow).map("clerk", ["slow", "poison", "slow"])
    assert [result.reason for result in batch] == ["done", "crash_loop", "done"]


def test_agents_and_stop_all_work_while_the_arbiter_is_frozen_and_it_comes_back_from_a_kill(up):
    team = up()
    pids = team.status().services
    with team._journal.db.transaction():  # so that it is not frozen with the lock in hand
        os.kill(pids["arbiter"], signal.SIGSTOP)
        time.sleep(0.1)
    assert team.run("clerk", "hi").output == "answer: hi"
    team.stop_all()
    held = waiting(team)
    team.resume()
    assert held.task.result(10).state == "completed"

    kill(pids["arbiter"])
    kill(pids["observer"])
    until(lambda: team.status().healthy and not set(team.status().services.values()) & set(pids.values()))
    until(lambda: team.verify().sealed == team.status().events)


@pytest.mark.parametrize("with_the_lock", [False, True])
def test_a_frozen_agent_is_replaced_before_its_lease_runs_out_and_never_acts_again(up, ledger, home, with_the_lock):
    @acc.tool(effect="read")
    def freeze() -> str:
        if not ledger.exists():
            ledger.write_text(str(os.getpid()))
            with Journal.open(Home.at(home)).db.transaction() if with_the_lock else nullcontext():
                os.kill(os.getpid(), signal.SIGSTOP)
        return f"seen by {os.getpid()}"

    team = up(freeze)
    task = team.submit("clerk", "freeze")
    frozen = int(until(lambda: lines(ledger))[0])
    result = task.result(40)
    assert (str(frozen) in result.output, psutil.pid_exists(frozen)) == (False, False)
    assert kinds(task).count("tool.finished") == 1 and "frozen" in until(lambda: team.agents()[0].why)


def test_an_agent_that_is_only_busy_is_left_alone(up):
    @acc.tool(effect="write")
    def hold_the_gil() -> str:
        ctypes.PyDLL(None).sleep(7)
        return "done"

    assert up(hold_the_gil).run("clerk", "hold_the_gil").output == "answer: done"


@pytest.mark.parametrize("change", ["stop", "rule"])
def test_once_a_change_has_returned_no_intent_commits_under_the_old_version_with_the_arbiter_dead(up, change):
    import ray

    @acc.tool(effect="write")
    async def pay() -> str:
        await asyncio.sleep(random.random())
        return "paid"

    team = up(pay, replicas=2)
    ray.kill(ray.get_actor("arbiter", team.name), no_restart=True)
    with ThreadPoolExecutor(1) as pool:
        batch = pool.submit(team.map, "clerk", ["pay"] * 1000, concurrency=512)
        until(lambda: sum(record.kind == "tool.intended" for record in team.events()) > 50)
        team.stop_all() if change == "stop" else team.role("clerk").add_rule(acc.Rule("no", tool="pay", then="deny"))
        batch.result()
    recorded = [record.kind for record in team.events()]
    after = recorded[recorded.index("stop.changed" if change == "stop" else "rule.signed") :]
    assert "tool.intended" not in after and after.count("task.parked" if change == "stop" else "task.ended") > 512


@pytest.mark.own_engine
def test_a_start_replaces_actors_whose_login_to_the_database_is_outdated(up, database, database_server, monkeypatch):
    database_server.sql("CREATE ROLE former SUPERUSER LOGIN")
    monkeypatch.setenv("ACC_JOURNAL_URL", database.replace("acc@", "former@"))
    first = up()
    first.close()
    database_server.sql("ALTER ROLE former NOLOGIN")
    database_server.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'former'")
    monkeypatch.setenv("ACC_JOURNAL_URL", database)
    team = up()
    assert team.run("clerk", "hi").output == "answer: hi"
    team.stop()


def test_the_arbiter_replaces_an_actor_that_ray_gave_up_on(up):
    import ray

    team = up()
    (before,) = team.agents()
    ray.kill(ray.get_actor("clerk-1", team.name), no_restart=True)
    assert team.submit("clerk", "hi").result(60).output == "answer: hi"
    assert team.agents()[0].pid != before.pid


MODULE = """
import acc_ray as acc

@acc.tool(effect="write", risk="high")
def wire() -> str:
    return "version {}"
"""


def test_changed_code_is_loaded_by_a_new_process_and_code_that_cannot_load_leaves_tasks_waiting(
    up, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(tmp_path)
    source = write(tmp_path / "billing_tools.py", MODULE.format(1))
    team = up("billing_tools:wire")
    held = waiting(team, "wire")

    write(source, MODULE.format(22))
    kill(team.agents()[0].pid)
    team.approve(held.decisions[0])
    until(lambda: team.status().waiting == {"code_unavailable": 1})
    assert "has changed since the role was signed" in held.task.peek().detail

    importlib.reload(sys.modules["billing_tools"])
    up("billing_tools:wire")
    assert team.approve(until(team.decisions)[0]).result(30).output == "answer: version 22"


def test_a_pydantic_output_and_fewer_replicas_are_applied_live(up, server):
    class Mood(BaseModel):
        happy: bool

    team = up(replicas=2)
    dropped = team.agents()[1].pid
    server.script.append({"choices": [{"message": {"content": '{"happy": "true"}'}}]})
    assert up(output=Mood).run("clerk", "hi").output == Mood(happy=True)
    until(lambda: not psutil.pid_exists(dropped))


def python(code, **environment):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)], env=os.environ | environment, capture_output=True, text=True
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done.stdout.strip()


@pytest.mark.own_engine
def test_a_collective_outlives_its_killed_creator_and_is_found_by_name(cluster, server, home):
    python(
        f"""
        import os, acc_ray as acc

        @acc.tool(effect="read")
        def answer() -> int:
            return 42

        model = acc.Model("openai_compat", model="m", base_url={server.url!r})
        team = acc.start("orphan", [acc.Role("clerk", tools=[answer])], model, home={str(home)!r})
        team.submit("clerk", "answer", id="t-1")
        os.kill(os.getpid(), 9)
        """,
        RAY_ADDRESS=cluster.holder.address,
    )
    with acc.connect("orphan") as team:
        assert (team.home, team.task("t-1").result(30).output) == (home, "answer: 42")
        kill(team.agents()[0].pid)
        assert team.run("clerk", "answer").output == "answer: 42"
    with pytest.raises(acc.AccError, match="already runs a collective 'orphan'"):
        acc.start("orphan", [], server.model(), home=home.with_name("other"))
    acc.connect("orphan", home=home).stop()
    with pytest.raises(acc.NotRunning):
        acc.connect("orphan", home=home)


def test_another_process_attaches_through_the_home_and_leaves_the_collective_running(up, home):
    team = up()
    pids = [agent.pid for agent in team.agents()]
    said = python(
        f"""
        import acc_ray as acc
        with acc.start(home={str(home)!r}) as team:
            print(team.run("clerk", "hi").output)
        """
    )
    assert said == "answer: hi"
    assert [agent.pid for agent in team.agents()] == pids


def test_a_home_that_another_cluster_holds_is_refused_by_name(cluster, server, home):
    code = f"""
        import acc_ray as acc, sys
        with acc.start("held", [], home={str(home)!r}):
            print("up", flush=True)
            sys.stdin.read()
        """
    with subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code)], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        assert other.stdout.readline() == b"up\n"
        with pytest.raises(acc.AccError, match=r"held by the private Ray cluster at 127\.0\.0\.1"):
            acc.start("held", [], home=home)


def test_agents_import_nothing_heavy(up):
    @acc.tool(effect="read")
    def heavy() -> list[str]:
        return sorted({"onnxruntime", "onnx", "huggingface_hub", "pandas", "llguidance"} & sys.modules.keys())

    assert up(heavy).run("clerk", "heavy").output == "answer: []"


def test_code_that_cannot_be_sent_is_named(up):
    with Path(os.devnull).open("w") as handle:

        @acc.tool(effect="read")
        def stuck() -> str:
            return handle.name

        with pytest.raises(acc.BadInput, match="stuck cannot be sent"):
            up(stuck)


def test_an_idle_agents_process_ends_and_a_plan_brings_it_back(up):
    team = up(idle_timeout_s=0.5)
    (before,) = team.agents()
    until(lambda: not psutil.pid_exists(before.pid))
    assert team.agents()[0].state == "asleep"
    plan = acc.Plan([acc.Step("each", role="clerk", for_each=["a", "b"])])
    assert team.run_plan(plan, timeout=30).output == ["answer: a", "answer: b"]
