"""Carrying a role's modules in the journal, for agents that cannot see the folder they came from."""

import ast
import io
import os
import pickletools
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from acc_ray.core.errors import BadInput
from acc_ray.core.roles import BUNDLE, PinnedRole
from acc_ray.governance import secrets
from acc_ray.journal.chain import artifact_digest

MAX_BYTES = 32 * 2**20


def pack(role: PinnedRole, artifacts: list[bytes], roots: Sequence[str], private: Collection[Path]) -> tuple[str, ...]:
    """Add the role's bundle to the artifacts, and return the import roots with it in the place of the user's own."""
    installed = [root for root in roots if not {"site-packages", "dist-packages"}.isdisjoint(Path(root).parts)]
    files = _gather(_named_by(role, artifacts), [Path(root) for root in roots if root not in installed], private)
    if (size := sum(path.stat().st_size for path in files.values())) > MAX_BYTES:
        largest = max(files.values(), key=lambda path: path.stat().st_size)
        raise BadInput(
            f"Role {role.name!r}: its modules and the files that they name take {size:,} bytes, and the limit is "
            f"{MAX_BYTES:,}. Install large ones, such as {largest}, on the nodes."
        )
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, path in sorted(files.items()):
            if label := secrets.found_in(content := path.read_bytes()):
                raise BadInput(f"{path} holds the value of {label}, which would be journaled. Read it with ctx.secret.")
            archive.writestr(zipfile.ZipInfo(name), content)  # with no time, so the same files give the same digest
    if not files:
        return tuple(installed)
    artifacts.append(buffer.getvalue())
    return (BUNDLE + artifact_digest(artifacts[-1]), *installed)


def unpack(read_artifact: Callable[[str], bytes], digest: str, cache: Path) -> Path:
    if not (folder := cache / f"code-{digest[:16]}").is_dir():
        partial = Path(tempfile.mkdtemp(dir=cache))
        zipfile.ZipFile(io.BytesIO(read_artifact(digest))).extractall(partial)
        os.sync()  # the rename must not outlast the files in a power cut
        with suppress(OSError):  # a sibling was quicker
            partial.rename(folder)
        shutil.rmtree(partial, ignore_errors=True)
    return folder


def _named_by(role: PinnedRole, artifacts: Sequence[bytes]) -> set[str]:
    pickles = {code.artifact for code in role.code}
    steps = (step for each in artifacts if artifact_digest(each) in pickles for step in pickletools.genops(each))
    names = {argument for _, argument, _ in steps if isinstance(argument, str)}
    names |= {code.path.partition(":")[0] for code in role.code if code.path}
    return names | {word for server in role.mcps if server.cwd == "." for word in server.command}


def _gather(names: set[str], roots: Sequence[Path], private: Collection[Path]) -> dict[str, Path]:
    """Whatever those names lead to, and whatever that names in turn. So a job's input files stay out."""
    files: dict[str, Path] = {}
    seen = set[str]()
    while names := {name for name in names - seen if len(name) < 200 and name.isprintable()}:
        seen |= names
        found = [(str(path.relative_to(root)), path) for root in roots for path in _meant(root, names, seen)]
        names = set()
        for name, path in found:
            is_hidden = any(part.startswith((".", "__pycache__")) for part in Path(name).parts)
            if name not in files and not is_hidden and not any(map(path.resolve().is_relative_to, private)):
                files[name] = path
                names.update(_mentions(path))
    return files


def _meant(root: Path, names: Iterable[str], folders: Iterable[str]) -> Iterator[Path]:
    """A module, a package with all that is in it, or a file, which may lie in a folder that is named apart."""
    places = [root, *(root / name for name in folders if name.isidentifier() and os.path.isdir(root / name))]  # noqa: PTH112
    for name in (name for name in names if not name.startswith("/")):
        candidates = [place / name for place in places]
        if (top := name.partition(".")[0]).isidentifier() and top != "acc_ray":
            candidates.append(root / f"{top}.py")
            candidates += (root / top).rglob("*" if os.path.isfile(root / top / "__init__.py") else "*.py")  # noqa: PTH113
        yield from filter(os.path.isfile, candidates)  # which, unlike Path's, takes any text


def _mentions(path: Path) -> Iterator[str]:
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(path.read_bytes())) if path.suffix == ".py" else ():
            match node:
                case ast.alias(name=name) | ast.ImportFrom(module=str(name)) | ast.Constant(value=str(name)):
                    yield name
