"""A collective's home: the private folder that holds its journal, keys, seal and logs."""

import fcntl
import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from acc_ray.core.errors import AccError, BadInput
from acc_ray.core.keys import Key

KEY_BYTES = 32
CHECKPOINTS = "checkpoints"  # the key under which saved files are encrypted


@dataclass(frozen=True)
class Home:
    path: Path

    @property
    def journal(self) -> Path:
        return self.path / "journal.db"

    @property
    def seal(self) -> Path:
        return self.path / "seal.json"

    @property
    def marker(self) -> Path:
        """Holds the collective's UUID, by which the node that has the home is found."""
        return self.path / "collective-id"

    def log(self, name: str) -> Path:
        return self.path / "logs" / f"{name}.log"

    def create(self) -> None:
        ray_temp = Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir(), "ray").resolve()
        if self.path.resolve().is_relative_to(ray_temp):
            raise BadInput(f"The home {self.path} is under {ray_temp}, which Ray clears. Choose a lasting folder.")
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            if self.path.stat().st_mode & stat.S_ISVTX:
                raise PermissionError(0, "it is shared by all users")
            self.path.chmod(0o700)
            for folder in ("keys", "logs", "cache"):
                (self.path / folder).mkdir(0o700, exist_ok=True)
        except OSError as error:
            raise BadInput(
                f"{self.path} cannot be a private home: {error.strerror}. Choose a folder of your own with --home."
            ) from None

    def key(self, name: str, create: bool = False) -> Key:
        return Key(name, Ed25519PrivateKey.from_private_bytes(self.secret(name, create)))

    def secret(self, name: str, create: bool = False) -> bytes:
        path = self.path / "keys" / f"{name}.key"
        if create and not path.exists():
            write_private(path, os.urandom(KEY_BYTES))
        try:
            if len(secret := path.read_bytes()) != KEY_BYTES:
                raise ValueError(f"it is not {KEY_BYTES} bytes long")
            return secret
        except (OSError, ValueError) as error:
            raise AccError(f"The key {path} cannot be read ({error}). Restore it from a backup.") from None

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Keeps two starts of one collective apart."""
        with os.fdopen(open_private(self.path / "start.lock")) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def open_private(path: Path) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)


def write_private(path: Path, content: bytes) -> None:
    """Replace a file whole or not at all, and durably."""
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=f".{path.name}.", delete=False) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    Path(file.name).replace(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
