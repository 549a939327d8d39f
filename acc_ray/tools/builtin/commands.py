"""Shell commands and Python code, in the sandbox. The docstrings are what the model reads."""

import shutil
import signal
import sys
from pathlib import Path

from acc_ray.core.errors import ToolError
from acc_ray.core.roles import Sandbox
from acc_ray.tools.sandbox.run import run


class Commands:
    def __init__(self, workspace: Path | None, limits: Sandbox) -> None:
        self._workspace, self._limits = workspace, limits

    async def shell_exec(self, command: str) -> str:
        """Run a shell command, with no network, and give its output."""
        return await self._run(
            [shutil.which("bash", path="/usr/bin:/bin") or "/bin/sh"], command, "Done, with no output."
        )

    async def python_exec(self, code: str) -> str:
        """Run Python code, with no network, and give what it prints."""
        return await self._run([sys.executable], code, "Done. It printed nothing: use print to see a value.")

    async def _run(self, interpreter: list[str], script: str, if_silent: str) -> str:
        done = await run(interpreter, script, self._workspace, self._limits)
        if done.limit:
            why = f"Stopped at the sandbox's limit of {done.limit} ({getattr(self._limits, done.limit):,.10g})."
        elif done.code:
            why = f"Exit code {done.code}." if done.code > 0 else f"Killed: {signal.strsignal(-done.code)}."
        else:
            return done.output or if_silent
        raise ToolError(f"{why}\n{done.output}".strip())
