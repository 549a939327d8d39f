"""What collectives say to each other. The one that asks repeats itself until it has an answer, so any may be lost."""

from acc_ray.core import events as ev
from acc_ray.core.values import Json


class _Message(ev.Value, frozen=True, tag=True):
    id: str  # of the asker's task
    attempt: int  # how often it has been retried


class Ask(_Message, frozen=True):
    role: str
    input: Json
    ttl: float  # seconds for which it may still be accepted
    principal: str = ""
    mode: str | None = None
    session: str | None = None
    taint: tuple[str, ...] = ()
    path: tuple[str, ...] = ()  # as collective/role
    hops: int | None = None
    share: ev.Share | None = None
    headless: bool = False
    trace: str = ""
    waited: float = 0  # seconds since the asker took it in


class Poll(_Message, frozen=True):
    pass


class Cancel(_Message, frozen=True):
    pass


class Accepted(_Message, frozen=True):
    needs_a_person: bool = False


class NotYet(_Message, frozen=True):
    """It is not accepted, and should be asked again."""


class Answer(_Message, frozen=True):
    state: ev.Ending
    reason: str
    detail: str = ""
    output: Json = None
    usage: ev.Usage = ev.Usage()


class Offer(_Message, frozen=True):
    """A genome, which a grant lets the peer have."""

    entry: int
    bundle: bytes


class Taken(_Message, frozen=True):
    entry: int


Question = Ask | Poll | Cancel
Response = Accepted | NotYet | Answer
Gift = Offer | Taken
Message = Question | Response | Gift
