"""Replay and verification of a journal that real agents wrote, and how soon a frozen agent is replaced."""

import argparse
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time

from harness import model_server
from rig import wait_for

import acc_ray as acc

MEASURE = """
import sys, time
import acc_ray as acc

team, rule = acc.connect(home=sys.argv[1], attach=False), acc.Rule("k7", when={"key": {"prefix": "k7"}}, then="deny")
began = time.perf_counter()
if sys.argv[2] == "verify":
    found = team.verify()
    assert found.ok
    count, unit = found.events, "events"
else:
    found = team.replay(rules=[rule] * (sys.argv[2] == "replay of a rule"))
    assert bool(found.changed) == (sys.argv[2] == "replay of a rule") and not found.unchecked
    count, unit = found.decisions, "decisions"
rate = count / (time.perf_counter() - began)
peak = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) // 1024
print(f"{sys.argv[2]}: {count:,} {unit}, {rate:,.0f} a second, {peak} MB at the peak", flush=True)
"""


@acc.tool(effect="read")
async def lookup(key: str) -> str:
    """Look up a key."""
    return f"value-of-{key}"


def replacement(team):
    """Seconds from SIGSTOP until a successor has done a task."""
    began = time.monotonic()
    os.kill(team.agents()[0].pid, signal.SIGSTOP)
    acc.connect(home=team.home, attach=False).run("bench", "Please look up k1")
    seconds = time.monotonic() - began
    wait_for(lambda: team.status().healthy)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, nargs="+", default=[10_000, 50_000])
    parser.add_argument("--freezes", type=int, default=5)
    args = parser.parse_args()
    with model_server() as url:
        role = acc.Role("bench", tools=[lookup], memory=False, setpoints=acc.Setpoints(max_level=0))
        model = acc.Model("openai_compat", model="m", base_url=url)
        for tasks in args.tasks:
            with tempfile.TemporaryDirectory() as home:
                with acc.start("bench", [role], model, home=home, config=os.devnull) as team:
                    team.map("bench", [f"Please look up k{number}" for number in range(tasks)], progress=False)
                    if times := [replacement(team) for _ in range(args.freezes if tasks == args.tasks[0] else 0)]:
                        print(f"A frozen agent: replaced in {statistics.median(times):.1f} s, {max(times):.1f} at most")
                for what in ("verify", "replay", "replay of a rule"):
                    subprocess.run([sys.executable, "-c", MEASURE, home, what], check=True)


if __name__ == "__main__":
    main()
