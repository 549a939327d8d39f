"""kill -9 at random under load, then count what was lost or repeated.

A client submits payments and approves those that the gate holds. Paying is not idempotent: it appends a line to a
ledger. Victims are an agent, the arbiter, the client, or every process of the Ray cluster at once. A call left in
doubt is resolved as an operator would do it, by looking in the ledger.
"""

import argparse
import asyncio
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
from harness import model_server

import acc_ray as acc
from acc_ray.core.errors import Refused

VICTIMS = {"agent": 5, "arbiter": 2, "client": 2, "cluster": 1}
IN_FLIGHT = 48


def append(path, line):
    with path.open("a") as file:
        file.write(f"{line}\n")


def lines(path):
    return path.read_text().split() if path.exists() else []


def start(folder, url):
    @acc.tool(effect="write")
    async def pay_lookup(key: str) -> str:  # the scripted model calls any tool whose name ends so
        """Pay once."""
        await asyncio.sleep(random.random() * 0.03)
        append(folder / "ledger", key)
        await asyncio.sleep(random.random() * 0.03)
        return f"paid-{key}"

    rule = acc.Rule("large", when={"key": {"prefix": "large"}}, then="ask")
    role = acc.Role("payer", tools=[pay_lookup], rules=[rule], replicas=2, memory=False)
    model = acc.Model("openai_compat", model="scripted", base_url=url)
    return acc.start("chaos", [role], model, home=folder / "home", config=os.devnull, standing=True)


def answer_decisions(team, folder):
    for decision in team.decisions():
        with suppress(Refused):
            if decision.kind == "approval":
                team.approve(decision)
                append(folder / "approved", decision.id)
            elif decision.owner_dead or not psutil.pid_exists(runner_of(team, decision)):
                team.resolve(decision, "done" if decision.args["key"] in lines(folder / "ledger") else "retry")


def runner_of(team, decision):
    """The process that last began the call."""
    owner = runner = None
    for record in team.task(decision.task_id).events():
        owner = getattr(record.body, "owner", owner)
        runner = owner if record.kind == "tool.intended" else runner
    return int(runner.split("/")[2])


def client(folder, url):
    """Notes each acceptance and approval only after acc-ray has confirmed it."""
    team, open_tasks = start(folder, url), []
    for number in itertools.count():
        key = f"{'large' if number % 5 == 0 else 'small'}-{os.getpid()}-{number}"
        open_tasks.append(team.submit("payer", f"Pay {key}", id=key))
        append(folder / "accepted", key)
        while len(open_tasks) >= IN_FLIGHT:
            answer_decisions(team, folder)
            open_tasks = [task for task in open_tasks if task.state in ("accepted", "running", "waiting")]
            time.sleep(0.01)


class Rig:
    def __init__(self, folder, url):
        self.folder, self.url = folder, url
        self.spawn_client()
        self.wait_for_load()
        self.view = acc.connect("chaos", home=folder / "home", attach=False, config=os.devnull)

    def spawn_client(self):
        self.client = subprocess.Popen([sys.executable, __file__, "--client", self.folder, self.url])

    def wait_for_load(self):
        """Until the client is submitting again."""
        path, deadline = self.folder / "accepted", time.monotonic() + 120
        size = path.stat().st_size if path.exists() else 0
        while not path.exists() or path.stat().st_size == size:
            assert time.monotonic() < deadline and self.client.poll() is None, "the load did not resume"
            time.sleep(0.02)

    def pid_of(self, victim):
        while True:
            status = self.view.status()
            pids = [agent.pid for agent in status.agents] if victim == "agent" else [status.services["arbiter"]]
            if any(pids):
                return random.choice([pid for pid in pids if pid])
            time.sleep(0.05)

    def kill(self, victim):
        if victim in ("agent", "arbiter"):
            psutil.Process(self.pid_of(victim)).kill()
            return
        if victim == "cluster":
            launcher = psutil.Process(self.pid_of("agent")).parent().parent()
            assert "acc_ray.runtime.head" in launcher.cmdline()
            for process in [launcher, *launcher.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self.client.kill()
        self.client.wait()
        self.spawn_client()
        self.wait_for_load()


def audit(team, folder):
    accepted, paid = lines(folder / "accepted"), Counter(lines(folder / "ledger"))
    records = team.events()
    outputs = {record.task_id: record.body.output for record in records if record.kind == "task.ended"}
    answers = {record.body.id: record for record in records if record.kind == "decision.answered"}
    approved_tasks = {record.task_id for record in answers.values() if record.body.answer == "approved"}
    asked = Counter(record.task_id for record in records if getattr(record.body, "type", "") == "approval")
    return {
        "tasks": len(accepted),
        "approvals": len(lines(folder / "approved")),
        "recoveries": sum(record.kind == "task.claimed" and bool(record.body.previous) for record in records),
        "in_doubt": dict(Counter(r.body.answer for r in answers.values() if r.body.answer != "approved")),
        "events": len(records),
    }, {
        "tasks_lost_or_failed": sum(not str(outputs.get(key)).startswith("answer: ") for key in accepted),
        "approvals_lost": sum(id not in answers for id in lines(folder / "approved")),
        "approvals_asked_twice": sum(count > 1 for count in asked.values()),
        "effects_repeated": sum(count > 1 for count in paid.values()),
        "effects_missing": sum(key not in paid for key in accepted),
        "effects_without_approval": sum(key.startswith("large") and key not in approved_tasks for key in paid),
        "journal_unverified": int(not team.verify().ok),
    }


def run(victims):
    """The counts of what happened, and the counts of faults, which should all be zero."""
    with tempfile.TemporaryDirectory() as name, model_server(latency_ms=20) as url:
        folder = Path(name)
        rig = Rig(folder, url)
        try:
            for victim in victims:
                rig.wait_for_load()
                time.sleep(random.uniform(0, 1.5))
                rig.kill(victim)
        finally:
            rig.client.kill()
            rig.client.wait()
            team, deadline = acc.start("chaos", [], home=folder / "home", config=os.devnull), time.monotonic() + 120
            try:
                while team.status().tasks.keys() & {"accepted", "running", "waiting"} and time.monotonic() < deadline:
                    answer_decisions(team, folder)
                    time.sleep(0.1)
            finally:
                team.stop()
        return audit(team, folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--client", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.client:
        client(Path(args.client[0]), args.client[1])
    random.seed(args.seed)
    victims, began = random.choices([*VICTIMS], [*VICTIMS.values()], k=args.kills), time.monotonic()
    counts, faults = run(victims)
    seconds = round(time.monotonic() - began)
    print(json.dumps({"kills": Counter(victims), "seconds": seconds, **counts, "faults": faults}, indent=2))
    sys.exit(any(faults.values()))


if __name__ == "__main__":
    main()
