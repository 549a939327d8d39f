"""An evaluation for other programs: as JUnit's XML, and as runs in MLflow."""

import json
import os
import re
import time
from base64 import b64encode
from statistics import median
from urllib import error, request
from urllib.parse import quote
from xml.etree import ElementTree as xml

from acc_ray.client.evals import Evaluation
from acc_ray.core.display import inert
from acc_ray.core.errors import AccError, BadInput
from acc_ray.core.values import JsonObject
from acc_ray.governance import secrets

TIMEOUT, AT_ONCE = 30, 500


def junit(evaluation: Evaluation) -> bytes:
    def text(given: str) -> str:
        return re.sub("[\ufffe\uffff]", "", inert(given))  # XML has no way to write these

    suites = xml.Element("testsuites")
    for side, own in evaluation.sides.items():
        is_judged, missed = side == [*evaluation.sides][-1], str(sum(not each.passed for each in own))
        counts = {"tests": str(len(own)), "failures" if is_judged else "skipped": missed, "errors": "0"}
        suite = xml.SubElement(suites, "testsuite", counts, name=text(side))
        for each in own:
            case = xml.SubElement(
                suite, "testcase", classname=each.role, name=text(each.name), time=f"{each.millis / 1000}"
            )
            if not each.passed:
                kind = "failure" if is_judged else "skipped"
                xml.SubElement(case, kind, message=text(" ".join(each.misses))).text = text(each.output)
    return bytes(xml.tostring(suites, "utf-8", xml_declaration=True))


class Mlflow:
    """By its own variables. It gets names and figures, and no prompt or answer."""

    def __init__(self) -> None:
        self._url = os.environ.get("MLFLOW_TRACKING_URI") or os.environ.get("ACC_MLFLOW_TRACKING_URI") or ""
        if not self._url.startswith(("http://", "https://")):
            raise BadInput("Set MLFLOW_TRACKING_URI to a server, such as http://127.0.0.1:5000.")

    def log(self, evaluation: Evaluation, collective: str) -> None:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or f"acc-ray {collective}"
        known = self._call(f"experiments/get-by-name?experiment_name={quote(name)}")
        experiment = (known["experiment"] if known else self._call("experiments/create", {"name": name}))[
            "experiment_id"
        ]
        for side, own in evaluation.sides.items():
            began = {"experiment_id": experiment, "run_name": side, "start_time": round(evaluation.at * 1000)}
            run = self._call("runs/create", began | {"tags": [{"key": "evaluation", "value": evaluation.id}]})
            id, now = run["run"]["info"]["run_id"], round(time.time() * 1000)
            figures = {"pass_rate": sum(v.passed for v in own) / len(own), "tokens": sum(v.tokens for v in own)}
            figures["p50_ms"] = median(each.millis for each in own)
            figures |= {"passed/" + re.sub(r"[^\w-]", "_", each.name): int(each.passed) for each in own}
            metrics = [{"key": key, "value": value, "timestamp": now, "step": 0} for key, value in figures.items()]
            for at in range(0, len(metrics), AT_ONCE):
                self._call("runs/log-batch", {"run_id": id, "metrics": metrics[at : at + AT_ONCE]})
            self._call("runs/update", {"run_id": id, "status": "FINISHED", "end_time": now})

    def _call(self, path: str, body: JsonObject | None = None) -> JsonObject:
        url, data = f"{self._url.rstrip('/')}/api/2.0/mlflow/{path}", body and json.dumps(body).encode()
        asked = request.Request(url, data or None, {"Content-Type": "application/json"})
        if token := secrets.read("MLFLOW_TRACKING_TOKEN"):
            asked.add_unredirected_header("Authorization", f"Bearer {token}")
        elif user := os.environ.get("MLFLOW_TRACKING_USERNAME"):
            login = b64encode(f"{user}:{secrets.read('MLFLOW_TRACKING_PASSWORD') or ''}".encode()).decode()
            asked.add_unredirected_header("Authorization", f"Basic {login}")
        try:
            with request.urlopen(asked, timeout=TIMEOUT) as response:
                return dict(json.load(response))
        except (OSError, ValueError) as problem:
            if isinstance(problem, error.HTTPError) and problem.code == 404 and body is None:
                return {}
            raise AccError(f"MLflow did not take the evaluation: {problem}. It is in `acc eval history`.") from None
