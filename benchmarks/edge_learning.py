"""An edge with reflexes learns from a hub over JetStream, and then loses its link: `edge_learning.py TRAIN.CSV`.

The hub's model answers with the data set's label.
"""

import csv
import json
import os
import random
import sys
import tempfile
import threading
from collections import Counter
from http.server import ThreadingHTTPServer
from pathlib import Path

from learning import IN_FLIGHT, Oracle, figures
from rig import rig, wait_for

import acc_ray as acc

OFFLINE, STRETCH = 2000, 1000


def main(path):
    with Path(path).open(newline="") as file:
        rows = [(row["text"], row["category"]) for row in csv.DictReader(file)]
    random.Random(1).shuffle(rows)
    ThreadingHTTPServer.request_queue_size = 1024  # the whole outbox arrives at once
    server = ThreadingHTTPServer(("127.0.0.1", 0), Oracle)
    server.labels, (texts, labels) = dict(rows), zip(*rows, strict=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    output = {"output": {"type": "string", "enum": sorted({*labels})}}
    learner = output | {"memory": True, "reflexes": True, "escalate_to": "hub/expert", "escalate": "always"}
    with (
        tempfile.TemporaryDirectory() as folder,
        rig(folder, f"http://127.0.0.1:{server.server_port}/v1", output, learner) as world,
        acc.connect(home=world.edge.home, config=os.devnull) as edge,
    ):
        online = edge.map("clerk", texts[:-OFFLINE], concurrency=IN_FLIGHT)
        stretches = (online[start : start + STRETCH] for start in range(0, len(online) - STRETCH + 1, STRETCH))
        report = {
            "sent to the hub, of each 1000": [sum(each.source == "delegated" for each in some) for some in stretches]
        }
        world.cable.cut()
        world.wait_until("down")
        offline = edge.map("clerk", texts[-OFFLINE:], concurrency=IN_FLIGHT)
        report["offline"] = figures(offline, labels[-OFFLINE:]) | {"outbox": edge.peers()[0].outbox}
        report["offline"] |= Counter(result.state for result in offline)
        world.cable.is_cut = False
        wait_for(lambda: edge.status().tasks.keys() == {"completed"})
        report["once the link is back"] = edge.batch(offline.name).summary()
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main(sys.argv[1])
