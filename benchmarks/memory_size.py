"""Recall's time as episodes accumulate, on real Ray: `memory_size.py TRAIN.CSV`, with a column text.

Episodes are written to the journal as an agent would leave them. Each input joins two of the file's texts.
"""

import csv
import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import psutil
from harness import model_server, timed

import acc_ray as acc
from acc_ray.core import events as ev
from acc_ray.journal.commit import Write
from acc_ray.journal.home import Home
from acc_ray.journal.journal import Journal

SIZES, QUERIES = (10_000, 100_000), 201


def add_episodes(home, inputs):
    journal = Journal.open(Home(home))
    accepted = (ev.TaskAccepted(ev.Request("clerk", text), "bench") for text in inputs)
    writes = [
        Write(os.urandom(8).hex(), [first, ev.Recalled(), ev.TaskEnded("completed", "done", output="Done.")])
        for first in accepted
    ]
    for start in range(0, len(writes), 1000):
        journal.commit(journal.vault.key("operator"), writes[start : start + 1000])


def main(path):
    with Path(path).open(newline="") as file:
        texts = [row["text"] for row in csv.DictReader(file)]
    random.Random(0).shuffle(texts)
    queries, known, chooser, report = iter(texts[:1000]), texts[1000:], random.Random(1), {}
    with tempfile.TemporaryDirectory() as folder, model_server() as url:
        home, model = Path(folder, "home"), acc.Model("openai_compat", model="m", base_url=url)
        with acc.start("size", [acc.Role("clerk")], model, home=home, config=os.devnull) as team:
            memory = team.memory("clerk")
            for before, size in zip((0, *SIZES), SIZES, strict=False):
                began = time.perf_counter()
                add_episodes(home, [" ".join(chooser.choice(known)[:40] for _ in "ab") for _ in range(size - before)])
                team.index_memory()
                seconds, actor = round(time.perf_counter() - began), psutil.Process(team.status().services["memory"])
                while actor.cpu_percent(3) > 30:  # until it has tidied up
                    pass
                report[size] = {
                    "indexing s": seconds,
                    "recall p50 ms": timed(lambda: memory.recall(next(queries)), QUERIES),
                    "task p50 ms": timed(lambda: team.run("clerk", next(queries)), QUERIES),
                    "index MB": round(sum(file.stat().st_size for file in (home / "index").rglob("*")) / 1e6),
                    "actor PSS MB": round(actor.memory_full_info().pss / 1e6),
                }
                print(json.dumps(report[size]), file=sys.stderr)
        with acc.start("size", [acc.Role("clerk")], model, home=home, config=os.devnull) as team:
            report["first recall after a restart, ms"] = timed(lambda: team.memory("clerk").recall("card"), 1)
            report["forgetting one task, ms"] = timed(
                lambda: team.forget(task=team.memory("clerk").recall("card")[0].source), 1
            )
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main(sys.argv[1])
