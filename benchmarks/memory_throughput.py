"""Tasks a second with recall before each and an episode after it, beside LangGraph: `memory_throughput.py [PYTHON]`."""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

from harness import model_server

from acc_ray.models.embedded.files import embedder_files

HERE = Path(__file__).parent
TASKS, IN_FLIGHT, ROUNDS = 1000, 64, 3
LOADS_EXTENSIONS = "import sqlite3; sqlite3.Connection.enable_load_extension"


def main(peers_python=HERE.parent / ".peers/main/bin/python"):
    os.environ["MINILM"] = str(embedder_files(download=True))
    contenders = {"acc-ray-memory": sys.executable, "langgraph-memory": peers_python}
    if subprocess.run([peers_python, "-c", LOADS_EXTENSIONS], stderr=subprocess.DEVNULL).returncode:
        print(f"LangGraph is left out: {peers_python} cannot load SQLite's extensions. Debian's can.", file=sys.stderr)
        del contenders["langgraph-memory"]
    rates = {name: [] for name in contenders}
    with model_server() as url:
        for name, python in [*contenders.items()] * ROUNDS:
            load = ["--url", url, "--tasks", TASKS, "--concurrency", IN_FLIGHT, "--warmup", IN_FLIGHT]
            done = subprocess.run(
                [python, HERE / "peers.py", name, *map(str, load)], stdout=subprocess.PIPE, check=True
            )
            rates[name].append(json.loads(done.stdout.splitlines()[-1])["tasks_per_s"])
    print(json.dumps({name: {"median": statistics.median(found), "rounds": found} for name, found in rates.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
