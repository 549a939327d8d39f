"""`doc_ingest` and `doc_retrieve`. The docstrings are what the model reads."""

import asyncio
from collections.abc import Sequence
from typing import Annotated, Protocol

from pydantic import Field

from acc_ray.core import events as ev
from acc_ray.core.memories import Memory, Query
from acc_ray.governance.secrets import mask
from acc_ray.tools.builtin.files import Path
from acc_ray.tools.builtin.passages import MAX_BYTES, passages_of
from acc_ray.tools.tool import Context
from acc_ray.tools.workspace import Workspace


class Shelves(Protocol):
    """The collective's memory, as a tool reaches it. Both raise ToolError."""

    async def keep(self, events: Sequence[ev.Remembered]) -> None: ...

    async def find(self, query: Query) -> list[Memory]: ...


def document_events(
    role: str, principal: str | None, source: str, content: bytes, task: str = "", name: str = ""
) -> list[ev.Remembered]:
    """Raises ValueError."""
    return [
        ev.Remembered(role, principal, mask(text), source, (f"document ({source})",), mask(place), not number, task)
        for number, (place, text) in enumerate(passages_of(name or source, content))
    ]


class Documents:
    def __init__(self, role: str, workspace: Workspace | None, shelves: Shelves | None) -> None:
        self._role, self._workspace, self._shelves = role, workspace, shelves

    async def doc_ingest(self, ctx: Context, path: Path) -> str:
        """Add a text, Markdown, HTML or PDF file of the workspace to the documents that can be searched."""
        assert self._shelves
        events = await asyncio.to_thread(self._read, ctx, path)
        await self._shelves.keep(events)
        return f"Added {path}, in {len(events)} passages."

    async def doc_retrieve(self, ctx: Context, query: str, k: Annotated[int, Field(ge=1, le=20)] = 5) -> str:
        """Search the documents. Each passage comes under its source in brackets, which you should cite."""
        assert self._shelves
        found = await self._shelves.find(Query(self._role, ctx.principal, query, k, documents=True))
        return "\n\n".join(f"[{passage.citation}]\n{passage.text}" for passage in found) or "No document has that."

    def _read(self, ctx: Context, path: str) -> list[ev.Remembered]:
        assert self._workspace
        with self._workspace.reading(path) as file:
            return document_events(self._role, ctx.principal, path, file.read(MAX_BYTES + 1), ctx.task_id)
