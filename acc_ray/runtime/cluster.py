"""This process's one connection to Ray: to a cluster that runs already, or to a private one that it starts."""

import json
import logging
import os
import pkgutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import warnings
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar

from msgspec.structs import replace

from acc_ray.config.storage import job_folder
from acc_ray.core.errors import AccError
from acc_ray.core.values import JsonObject, digest_of
from acc_ray.journal.home import Home
from acc_ray.runtime.head import QUIET
from acc_ray.runtime.holder import Holder, Kind, listens

WATCH_EVERY, MISSES_ALLOWED = 5.0, 4
RUN_TIMEOUT = 300.0
CLIENT, JOB_CONFIG = "ray://", "RAY_JOB_CONFIG_JSON_ENV_VAR"


class Cluster:
    """Shared by the collectives of a process. The last one to leave disconnects, and ends a private cluster."""

    _current: ClassVar["Cluster | None"] = None
    _lock: ClassVar = threading.RLock()

    def __init__(self, address: str | None, ours: Holder | None, standing: bool) -> None:
        self._users = 0
        self._head: subprocess.Popen[str] | None = None
        self._connected_here = not _is_connected()
        kind: Kind = ours.kind if ours else "shared"
        if self._connected_here:
            if address is None:
                kind = "standing" if standing else "private"
                address = self._launch(standing)
            try:
                _connect(address, ours=kind != "shared")
            except BaseException:
                self.end()
                raise
        import ray
        from ray.util.client import ray as client

        self._is_client = client.is_connected()  # through ray://, from a machine that is no node
        session, gcs, node, host = self.run(f"{__name__}:_whereabouts") if self._is_client else _whereabouts()
        pid = self._head.pid if self._head else ours.pid if ours else 0
        self.holder = Holder(session, kind, gcs, node, host, pid)
        # Where this process reaches it.
        self.door = client.get_context().client_worker._conn_str if self._is_client else gcs
        self.environment = _digest_of_environment(dict(ray.get_runtime_context().runtime_env))
        self._left = threading.Event()
        if self._connected_here:
            threading.Thread(target=self._watch, name="acc-cluster", daemon=True).start()

    @classmethod
    def join(cls, address: str | None = None, holder: Holder | None = None, standing: bool = False) -> "Cluster":
        """In order: Ray as this process has it, the address, the collective's holder, a running cluster, a new one."""
        with cls._lock:
            if cls._current and not (_is_connected() and listens(cls._current.door)):
                cls._current._disconnect()
            if cls._current is None:
                ours = holder if holder and holder.ours and address in (None, "auto", holder.address) else None
                named = ours.address if ours else address or (holder.address if holder else running_address())
                cls._current = cls(named, ours, standing)
            elif address not in (None, "auto") and _port(address) not in map(
                _port, (cls._current.holder.address, cls._current.door)
            ):
                raise AccError(f"This process is connected to {cls._current.holder}, and Ray allows only one.")
            cls._current._users += 1
            return cls._current

    def leave(self, for_all: bool = False) -> None:
        """For all of this process's handles, before the cluster ends: Ray may exit a process that is still joined."""
        with self._lock:
            self._users -= 1
            if (for_all or self._users == 0) and self is Cluster._current:
                self._disconnect()

    @property
    def connected(self) -> bool:
        """Any call on a Ray that is not connected would start a cluster of its own, with Ray's defaults."""
        return not self._left.is_set() and _is_connected()

    def nodes(self) -> list[str]:
        import ray

        return [node["NodeID"] for node in ray.nodes() if node["Alive"]]

    def resources(self, node: str | None) -> list[dict[str, float]]:
        """Of that node, or of each."""
        import ray

        return [each["Resources"] for each in ray.nodes() if each["Alive"] and node in (None, each["NodeID"])]

    def has_cpus(self) -> bool:
        import ray

        return bool(ray.cluster_resources().get("CPU"))

    def run(self, function: str, *arguments: object) -> Any:
        """On the head, which may have packages that this process lacks."""
        import ray

        task = ray.remote(call_by_name).options(num_cpus=0, resources={"node:__internal_head__": 0.001})
        try:
            return ray.get(task.remote(function, *arguments), timeout=RUN_TIMEOUT)
        except ray.exceptions.RayError as error:
            if isinstance(cause := getattr(error, "cause", None), AccError):
                raise cause from None
            raise AccError(f"The Ray cluster's head failed: {str(error).strip().splitlines()[-1]}") from None

    def holding(self, home: Home, uuid: str) -> Holder:
        """This cluster, with the node that has the home. A node's id changes when it restarts; the marker does not."""
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        if home.database or (len(nodes := self.nodes()) == 1 and not self._is_client):
            return self.holder
        for node in sorted(nodes, key=lambda node: node != self.holder.node):
            probe = ray.remote(_read_marker).options(
                num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)
            )
            with suppress(ray.exceptions.RayError):
                if ray.get(probe.remote(home.marker), timeout=30) == uuid:
                    return replace(self.holder, node=node)
        raise AccError(f"No node of {self.holder} has the home {home.path}. Start there, or set journal.url.")

    def end(self) -> None:
        """End the cluster, if this process launched it."""
        if self._head:
            self._head.terminate()
            self._head.communicate()
            with suppress(ProcessLookupError):  # if the launcher itself was killed, its helpers are still there
                os.killpg(self._head.pid, signal.SIGKILL)
            self._head = None

    def _watch(self) -> None:
        """A minute after its cluster has gone, Ray ends the process that is still connected, even a notebook's."""
        misses = 0
        while not self._left.wait(WATCH_EVERY):
            misses = 0 if listens(self.door) else misses + 1
            with self._lock:
                if misses >= MISSES_ALLOWED and not self._left.is_set():
                    self._disconnect()

    def _disconnect(self) -> None:
        Cluster._current = None
        self._left.set()
        if self._connected_here:
            import ray

            ray.shutdown()
        if self.holder.kind == "private":
            self.end()

    def _launch(self, standing: bool) -> str:
        command = [sys.executable, "-P", "-m", "acc_ray.runtime.head", *(["--standing"] if standing else [])]
        environment = {"RAY_AUTH_MODE": "token"} | {
            name: os.environ[name] for name in os.environ.keys() - {"RAY_ADDRESS"}
        }
        with tempfile.TemporaryFile("w+") as errors:
            self._head = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=environment,
                text=True,
                start_new_session=True,  # so that Ctrl-C reaches the caller alone, which then drains
            )
            assert self._head.stdout
            try:
                _import_ray()  # while the node starts
                address = self._head.stdout.readline().strip()
            except BaseException:
                self.end()
                raise
            if not address:
                self.end()
                errors.seek(0)
                raise AccError(f"Ray did not start: {errors.read()[-1500:].strip()}")
        return address


