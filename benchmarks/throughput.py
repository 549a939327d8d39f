"""acc-ray beside other agent frameworks, in one run: a model call, a tool call, a model call.

Each contender runs alone, in a fresh process, against the same scripted model server. Rounds are interleaved, so
that a drift in the machine's speed touches all alike, and each figure is the median of its rounds.
"""

import argparse
import json
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import gate
from harness import model_server

HERE = Path(__file__).parent
PLAIN = ["agent-framework", "agno", "crewai", "langgraph", "openai-agents", "pydantic-ai"]
DURABLE = ["langgraph-sqlite", "openai-agents-sqlite", "pydantic-ai-dbos-wal"]
OURS = {"acc-ray": ["--replicas", "2"], "acc-ray, one agent": ["--replicas", "1"]}
FLOOR = "raw-aiohttp"


@dataclass(frozen=True)
class Load:
    name: str
    in_flight: int
    latency_ms: int
    tasks: int  # for the slowest kind of contender; faster ones get more, so that each runs for some seconds


LOADS = [
    Load("64 in flight", 64, 0, 320),
    Load("512 in flight, 200 ms model", 512, 200, 1024),
    Load("alone", 1, 0, 100),
]


def run(name, load, url, peers):
    python = sys.executable if name in OURS else peers / ("crewai" if name == "crewai" else "main") / "bin/python"
    tasks = load.tasks * (10 if name in (*OURS, FLOOR) else 3 if name in ("agno", "agent-framework") else 1)
    command = [python, HERE / "peers.py", *(["acc-ray", *OURS[name]] if name in OURS else [name]), "--url", url]
    command += ["--tasks", tasks, "--concurrency", load.in_flight, "--warmup", max(load.in_flight, 20)]
    done = subprocess.run([*map(str, command)], capture_output=True, text=True)
    if done.returncode:
        print(f"{name} failed at {load.name}: {done.stderr.strip().splitlines()[-1]}", file=sys.stderr)
        return None
    return json.loads(done.stdout.splitlines()[-1])


def measure(load, names, rounds, peers):
    runs = {name: [] for name in names}
    with model_server(load.latency_ms) as url:
        for _ in range(rounds):
            for name in names:
                runs[name] += filter(None, [run(name, load, url, peers)])
    return {
        name: {
            key: statistics.median(each[key] for each in found) for key in ("tasks_per_s", "cpu_ms_per_task", "p50_ms")
        }
        | {"version": found[0]["version"]}
        for name, found in runs.items()
        if found
    }


def report(load, figures):
    print(f"\n{load.name}\n\n| | version | tasks/s | CPU ms a task | p50 ms |\n|---|---|---|---|---|")
    for name, row in sorted(figures.items(), key=lambda item: -item[1]["tasks_per_s"]):
        print("| {} | {version} | {tasks_per_s:.0f} | {cpu_ms_per_task:.2f} | {p50_ms:.1f} |".format(name, **row))
    for label, group in (("framework", PLAIN + DURABLE), ("durable framework", DURABLE)):
        if best := max(figures.keys() & group, key=lambda name: figures[name]["tasks_per_s"], default=None):
            for ours in sorted(figures.keys() & OURS.keys()):
                ratios = {key: figures[ours][key] / value for key, value in figures[best].items() if key != "version"}
                print(f"{ours} / fastest {label} ({best}):", ", ".join(f"{k} {v:.2f}x" for k, v in ratios.items()))
    sys.stdout.flush()


def chart(load, figures, path):
    from matplotlib import pyplot

    rates = dict(sorted(((name, row["tasks_per_s"]) for name, row in figures.items()), key=lambda item: item[1]))
    rates.pop(FLOOR, None)
    _, axes = pyplot.subplots(figsize=(7, 0.9 + len(rates) * 0.3), layout="constrained")
    for label, group, colour in (("durable", [*OURS, *DURABLE], "#1f6feb"), ("stores nothing", PLAIN, "#aab2bd")):
        places, widths = zip(*((at, rates[name]) for at, name in enumerate(rates) if name in group), strict=True)
        axes.bar_label(axes.barh(places, widths, color=colour, label=label), fmt="{:,.0f}", padding=3)
    axes.set(yticks=range(len(rates)), yticklabels=rates, xlabel=f"Tasks a second, {load.name}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    pyplot.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, default=HERE.parent / ".peers", help="the venvs that `make peers` makes")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=[*OURS, FLOOR, *PLAIN, *DURABLE])
    parser.add_argument("--chart", type=Path, help="gets a picture of the first load")
    args = parser.parse_args()
    for load in LOADS:
        report(load, figures := measure(load, args.only or [*OURS, FLOOR, *PLAIN, *DURABLE], args.rounds, args.peers))
        if args.chart and load is LOADS[0]:
            chart(load, figures, args.chart)
    print("\nGate, microseconds a decision:", json.dumps(gate.measure()))


if __name__ == "__main__":
    main()
