"""Reflexes on a stream of labelled text, on real Ray: `learning.py TRAIN.CSV [SEED]`, with columns text and category.

The model server answers with the data set's label. After the stream, ten classes trade labels, and the first 3,000
texts come again, reworded so that none is known by heart.
"""

import csv
import json
import os
import random
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import acc_ray as acc

LAST, CHANGED, IN_FLIGHT = 3000, 10, 16


class Oracle(BaseHTTPRequestHandler):
    protocol_version, wbufsize = "HTTP/1.1", -1

    def do_POST(self):
        text = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][-1]["content"]
        body = json.dumps({"choices": [{"message": {"content": json.dumps(self.server.labels[text])}}]}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def figures(results, labels):
    by_reflex = [
        result.output == label for result, label in zip(results, labels, strict=True) if result.source == "reflex"
    ]
    return {
        "no model call": round(len(by_reflex) / len(results), 3),
        "agreement of those": round(sum(by_reflex) / max(len(by_reflex), 1), 4),
        "wrong": by_reflex.count(False),
    }


def main(path, seed="0"):
    with Path(path).open(newline="") as file:
        rows = [(row["text"], row["category"]) for row in csv.DictReader(file)]
    shuffler = random.Random(int(seed))
    shuffler.shuffle(rows)
    server = ThreadingHTTPServer(("127.0.0.1", 0), Oracle)
    server.labels = dict(rows)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    classes = sorted({label for _, label in rows})
    role = acc.Role("sorter", output={"type": "string", "enum": classes}, reflexes=True)
    model = acc.Model("openai_compat", model="oracle", base_url=f"http://127.0.0.1:{server.server_port}/v1")
    with (
        tempfile.TemporaryDirectory() as folder,
        acc.start("learning", [role], model, home=Path(folder, "home"), config=os.devnull) as team,
    ):

        def stream(texts):
            return team.map("sorter", texts, concurrency=IN_FLIGHT, progress=False), [
                server.labels[text] for text in texts
            ]

        began = time.perf_counter()
        results, labels = stream([text for text, _ in rows])
        report = {
            "seconds": round(time.perf_counter() - began),
            f"last {LAST}": figures(results[-LAST:], labels[-LAST:]),
        }
        stats = team.memory("sorter").stats()
        report["saved"] = {"calls": stats.calls_saved, "tokens": stats.tokens_saved, "reflex": stats.reflex}

        changed = shuffler.sample(classes, CHANGED)
        new_label = dict(zip(changed, changed[1:] + changed[:1], strict=True))
        server.labels = {f"Hello. {text}": new_label.get(label, label) for text, label in rows[:LAST]}
        results, labels = stream([*server.labels])
        stale = [
            n
            for n, (result, label) in enumerate(zip(results, labels, strict=True))
            if label in changed and result.output != label
        ]
        report["after the change"] = {
            "tasks of the changed classes": sum(label in changed for label in labels),
            "answered wrongly": len(stale),
            "of those, in the last 1000 tasks": sum(position >= len(results) - 1000 for position in stale),
            "last 1000": figures(results[-1000:], labels[-1000:]),
            "withdrawals": sum(r.kind == "reflex.signed" and "withdrawn" in r.body.reason for r in team.events()),
        }
        assert team.verify().ok
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main(*sys.argv[1:])
