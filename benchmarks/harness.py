"""What the benchmarks share."""

import statistics
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from acc_ray.runtime.holder import free_port, listens


def timed(work, runs=5):
    """Milliseconds, as the median."""
    times = []
    for _ in range(runs):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return round(statistics.median(times) * 1000, 1)


@contextmanager
def model_server(latency_ms=0, port=None):
    """The scripted model on a loopback port. Yields its base URL."""
    port = port or free_port()
    script = Path(__file__).with_name("model_server.py")
    server = subprocess.Popen([sys.executable, script, "--port", str(port), "--latency-ms", str(latency_ms)])
    try:
        while not listens(f"127.0.0.1:{port}"):
            assert server.poll() is None, "the model server did not start"
            time.sleep(0.05)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        server.kill()
        server.wait()
