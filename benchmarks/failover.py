"""Kills the primary model server under load, starts it again, and counts what became of the tasks."""

import json
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import model_server

import acc_ray as acc
from acc_ray.runtime.holder import free_port

TASKS, IN_FLIGHT, LATENCY_MS, PHASE_SECONDS = 10_000, 64, 20, 3


@acc.tool(effect="read")
async def lookup(key: str) -> str:
    """Look up a key."""
    return f"value-of-{key}"


def main():
    port = free_port()
    with tempfile.TemporaryDirectory() as folder, model_server(LATENCY_MS) as spare, ThreadPoolExecutor(1) as thread:
        chain = [acc.Model("openai_compat", model="m", base_url=url) for url in (f"http://127.0.0.1:{port}/v1", spare)]
        roles = [acc.Role("clerk", tools=[lookup], replicas=2, memory=False)]
        with acc.start("failover", roles, chain, home=Path(folder, "home"), config=os.devnull) as team:
            with model_server(LATENCY_MS, port):
                prompts = [f"Please look up k{number}" for number in range(TASKS)]
                batch = thread.submit(team.map, "clerk", prompts, concurrency=IN_FLIGHT, progress=False)
                time.sleep(PHASE_SECONDS)
            killed = time.time()
            time.sleep(PHASE_SECONDS)
            with model_server(LATENCY_MS, port):
                back = time.time()
                results = batch.result()
            events = team.events()
            replies = [record for record in events if record.kind == "model.replied"]
            endings = [record.at for record in events if record.kind == "task.ended"]
            settled = [record for record in replies if record.at > back + 0.5]
            figures = {
                "tasks": TASKS,
                "right answers": sum(f"value-of-k{n}" in (result.output or "") for n, result in enumerate(results)),
                "hops": sum(record.kind == "model.failed_over" for record in events),
                "tasks/s before": round(sum(killed - 2 < at <= killed for at in endings) / 2),
                "tasks/s while it was down": round(sum(killed < at <= killed + 2 for at in endings) / 2),
                "replies from 0.5 s after its return": len(settled),
                "of those, from the spare": sum(bool(record.body.fallback) for record in settled),
                "journal verifies": team.verify().ok,
            }
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
