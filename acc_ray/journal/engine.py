"""What the journal asks of a database. Its SQL is the same on both, with `?` for parameters."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any, ClassVar, Protocol

from acc_ray.core.errors import JournalError
from acc_ray.journal.schema import chunks, marks

Row = tuple[Any, ...]
ROWS_PER_STATEMENT = 64
PATIENCE = 15.0


class Connection(ABC):
    BODY_HOLDS: ClassVar[str]  # a condition on an event's body, which takes the bytes to look for

    @abstractmethod
    def query(self, sql: str, parameters: Sequence[object] = ()) -> list[Row]: ...

    def insert(self, sql: str, rows: Sequence[Sequence[object]]) -> None:
        """`{rows}` in the statement stands for many at once: `executemany` would wait for the GIL after each."""
        for some in chunks(rows, ROWS_PER_STATEMENT):
            values = ",".join([f"({marks(len(some[0]))})"] * len(some))
            self.query(sql.format(rows=values), [*chain.from_iterable(some)])


class Engine(Protocol):
    """One connection that reads and one that writes, so that a read never waits for a commit."""

    TYPES: ClassVar[dict[str, str]]  # of the schema's columns
    BODY_HOLDS: ClassVar[str]
    location: str  # how to find it again, without any password
    waits_out_outages: bool  # short ones. An actor must not, since it would hold up its event loop.
    lost_at: float  # when the database was last out of reach, by the monotonic clock

    def prepare(self) -> None:
        """Make a place for the tables."""

    def has_table(self, name: str) -> bool: ...

    def query(self, sql: str, parameters: Sequence[object] = ()) -> list[Row]: ...

    def snapshot(self) -> AbstractContextManager[Connection]: ...

    def transaction(self, patient: bool = True) -> AbstractContextManager[Connection]:
        """One writer at a time, across processes. A person should not be kept waiting for one that is stuck."""

    def starting(self) -> AbstractContextManager[None]:
        """Keeps two starts of one collective apart."""

    def purge(self, rewrite: bool = True) -> None:
        """Clear away what was erased, and after a rewrite also what lay in the unused corners of pages."""

    def read_file(self, name: str) -> bytes | None:
        """Files are what lies beside the chain: keys, the seal and the cursor of traces."""

    def write_file(self, name: str, content: bytes, replace: bool = True) -> None: ...

    def file_names(self) -> list[str]: ...

    def is_at_hand(self) -> bool:
        """Whether a commit now would wait for nothing but this machine's disk."""

    def remove_files(self) -> None: ...

    def close(self) -> None: ...


class CommitUnheard(JournalError):
    """The connection broke before the database said whether it had committed."""


def lock_is_stuck() -> JournalError:
    return JournalError(
        f"Nothing was written: another process has held the journal's lock for {PATIENCE:g} s, and no agent can "
        "act meanwhile. Resume or end any acc command or script that is suspended."
    )
