"""What the steps of an outside scheduler's run leave for each other in a shared folder."""

import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from acc_ray.core.errors import ToolError
from acc_ray.core.values import as_text
from acc_ray.tools.tool import Context

DATABASE, NOTES = ".agentctl-workspace.db", "notes.md"
_TABLE = (
    "CREATE TABLE IF NOT EXISTS kv (key TEXT PRIMARY KEY, value TEXT NOT NULL, updated_at_unix_ns INTEGER NOT NULL)"
)


def workspace_remember(ctx: Context, key: str, value: str) -> str:
    """Keep a value under a key, for later steps."""
    with _database(ctx.folder) as db:
        db.execute("INSERT OR REPLACE INTO kv VALUES (?, ?, ?)", [key, value, time.time_ns()])
    return "Kept."


def workspace_recall(ctx: Context, key: str = "") -> str:
    """Get the value that was kept under a key, or with no key all of them."""
    with _database(ctx.folder) as db:
        kept = dict(db.execute("SELECT key, value FROM kv WHERE ? IN ('', key) ORDER BY key", [key]))
    return str(kept.get(key, "Nothing is kept under that key.")) if key else as_text(kept)


def workspace_note_append(ctx: Context, note: str) -> str:
    """Add a line to the notes, for later steps."""
    with os.fdopen(_open(ctx.folder, NOTES), "a", encoding="utf-8") as file:
        file.write(f"[{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}] {note}\n")
    return "Noted."


def workspace_list_outputs(ctx: Context) -> str:
    """List the files that earlier steps left."""
    paths = (path for path in _checked(ctx.folder).iterdir() if not path.name.startswith("."))
    return as_text({path.name: path.lstat().st_size for path in sorted(paths)})


_READ = {"effect": "read", "untrusted_output": True}  # an earlier step may have read anything
DECLARED: dict[Callable[..., str], dict[str, Any]] = {
    workspace_remember: {"effect": "edit", "idempotent": True},
    workspace_recall: _READ,
    workspace_note_append: {"effect": "edit"},
    workspace_list_outputs: _READ,
}


@contextmanager
def _database(folder: str) -> Iterator[sqlite3.Connection]:
    if not (path := _checked(folder) / DATABASE).exists() or path.is_symlink():
        os.close(_open(folder, DATABASE))
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute(_TABLE)
        yield db


def _open(folder: str, name: str) -> int:
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK
    return os.open(_checked(folder) / name, flags, 0o600)


def _checked(folder: str) -> Path:
    if not folder:
        raise ToolError("This task has no shared folder. Only `acc run SPEC --workspace DIR` gives one.")
    return Path(folder)
