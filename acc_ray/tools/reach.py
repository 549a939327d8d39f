"""What file tools and the sandbox must never reach: the runtime's state, its settings and any code that it runs."""

import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import platformdirs

from acc_ray.core.errors import BadInput
from acc_ray.core.roles import PinnedRole
from acc_ray.governance import secrets
from acc_ray.journal.home import WRAPPING_KEY
from acc_ray.shipped import SHIPPED
from acc_ray.tools.builtin.catalog import is_command, runs_commands
from acc_ray.tools.sandbox.run import readable


def check_reach(roles: Sequence[PinnedRole], private: Sequence[Path]) -> None:
    """`private` is the home and the project's own files. The kernel grants whole folders, so none may overlap."""
    others = [platformdirs.user_data_path("acc-ray"), Path.home() / ".ray", Path("/proc/self"), *secret_files(roles)]
    hidden = [path.resolve() for path in (*private, *others)]
    for role in roles:
        if role.workspace:
            _check_workspace(role, Path(role.workspace), roles, hidden)
        for path in readable(role.sandbox) if runs_commands(role) else ():
            what = f"Role {role.name!r}: {path}, which its sandbox can read,"
            _check_apart(what, path.resolve(), hidden, "Move one of them, or narrow sandbox.read.")


def secret_files(roles: Sequence[PinnedRole]) -> list[Path]:
    return secrets.files_of([WRAPPING_KEY, *(name for role in roles for name in role.secret_names)])


def _check_workspace(role: PinnedRole, workspace: Path, roles: Sequence[PinnedRole], hidden: Sequence[Path]) -> None:
    what, advice = f"Role {role.name!r}: the workspace {workspace}", "Give it a folder of its own."
    _check_apart(what, workspace, [*hidden, *_installed()], advice)
    for code in _code(roles):
        if code.is_relative_to(workspace):
            raise BadInput(f"{what} holds {code}, from where code runs unsandboxed. {advice}")
    if not any(tool.edits or is_command(tool) for tool in role.tools):
        return
    for other in roles:
        # A command could put a link in the place of such a folder.
        for path in filter(None, [other.workspace, *other.sandbox.read]):
            if workspace in Path(path).parents and runs_commands(role):
                raise BadInput(f"{what} holds {path}, which role {other.name!r} is given by name. {advice}")
        shared = other.workspace and _overlap(workspace, Path(other.workspace))
        if shared and other.trust_workspace and not role.trust_workspace:
            raise BadInput(f"{what} is trusted by {other.name!r}. Set trust_workspace for both, or keep them apart.")


def _overlap(one: Path, other: Path) -> bool:
    return one.is_relative_to(other) or other.is_relative_to(one)


def _check_apart(what: str, path: Path, guarded: Sequence[Path], advice: str) -> None:
    for other in guarded:
        if _overlap(path, other):
            raise BadInput(f"{what} overlaps {other}, which a model must not reach. {advice}")


def _installed() -> list[Path]:
    libraries = (Path(prefix, name) for prefix in (sys.prefix, sys.base_prefix) for name in ("bin", "lib"))
    shipped = (Path(__file__).parents[1], SHIPPED / "policies", SHIPPED / "roles")
    return [path.resolve() for path in (*libraries, *shipped, platformdirs.user_cache_path("acc-ray"))]


def _code(roles: Sequence[PinnedRole]) -> Iterator[Path]:
    """The folders that Python imports from, those of the modules that it has loaded, and MCP programs."""
    files = (getattr(module, "__dict__", {}).get("__file__") for module in [*sys.modules.values()])
    folders = {file.rpartition("/")[0] for file in files if isinstance(file, str) and file.startswith("/")}
    yield from (Path(folder).resolve() for folder in (*sys.path, *folders, tempfile.gettempdir()))
    for server in (server for role in roles for server in role.mcps):
        if server.cwd:
            yield Path(server.cwd)
            paths = (Path(server.cwd, word) for word in server.command if len(word.encode()) < 256)
            yield from (path.resolve() for path in paths if path.is_file())
