"""Expiry and order of envelopes, with no trust in anyone's wall clock.

Each body carries its sender's clock, and says when it was written by the recipient's, reckoned from the last reading
that the sender saw. That errs on the early side, so nothing outlives its time, and a refusal brings a fresh reading.
"""

import msgspec
from msgspec import Raw

from acc_ray.bridge.envelope import Unacceptable
from acc_ray.core.events import Value

LIFETIME = 120.0


class Reading(Value, frozen=True, order=True):
    epoch: int  # the event with which that bridge started
    clock: float  # seconds, which only go forward


class Body(Value, frozen=True):
    sent: Reading
    by_yours: Reading | None = None  # None: it has yet to hear from the recipient
    wants_reply: bool = False
    messages: list[Raw] = []  # noqa: RUF012


class Clocks:
    """For one peer."""

    def __init__(self, epoch: int) -> None:
        self._epoch = epoch
        self._newest: Reading | None = None
        self._heard_at = 0.0

    def body(self, now: float, messages: list[bytes], wants_reply: bool) -> bytes:
        newest = self._newest
        theirs = newest and Reading(newest.epoch, newest.clock + now - self._heard_at)
        return msgspec.json.encode(Body(Reading(self._epoch, now), theirs, wants_reply, [*map(Raw, messages)]))

    def greeting(self, now: float, to: Body) -> bytes:
        """The reply to a body that is not fresh. It shows nothing, so its reading is used for this alone."""
        return msgspec.json.encode(Body(Reading(self._epoch, now), to.sent, wants_reply=True))

    def age_of(self, body: Body, now: float) -> float | None:
        """None if it is not fresh. Raises Unacceptable for one that is no newer than the last."""
        is_remembered = now - self._heard_at < 2 * LIFETIME  # a peer that was restored from a backup counts lower
        if self._newest and is_remembered and body.sent <= self._newest:
            raise Unacceptable("replayed")
        written = body.by_yours
        if written is None or written.epoch != self._epoch or not now - LIFETIME < written.clock < now + 1:
            return None
        self._newest, self._heard_at = body.sent, now
        return max(now - written.clock, 0)
