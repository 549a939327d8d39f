"""What acc-ray costs at rest: `acc --help`, a cold start, and a standing collective of three idle agents."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

ACC = Path(sys.executable).with_name("acc")
CONFIG = """
agents: [{role: assistant, replicas: 3}]
llm: {backend: openai_compat, model: none, base_url: "http://127.0.0.1:9/v1"}
"""
START = """
import os, time
began = time.perf_counter()
import acc_ray as acc
model = acc.Model("openai_compat", model="none", base_url="http://127.0.0.1:9/v1")
with acc.start("cold", [acc.Role("clerk")], model, home="home", config=os.devnull):
    print(time.perf_counter() - began)
"""


def cold_start():
    """Of one role with its defaults, in a new process and a new home."""
    with tempfile.TemporaryDirectory() as folder:
        return round(float(subprocess.check_output([sys.executable, "-c", START], cwd=folder)), 2)


def seconds_for(*arguments, runs=1, **where):
    times = []
    for _ in range(runs):
        began = time.perf_counter()
        subprocess.run([ACC, *arguments], check=True, stdout=subprocess.DEVNULL, **where)
        times.append(time.perf_counter() - began)
    return round(statistics.median(times), 2)


def main(idle_seconds=30):
    figures = {"help_s": seconds_for("--help", runs=11), "start_s": sorted(cold_start() for _ in range(5))}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "acc-config.yaml").write_text(CONFIG)
        where = {"cwd": folder, "env": os.environ | {"ACC_HOME": f"{folder}/home"}}
        figures["up_s"] = seconds_for("up", **where)
        try:
            figures["status_s"] = seconds_for("status", runs=5, **where)
            status = json.loads(subprocess.check_output([ACC, "status", "--json"], **where))
            launcher = psutil.Process(status["agents"][0]["pid"]).parent().parent()  # worker, raylet, launcher
            family = [launcher, *launcher.children(recursive=True)]
            time.sleep(10)
            before = sum(sum(process.cpu_times()[:2]) for process in family)
            time.sleep(idle_seconds)
            used = sum(sum(process.cpu_times()[:2]) for process in family) - before
            figures["idle_percent_of_a_core"] = round(used / idle_seconds * 100, 1)
            figures["processes"] = len(family)
            figures["pss_mb"] = round(sum(process.memory_full_info().pss for process in family) / 1e6)
        finally:
            figures["down_s"] = seconds_for("down", **where)
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
