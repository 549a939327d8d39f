"""Carrying a role's modules in the journal, for agents that cannot see the folder they came from."""

import ast
import fcntl
import io
import logging
import os
import pickletools
import re
import tempfile
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from acc_ray.core.errors import BadInput
from acc_ray.core.roles import BUNDLE, PinnedRole
from acc_ray.governance import secrets
from acc_ray.journal.chain import artifact_digest
from acc_ray.journal.home import open_private

MAX_BYTES = 32 * 2**20
_INSTALLED = ("site-packages", "dist-packages")
_NEVER = (*_INSTALLED, "__pycache__", "acc_ray")
_TAKE_PATHS = ("Path", "join", "joinpath", "with_name", "listdir", "scandir", "walk", "glob", "iglob", "rglob")
_PATTERN = "glob:"
log = logging.getLogger("acc_ray")
_PRIVATE_KEY = re.compile(rb"PRIVATE KEY-----(\s|\\n)+[\w+/]{20}")


def pack(role: PinnedRole, artifacts: list[bytes], roots: Sequence[str], private: Collection[Path]) -> tuple[str, ...]:
    """Add the role's bundle to the artifacts, and return the import roots with it in the place of the user's own."""
    installed = [root for root in roots if not {*_INSTALLED}.isdisjoint(Path(root).parts)]
    files = _gather(_named_by(role, artifacts), [Path(root) for root in roots if root not in installed], private)
    if (size := sum(path.stat().st_size for path in files.values())) > MAX_BYTES:
        largest = max(files.values(), key=lambda path: path.stat().st_size)
        raise BadInput(
            f"Role {role.name!r}: its modules and the files that they name take {size:,} bytes, and the limit is "
            f"{MAX_BYTES:,}. Install large ones, such as {largest}, on the nodes."
        )
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, path in sorted(files.items()):
            content = path.read_bytes()
            if label := secrets.found_in(content) or (_PRIVATE_KEY.search(content) and "a private key"):
                raise BadInput(f"{path} holds the value of {label}, which would be journaled. Read it with ctx.secret.")
            entry = zipfile.ZipInfo(name)  # with no time, so the same files give the same digest
            entry.external_attr = (0o500 if os.access(path, os.X_OK) else 0o400) << 16
            archive.writestr(entry, content)
    if data := sorted(name for name in files if not name.endswith(".py")):
        more = f" and {len(data) - 10} more" * (len(data) > 10)
        log.warning(
            "Role %r gets a read-only copy of %s%s, kept in the journal.", role.name, ", ".join(data[:10]), more
        )
    if not files:
        return tuple(installed)
    artifacts.append(buffer.getvalue())
    return (BUNDLE + artifact_digest(artifacts[-1]), *installed)


def unpack(read_artifact: Callable[[str], bytes], digest: str, cache: Path) -> Path:
    """Read-only, since whatever a tool wrote there would be lost with the next version."""
    with os.fdopen(open_private(cache / "code.lock")) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder := cache / f"code-{digest[:16]}").is_dir():
            partial, archive = Path(tempfile.mkdtemp(dir=cache)), zipfile.ZipFile(io.BytesIO(read_artifact(digest)))
            for entry in archive.infolist():
                Path(archive.extract(entry, partial)).chmod(entry.external_attr >> 16)
            os.sync()  # the rename must not outlast the files in a power cut
            partial.rename(folder)
            for each in filter(Path.is_dir, (folder, *folder.rglob("*"))):
                each.chmod(0o500)
    return folder


def _named_by(role: PinnedRole, artifacts: Sequence[bytes]) -> set[str]:
    pickles = {code.artifact for code in role.code}
    steps = (step for each in artifacts if artifact_digest(each) in pickles for step in pickletools.genops(each))
    names = {argument for _, argument, _ in steps if isinstance(argument, str)}
    names |= {code.path.partition(":")[0] for code in role.code if code.path}
    return names | {f"{s.cwd}/{word}" for s in role.mcps if s.cwd and not s.cwd.startswith("/") for word in s.command}


def _gather(names: set[str], roots: Sequence[Path], private: Collection[Path]) -> dict[str, Path]:
    """Whatever those names lead to, and whatever that names in turn. So a job's input files stay out."""
    files: dict[str, Path] = {}
    while True:
        names = {name for name in names if 0 < len(name) < 200 and name.isprintable() and name[0] != "/"}
        folders = {*names, *(str(Path(name).parent) for name in files if name.endswith(".py"))}
        found = {str(path.relative_to(root)): path for root in roots[::-1] for path in _meant(root, names, folders)}
        new = {name: path for name, path in found.items() if name not in files and _may_travel(name, path, private)}
        if not new:
            return files
        files |= new
        names.update(name for path in new.values() for name in _mentions(path))


def _may_travel(name: str, path: Path, private: Collection[Path]) -> bool:
    is_hidden = any(part.startswith(".") or part in _NEVER for part in Path(name).parts)
    return not is_hidden and not any(map(path.resolve().is_relative_to, private))


def _meant(root: Path, names: Iterable[str], folders: Iterable[str]) -> Iterator[Path]:
    """A file, a module, or a package with all that is in it. It may lie in a folder that is named apart."""
    inner = (root / name for folder in folders for name in (folder, folder.replace(".", "/").strip("/")))
    for place in {root, *(folder for folder in inner if ".." not in folder.parts and os.path.isdir(folder))}:  # noqa: PTH112
        for name in names:
            candidates = [place / name]
            with suppress(ValueError):
                candidates += place.glob(name.removeprefix(_PATTERN)) if name.startswith(_PATTERN) else ()
            if all(map(str.isidentifier, parts := name.split("."))) and parts[0] != "acc_ray":
                for module in (place.joinpath(*parts[:depth]) for depth in range(1, len(parts) + 1)):
                    candidates.append(module.with_suffix(".py"))
                    candidates += module.rglob("*") if os.path.isfile(module / "__init__.py") else ()  # noqa: PTH113
            yield from filter(os.path.isfile, candidates)  # which, unlike Path's, takes any text


def _mentions(path: Path) -> Iterator[str]:
    try:
        nodes = [*ast.walk(ast.parse(path.read_bytes()))] if path.suffix == ".py" else []
    except (SyntaxError, ValueError):
        return
    on_the_way = {node.left for node in nodes if isinstance(node, ast.BinOp) and isinstance(node.right, ast.Constant)}
    for node in nodes:
        listed = ""  # a folder or a pattern, of whose files any may be read
        match node:
            case ast.alias(name=name) | ast.ImportFrom(module=str(name)) | ast.Constant(value=str(name)):
                yield name
            case ast.BinOp(op=ast.Div(), right=ast.Constant(value=str(name))) if node not in on_the_way:
                listed = name
            case ast.Call(func=ast.Name(id=called) | ast.Attribute(attr=called), args=given) if called in _TAKE_PATHS:
                texts = [each.value for each in given if isinstance(each, ast.Constant) and isinstance(each.value, str)]
                listed = "" if node in on_the_way else "/".join(texts)
            case ast.JoinedStr(values=[ast.Constant(value=str(start)), *_]):
                listed = start.rpartition("/")[0]
        if listed.strip("./") and listed[0] != "/":
            yield from (_PATTERN + listed, f"{_PATTERN}{listed}/**/*")
