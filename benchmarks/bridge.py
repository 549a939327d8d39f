"""The bridge's speed, across namespaces and over JetStream, and how soon a queue follows a link that returns."""

import json
import os
import statistics
import tempfile
import time
from pathlib import Path

from harness import model_server, timed
from rig import rig, wait_for

import acc_ray as acc

TASKS, IN_FLIGHT, QUEUED = 5000, 256, 1000


def speed(edge):
    rates = []
    for count in (200, TASKS, TASKS, TASKS):
        began = time.perf_counter()
        batch = edge.map("hub/expert", [f"question {n}" for n in range(count)], concurrency=IN_FLIGHT)
        rates.append(round(count / (time.perf_counter() - began)))
        assert [result.output for result in batch] == [f"answer: question {n}" for n in range(count)]
    alone, large = timed(lambda: edge.run("hub/expert", "go"), 201), timed(lambda: edge.run("hub/expert", "x" * 10**6))
    return {"tasks/s": statistics.median(rates[1:]), "alone ms": alone, "1 MB each way ms": large}


def across_namespaces(folder, url):
    model, roles = acc.Model("openai_compat", model="m", base_url=url), [acc.Role("expert", memory=False)]
    with (
        acc.start("hub", roles, model, home=Path(folder, "hub"), config=os.devnull) as hub,
        acc.start(
            "edge", [acc.Role("clerk", memory=False)], model, home=Path(folder, "edge"), config=os.devnull
        ) as edge,
    ):
        edge.join(hub.invite("edge", ["expert"], rate_per_minute=10**6))
        wait_for(lambda: edge.peers()[0].link == "up")
        return speed(edge) | {"alone at the hub ms": timed(lambda: hub.run("expert", "go"), 201)}


def over_jetstream(folder, url):
    with rig(folder, url) as world:
        with acc.connect(home=world.edge.home, config=os.devnull) as edge:
            figures = speed(edge) | {"queue accepted s": []}
        for _ in range(5):
            world.cable.cut()
            world.wait_until("down")
            before = sum(world.hub.status().tasks.values())
            for number in range(QUEUED):
                world.edge.submit("hub/expert", f"question {number}")
            time.sleep(1 + len(figures["queue accepted s"]) / 5)  # so that the leaf's retries fall at any moment
            world.cable.is_cut, began = False, time.perf_counter()
            wait_for(lambda before=before: sum(world.hub.status().tasks.values()) == before + QUEUED)
            figures["queue accepted s"].append(round(time.perf_counter() - began, 2))
            wait_for(lambda: not world.edge.peers()[0].outbox)
        return figures


if __name__ == "__main__":
    for measure in (across_namespaces, over_jetstream):
        with tempfile.TemporaryDirectory() as folder, model_server() as url:
            print(json.dumps({measure.__name__: measure(folder, url)}), flush=True)
