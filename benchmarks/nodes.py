"""A Ray cluster of several nodes on this machine, with its job server, as `acc node` starts it.

Ray binds several nodes to every interface, so run this in a network namespace that has only loopback.
"""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
from rig import ACC, wait_for

from acc_ray.runtime.holder import free_port, listens

RAY = Path(sys.executable).with_name("ray")
_PORTS = ("dashboard-agent-listen", "dashboard-agent-grpc", "metrics-export", "runtime-env-agent")


class Node:
    def __init__(self, words, environment, log):
        ports = [word for name in _PORTS for word in (f"--{name}-port", free_port())]
        words = [ACC, "node", "--block", "--num-cpus", 1, *ports, *words]
        words += ["--object-store-memory", 2**27, "--min-worker-port", 0, "--max-worker-port", 0]
        with log.open("a") as file:
            self.process = subprocess.Popen([*map(str, words)], env=environment, stdout=file, stderr=file, cwd="/")

    def runs(self, pid):
        return self.process.pid in [parent.pid for parent in psutil.Process(pid).parents()]

    def kill(self):
        with suppress(psutil.NoSuchProcess):
            family = [first := psutil.Process(self.process.pid), *first.children(recursive=True)]
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self.process.wait()


class Nodes:
    def __init__(self, folder, stack):
        self.folder, self._stack = folder, stack
        self.address, self.client, self.dashboard = (f"127.0.0.{host}:{free_port()}" for host in (2, 2, 1))
        self.nodes = []

    def start(self, workers, token=True, **variables):
        """Each node has a disk of its own, and a new head knows nothing of the last."""
        base = {name: value for name, value in os.environ.items() if not name.startswith(("ACC_", "RAY_ADDRESS"))}
        base |= {"PATH": f"{ACC.parent}:{base['PATH']}", "RAY_AUTH_MODE": "token" if token else "disabled"}
        base |= {"RAY_AUTH_TOKEN": secrets.token_hex(32)} if token else {}
        base |= {
            "RAY_TMPDIR": tempfile.mkdtemp(dir=self.folder),
            "RAY_enable_worker_prestart": "0",
            "PYTHONUNBUFFERED": "1",
        }
        self.environment = base | variables
        port, client, dashboard = (each.rpartition(":")[2] for each in (self.address, self.client, self.dashboard))
        self.nodes = [
            self._node(2, "--head", "--port", port, "--dashboard-port", dashboard, "--ray-client-server-port", client)
        ]
        wait_for(lambda: self._started() == 1 and listens(self.dashboard))
        for number in range(workers):  # one by one, or they pick the same socket
            self.nodes.append(self._node(3 + number, "--address", self.address))
            wait_for(lambda: self._started() == len(self.nodes))

    def elsewhere(self, **variables):
        """The variables of a process that shares no folder with any node."""
        return self.environment | {"XDG_DATA_HOME": tempfile.mkdtemp(dir=self.folder)} | variables

    def submit(self, project, *command, options=()):
        words = [RAY, "job", "submit", "--address", f"http://{self.dashboard}", "--working-dir", ".", *options]
        words = [*map(str, [*words, "--", *command])]
        return subprocess.run(words, cwd=project, env=self.environment, text=True, capture_output=True, timeout=200)

    def drop_uploads(self):
        for upload in Path(self.environment["RAY_TMPDIR"]).glob("ray/session_2*/runtime_resources/working_dir_files/*"):
            shutil.rmtree(upload, ignore_errors=True)

    def kill(self):
        for node in self.nodes:
            node.kill()

    def _node(self, host, *words):
        words = ["--node-ip-address", f"127.0.0.{host}", *words]
        node = Node(words, self.elsewhere(), Path(self.environment["RAY_TMPDIR"], "nodes.log"))
        self._stack.callback(node.kill)
        return node

    def _started(self):
        log = Path(self.environment["RAY_TMPDIR"], "nodes.log").read_text()
        assert all(node.process.poll() is None for node in self.nodes), log
        return log.count("Ray runtime started")


@contextmanager
def nodes():
    """In a folder short enough for a socket's path."""
    with (
        tempfile.TemporaryDirectory(prefix="n", dir="/tmp", ignore_cleanup_errors=True) as folder,
        ExitStack() as stack,
    ):
        yield Nodes(Path(folder), stack)
