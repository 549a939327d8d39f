"""The journal on PostgreSQL: tasks a second beside SQLite and DBOS, and the ceiling of commits with many writers."""

import argparse
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import model_server
from postgres import postgres

from acc_ray.core import events as ev
from acc_ray.core.keys import OPERATOR
from acc_ray.journal.commit import Write
from acc_ray.journal.home import Database, Home
from acc_ray.journal.journal import Journal
from acc_ray.journal.verify import verify

HERE = Path(__file__).parent
SECONDS = 3
RULING, USAGE = ev.Ruling("allow", ("A-mode",), 1.8e9, 7), ev.Usage(40, 10, 1, 0.01)
CALL = ev.Call("1.1", "call_1", "lookup", {"key": "k1"})
# The three commits of a task that calls one tool.
STEPS = [
    [ev.TaskAccepted(ev.Request("bench", "Please look up k1"), "agent")],
    [ev.ModelReplied("", (CALL,), USAGE, RULING), ev.ToolIntended("1.1", True, RULING)],
    [
        ev.ToolFinished("1.1", "ok", "value-of-k1"),
        ev.ModelReplied("answer: value-of-k1", (), USAGE, RULING),
        ev.TaskEnded("completed", "done", output="answer: value-of-k1", ruling=RULING, usage=USAGE),
    ],
]


def throughput(server, peers, rounds, in_flight):
    contenders = {
        "acc-ray, SQLite": (sys.executable, "acc-ray", 4000, False),
        "acc-ray, PostgreSQL": (sys.executable, "acc-ray", 4000, True),
        "Pydantic AI on DBOS, PostgreSQL": (peers / "main/bin/python", "pydantic-ai-dbos", 320, True),
    }
    runs = {name: [] for name in contenders}
    with model_server() as url:
        for _ in range(rounds):
            for name, (python, peer, tasks, on_server) in contenders.items():
                words = [python, HERE / "peers.py", peer, "--url", url, "--concurrency", in_flight, "--warmup", 64]
                words += ["--tasks", tasks if in_flight > 1 else tasks // 8]
                words += ["--database", server.new_database()] if on_server else []
                runs[name].append(json.loads(subprocess.check_output([*map(str, words)]).splitlines()[-1]))
    for name, found in runs.items():
        rate, p50 = (statistics.median(each[key] for each in found) for key in ("tasks_per_s", "p50_ms"))
        print(f"{name}, {in_flight} in flight: {rate:.0f} tasks/s, p50 {p50:.1f} ms", flush=True)


def write_tasks(home, group, until):
    journal, count = Journal.open(home), 0
    key = journal.vault.key(OPERATOR)
    time.sleep(until - SECONDS - time.time())
    while time.time() < until:
        ids = [f"{os.getpid()}-{number}" for number in range(count, count + group)]
        for events in STEPS:
            assert not any(journal.commit(key, [Write(id, events) for id in ids]).refusals)
        count += group
    return count, time.time() - until + SECONDS


def ceiling(url, writers, group):
    with tempfile.TemporaryDirectory() as folder, multiprocessing.Pool(writers) as pool:
        (home := Home(Path(folder), url and Database(url, "bench"))).create()
        journal = Journal.create(home, "bench")
        counts, seconds = zip(
            *pool.starmap(write_tasks, [(home, group, time.time() + 1 + SECONDS)] * writers, 1), strict=True
        )
        assert journal.head().completed == sum(counts) and verify(journal).ok
    return sum(counts) / max(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, default=HERE.parent / ".peers", help="the venvs that `make peers` makes")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--writers", type=int, nargs="*", default=[1, 2, 4, 8, 16])
    args = parser.parse_args()
    with postgres() as server:
        for in_flight in (64, 1) if args.rounds else ():
            throughput(server, args.peers, args.rounds, in_flight)
        print("\nTasks a second, by writers:", *args.writers)
        for engine in ("SQLite", "PostgreSQL"):
            for group in (1, 32):
                rates = (ceiling(None if engine == "SQLite" else server.new_database(), n, group) for n in args.writers)
                print(f"{engine}, {group} to a commit:", *(f"{rate:.0f}" for rate in rates), flush=True)


if __name__ == "__main__":
    main()
