"""The memory of a whole edge box: three agents with memory, the embedded model, the bridge and its NATS leaf."""

import json
import tempfile
from concurrent.futures import ThreadPoolExecutor

from harness import model_server
from rig import rig

EDGE = {"replicas": 3, "memory": True, "model": {"backend": "embedded", "max_tokens": 40}}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, model_server() as url, rig(folder, url, edge=EDGE) as both:
        with ThreadPoolExecutor(6) as pool:
            questions = [f"In one word, what is {n} plus {n}?" for n in range(30)]
            results = [*pool.map(lambda text: both.edge.submit("clerk", text).result(300), questions)]
        both.edge.run("hub/expert", "hello")
        processes = [each for program in (both.clusters["edge"], both.brokers["edge"]) for each in program.family()]
        figures = {"recalled": sum(bool(each.recalled) for each in results), "processes": len(processes)}
        print(json.dumps(figures | {"pss_mb": round(sum(each.memory_full_info().pss for each in processes) / 1e6)}))
