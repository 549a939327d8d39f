"""A quiet, private Ray node, as a process of its own: `python -m acc_ray.runtime.head [--standing]`.

It prints its address, and runs until it is terminated or, unless standing, until its standard input closes.
"""

import fcntl
import os
import select
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

QUIET = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # every socket on 127.0.0.1, on Linux too
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}

# One node that runs a few long-lived actors has no use for most of Ray's periodic work.
_IDLE = {
    "enable_metrics_collection": False,
    "enable_timeline": False,
    "prestart_worker_first_driver": False,
    "task_events_report_interval_ms": 0,
    "event_stats": False,
}

# Of the raylet's, those for which Ray has no setting.
_FLAGS = {
    "--dashboard_agent_command": "sh -c cat",  # it insists on some process, and holds this one's input open
    "--num_prestart_python_workers": "2",  # for the arbiter and the observer, and not one for each core
}


def main() -> None:
    os.environ.update(QUIET)
    from ray._private import services, utils
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
    from ray._private.node import Node
    from ray._private.parameter import RayParams
    from ray._raylet import (  # type: ignore[attr-defined]
        DASHBOARD_AGENT_LISTEN_PORT_NAME,
        METRICS_AGENT_PORT_NAME,
        METRICS_EXPORT_PORT_NAME,
        persist_port,
    )

    class QuietNode(Node):  # type: ignore[misc]
        def start_api_server(self, **_: Any) -> None:
            """Left out: it probes cloud metadata addresses whatever the settings, and takes 200 MB."""

        def start_ray_processes(self) -> None:
            """Without the dashboard's agent, which serves only that server. Ray's own wait looks once a second."""
            for port in (METRICS_AGENT_PORT_NAME, METRICS_EXPORT_PORT_NAME, DASHBOARD_AGENT_LISTEN_PORT_NAME):
                persist_port(self.get_session_dir_path(), self.node_id, port, -1)  # which stands for none
            services.start_ray_process = partial(_with_our_flags, services.start_ray_process)
            utils.get_dashboard_dependency_error = ImportError  # or it imports all that the agent needs, as a check
            super().start_ray_processes()
            while not (self.get_gcs_client().get_all_node_info() or self.dead_processes()):
                time.sleep(0.02)

    assert hasattr(Node, "start_api_server"), "this release of Ray starts its API server in another way"
    ensure_token_if_auth_enabled(create_token_if_missing=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    folder, _held = _new_folder()
    try:
        parameters = RayParams(
            node_ip_address="127.0.0.1",
            temp_dir=folder,
            include_dashboard=False,
            include_log_monitor=False,
            no_monitor=True,
            num_gpus=0,
            resources={"TPU": 0},  # counting TPUs can ask a metadata address
            object_store_memory=256 * 2**20,
            _system_config=_IDLE | {"enable_worker_prestart": True},
        )
        node = QuietNode(parameters, head=True, shutdown_at_exit=False)
        print(node.gcs_address, flush=True)
        watched = [] if "--standing" in sys.argv else [sys.stdin]
        while not select.select(watched, [], [], 1)[0] and not node.dead_processes():
            pass
        node.kill_all_processes(check_alive=False, allow_graceful=False)
    except Exception:
        sys.excepthook(*sys.exc_info())
        raise
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        if os.getpgrp() == os.getpid():  # Ray's helpers would stay another minute
            os.killpg(0, signal.SIGKILL)


def _with_our_flags(start: Callable[..., Any], command: list[str], *others: Any, **options: Any) -> Any:
    flags = (word.partition("=") for word in command)
    return start([name + sign + _FLAGS.get(name, value) for name, sign, value in flags], *others, **options)


def _new_folder() -> tuple[str, int]:
    """A private folder, short enough for a socket's path. It is locked while in use, so a later start can tell
    which ones a killed node left behind."""
    for old in Path("/tmp").glob("acc-ray-????????"):
        with suppress(OSError), (old / "in-use").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(old)
    folder = tempfile.mkdtemp(prefix="acc-ray-", dir="/tmp")
    held, name = tempfile.mkstemp(dir=folder)
    fcntl.flock(held, fcntl.LOCK_EX)
    Path(name).rename(Path(folder, "in-use"))
    return folder, held


if __name__ == "__main__":
    main()