def running_address() -> str | None:
    """The cluster that Ray itself would pick: RAY_ADDRESS, else the one from `ray start` if it still runs."""
    if address := os.environ.get("RAY_ADDRESS"):
        return None if address == "local" else address
    note = Path(os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp", "ray", "ray_current_cluster")
    with suppress(OSError):
        if listens(address := note.read_text().strip()):
            return address
    return None


def is_available(address: str | None) -> bool:
    """Whether there is a cluster to join without starting one."""
    return bool(address or _is_connected() or running_address())


def is_shared(address: str | None, holder: Holder | None) -> bool:
    """Whether a join would lead to a cluster that is not of our own starting."""
    current = Cluster._current.holder if Cluster._current else holder
    return not current.ours if current else is_available(address)


def _is_connected() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def _import_ray() -> None:
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", QUIET["RAY_ENABLE_UV_RUN_RUNTIME_ENV"])
    import_module("ray")


def _init(address: str, retries: int = 2) -> None:
    import ray

    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, RuntimeError) as error:
        if not (retries and "Starting Ray client server failed" in str(error)):  # as it may on a busy head
            raise
        ray.shutdown()
        _init(address, retries - 1)


def _connect(address: str, ours: bool) -> None:
    if "://" in address.removeprefix(CLIENT):
        raise AccError(
            f"{address} is a dashboard's address. Give the cluster's own: host:port, ray://host:port or auto."
        )
    if address != "auto" and not listens(address.removeprefix(CLIENT)):
        raise AccError(f"No Ray cluster listens at {address}. Check the address, or leave it out.")
    _import_ray()
    import ray
    from ray._private import ray_constants, worker
    from ray._raylet import Config  # type: ignore[attr-defined]

    # Ray reads these two settings at import, which the caller may have done long before.
    if ours or (address.startswith("127.") and not listens(f"127.0.0.254:{_port(address)}")):
        ray_constants.ENABLE_RAY_CLUSTER = False  # it is on loopback alone, and Ray would swap in the outer address
    if ours:
        os.environ.setdefault("RAY_AUTH_MODE", "token")
        Config.initialize("")
    worker._worker_logs_enabled = False  # Ray would print a page for each death of an actor, which loses nothing
    if sys.excepthook is worker.custom_excepthook:  # it reports to the cluster first, and hangs if that has gone
        sys.excepthook = worker.normal_excepthook
    handler = signal.getsignal(signal.SIGTERM)
    _let_go_of_working_dir()
    warnings.filterwarnings("ignore", "Tip: In future versions of Ray")
    try:
        _init(address)
    except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
        raise AccError(f"The Ray cluster at {address} cannot be joined: {error}") from None
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)  # Ray replaces the caller's


def _let_go_of_working_dir() -> None:
    """Actors outlast a job's upload, and get their code from the journal. Unless acc-ray itself came that way."""
    if JOB_CONFIG in os.environ and not job_folder(Path(__file__)):
        config = json.loads(os.environ[JOB_CONFIG])
        (config.get("runtime_env") or {}).pop("working_dir", None)
        os.environ[JOB_CONFIG] = json.dumps(config)


def _digest_of_environment(runtime_env: JsonObject) -> str:
    variables = {name: value for name, value in runtime_env.pop("env_vars", {}).items() if name != "TRACEPARENT"}
    asked = {key: value for key, value in runtime_env.items() if value and not key.startswith(("_", "config"))}
    return digest_of([variables, asked]) if variables or asked else ""


def _whereabouts() -> tuple[str, str, str, str]:
    import ray

    context = ray.get_runtime_context()
    return context.worker.node.session_name, context.gcs_address, context.get_node_id(), socket.gethostname()


def call_by_name(function: str, *arguments: object) -> Any:
    return pkgutil.resolve_name(function)(*arguments)


def _read_marker(path: Path) -> str | None:
    return path.read_text() if path.exists() else None


def _port(address: str | None) -> str:
    return (address or "").rpartition(":")[2]
