"""What happened between two cursors, for those who follow the journal."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from acc_ray.core import events as ev
from acc_ray.journal.engine import Row
from acc_ray.journal.journal import Journal
from acc_ray.journal.schema import TaskRow, marks

_ENDINGS = """
    SELECT events.seq, task, writer, role, at, at - created_at, state, reason, coalesce(ended_at = at, false)
    FROM events CROSS JOIN tasks
    WHERE tasks.id = events.task AND events.seq > ? AND events.seq <= ? AND kind = 'task.ended' AND role != ''
"""


class Ending(NamedTuple):
    seq: int
    task_id: str
    agent: str
    role: str
    at: float
    seconds: float  # since it was accepted
    state: str
    reason: str
    stands: bool  # else it was retried since, and the state and the reason are of that attempt


def endings(journal: Journal, after: int, until: int) -> list[Ending]:
    return [*map(Ending._make, journal.db.query(f"{_ENDINGS} ORDER BY events.seq", [after, until]))]


def completions(journal: Journal, role: str, after: int, until: int, limit: int, newest: bool = False) -> list[Ending]:
    """The first of them, or the newest."""
    sql = f"{_ENDINGS} AND role = ? AND state = 'completed' AND ended_at = at ORDER BY events.seq {'DESC' * newest}"
    return sorted(map(Ending._make, journal.db.query(f"{sql} LIMIT ?", [after, until, role, limit])))


def refusals(journal: Journal, after: int, until: int) -> list[str]:
    """The task of each call that was denied, rejected or turned down as a repeat."""
    outcomes = [f'"outcome":"{outcome}"'.encode() for outcome in ("denied", "rejected", "repeated")]
    where = f"seq > ? AND seq <= ? AND kind = 'tool.finished' AND ({' OR '.join([journal.db.BODY_HOLDS] * 3)})"
    return [row[0] for row in journal.db.query(f"SELECT task FROM events WHERE {where}", [after, until, *outcomes])]


def signatures(journal: Journal, after: int, until: int, limit: int) -> list[Row]:
    """Event, writer, hash and signature of the newest commits."""
    sql = "SELECT seq, writer, hash, signature FROM events WHERE seq > ? AND seq <= ? AND signature IS NOT NULL"
    return journal.db.query(f"{sql} ORDER BY seq DESC LIMIT ?", [after, until, limit])


def count(journal: Journal, kinds: Sequence[str], holding: bytes) -> Row:
    """In all of history, and the newest of them."""
    where = f"kind IN ({marks(len(kinds))}) AND body IS NOT NULL" + f" AND {journal.db.BODY_HOLDS}" * bool(holding)
    return journal.db.query(f"SELECT count(*), max(seq) FROM events WHERE {where}", [*kinds, *filter(None, [holding])])[
        0
    ]


def written_to(journal: Journal, after: int, until: int) -> set[str | None]:
    return {row[0] for row in journal.db.query("SELECT task FROM events WHERE seq > ? AND seq <= ?", [after, until])}


def newest_endings(journal: Journal, limit: int) -> list[tuple[float, float, bool, ev.TaskEnded]]:
    """When, after how long, whether of a child, and how."""
    columns = (
        "at, at - created_at, parent IS NOT NULL, body" if journal.head().format > 1 else "at, at - created_at, 0, body"
    )
    where = "tasks.id = task AND events.seq > ? AND kind = 'task.ended' AND body IS NOT NULL"
    sql = f"SELECT {columns} FROM events CROSS JOIN tasks WHERE {where} ORDER BY events.seq DESC LIMIT ?"
    rows = journal.db.query(sql, [journal.head().seq - 50 * limit, limit])
    return [
        (at, seconds, bool(is_child), msgspec.json.decode(body, type=ev.TaskEnded))
        for at, seconds, is_child, body in rows
    ]


def newest_tasks(journal: Journal, state: str, before: int, limit: int) -> list[TaskRow]:
    """In any state, in one, or "open". The events give the order, for which the table has no index."""
    if state:
        which = "ended_at IS NULL AND state != ?" if state == "open" else "state = ? AND role != ''"
        sql, given = f"SELECT * FROM tasks WHERE {which} AND seq < ? ORDER BY seq DESC LIMIT ?", [state, before, limit]
    else:
        where = "tasks.id = task AND kind = 'task.accepted' AND role != '' AND events.seq < ?"
        sql, given = (
            f"SELECT tasks.* FROM events CROSS JOIN tasks WHERE {where} ORDER BY events.seq DESC LIMIT ?",
            [before, limit],
        )
    return [TaskRow(*row) for row in journal.db.query(sql, given)]
