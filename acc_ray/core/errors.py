"""Errors for users. Each message names the cause and the fix, and each error survives pickling."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec


class AccError(Exception):
    """The base of every error that acc-ray raises on purpose."""


class BadInput(AccError, ValueError):
    """An argument, a file or a setting cannot be used as it is."""


class NotFound(BadInput, LookupError):
    """No role, task, batch or decision has that name."""


class NoRoleFits(BadInput):
    """Routing found no role for an input."""


class NoResource(BadInput):
    def __init__(self, resource: str, role: str) -> None:
        super().__init__(resource, role)
        self.resource, self.role = resource, role

    def __str__(self) -> str:
        return (
            f"The nodes on which role {self.role!r} can run have too little of the Ray resource {self.resource!r}. "
            "Start one that has it, or ask for less."
        )


class Unauthenticated(AccError):
    """Nothing says who the caller is."""


class OverLimit(AccError):
    """A caller has as much going on as it may."""


class Forbidden(AccError):
    """The caller's grant does not cover this."""


class Conflict(BadInput):
    """An id is taken by other work, or a session is in the middle of a turn."""


class NotRunning(AccError):
    """The call needs agents, and the collective has none running."""


class QueueFull(AccError):
    """A role has as many tasks queued as it may. The task was not accepted."""


class JournalError(AccError):
    """The journal cannot be read or written at present."""


class JournalDamaged(AccError):
    """A stored event or artifact does not match its digest."""


class Refused(AccError):
    """The journal turned a write down, because what it assumed no longer holds."""


class Duplicate(Refused):
    """A task with this id was accepted before."""


class Fenced(Refused):
    """Another process now holds the task or the lease."""


class CodeUnavailable(AccError):
    """A role's code cannot be loaded as it was pinned."""


class ToolError(AccError):
    """A tool did not do what it was asked, and the model is told why."""


class OutcomeUnknown(AccError):
    """A tool cannot tell whether its call took effect. The call is then in doubt, as after a crash."""


class ModelError(AccError):
    """The model gave no usable reply."""


class ModelUnavailable(ModelError):
    """The same call may succeed later."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message, retry_after)
        self.message, self.retry_after = message, retry_after

    def __str__(self) -> str:
        return self.message


class ModelBusy(ModelUnavailable):
    """The server limits our rate, which delays work and does not fail it."""


class ModelStarting(ModelBusy):
    """A served model has no replica yet."""


class NoNativeCalls(ModelError):
    """The server refuses tools for this model, or would drop them."""


class ContextOverflow(ModelError):
    """The prompt does not fit the model's window."""


def check_installed(extra: str, package: str = "") -> None:
    if not find_spec(package or extra):
        raise BadInput(
            f"the package {package or extra} is not installed. In acc-ray's folder, run: pip install '.[{extra}]'"
        )


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that points from a wrong name to the right ones."""
    names = sorted(known)
    by_folded = {name.casefold(): name for name in names}
    if close := get_close_matches(word.casefold(), by_folded, n=1):
        return f"Did you mean {by_folded[close[0]]!r}?"
    return f"Choose from: {', '.join(names)}." if names else "There are none."


def near(word: str, known: Iterable[str]) -> str:
    """An aside for a name that is allowed to match nothing, if it is all but one of the known."""
    return "".join(f" (misspelt {name}?)" for name in get_close_matches(word, [*known], n=1, cutoff=0.85))
