"""What age costs: a start and throughput on a journal of a million events, and the turns of a long session."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict

from harness import model_server, timed

import acc_ray as acc
from acc_ray.testing import ScriptedModel, call


@acc.tool(effect="read")
async def lookup(key: str) -> str:
    """Look up a key."""
    return f"value-of-{key}"


CLERK = acc.Role("clerk", tools=[lookup], memory=False)


def fill(home, events):
    script = ScriptedModel(lambda prompt: "Done." if prompt.messages[-1]["role"] == "tool" else call("lookup", key="k"))
    with acc.testing.start([CLERK], script, name="scale", home=home) as team:
        while team.status().events < events:
            team.map("clerk", ["Look up k"] * 10_000, concurrency=256, progress=False)
            script.prompts.clear()


def turn_ms(team, turns):
    """At the end of a session of that length: the median of its last five, over ten sessions."""
    times = []
    for _ in range(10):
        chat = team.session("clerk")
        times += [timed(lambda n=n, chat=chat: chat.run(f"Please look up k{n}"), 1) for n in range(turns)][-5:]
    return statistics.median(times)


def measure(home, url):
    """In a process of its own, so that the start is a cold one."""
    began, model = time.perf_counter(), acc.Model("openai_compat", model="scripted", base_url=url)
    with acc.start("scale", [CLERK], model, home=home, config=os.devnull) as team:
        figures = {"start_s": time.perf_counter() - began}
        team.map("clerk", ["Look up k"] * 500, progress=False)
        figures["tasks_per_s"] = 5000 / timed(lambda: team.map("clerk", ["Look up k"] * 5000, progress=False), 1) * 1000
        return figures | {f"turn_{turns}_ms": turn_ms(team, turns) for turns in (10, 100)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=1_000_000)
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    if (args := parser.parse_args()).one:
        return print(json.dumps(measure(*args.one)))
    with tempfile.TemporaryDirectory() as folder, model_server() as url:
        fill(f"{folder}/full", args.events)
        runs = defaultdict(list)
        for number in range(3):
            for name, home in (("empty", f"{folder}/{number}"), ("full", f"{folder}/full")):
                runs[name].append(json.loads(subprocess.check_output([sys.executable, __file__, "--one", home, url])))
    medians = {
        name: {key: round(statistics.median(run[key] for run in own), 2) for key in own[0]}
        for name, own in runs.items()
    }
    return print(json.dumps(medians))


if __name__ == "__main__":
    main()
