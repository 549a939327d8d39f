"""The genomes that an agent's task is shown."""

from contextlib import suppress

from acc_ray.core import events as ev
from acc_ray.core.errors import JournalError
from acc_ray.core.memories import Memory, about
from acc_ray.core.values import words_of
from acc_ray.drive.standing import outcomes_of
from acc_ray.journal.commit import Write
from acc_ray.runtime.ownership import Owned


def choose_advice(owned: Owned) -> ev.Advised | None:
    if (holdings := owned.desk.holdings()) is None:
        return None
    request, k = owned.task.request, owned.desk.kit.role.setpoints.genomes_top_k
    if request.genomes is not None:
        seqs = [seq for seq in request.genomes if holdings.is_live(seq)]
    else:
        seqs = (
            [seq for seq, _ in holdings.best(subject_of(request), owned.desk.agent_id, request.principal, k)]
            if k
            else []
        )
    return ev.Advised((*seqs,), tuple(holdings.signed(seq).hash for seq in seqs)) if seqs else None


def advice_of(owned: Owned) -> list[Memory]:
    """One that was forgotten or marked hostile since is gone from here too."""
    if not (owned.task.advised and (holdings := owned.desk.holdings())):
        return []
    events = ((seq, holdings.signed(seq)) for seq in owned.task.advised.entries if seq in holdings.stored)
    return [
        Memory(seq, "genome", "", None, e.advice, e.manifest["id"])
        for seq, e in events
        if e.hash not in holdings.hostile
    ]


async def record_outcome(owned: Owned) -> None:
    if events := outcomes_of(owned.task):
        with suppress(JournalError):  # the task has ended, and one outcome is not worth a wait
            await owned.desk.writer.write(Write(None, events))


def subject_of(request: ev.Request) -> str:
    return about(words_of(request.input))
