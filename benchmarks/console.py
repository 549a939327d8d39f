"""Each page of the web console, `acc status` and a backup, on a journal of many tasks."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx2
from harness import timed

import acc_ray as acc
from acc_ray.console.pages import PAGES
from acc_ray.runtime.holder import free_port, listens
from acc_ray.testing import ScriptedModel, call

ACC = Path(sys.executable).with_name("acc")
QUERIES = [
    "task?id=waiting-0",
    "task?id=plan",
    "role?name=clerk",
    "chat?session=s",
    "tasks?state=failed",
    "tasks?state=open",
]


@acc.tool(effect="read")
async def lookup(key: str) -> str:
    """Look up a key."""
    return "value"


@acc.tool(effect="write", risk="high")
async def refund(order: str) -> str:
    """Refund an order."""
    return "done"


def reply(prompt):
    last = prompt.messages[-1]
    return (
        "Done."
        if last["role"] == "tool"
        else call("refund", order="A")
        if last["content"] == "pay"
        else call("lookup", key="k")
    )


def fill(count):
    """Also 1,000 tasks that wait for a person, a plan with 1,000 children and a session of 100 turns."""
    with acc.testing.start(
        [acc.Role("clerk", tools=[lookup, refund], memory=False)], ScriptedModel(reply), home="home"
    ) as team:
        team.map("clerk", [f"task {n}" for n in range(count)], concurrency=256, progress=False, principal="dana")
        team.run_plan({"steps": [{"step_id": "a", "role": "clerk", "for_each": [*map(str, range(1000))]}]}, id="plan")
        for number in range(100):
            team.run("clerk", f"turn {number}", session="s", principal="dana")
        team.evals.run(*(acc.Golden(f"g{n}", prompt="hi", target_role="clerk") for n in range(300)))
        for task in [team.submit("clerk", "pay", id=f"waiting-{n}") for n in range(1000)]:
            task.wait()
        return team.access.token("dana", "operator")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=100_000)
    count, port = parser.parse_args().tasks, free_port()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ |= {"ACC_HOME": f"{folder}/home", "ACC_BACKUP_PASSPHRASE": "a benchmark's own"}
        client = httpx2.Client(
            base_url=f"http://127.0.0.1:{port}/console/", headers={"Authorization": f"Bearer {fill(count)}"}
        )
        with subprocess.Popen([ACC, "serve", "--port", str(port)]) as server:
            try:
                while not listens(f"127.0.0.1:{port}"):
                    time.sleep(0.1)
                client.get("doctor", timeout=120)
                time.sleep(10)  # the arbiter reads up on the journal, and the doctor's checks run
                pages = [*(name for name, page in PAGES.items() if page.group), *QUERIES]
                print(
                    json.dumps({page: timed(lambda page=page: client.get(page).raise_for_status()) for page in pages})
                )
                for words, runs in [("status", 5), ("backup b", 1), ("restore b --home new", 1)]:
                    print(
                        words,
                        timed(
                            lambda w=words: subprocess.run([ACC, *w.split()], capture_output=True, check=w != "status"),
                            runs,
                        ),
                    )
                print("MB:", [round(Path(each).stat().st_size / 1e6) for each in ("home/journal.db", "b")])
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
