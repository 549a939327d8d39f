"""A role's memory as a person uses it, and forgetting."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from acc_ray.client.channel import Channel, operator_name, operator_reason
from acc_ray.core import events as ev
from acc_ray.core.control import Control
from acc_ray.core.display import Displayed, Table
from acc_ray.core.errors import AccError, BadInput, NotRunning
from acc_ray.core.memories import MEMORY, Memory, Query, about
from acc_ray.core.values import checked_input, checked_name
from acc_ray.governance.secrets import mask
from acc_ray.journal.commit import Write
from acc_ray.journal.schema import chunks
from acc_ray.memory import entries
from acc_ray.memory.forgetting import Forgetting, Search, Wanted, erase, scrub_logs
from acc_ray.memory.stats import Learning, learning_of
from acc_ray.runtime.holder import holder_of

MAX_TEXT_CHARS = 8000
MAX_HITS = 1000


class Memories(list[Memory], Displayed):
    def tables(self) -> list[Table]:
        rows = [(m.id, f"{m.score:.2f}", m.kind, m.citation, ", ".join(m.taint), m.text) for m in self]
        return [Table("Memories", ("id", "score", "kind", "source", "taint", "text"), rows)]


class RoleMemory:
    """`team.memory(role, principal)`: what that principal's tasks of that role can recall."""

    def __init__(self, channel: Channel, role: str, principal: str | None) -> None:
        self._channel, self._role = channel, channel.role(role)
        self._principal = checked_name("principal", principal) if principal else ""

    def remember(
        self, texts: str | Iterable[str], *, source: str = "remembered", untrusted: bool = False, shared: bool = False
    ) -> None:
        """In order, and searchable on return. With `shared`, every principal of the role can recall them."""
        if not self._role.memory:
            raise BadInput(f"Role {self._role.name!r} has memory=False, and would recall none of this.")
        source = checked_name("source", source)
        owner, taint = self._owner(shared), (f"text ({source})",) if untrusted else ()
        given = enumerate(texts if isinstance(texts, Iterable) and not isinstance(texts, str | Mapping) else [texts], 1)
        self._keep([ev.Remembered(self._role.name, owner, _checked(*each), source, taint) for each in given])

    def ingest(self, path: str | os.PathLike[str], *, source: str | None = None, shared: bool = False) -> int:
        """Add a document for `doc_retrieve`, in place of any of the same source. Returns its number of passages."""
        from acc_ray.tools.builtin.documents import document_events
        from acc_ray.tools.builtin.passages import MAX_BYTES

        if "doc_retrieve" not in self._role.tool_named:
            raise BadInput(f"Role {self._role.name!r} has no way to search documents. Add doc_retrieve to its tools.")
        if not isinstance(path, str | os.PathLike):
            raise BadInput(f"ingest takes the path of one file, not a {type(path).__name__}.")
        source = checked_name("source", source or os.path.normpath(path))
        try:
            with Path(path).open("rb") as file:
                content, owner = file.read(MAX_BYTES + 1), self._owner(shared)
            events = document_events(self._role.name, owner, source, content, name=Path(path).name)
        except (OSError, ValueError) as error:
            raise BadInput(f"{path}: {getattr(error, 'strerror', None) or error}.") from None
        self._keep(events, together=True)
        return len(events)

    def recall(self, query: object, k: int = 10, *, documents: bool = False) -> Memories:
        """The best matches, however weak. With `documents`, passages of documents instead."""
        if not isinstance(k, int) or not 1 <= k <= MAX_HITS:
            raise BadInput(f"k must be from 1 to {MAX_HITS:,}, not {k!r}.")
        asked = Query(self._role.name, self._principal, about(checked_input(query)), k, documents)
        (found,) = ask(self._channel, "consult", [asked])
        return Memories(entries.hydrate(self._channel.journal, self._channel.journal.control(), asked, found.hits))

    def stats(self) -> Learning:
        return learning_of(self._channel.journal, self._role.name)

    def _owner(self, shared: bool) -> str | None:
        if shared and self._principal:
            raise BadInput("What is shared belongs to no principal, and stays when one is forgotten. Leave one out.")
        return None if shared else self._principal

    def _keep(self, events: Sequence[ev.Remembered], together: bool = False) -> None:
        for some in [events] if together else chunks(events, 2000):
            self._channel.journal.write(self._channel.key, Write(None, some))
        try:
            if self._channel.crew:
                ask(self._channel, "settle")
        except AccError as error:
            raise AccError(f"It is stored, and can be searched once the memory works again: {error}") from None


def ask(channel: Channel, method: str, *arguments: object) -> Any:
    """Of the memory actor."""
    if channel.crew is None:
        raise NotRunning("This handle has no actors. Get one from acc.start or acc.connect.")
    try:
        return channel.loop.block(channel.crew.call(MEMORY, method, *arguments))
    except ConnectionError as error:
        if not _is_wanted(channel.journal.control()):
            raise BadInput(
                "No role that has agents uses the memory. Set memory: true for one, and start again."
            ) from None
        raise NotRunning(f"The memory cannot be reached ({error}). Try again in a moment.") from None


def forget(channel: Channel, wanted: Wanted, reason: str, by: str | None, dry_run: bool) -> Forgetting:
    journal = channel.journal
    if not (wanted.tasks or wanted.ids or wanted.principal or wanted.source):
        raise BadInput("Say what to forget: a task, a memory's id, a principal or a source.")
    if (wanted.tasks or wanted.ids) and (wanted.principal or wanted.source):
        raise BadInput("Give either tasks and ids, or a principal and a source, so that it is clear what goes.")
    for task_id in wanted.tasks - {row.id for row in journal.task_rows([*wanted.tasks])}:
        journal.task(task_id)  # which says that there is none
    search = Search(journal, wanted)
    found = search.found
    if not dry_run:
        scrub_logs(journal, search.quotes)  # first, since afterwards nobody knows what to look for
        if found.tasks or found.derived or found.memories:
            erase(journal, channel.key, found, operator_name(by), operator_reason(journal, reason))
        journal.db.purge()  # also when nothing was found, so that a forget which was cut short can be run again
        _purge_index(channel)
    return found


def _purge_index(channel: Channel) -> None:
    journal = channel.journal
    control = journal.control()
    if holder_of(journal) and _is_wanted(control):
        if channel.crew:  # else the actor does it by itself, within a second or so
            ask(channel, "settle")
        return
    from acc_ray.memory.library import Library

    with journal.db.starting():
        if (journal.home.path / "index").exists() or control.index.store != "lancedb":
            Library(journal).vectors.close(save=True)


def _is_wanted(control: Control) -> bool:
    return any(control.role(name).needs_memory for name in control.roles)


def _checked(number: int, text: object) -> str:
    if not isinstance(text, str) or not text.strip() or len(text) > MAX_TEXT_CHARS:
        raise BadInput(f"Text {number} must be a string of 1 to {MAX_TEXT_CHARS:,} characters. Nothing was stored.")
    return mask(checked_input(text))
