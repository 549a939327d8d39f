"""What the benchmarks share."""

import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from acc_ray.runtime.holder import listens


@contextmanager
def model_server(latency_ms=0):
    """The scripted model on a free loopback port. Yields its base URL."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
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
