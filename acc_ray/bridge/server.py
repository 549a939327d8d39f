"""A `nats-server` that lives and dies with the process that runs it."""

import asyncio
import ctypes
import logging
import os
import shutil
import signal
import subprocess
import time
from functools import partial
from pathlib import Path

from acc_ray.core.errors import BadInput
from acc_ray.core.peers import SERVER_FILE
from acc_ray.journal.home import open_private

_SET_PARENT_DEATH_SIGNAL = 1
SETTLED = 2.0
log = logging.getLogger(__name__)


def find_program() -> str:
    if found := shutil.which("nats-server") or shutil.which("nats-server", path="/usr/sbin:/usr/local/sbin"):
        return found
    raise BadInput(
        "run_server needs nats-server 2.9 or newer, which is not installed. Get it with `apt install nats-server`, "
        "or as one file from the releases of github.com/nats-io/nats-server, and put it on the PATH."
    )


class Server:
    def __init__(self, folder: str, log_file: Path) -> None:
        self._folder, self._log, self.problem = folder, log_file, ""

    async def keep_running(self) -> None:
        prctl, command = ctypes.CDLL(None).prctl, [find_program(), "--config", SERVER_FILE]
        while True:
            self._log.unlink(missing_ok=True)
            with os.fdopen(open_private(self._log)) as output:
                server = subprocess.Popen(
                    command,
                    cwd=self._folder,
                    stdout=output,
                    stderr=output,
                    preexec_fn=partial(prctl, _SET_PARENT_DEATH_SIGNAL, signal.SIGKILL),
                )
            try:
                began = time.monotonic()
                while server.poll() is None:
                    self.problem = "" if time.monotonic() - began > SETTLED else self.problem
                    await asyncio.sleep(0.25)
            finally:
                server.kill()
                server.wait()
            said = self._log.read_text(errors="replace").strip().rpartition("\n")[2].rpartition("] ")[2]
            self.problem = f"nats-server ended: {said[:300]}"
            log.warning("%s", self.problem)
            await asyncio.sleep(1)
