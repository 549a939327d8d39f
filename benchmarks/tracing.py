"""What traces and metrics cost: a batch with and without them, until the receiver has the last span."""

import argparse
import os
import statistics
import tempfile
import time

import psutil
from harness import model_server
from receiver import Receiver

import acc_ray as acc
from acc_ray.runtime.holder import free_port

TASKS = 10_000


@acc.tool(effect="read")
async def lookup(key: str) -> str:
    """Look up a key."""
    return f"value-of-{key}"


def measure(url, receiver, variables):
    """Tasks a second, and the observer's milliseconds of CPU for each."""
    os.environ.update(variables)
    role, model = acc.Role("bench", tools=[lookup], memory=False), acc.Model("openai_compat", model="m", base_url=url)
    with tempfile.TemporaryDirectory() as home, acc.start("bench", [role], model, home=home, config=os.devnull) as team:
        team.map("bench", ["Please look up k"] * 200, progress=False)
        time.sleep(2)
        receiver.requests.clear()
        observer = psutil.Process(team.status().services["observer"])
        began, cpu = time.perf_counter(), sum(observer.cpu_times()[:2])
        batch = team.map("bench", [f"Please look up k{number}" for number in range(TASKS)], progress=False)
        while variables and sum(len(r.resource_spans[0].scope_spans[0].spans) for r in receiver.requests) < 4 * TASKS:
            time.sleep(0.01)
        seconds, cpu = time.perf_counter() - began, sum(observer.cpu_times()[:2]) - cpu
        assert all(result.state == "completed" for result in batch)
    for name in variables:
        del os.environ[name]
    return TASKS / seconds, cpu / TASKS * 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    with model_server() as url, Receiver() as receiver:
        traces = {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url}
        ways = {"off": {}, "traces": traces, "traces and metrics": traces | {"ACC_METRICS_ADDRESS": str(free_port())}}
        runs = [{name: measure(url, receiver, variables) for name, variables in ways.items()} for _ in range(rounds)]
    for name in ways:
        rates, cpu = zip(*(run[name] for run in runs), strict=True)
        cost = 1 - statistics.median(rates) / statistics.median(run["off"][0] for run in runs)
        print(
            f"{name}: {statistics.median(rates):.0f} tasks/s ({min(rates):.0f} to {max(rates):.0f}), {cost:.1%} less;",
            end=" ",
        )
        print(f"observer {statistics.median(cpu):.3f} ms a task")


if __name__ == "__main__":
    main()
