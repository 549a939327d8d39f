"""Erasing bodies. Headers, digests and the chain stay, so the journal still verifies."""

from collections.abc import Iterable, Iterator

from acc_ray.core import events as ev
from acc_ray.journal.engine import Connection, Row
from acc_ray.journal.schema import chunks, marks

ERASABLE_ALONE = ("memory.remembered", "note.signed", "outside.reported", "genome.stored")  # others go with their task
_MAY_SHARE_ARTIFACTS = (
    "SELECT body FROM events WHERE kind = 'task.accepted' AND {0} OR kind = 'tool.finished' AND {0} "
    "OR kind = 'genome.stored' AND body IS NOT NULL"
)


def erase(db: Connection, forgotten: ev.Forgotten) -> None:
    artifacts: set[str] = set()
    for ids in chunks([*forgotten.tasks]):
        among = f"IN ({marks(len(ids))})"
        artifacts.update(_artifacts(db.query(f"SELECT body FROM events WHERE task {among} AND body IS NOT NULL", ids)))
        db.query(f"UPDATE events SET salt = NULL, body = NULL WHERE task {among}", ids)
        db.query(f"DELETE FROM decisions WHERE task {among}", ids)
        db.query(f"DELETE FROM tasks WHERE id {among}", ids)  # the commit writes their tombstones
    for seqs in chunks(forgotten.events):
        where = f"seq IN ({marks(len(seqs))}) AND kind IN ({marks(len(ERASABLE_ALONE))})"
        values = [*seqs, *ERASABLE_ALONE]
        artifacts.update(_artifacts(db.query(f"SELECT body FROM events WHERE {where} AND body IS NOT NULL", values)))
        db.query(f"UPDATE events SET salt = NULL, body = NULL WHERE {where}", values)
    sharing = db.query(_MAY_SHARE_ARTIFACTS.format(db.BODY_HOLDS), [b'"images":', b'"artifact":']) if artifacts else ()
    for digest in artifacts.difference(_artifacts(sharing)):
        db.query("DELETE FROM artifacts WHERE digest = ?", [digest])


def _artifacts(bodies: Iterable[Row]) -> Iterator[str]:
    for (body,) in bodies:
        match ev.decode_event(body):
            case ev.TaskAccepted(request=request):
                yield from request.images
            case ev.ToolFinished(artifact=str(digest)) | ev.CheckpointSaved(file=ev.SavedFile(artifact=str(digest))):
                yield digest
            case ev.GenomeStored(artifact=digest):
                yield digest
