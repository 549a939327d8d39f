"""An actor's output. Ray's logs of a detached actor reach no later driver, and go with the cluster."""

import io
import logging
import os
import sys

from acc_ray.governance.secrets import mask
from acc_ray.journal.home import Home, open_private

MAX_LOG_BYTES = 16 * 2**20


class _Masked(io.TextIOWrapper):
    def write(self, text: str) -> int:
        super().write(mask(text))
        return len(text)


def log_to_home(home: Home, name: str) -> None:
    path = home.log(name)
    if path.exists() and path.stat().st_size > MAX_LOG_BYTES:
        path.replace(path.with_suffix(".old"))
    file = open_private(path)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(file, stream.fileno())
    sys.stdout = sys.stderr = _Masked(os.fdopen(file, "ab"), errors="backslashreplace", line_buffering=True)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s", force=True)
    logging.getLogger("httpx2").setLevel(logging.WARNING)  # else a line for each request
