"""Running a script in the sandbox, or refusing to."""

import asyncio
import ctypes
import marshal
import os
import sys
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from subprocess import PIPE

from acc_ray.core.errors import OutcomeUnknown, ToolError
from acc_ray.core.roles import Sandbox
from acc_ray.tools.sandbox import syscalls

_WARDEN = [sys.executable, "-I", "-S", str(Path(__file__).with_name("warden.py"))]
_PROGRAM_FOLDERS = ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "share", "include", "pyvenv.cfg")
_SYSTEM_FILES = """
    /etc/ld.so.cache /etc/localtime /etc/passwd /etc/group /etc/nsswitch.conf /etc/mime.types /etc/os-release /etc/fonts
    /etc/ssl/openssl.cnf /etc/perl /proc/cpuinfo /proc/meminfo /sys/devices/system/cpu /dev/zero /dev/random
    /dev/urandom
"""


@dataclass(frozen=True)
class Finished:
    output: str
    code: int | None  # negative for a signal
    limit: str | None  # the field of Sandbox at which it was stopped


def readable(limits: Sandbox) -> list[Path]:
    return [path for path in (*_system_paths(), *map(Path, limits.read)) if path.exists()]


@cache
def _system_paths() -> list[Path]:
    """Programs and libraries, but not whole prefixes: images keep projects and homes under /usr and beside a venv."""
    prefixes = ("/", "/usr", "/usr/local", sys.prefix, sys.base_prefix)
    paths = [
        *(Path(prefix, name) for prefix in prefixes for name in _PROGRAM_FOLDERS),
        *map(Path, _SYSTEM_FILES.split()),
    ]
    return [*{path.resolve() for path in paths if path.exists()}]


def landlock_abi() -> int:
    """0 if the kernel has no Landlock, or has it switched off."""
    return max(int(ctypes.CDLL(None).syscall(444, None, 0, 1)), 0)


async def run(interpreter: list[str], script: str, workspace: Path | None, limits: Sandbox) -> Finished:
    """The script can write in the workspace, and in a folder of its own that goes when it ends."""
    orders = _guards() | limits.model_dump(exclude={"read"})
    own = Path(tempfile.mkdtemp(prefix="acc-sandbox-")).resolve()  # the warden removes it
    (own / ".script").write_text(script, encoding="utf-8")
    return await _supervised(
        orders
        | {
            "command": [*interpreter, str(own / ".script")],
            "environment": _environment(own),
            "folder": str(workspace or own),
            "scratch": str(own),
            "readable": [*map(str, readable(limits))],
            "writable": [os.devnull, str(own), str(workspace or own)],
        }
    )


def _guards() -> dict[str, object]:
    if not (abi := landlock_abi()):
        raise _unenforced("this kernel has no Landlock (Linux 5.13 or newer, with `landlock` in its list of LSMs)")
    try:
        numbers = {name: syscalls.number_of(name) for name in ("seccomp", "capset", *syscalls.WATCHED)}
        return {"landlock_abi": abi, "filter": syscalls.program(abi), "numbers": numbers}
    except OSError as error:
        raise _unenforced(f"it needs libseccomp 2.5 or newer ({error})") from None


def _environment(own: Path) -> dict[str, str]:
    path = f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin"
    fixed = {"LANG": "C.UTF-8", "OMP_NUM_THREADS": "2", "PYTHONUNBUFFERED": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    for_programs = {"GIT_CONFIG_NOSYSTEM": "1", "TAR_OPTIONS": "--no-same-owner"}
    return fixed | for_programs | {"PATH": path, "HOME": str(own), "TMPDIR": str(own)}


async def _supervised(orders: dict[str, object]) -> Finished:
    warden = await asyncio.create_subprocess_exec(
        *_WARDEN, stdin=PIPE, stdout=PIPE, stderr=PIPE, env={}, start_new_session=True
    )
    assert warden.stdin and warden.stdout and warden.stderr
    try:
        warden.stdin.write(marshal.dumps(orders))
        report = await warden.stdout.read()
    finally:
        warden.stdin.close()  # which stops the command, if the call was cancelled
    problem = (await warden.stderr.read()).decode(errors="replace").strip()
    if await warden.wait() == 0:
        output, code, limit = marshal.loads(report)
        return Finished(output.decode(errors="replace"), code, limit)
    if problem and "\n" not in problem:
        raise _unenforced(f"a guard could not be set ({problem})")
    raise OutcomeUnknown(f"The sandbox died with the command in it. {problem}")


def _unenforced(why: str) -> ToolError:
    return ToolError(f"Nothing was run, since the sandbox cannot be enforced here: {why}.")
