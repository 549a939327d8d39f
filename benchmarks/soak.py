"""Mixed load for a long time, while agents and the arbiter are killed. Then: what grew, and what was lost?

The payments are those of chaos.py. Beside them run sessions, streams, plans, tasks with memory and requests to the
gateway. The processes that do those are never killed, so that a leak in them would show.
"""

import argparse
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import chaos
import httpx2
import psutil
from harness import model_server

import acc_ray as acc
from acc_ray.runtime.holder import free_port, listens

PLAN = {"steps": [{"step_id": "a", "role": "talker", "for_each": [*"abcde"]}]}
KILL_EVERY = 10


def loads(team, folder, http):
    def pay(n):
        key = f"{'large' if n % 5 == 0 else 'small'}-{n}"
        team.submit("payer", f"Pay {key}", id=key)
        chaos.append(folder / "accepted", key)
        chaos.answer_decisions(team, folder)
        return True

    def chat(n):
        body = {"model": "talker", "messages": [{"role": "user", "content": f"http {n}"}], "stream": n % 2 == 0}
        return f"{n}" in http.post("/v1/chat/completions", json=body).text

    return {
        "payments": pay,
        "turns": lambda n: team.run("talker", f"turn {n}", session=f"s{n // 50}").output == f"answer: turn {n}",
        "streams": lambda n: "".join(team.submit("talker", f"a b {n}").stream()) == f"answer: a b {n}",
        "plans": lambda n: len(team.run_plan(PLAN).output) == 5,
        "with memory": lambda n: team.run("keeper", f"note {n}", principal=f"p{n % 20}").output == f"answer: note {n}",
        "requests": chat,
    }


def sample(team, server, figures):
    status = team.status()
    pids = {agent.id: agent.pid for agent in status.agents if agent.role != "payer"} | status.services
    pids |= {"gateway": server.pid, "client": os.getpid(), "raylet": psutil.Process(pids["talker-1"]).ppid()}
    for name in pids.keys() - {"arbiter"}:
        process = psutil.Process(pids[name])
        figures[name].append((process.memory_full_info().uss / 1e6, process.num_fds()))
    return status


def by_third(samples):
    """Medians of MB and of open files, in each third of the run."""
    thirds = [samples[len(samples) * n // 3 : len(samples) * (n + 1) // 3] for n in range(3)]
    return {
        name: [round(statistics.median(each[at] for each in third)) for third in thirds]
        for at, name in enumerate(["MB", "files"])
    }


def soak(team, folder, http, server, seconds):
    over, done, figures = threading.Event(), Counter(), defaultdict(list)

    def keep_doing(name, work):
        for number in itertools.takewhile(lambda _: not over.wait(0.1), itertools.count()):
            done[name if work(number) else "wrong answers"] += 1

    with ThreadPoolExecutor() as pool:
        running = [pool.submit(keep_doing, *each) for each in loads(team, folder, http).items()]
        try:
            for _ in range(int(seconds / KILL_EVERY)):
                time.sleep(KILL_EVERY)
                status = sample(team, server, figures)
                pids = [agent.pid for agent in status.agents if agent.role == "payer"] + [status.services["arbiter"]]
                with suppress(psutil.NoSuchProcess, IndexError):
                    psutil.Process(random.choice([*filter(None, pids)])).kill()
                    done["kills"] += 1
        finally:
            over.set()
    for each in running:
        each.result()
    return done, {name: by_third(samples) for name, samples in sorted(figures.items())}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    seconds, port = parser.parse_args().minutes * 60, free_port()
    with tempfile.TemporaryDirectory() as name, model_server(latency_ms=20) as url:
        team = chaos.start(folder := Path(name), url)
        others = [acc.Role("talker", memory=False), acc.Role("keeper")]
        acc.start(
            "chaos",
            others,
            acc.Model("openai_compat", model="scripted", base_url=url),
            home=team.home,
            config=os.devnull,
        ).close()
        http = httpx2.Client(
            base_url=f"http://127.0.0.1:{port}",
            headers={"Authorization": f"Bearer {team.access.token('soak')}"},
            timeout=60,
        )
        server = subprocess.Popen(
            [Path(sys.executable).with_name("acc"), "serve", "--home", team.home, "--port", str(port)]
        )
        try:
            while not listens(f"127.0.0.1:{port}"):
                time.sleep(0.1)
            done, grown = soak(team, folder, http, server, seconds)
            print(json.dumps({"done": done, "by_third": grown}), flush=True)
            deadline = time.monotonic() + 120
            while team.status().tasks.keys() & {"accepted", "running", "waiting"} and time.monotonic() < deadline:
                chaos.answer_decisions(team, folder)
                time.sleep(0.1)
        finally:
            server.terminate()
            server.wait()
            team.stop()
        counts, faults = chaos.audit(team, folder)
        faults["wrong_answers"] = done["wrong answers"]
        print(json.dumps({"states": team.status().tasks, **counts, "faults": faults}))
    sys.exit(any(faults.values()))


if __name__ == "__main__":
    main()
