"""A `nats-server` that lives and dies with the process that runs it."""

import asyncio
import ctypes
import logging
import shutil
import signal
import subprocess

from acc_ray.core.errors import BadInput
from acc_ray.core.peers import SERVER_FILE

_SET_PARENT_DEATH_SIGNAL = 1
log = logging.getLogger(__name__)


def find_program() -> str:
    if found := shutil.which("nats-server") or shutil.which("nats-server", path="/usr/sbin:/usr/local/sbin"):
        return found
    raise BadInput(
        "run_server needs nats-server 2.9 or newer, which is not installed. Get it with `apt install nats-server`, "
        "or as one file from the releases of github.com/nats-io/nats-server, and put it on the PATH."
    )


async def keep_running(folder: str) -> None:
    prctl = ctypes.CDLL(None).prctl
    while True:
        command = [find_program(), "--config", SERVER_FILE]
        with subprocess.Popen(
            command, cwd=folder, preexec_fn=lambda: prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        ) as server:
            try:
                while server.poll() is None:
                    await asyncio.sleep(0.25)
            finally:
                server.kill()
        log.warning("nats-server ended with code %s, and is started again.", server.returncode)
        await asyncio.sleep(1)
