"""Delegations under link cuts, kills of brokers and clusters, and a wiped store: `partition.py [TASKS] [ROUNDS]`."""

import json
import random
import sys
import tempfile
import time
from collections import Counter

from harness import model_server
from rig import rig, wait_for


def faults_of(world, chance):
    def cut():
        world.cable.cut()
        time.sleep(chance.uniform(0.5, 7))
        world.cable.is_cut = False

    def restart(program):
        program.kill()
        time.sleep(chance.uniform(0, 2))
        program.start()

    faults = {"link cut": cut, "store wiped": world.wipe_store}
    for kind, programs in (("broker", world.brokers), ("cluster", world.clusters)):
        faults |= {f"{name}'s {kind} killed": lambda each=each: restart(each) for name, each in programs.items()}
    return faults


def main(count=10_000, rounds=4, only=None):
    """Each fault strikes while its part of the tasks is being answered."""
    chance, began = random.Random(0), time.monotonic()
    with (
        tempfile.TemporaryDirectory() as folder,
        model_server(400) as url,
        rig(folder, url, {"max_parallel_tasks": 64}) as world,
    ):
        hub, edge, faults = world.hub, world.edge, faults_of(world, chance)
        order = [name for _ in range(int(rounds)) for name in chance.sample(only or [*faults], len(only or faults))]
        tasks, in_flight = [], []
        for number, name in enumerate(order, 1):
            done = len(tasks)
            tasks += [
                edge.submit("hub/expert", f"question {n}") for n in range(done, int(count) * number // len(order))
            ]
            wait_for(lambda done=done: edge.status().tasks.get("completed", 0) > done)
            in_flight.append(edge.peers()[0].outbox)
            faults[name]()
        wait_for(lambda: not edge.peers()[0].outbox, 300)
        asked = Counter(record.body.request.input for record in hub.events() if record.kind == "task.accepted")
        ended = Counter(record.task_id for record in edge.events() if record.kind == "task.ended")
        return {
            "faults": Counter(order),
            "open at a fault, least and most": [min(in_flight), max(in_flight)],
            "right answers": sum(task.peek().output == f"answer: question {n}" for n, task in enumerate(tasks)),
            "accepted once": sum(times == 1 for times in asked.values()),
            "answered once": sum(times == 1 for times in ended.values()),
            "both journals verify": hub.verify().ok and edge.verify().ok,
            "seconds": round(time.monotonic() - began),
        }


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:]), indent=2))
