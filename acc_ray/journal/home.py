"""A collective's home: the private folder with its logs and caches and, unless a database has them, all the rest."""

import json
import os
import secrets
import stat
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import platformdirs

from acc_ray.core.errors import BadInput

WRAPPING_KEY = "ACC_JOURNAL_KEY"


@dataclass(frozen=True)
class Database:
    url: str = field(repr=False)
    collective: str
    key: str | None = field(default=None, repr=False)  # wraps the collective's keys. None: the home has it.


@dataclass(frozen=True)
class Home:
    path: Path
    database: Database | None = None

    @classmethod
    def at(cls, path: Path) -> "Home":
        """With the database that it was last used with, if any."""
        pointer = cls(path).pointer
        try:
            return cls(path, Database(**json.loads(pointer.read_bytes())) if pointer.exists() else None)
        except (OSError, ValueError, TypeError) as error:
            raise BadInput(f"{pointer} cannot be read ({error}). Remove it, and set journal.url.") from None

    @property
    def journal(self) -> Path:
        return self.path / "journal.db"

    @property
    def pointer(self) -> Path:
        return self.path / "database.json"

    @property
    def marker(self) -> Path:
        """Holds the collective's UUID, by which the node that has the home is found."""
        return self.path / "collective-id"

    def log(self, name: str) -> Path:
        return self.path / "logs" / f"{name}.log"

    def create(self) -> None:
        if self.path.resolve().is_relative_to(ray_folder()):
            raise BadInput(f"The home {self.path} is under {ray_folder()}, which Ray clears. Choose a lasting folder.")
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

    def wrapping_key(self, create: bool = False) -> str | None:
        if self.database and self.database.key:
            return self.database.key
        path = self.path / "journal-key"
        if create and not path.exists():
            write_private(path, secrets.token_hex(32).encode())
        return path.read_text().strip() if path.exists() else None

    def portable(self) -> "Home":
        """All that another node needs to open the journal."""
        return replace(self, database=replace(self.database, key=self.wrapping_key())) if self.database else self

    def here(self) -> "Home":
        """On a node that lacks the folder, a collective with a database gets another for its logs and caches."""
        if self.database is None:
            return self
        with suppress(BadInput, OSError):
            if self.path.is_dir():
                self.create()
                return self
        (home := replace(self, path=default_folder(self.database.collective))).create()
        return home


def default_folder(collective: str) -> Path:
    return platformdirs.user_data_path("acc-ray") / collective


def ray_folder() -> Path:
    return Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir(), "ray").resolve()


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


def write_named(path: Path, content: bytes) -> None:
    """A file that a user asked for."""
    try:
        if path.exists() and not path.is_file():  # a pipe or a device, which must stay one
            path.write_bytes(content)
        else:
            write_private(path.resolve(), content)
    except OSError as error:
        raise BadInput(f"{path} cannot be written: {error.strerror}.") from None
