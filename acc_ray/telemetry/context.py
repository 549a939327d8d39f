"""A task's place in a trace. Ids follow from the journal, so a span that is sent again is the same span."""

import os
import re
import sys
from functools import lru_cache
from hashlib import sha256
from typing import NamedTuple

from acc_ray.core import events as ev
from acc_ray.core.standing import is_standing
from acc_ray.core.telemetry import Tracing
from acc_ray.journal.journal import Journal

_TRACEPARENT = re.compile(r"00-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})")


class Place(NamedTuple):
    trace: bytes
    parent: bytes  # empty for a root
    sampled: bool | None  # as a caller decided


def callers_traceparent() -> str:
    """Of this process's current span, if it uses OpenTelemetry, and else of the process."""
    if (api := sys.modules.get("opentelemetry.trace")) and (span := api.get_current_span().get_span_context()).is_valid:
        return f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"
    return checked_traceparent(os.environ.get("TRACEPARENT", "").strip())


def checked_traceparent(text: str) -> str:
    """A malformed one starts a new trace, as the standard has it."""
    return text if text and _TRACEPARENT.fullmatch(text) else ""


class Places:
    def __init__(self, journal: Journal, uuid: str) -> None:
        self._journal, self._uuid = journal, uuid
        self._of_ancestor = lru_cache(4096)(self._look_up)

    def of(self, task_id: str, accepted: ev.TaskAccepted) -> Place:
        parent = accepted.lineage.parent if accepted.lineage else ""
        if parent and not is_standing(parent):  # each run of a schedule is a trace of its own
            return self._of_ancestor(parent)._replace(parent=self.span_id(parent))
        if found := accepted.trace and _TRACEPARENT.fullmatch(accepted.trace):
            return Place(bytes.fromhex(found[1]), bytes.fromhex(found[2]), bool(int(found[3], 16) & 1))
        return Place(self._digest(task_id)[16:], b"", None)

    def span_id(self, task_id: str, event: int = 0) -> bytes:
        """Of the task, or of the part of it that ends with that event."""
        return self._digest(f"{task_id}\0{event}")[:8]

    def traceparent(self, task_id: str, accepted: ev.TaskAccepted, tracing: Tracing | None) -> str:
        """For the task that a peer makes of this one. Without tracing there is no span here for it to hang from."""
        if tracing is None:
            return accepted.trace
        place = self.of(task_id, accepted)
        return f"00-{place.trace.hex()}-{self.span_id(task_id).hex()}-0{is_sampled(place, tracing):d}"

    def _look_up(self, task_id: str) -> Place:
        first = next(self._journal.records(0, task_id, ["task.accepted"]), None)
        if first and isinstance(first.body, ev.TaskAccepted):
            return self.of(task_id, first.body)
        return Place(self._digest(task_id)[16:], b"", None)  # it was forgotten

    def _digest(self, name: str) -> bytes:
        return sha256(f"{self._uuid}\0{name}".encode()).digest()


def is_sampled(place: Place, tracing: Tracing) -> bool:
    if tracing.follows_parent and place.sampled is not None:
        return place.sampled
    return int.from_bytes(place.trace[8:]) < tracing.ratio * 2**64
