"""`acc map` on Banking77 with the embedded model: killed half way, run again, and scored.

Banking77 is labelled by PolyAI (Casanueva et al., 2020; CC BY 4.0). Its train.csv is in the banking_data folder of
github.com/PolyAI-LDN/task-specific-datasets. The model is given the 77 label names and no examples.
"""

import argparse
import csv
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

import acc_ray as acc

COMMAND = [Path(sys.executable).with_name("acc"), "map", "labeller", "rows.csv", "--column", "text"]


def read(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_project(folder, rows, labels):
    with (folder / "rows.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, ["text", "category"])
        writer.writeheader()
        writer.writerows(rows)
    role = {"purpose": "Name the intent of a bank customer's message.", "output": {"type": "string", "enum": labels}}
    (folder / "roles/labeller").mkdir(parents=True)
    (folder / "roles/labeller/role.yaml").write_text(json.dumps(role | {"memory": False}))


def completed(home):
    with suppress(acc.NotFound):
        return acc.connect(home=home, attach=False).status().tasks.get("completed", 0)
    return 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path, help="with the columns text and category")
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    everything = read(args.csv)
    labels = sorted({row["category"] for row in everything})
    with tempfile.TemporaryDirectory() as name:
        folder, home = Path(name), Path(name, "home")
        write_project(folder, random.Random(args.seed).sample(everything, args.rows), labels)
        command, where = [*COMMAND, "--output", "out.csv"], {"cwd": folder, "env": os.environ | {"ACC_HOME": str(home)}}
        began, first = time.monotonic(), subprocess.Popen(command, **where)
        while completed(home) < args.rows // 2:
            assert first.poll() is None, "the first run ended before it was killed"
            time.sleep(0.5)
        first.kill()
        first.wait()
        at_the_kill = completed(home)
        subprocess.run(command, check=True, **where)
        seconds, team, out = time.monotonic() - began, acc.connect(home=home, attach=False), read(folder / "out.csv")
        replies = Counter(record.task_id for record in team.events() if record.kind == "model.replied")
        figures = {
            "rows": len(out),
            "finished_at_the_kill": at_the_kill,
            "rows_redone": sum(count > 1 for count in replies.values()),
            "valid_labels": sum(row["output"] in labels for row in out),
            "accuracy": sum(row["output"] == row["category"] for row in out) / len(out),
            "distinct_labels_given": len({row["output"] for row in out}),
            "seconds": round(seconds),
            "verifies": team.verify().ok,
        }
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
