"""The memory actor: it answers agents and clients, and between their questions indexes, consolidates and tidies."""

import asyncio
import logging
import re
import shutil
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from acc_ray.core import events as ev
from acc_ray.core.errors import AccError, ModelError
from acc_ray.core.keys import ARBITER
from acc_ray.core.memories import MEMORY, Findings, Query
from acc_ray.governance.secrets import mask
from acc_ray.memory.drift_watch import DriftWatch
from acc_ray.memory.habit import Habit
from acc_ray.memory.library import Library
from acc_ray.memory.reflex import fit
from acc_ray.models.embedded.files import embedder_files
from acc_ray.runtime.chores import repeat
from acc_ray.runtime.presence import Presence, Site
from acc_ray.runtime.recall import Call

INDEX_EVERY, LEARN_EVERY, TIDY_EVERY, NOTES_EVERY = 0.25, 0.25, 2.0, 10.0
DRIFT_EVERY = 0.5
log = logging.getLogger(__name__)
_T = TypeVar("_T")


class Librarian:
    def __init__(self, site: Site, call: Call, on_fenced: Callable[[], None]) -> None:
        self._presence, self._call = Presence(site, MEMORY, on_fenced), call
        self._thread = ThreadPoolExecutor(1, "library")
        self._library: Library | None = None
        self._has_dropped = False
        self._learning, self._signing = asyncio.Lock(), asyncio.Lock()
        self._rest_until, self._drift = 0.0, DriftWatch(self._presence.journal)
        chores = {self._index: INDEX_EVERY, self._fit_due: LEARN_EVERY, self._sign: LEARN_EVERY}
        chores |= {self._tidy: TIDY_EVERY, self._consolidate: NOTES_EVERY, self._score_drift: DRIFT_EVERY}
        self._loops = [asyncio.create_task(repeat("memory", chore, pause)) for chore, pause in chores.items()]

    async def consult(self, queries: Sequence[Query]) -> list[Findings]:
        return await self._with(lambda library: library.consult(queries))

    async def settle(self) -> None:
        """Returns once all that the journal holds can be searched, and all that it has lost is out of the store."""
        while await self._with(_index_some):
            pass
        await self._with(lambda library: library.vectors.save(erase_now=True))

    async def learn(self, role: str) -> None:
        await self.settle()
        await self._consolidate()
        async with self._learning:
            if habit := await self._with(lambda library: library.habits.get(role)):
                await self._fit(habit)
        await self._sign()
        await self.settle()

    async def stop(self, drain: float) -> None:
        for loop in self._loops:
            loop.cancel()
        await asyncio.wait(self._loops)
        await asyncio.get_running_loop().run_in_executor(self._thread, self._close)
        self._thread.shutdown()
        await self._presence.stop()

    async def _with(self, work: Callable[[Library], _T]) -> _T:
        """On the library's thread, once it has caught up with the journal. Raises AccError."""

        def caught_up() -> _T:
            try:
                if (old := self._library) and old.is_outdated():
                    self._library = None
                    old.vectors.close(drop=old.identity != old.control.index_name)
                self._library = self._library or self._open()
                self._library.catch_up()
                return work(self._library)
            except AccError:
                raise
            except Exception as error:
                if self._drop_if_corrupt(error):
                    return caught_up()
                raise AccError(mask(f"The index cannot be used ({error!s:.300}). Try `acc memory rebuild`.")) from error

        return await asyncio.get_running_loop().run_in_executor(self._thread, caught_up)

    def _drop_if_corrupt(self, error: Exception) -> bool:
        """Once in a process, and not for what the system refused, such as one more open file."""
        if self._has_dropped or not re.search(r"(?i)\blance", str(error)) or "os error" in str(error):
            return False
        log.warning("The index cannot be read, and is made again from the journal: %s", error)
        if self._library:
            self._library.vectors.close(drop=True)
        shutil.rmtree(self._presence.journal.home.path / "index", ignore_errors=True)
        self._library, self._has_dropped = None, True
        return True

    def _open(self) -> Library:
        journal = self._presence.journal
        if journal.home.database and (embedder := journal.control().index.embedder).backend == "embedded":
            with suppress(ModelError):  # the start fetched it, but perhaps on another node
                embedder_files(embedder.model, download=True)
        return Library(journal)

    async def _index(self) -> None:
        while await self._with(_index_some):
            pass

    async def _score_drift(self) -> None:
        began = time.monotonic()
        scores = await asyncio.to_thread(self._drift.look)
        spent = time.monotonic() - began
        if scores:
            await self._call(ARBITER, "drifted", scores)
        await asyncio.sleep(min(20 * spent, 5))  # under load it samples, and leaves the embedder to recall

    async def _tidy(self) -> None:
        await asyncio.to_thread((await self._with(lambda library: library.vectors)).tidy)

    async def _fit_due(self) -> None:
        async with self._learning:
            for habit in [*self._library.habits.values()] if self._library else ():
                if habit.is_due and (habit.is_urgent or time.monotonic() > self._rest_until):
                    await self._fit(habit)

    async def _fit(self, habit: Habit) -> None:
        def begin(library: Library) -> tuple[Any, ...]:
            return habit.begin_fit(), *library.examples_of(habit)

        await self._sign()  # a withdrawal goes on record before what replaces it
        await self._index()
        began, (state, examples, points) = time.monotonic(), await self._with(begin)
        reflex = await asyncio.to_thread(fit, examples, points, habit.target)
        await self._with(lambda _: habit.end_fit(reflex, state, examples))
        self._rest_until = 2 * time.monotonic() - began  # fitting gets half of a core at most

    async def _sign(self) -> None:
        async with self._signing:
            for habit in [*self._library.habits.values()] if self._library else ():
                if habit.unsigned:
                    await self._call(ARBITER, "adopt", [record := habit.record()])
                    habit.is_signed = record.threshold is not None
                    habit.unsigned = "" if habit.record() == record else habit.unsigned

    async def _consolidate(self) -> None:
        async with self._learning:
            for scope in await self._with(lambda library: [] if library.vectors.backlog else [*library.unconsolidated]):
                notes: list[ev.NoteSigned] = await self._with(lambda library, scope=scope: library.new_notes(scope))  # type: ignore[misc]
                if notes:
                    await self._call(ARBITER, "adopt", notes)

    def _close(self) -> None:
        if self._library:
            try:
                self._library.catch_up()
                self._library.vectors.close(save=True)
            except Exception:
                log.exception("The index was not saved. The next start makes up for it.")


def _index_some(library: Library) -> int:
    library.vectors.embed_some()
    library.vectors.save()
    return library.vectors.backlog
