"""A role's folder. Every path is walked from its root by descriptor, so no link and no race leads out of it."""

import asyncio
import fcntl
import os
import re
import secrets
import stat
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from acc_ray.core.errors import ToolError

MAX_FILE_BYTES = 16 * 2**20
MAX_DEPTH = 64
_DRAFT = re.compile(r"\.acc-[0-9a-f]{12}")
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def normal(path: str) -> str:
    """The one spelling of a path, which is what rules and reviewers see. Raises ValueError."""
    pure = PurePosixPath(path)
    if pure.is_absolute() or ".." in pure.parts or "\0" in path or len(pure.parts) > MAX_DEPTH:
        example = f", such as {pure.name!r:.80}" if pure.name.strip(".") else ""
        raise ValueError(f"give a relative path inside the workspace{example}")
    return str(pure)


class Workspace:
    """Its methods raise ToolError, in words for the model."""

    def __init__(self, root: str | Path) -> None:
        self.root = Path(root)
        self._editing = asyncio.Lock()

    @contextmanager
    def reading(self, path: str) -> Iterator[BinaryIO]:
        with _explained(path), self._parent(path) as (folder, name), _open_file(folder, name) as file:
            yield file

    def status(self, path: str) -> os.stat_result:
        with _explained(path), self._parent(path) as (folder, name):
            return os.lstat(name, dir_fd=folder)

    def entries(self, path: str) -> list[tuple[str, os.stat_result]]:
        with _explained(path), self._parent(f"{path}/-") as (folder, _), os.scandir(folder) as found:
            entries = []
            for entry in found:
                with suppress(FileNotFoundError):  # another task has just removed it
                    entries += [] if _DRAFT.fullmatch(entry.name) else [(entry.name, entry.stat(follow_symlinks=False))]
            return sorted(entries)

    def files(self, path: str) -> Iterator[str]:
        """The plain files at or under a path, Git's own aside."""
        if stat.S_ISREG(self.status(path).st_mode):
            yield path
            return
        for name, status in self.entries(path):
            inner = str(PurePosixPath(path, name))
            if stat.S_ISREG(status.st_mode):
                yield inner
            elif stat.S_ISDIR(status.st_mode) and name != ".git":
                with suppress(ToolError):
                    yield from self.files(inner)

    def load(self, path: str) -> tuple[bytes | None, int]:
        """A file's content and mode, or None if there is no such file."""
        with _explained(path), suppress(FileNotFoundError), self._parent(path) as at, _open_file(*at) as file:
            if len(content := file.read(MAX_FILE_BYTES + 1)) > MAX_FILE_BYTES:
                raise ValueError(f"it is over the limit of {MAX_FILE_BYTES:,} bytes for a file that is edited")
            return content, stat.S_IMODE(os.fstat(file.fileno()).st_mode)
        return None, 0

    def store(self, path: str, content: bytes | None, mode: int | None = None) -> None:
        """Replace a file whole or not at all, or with None remove it. By default it keeps its mode and owner."""
        with _explained(path), self._parent(path, create=True) as (folder, name):
            if content is None:
                with suppress(FileNotFoundError):
                    os.unlink(name, dir_fd=folder)
                return
            owner = (-1, -1)
            with suppress(FileNotFoundError):
                old = os.lstat(name, dir_fd=folder)
                if mode is None and not old.st_mode & 0o222:
                    raise ValueError("it is read-only")
                mode, owner = old.st_mode if mode is None else mode, (old.st_uid, old.st_gid)
            draft = f".acc-{secrets.token_hex(6)}"
            try:
                with os.fdopen(
                    os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=folder), "wb"
                ) as file:
                    with suppress(OSError):  # only root may give a file away
                        os.fchown(file.fileno(), *owner)
                    if mode is not None:
                        os.fchmod(file.fileno(), mode & 0o777)
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
                os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
                os.fsync(folder)
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(draft, dir_fd=folder)

    @asynccontextmanager
    async def editing(self) -> AsyncIterator[None]:
        """One edit at a time among all processes, so that each checkpoint holds just what its edit replaces."""
        async with self._editing:
            with _explained("the workspace"):
                root = os.open(self.root, _FOLDER)
            try:
                while not _locked(root):
                    await asyncio.sleep(0.005)
                yield
            finally:
                os.close(root)

    @contextmanager
    def _parent(self, path: str, create: bool = False) -> Iterator[tuple[int, str]]:
        *folders, name = normal(path).split("/")
        folder = os.open(self.root, _FOLDER)
        try:
            if Path(f"/proc/self/fd/{folder}").readlink() != self.root:
                raise ValueError("the workspace has become a link to another place")
            for step in folders:
                if create:
                    with suppress(FileExistsError):
                        os.mkdir(step, dir_fd=folder)
                _refuse_link(folder, step)
                folder, outer = os.open(step, _FOLDER, dir_fd=folder), folder
                os.close(outer)
            yield folder, name
        finally:
            os.close(folder)


def _locked(folder: int) -> bool:
    try:
        fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _refuse_link(folder: int, name: str) -> None:
    """For a plain message. O_NOFOLLOW is the guard."""
    if stat.S_ISLNK(os.lstat(name, dir_fd=folder).st_mode):
        raise ValueError("file tools follow no symbolic link")


def _open_file(folder: int, name: str) -> BinaryIO:
    _refuse_link(folder, name)
    descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise ValueError("it is not a plain file")
    return os.fdopen(descriptor, "rb")


@contextmanager
def _explained(path: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise ToolError(f"{path}: {getattr(error, 'strerror', None) or error}.") from None
