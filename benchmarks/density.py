"""200 declared agents with default settings, memory included, of which 5 are busy; and how fast a sleeper answers."""

import json
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
from harness import model_server

import acc_ray as acc

DECLARED, BUSY, TASKS, WOKEN = 200, 5, 600, 7


def pss_mb(processes):
    return round(sum(process.memory_full_info().pss for process in processes) / 1e6)


def main():
    roles, figures = [acc.Role(f"role{number}", purpose="Help.") for number in range(DECLARED)], {}
    with tempfile.TemporaryDirectory() as home, model_server(200) as url:
        model, began = acc.Model("openai_compat", model="m", base_url=url), time.perf_counter()
        with acc.start("dense", roles, model, home=home, config=os.devnull) as team, ThreadPoolExecutor(BUSY) as pool:
            figures["start s"] = round(time.perf_counter() - began, 1)
            launcher = psutil.Process(team.status().services["arbiter"]).parent().parent()  # worker, raylet, launcher

            def family():
                return [psutil.Process(), launcher, *launcher.children(recursive=True)]

            figures["all asleep, PSS MB"] = pss_mb(family())
            inputs = [f"Question number {number}" for number in range(TASKS)]
            work = [pool.submit(team.map, role.name, inputs, concurrency=8) for role in roles[:BUSY]]
            samples = []
            while not all(each.done() for each in work):
                time.sleep(2)
                samples.append(pss_mb(family()))
            assert all(each.result().summary() == f"{TASKS} completed" for each in work)
            figures["5 busy, most PSS MB"] = max(samples)
            figures["awake"] = sum(agent.pid is not None for agent in team.agents())
            figures["a sleeper answers, s"] = []
            for role in roles[BUSY : BUSY + WOKEN]:
                began = time.perf_counter()
                team.run(role.name, "Are you there?")
                figures["a sleeper answers, s"].append(round(time.perf_counter() - began, 2))
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
