"""Plans on real Ray, and a fan-out beside LangGraph's `Send` with a SQLite checkpointer: `plans.py [PYTHON]`."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import model_server, timed

import acc_ray as acc

HERE = Path(__file__).parent
ACC = Path(sys.executable).with_name("acc")
WIDTH, ROUNDS, SIZES = 1000, 5, (100, 1000, 10_000)
FAN_OUT = {"steps": [{"step_id": "each", "role": "slow", "for_each": "input"}]}


def fan_out(team, width):
    items = [f"item {number}" for number in range(width)]
    began = time.perf_counter()
    output = team.run_plan(FAN_OUT, items).output
    seconds = time.perf_counter() - began
    assert output == [f"answer: {item}" for item in items]
    return round(seconds, 2)


def chain(length):
    steps = [{"step_id": f"s{n}", "role": "quick", "depends_on": [f"s{n - 1}"] * bool(n)} for n in range(length)]
    return {"steps": steps}


def main(peers_python=HERE.parent / ".peers/main/bin/python"):
    with tempfile.TemporaryDirectory() as folder, model_server(200) as slow, model_server() as quick:
        models = {
            name: acc.Model("openai_compat", model="m", base_url=url)
            for name, url in (("slow", slow), ("quick", quick))
        }
        roles, home = (
            [acc.Role(name, model=model, memory=False) for name, model in models.items()],
            Path(folder, "home"),
        )
        with acc.start("plans", roles, models["quick"], home=home, config=os.devnull) as team:
            fan_out(team, 64)
            ours, theirs = [], []
            for _ in range(ROUNDS):
                ours.append(fan_out(team, WIDTH))
                theirs.append(float(subprocess.check_output([peers_python, HERE / "send_peer.py", slow, str(WIDTH)])))
            ratio = round(statistics.median(theirs) / statistics.median(ours), 1)
            print(json.dumps({"fan-out s": ours, "LangGraph s": theirs, "times as fast": ratio}), flush=True)
            for size in SIZES:
                runs, plan = 3 if size < 10_000 else 1, chain(size)
                figures = {"steps": size, "fan-out s": fan_out(team, size)}
                figures["chain ms a step"] = round(timed(lambda plan=plan: team.run_plan(plan, "go"), runs) / size, 2)
                Path(folder, "plan.json").write_text(json.dumps(FAN_OUT))
                command = [ACC, "--home", home, "plan", "run", Path(folder, "plan.json"), "--input", "-"]
                given = json.dumps([f"item {number}" for number in range(size)]).encode()
                began = time.perf_counter()
                subprocess.run(command, input=given, check=True, capture_output=True)
                print(json.dumps(figures | {"fan-out by command s": round(time.perf_counter() - began, 2)}), flush=True)
            assert team.verify().ok


if __name__ == "__main__":
    main(*sys.argv[1:])
