"""What file tools and the sandbox must never reach: the runtime's state, its settings and any code that it runs."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import platformdirs

from acc_ray.core.errors import BadInput
from acc_ray.core.roles import PinnedRole
from acc_ray.governance import secrets
from acc_ray.shipped import SHIPPED
from acc_ray.tools.builtin.catalog import runs_commands
from acc_ray.tools.sandbox.run import readable


def check_reach(roles: Sequence[PinnedRole], private: Sequence[Path]) -> None:
    """`private` is the home and the project's own files. The kernel grants whole folders, so none may overlap."""
    secret_files = secrets.files_of(name for role in roles for name in role.secret_names)
    others = [platformdirs.user_data_path("acc-ray"), Path.home() / ".ray", Path("/proc/self"), *secret_files]
    hidden = [path.resolve() for path in (*private, *others)]
    for role in roles:
        if role.workspace:
            what, advice = f"Role {role.name!r}: the workspace {role.workspace}", "Give it a folder of its own."
            _check_apart(what, Path(role.workspace), [*hidden, *_installed()], advice)
            for code in (path for each in roles for path in _code(each) if path.is_relative_to(role.workspace)):
                raise BadInput(f"{what} holds {code}, from where code runs unsandboxed. {advice}")
        for path in readable(role.sandbox) if runs_commands(role) else ():
            what = f"Role {role.name!r}: {path}, which its sandbox can read,"
            _check_apart(what, path.resolve(), hidden, "Move one of them, or narrow sandbox.read.")


def _check_apart(what: str, path: Path, guarded: Sequence[Path], advice: str) -> None:
    for other in guarded:
        if other.is_relative_to(path) or path.is_relative_to(other):
            raise BadInput(f"{what} overlaps {other}, which a model must not reach. {advice}")


def _installed() -> list[Path]:
    libraries = (Path(prefix, name) for prefix in (sys.prefix, sys.base_prefix) for name in ("bin", "lib"))
    shipped = (Path(__file__).parents[1], SHIPPED / "policies", SHIPPED / "roles")
    return [path.resolve() for path in (*libraries, *shipped, platformdirs.user_cache_path("acc-ray"))]


def _code(role: PinnedRole) -> Iterator[Path]:
    yield from (Path(entry).resolve() for entry in sys.path)
    modules = (sys.modules.get((code.path or "").partition(":")[0]) for code in role.code)
    yield from (Path(file).resolve() for module in modules if (file := getattr(module, "__file__", None)))
    for server in role.mcps:
        if server.cwd:
            yield Path(server.cwd)
            yield from (path.resolve() for word in server.command if (path := Path(server.cwd, word[:255])).is_file())
