"""`ray job submit` to a cluster of three nodes. The tests are one story, and run in order."""

import csv
import json
import os
import subprocess
import sys
import threading
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from helpers import ACC, ChatServer, cli, until, write
from nodes import nodes

import acc_ray as acc

CONFIG = """
agent: {{collective_id: shop}}
llm: {{base_url: "{url}", model: m}}
"""
ROLE = """
tools: ["billing:pay", "billing:price"]
memory: false
replicas: 3
rules: [{id: big, tool: pay, when: {cents: {gt: 100}}, then: ask}]
"""
BILLING = """
import os, time
import acc_ray as acc

@acc.tool(effect="write")
def pay(ctx: acc.Context, cents: int) -> str:
    with open(os.environ["LEDGER"], "a") as ledger:
        print(ctx.task_id, file=ledger)
    time.sleep(0.1)
    return "paid"

@acc.tool(effect="read")
def price() -> str:
    import rates
    return f"{open('prices.txt').read()} {rates.CURRENCY} {os.environ.get('REGION')}"
"""
ELSEWHERE = """
import sys
import acc_ray as acc

team = acc.connect("shop", address=sys.argv[1])
try:
    team.run("clerk", 'pay {"cents": 500}')
except acc.TaskWaiting as waiting:
    print(team.approve(waiting.decisions[0]).result(30).output, team.run("clerk", "price").output)
"""
NOTEBOOK = """
import sys
import acc_ray as acc

@acc.tool(effect="read")
def where() -> str:
    import os
    return str(os.getpid())

model = acc.Model("openai_compat", model="m", base_url=sys.argv[3])
role = acc.Role("scout", tools=[where], memory=False)
with acc.start("notes", [role], model, address=sys.argv[1], journal=sys.argv[2]) as team:
    assert team.run("scout", "where").output == f"answer: {team.agents()[0].pid}"
    assert len(team.map("scout", ["hi"] * 50)) == team.metrics()[0].ended - 1
print(team.status().running, team.verify().ok)
"""


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    project, url = tmp_path_factory.mktemp("project"), os.environ["JOBS_DATABASE"]
    with nodes() as cluster, ChatServer() as server, pytest.MonkeyPatch.context() as patch:
        files = {"acc-config.yaml": CONFIG.format(url=server.url), "roles/clerk/role.yaml": ROLE, "billing.py": BILLING}
        for name, text in (files | {"rates.py": "CURRENCY = 'EUR'", "prices.txt": "12"}).items():
            write(project / name, text)
        ledger = write(cluster.folder / "ledger", "")
        secret = {"ACC_JOURNAL_URL": url, "ACC_JOURNAL_KEY": os.urandom(32).hex(), "ACC_DEPLOY_MODE": "rhoai"}
        pods = secret | {"LEDGER": str(ledger), "ACC_COLLECTIVE_ID": "shop"}
        cluster.start(workers=2, **pods)
        done = cluster.submit(project, "acc", "up")
        assert done.returncode == 0, done.stdout + done.stderr
        cluster.drop_uploads()
        patch.setenv("ACC_JOURNAL_KEY", secret["ACC_JOURNAL_KEY"])
        team = acc.connect("shop", journal=url, home=cluster.folder / "home", attach=False)
        yield SimpleNamespace(**locals())


def python(script, *arguments, environment):
    done = subprocess.run([sys.executable, "-c", script, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@contextmanager
def load(team):
    """Payments that keep coming, from a process that needs only the database."""
    tasks, ending = [], threading.Event()

    def submit():
        while not ending.wait(0.04):
            tasks.append(team.submit("clerk", 'pay {"cents": 5}'))

    (thread := threading.Thread(target=submit)).start()
    try:
        until(lambda: len(tasks) > 20)
        yield tasks
    finally:
        ending.set()
        thread.join()


def settle(shop, tasks):
    """Each payment was made once, with the ledger as the judge of those in doubt."""

    def all_ended():
        paid = shop.ledger.read_text().split()
        for decision in shop.team.decisions():
            assert decision.kind == "in_doubt"
            shop.team.resolve(decision, "done" if decision.task_id in paid else "retry")
        return shop.team.status().tasks.keys() <= {"completed", "failed", "blocked"}

    until(all_ended, 90)
    paid = Counter(shop.ledger.read_text().split())
    assert {(task.state, paid[task.id]) for task in tasks} == {("completed", 1)}


def test_after_the_job_another_process_runs_and_approves_with_the_jobs_code(shop):
    assert len({agent.node for agent in shop.team.agents()}) == 3
    unaware = {name: value for name, value in shop.cluster.elsewhere().items() if not name.startswith("ACC_")}
    assert python(ELSEWHERE, shop.cluster.address, environment=unaware) == "answer: paid answer: 12 EUR None"


def test_a_notebook_on_no_node_starts_a_collective_through_ray_client(shop):
    unaware = {name: value for name, value in shop.cluster.elsewhere().items() if not name.startswith("ACC_")}
    arguments = f"ray://{shop.cluster.client}", shop.url, shop.server.url
    assert python(NOTEBOOK, *arguments, environment=unaware) == "False True"


def test_a_second_job_rolls_the_agents_onto_new_code_and_variables_under_load(shop):
    write(shop.project / "rates.py", "CURRENCY = 'NOK'")
    with load(shop.team) as tasks:
        options = ["--runtime-env-json", json.dumps({"env_vars": {"REGION": "north"}})]
        done = shop.cluster.submit(shop.project, "acc", "up", options=options)
    assert done.returncode == 0, done.stdout + done.stderr
    assert not shop.team.decisions()
    settle(shop, tasks)
    assert shop.team.run("clerk", "price").output == "answer: 12 NOK north"


def test_a_job_maps_a_file_and_exits_with_its_code_and_a_second_does_no_row_twice(shop, tmp_path):
    words = ["acc", "map", "clerk", "rows.csv", "--column", "text", "--output", tmp_path / "out.csv"]
    write(shop.project / "rows.csv", 'text\n"pay {""cents"": 7}"\n')
    assert shop.cluster.submit(shop.project, *words).returncode == 0
    write(shop.project / "rows.csv", 'text\n"pay {""cents"": 7}"\n"pay {""cents"": 700}"\n')
    done = shop.cluster.submit(shop.project, *words)
    assert done.returncode == 1 and "1 rows come from an earlier run" in done.stdout
    first, second = csv.DictReader((tmp_path / "out.csv").read_text(encoding="utf-8-sig").splitlines())
    assert (shop.ledger.read_text().count(first["task_id"]), second["state"]) == (1, "waiting")
    shop.team.approve(shop.team.decisions()[0]).result(30)


def test_the_loss_of_a_node_and_then_of_the_head_loses_nothing(shop):
    cluster, team = shop.cluster, shop.team
    with load(team) as tasks:
        next(node for node in cluster.nodes[1:] if any(node.runs(agent.pid) for agent in team.agents())).kill()
        done = team.status().tasks["completed"]
        until(lambda: team.status().tasks["completed"] > done + 20)
    settle(shop, tasks)

    with load(team) as tasks:
        cluster.kill()
    cluster.start(workers=0, token=False, **shop.pods)
    with subprocess.Popen([ACC, "keep"], env=cluster.elsewhere(RAY_ADDRESS=cluster.address)) as keeper:
        try:
            settle(shop, tasks)
            assert team.run("clerk", "price").output == "answer: 12 NOK None"
            cli("down", env=cluster.elsewhere())
        finally:
            keeper.terminate()
    assert (keeper.returncode, team.status().running, team.verify().ok) == (0, False, True)
