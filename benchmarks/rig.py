"""A hub and an edge as users set them up: each its own Ray cluster and NATS server, with a link that can be cut."""

import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

import acc_ray as acc
from acc_ray.bridge.server import find_program
from acc_ray.runtime.holder import free_port

ACC = Path(sys.executable).with_name("acc")


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.02)


class Cable:
    """A TCP relay. While it is cut, it drops its connections and takes none."""

    def __init__(self, to_port):
        self._listener, self._to, self._ends, self.is_cut = socket.create_server(("127.0.0.1", 0)), to_port, [], False
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self.is_cut, ends, self._ends = True, self._ends, []
        for end in ends:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.cut()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while near := self._listener.accept()[0]:
                try:
                    far = socket.create_connection(("127.0.0.1", 9 if self.is_cut else self._to))
                except OSError:
                    near.close()
                    continue
                self._ends += [near, far]
                for pair in ((near, far), (far, near)):
                    pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._carry, args=pair, daemon=True).start()

    def _carry(self, source, sink):
        with suppress(OSError):
            while data := source.recv(2**16):
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
        source.close()


class Program:
    def __init__(self, command, folder, **environment):
        self._command, self._folder, self._environment = command, folder, os.environ | environment
        self.start()

    def start(self):
        with (self._folder / "output.log").open("a") as log:
            self._process = subprocess.Popen(
                self._command, cwd=self._folder, env=self._environment, stdout=log, stderr=log
            )

    def family(self):
        return [first := psutil.Process(self._process.pid), *first.children(recursive=True)]

    def kill(self):
        """With all its descendants, and no warning."""
        with suppress(psutil.NoSuchProcess):
            for process in self.family():
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self._process.wait()


def write_nats(folder, edges):
    """Returns the cable, through which every leaf then reaches the hub."""
    ports = {option: str(free_port()) for option in ("--port", "--leaf-port", "--edge-port")}
    words = [word for pair in (*ports.items(), *(("--edge", edge) for edge in edges)) for word in pair]
    command = [ACC, "--collective", "hub", "bridge", "init", "--host", "127.0.0.1", "--into", folder, *words]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    cable = Cable(int(ports["--leaf-port"]))
    server = json.loads((path := folder / "hub" / "nats.conf").read_text())
    server["leafnodes"]["advertise"] = f"127.0.0.1:{cable.port}"
    path.write_text(json.dumps(server))
    for edge in edges:
        port = str(free_port())  # on one machine, each leaf needs its own
        for path in (folder / edge / "nats.conf", folder / edge / "client.json"):
            text = path.read_text().replace(f":{ports['--leaf-port']}", f":{cable.port}")
            path.write_text(text.replace(f":{ports['--edge-port']}", f":{port}"))
    return cable


def broker(folder):
    return Program([find_program(), "--config", "nats.conf"], folder)


class Rig:
    def __init__(self, folder, url, roles, stack):
        self._folder, self.cable = folder, write_nats(folder / "nats", ["edge"])
        stack.callback(self.cable.close)
        self.brokers, self.clusters, self.teams = {}, {}, {}
        for name, (role, definition) in roles.items():
            config = {"agent": {"collective_id": name, "role": role}, "role_definition": definition}
            config |= {"llm": {"base_url": url, "model": "m"}, "signaling": {"folder": f"../nats/{name}"}}
            (project := folder / name).mkdir()
            (project / "acc-config.yaml").write_text(json.dumps(config))
            self.brokers[name] = broker(folder / "nats" / name)
            self.clusters[name] = Program(
                [ACC, "up", "--foreground"], project, ACC_HOME=str(project / "home"), RAY_ADDRESS="local"
            )
            stack.callback(self.brokers[name].kill)
            stack.callback(self.clusters[name].kill)
        for name in roles:
            wait_for(lambda name=name: "is up" in (folder / name / "output.log").read_text())
            self.teams[name] = acc.connect(home=folder / name / "home", attach=False, config=os.devnull)
        self.hub, self.edge = self.teams["hub"], self.teams["edge"]
        self.edge.join(self.hub.invite("edge", [roles["hub"][0]], rate_per_minute=10**6))
        self.wait_until("up")

    def wait_until(self, link):
        wait_for(lambda: self.edge.peers()[0].link == link)

    def wipe_store(self):
        self.brokers["hub"].kill()
        shutil.rmtree(self._folder / "nats" / "hub" / "store")
        self.brokers["hub"].start()


@contextmanager
def rig(folder, url, hub=(), edge=()):
    plain = {"purpose": "Help.", "memory": False}
    with ExitStack() as stack:
        yield Rig(
            Path(folder), url, {"hub": ("expert", plain | dict(hub)), "edge": ("clerk", plain | dict(edge))}, stack
        )
