"""A throwaway PostgreSQL server, on loopback and on a socket that other network namespaces can reach."""

import itertools
import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg
from rig import wait_for

from acc_ray.runtime.holder import free_port


def find_programs():
    """Debian keeps them off the PATH."""
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    return found and Path(found).resolve().parent


class Postgres:
    def __init__(self, folder, durable):
        self.folder, self.port, self._numbers = folder, free_port(), itertools.count()
        self._user = {"user": "nobody", "cwd": folder} if os.geteuid() == 0 else {}  # it refuses root
        if self._user:
            shutil.chown(folder, "nobody")
            folder.chmod(0o711)  # root in a user namespace is as anybody
        create = [find_programs() / "initdb", "--no-sync", "--auth=trust", "-U", "acc", "-E", "UTF8", folder / "data"]
        subprocess.run(create, check=True, stdout=subprocess.DEVNULL, **self._user)
        settings = [f"port={self.port}", "listen_addresses=127.0.0.1", f"unix_socket_directories={folder}"]
        settings += ["max_connections=400", f"fsync={durable}"]
        self._command = [find_programs() / "postgres", "-D", folder / "data", *(f"-c{each}" for each in settings)]
        self.start()

    def start(self):
        self._process = subprocess.Popen(self._command, stderr=subprocess.DEVNULL, **self._user)
        wait_for(self._answers)

    def crash(self):
        self._process.send_signal(signal.SIGQUIT)  # every backend ends at once, with no checkpoint
        self._process.wait()

    def url(self, database="postgres", port=None):
        return f"postgresql://acc@127.0.0.1:{port or self.port}/{database}"

    def new_database(self, by_socket=False):
        self.sql(f"CREATE DATABASE {(name := f'db{next(self._numbers)}')}")
        return f"postgresql://acc@/{name}?host={self.folder}&port={self.port}" if by_socket else self.url(name)

    def sql(self, statement):
        with psycopg.connect(self.url(), autocommit=True) as db:
            db.execute(statement)

    def _answers(self):
        assert self._process.poll() is None, "PostgreSQL did not start"
        with suppress(psycopg.OperationalError):
            self.sql("SELECT 1")
            return True


@contextmanager
def postgres(durable=True):
    with tempfile.TemporaryDirectory(prefix="acc-pg-", dir="/tmp") as folder:
        server = Postgres(Path(folder), durable)
        try:
            yield server
        finally:
            server.crash()
