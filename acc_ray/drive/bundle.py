"""A set of files, as a folder or as an archive. An archive is only ever unpacked into memory."""

import gzip
import io
import json
import tarfile
import zlib
from collections.abc import Collection
from hashlib import sha256
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from acc_ray.config.files import MAX_BYTES, check_size
from acc_ray.core.errors import BadInput

Files = dict[str, bytes]
MAX_FILES, BYTES_PER_ENTRY = 2000, 2048
_LITTER = ("__pycache__", ".git", ".DS_Store", "Thumbs.db")


def tree_hash(files: Files, but_for: Collection[str] = (), by_line: bool = False) -> str:
    lines = (f"{path}:{sha256(files[path]).hexdigest()}\n" for path in sorted(files) if path not in but_for)
    return sha256("".join(sorted(lines) if by_line else lines).encode()).hexdigest()


def read_folder(folder: Path, most: int, but_for: Collection[str] = ()) -> Files:
    """Without files of those endings."""
    files, room, waiting = Files(), most, [folder]
    try:
        while waiting:
            for path in waiting.pop().iterdir():
                name = path.relative_to(folder).as_posix()
                if path.name in _LITTER or name.endswith((*but_for,)):
                    continue
                if path.is_symlink() or not (path.is_dir() or path.is_file()):
                    raise BadInput(f"{path} is a link or a special file. Put a plain file in its place.")
                if path.is_dir():
                    waiting.append(path)
                    continue
                if (room := room - path.stat().st_size) < 0 or len(files) >= MAX_FILES:
                    raise BadInput(f"{folder} is over the limit of {most:,} bytes or {MAX_FILES:,} files.")
                files[_checked(name)] = path.read_bytes()
    except OSError as error:
        raise BadInput(f"{error.filename} cannot be read: {error.strerror}.") from None
    return files


def write_folder(folder: Path, files: Files) -> None:
    try:
        for name, content in files.items():
            (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    except OSError as error:
        raise BadInput(f"{error.filename} cannot be written: {error.strerror}.") from None


def pack(files: Files, first: str = "") -> bytes:
    """The same files always give the same bytes."""
    packed = io.BytesIO()
    with (
        gzip.GzipFile("", "wb", 9, packed, mtime=0) as zipped,
        tarfile.open(None, "w|", zipped, format=tarfile.USTAR_FORMAT) as tar,
    ):
        for name in sorted(files, key=lambda name: (name != first, name)):
            (entry := tarfile.TarInfo(name)).size = len(files[name])
            try:
                tar.addfile(entry, io.BytesIO(files[name]))
            except ValueError:
                raise BadInput(f"The path {name} is too long for an archive. Shorten it.") from None
    return packed.getvalue()


def unpack(archive: bytes, most: int) -> Files:
    files, room, raw_room = Files(), most, most + MAX_FILES * BYTES_PER_ENTRY
    too_large = BadInput(f"It unpacks to more than the limit of {most:,} bytes or {MAX_FILES:,} files.")
    try:
        if len(raw := gzip.GzipFile(fileobj=io.BytesIO(archive)).read(raw_room + 1)) > raw_room:
            raise too_large
        with tarfile.open(None, "r:", io.BytesIO(raw)) as tar:
            for number, entry in enumerate(tar):
                if number >= MAX_FILES or (room := room - entry.size) < 0:
                    raise too_large
                if entry.isdir() and (entry.name == "." or _checked(entry.name)):
                    continue
                if entry.type not in (tarfile.REGTYPE, tarfile.AREGTYPE) or entry.sparse or entry.size < 0:
                    raise BadInput(f"Its {entry.name!r:.100} is a link or a special file.")
                if (name := _checked(entry.name)) in files:
                    raise BadInput(f"It holds {name!r:.100} twice.")
                files[name] = raw[entry.offset_data : entry.offset_data + entry.size]
    except BadInput:
        raise
    except (OSError, EOFError, ValueError, RecursionError, zlib.error, tarfile.TarError) as error:
        raise BadInput(f"It is no whole gzip archive ({error!s:.100}). Get it again.") from None
    return files


class _Loader(yaml.SafeLoader):
    """YAML 1.1 as its makers read it, since hashes follow from the values."""

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        if any(key.tag.endswith(":merge") for key, _ in node.value):  # they can double a file's size at each step
            raise ValueError("merge keys (<<) are not taken")


def mapping_in(files: Files, name: str) -> dict[Any, Any]:
    """Of a YAML or a JSON file."""
    try:
        text = files[name].decode("utf-8-sig")
        if not name.endswith(".json") and len(text) > MAX_BYTES:
            raise ValueError(f"it is over the limit of {MAX_BYTES:,} bytes")
        found = json.loads(text) if name.endswith(".json") else yaml.load(text, _Loader)
    except Exception as error:  # noqa: BLE001 - odd tags and keys raise errors of any kind
        raise BadInput(f"{name} cannot be read: {' '.join(str(error).split()):.300}") from None
    if not isinstance(found, dict | None):
        raise BadInput(f"{name} must hold keys and values, not a {type(found).__name__}.")
    check_size(name, found)
    return found or {}


def _checked(name: str) -> str:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not path.parts or "\\" in name or not name.isprintable():
        raise BadInput(f"The path {name!r:.100} leads out of its folder, or has characters that no path may.")
    return str(path)
