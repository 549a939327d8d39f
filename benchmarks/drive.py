"""Queries over many genomes, and what advice costs a task. Each genome is about three messages of Banking77."""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import timed
from labels import read

import acc_ray as acc

CLERK = acc.Role("clerk", memory=False)


def measure(rows, count):
    dice, by_intent = random.Random(1), {}
    asked, known = rows[:500], rows[500:]
    for row in known:
        by_intent.setdefault(row["category"], []).append(row["text"])
    intents = dice.choices([*by_intent], k=count)
    genomes = [
        acc.Genome.of(f"g{n}", f"{intent} {n}", about=dice.sample(by_intent[intent], 3))
        for n, intent in enumerate(intents)
    ]
    with (
        tempfile.TemporaryDirectory() as home,
        acc.testing.start([CLERK], acc.testing.ScriptedModel(lambda _: "ok"), home=home) as team,
    ):

        def rate():
            return round(
                len(asked) / timed(lambda: team.map("clerk", [row["text"] for row in asked], progress=False), 3) * 1000
            )

        figures = {"genomes": count, "tasks_per_s_empty": rate(), "add_ms": timed(lambda: team.drive.add(*genomes), 1)}
        figures["first_query_ms"] = timed(lambda: acc.connect(home=home, attach=False).drive.query("card"), 3)
        team.drive.query("card")
        times, right = [], 0
        for row in asked:
            began = time.perf_counter()
            found = team.drive.query(row["text"])
            times.append((time.perf_counter() - began) * 1000)
            right += any(each.advice.split()[0] == row["category"] for each in found[:2])
        command = [Path(sys.executable).with_name("acc"), "drive", "query", "lost card", "--home", home]
        return figures | {
            "query_p50_ms": round(statistics.median(times), 2),
            "query_max_ms": round(max(times), 2),
            "right_intent_in_two": right / len(asked),
            "command_ms": timed(lambda: subprocess.run(command, check=True, capture_output=True), 3),
            "tasks_per_s_advised": rate(),
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path, help="with the columns text and category")
    random.Random(1).shuffle(rows := read(parser.parse_args().csv))
    for count in (500, 10_000):
        print(json.dumps(measure(rows, count)))
