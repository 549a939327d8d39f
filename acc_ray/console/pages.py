"""The pages and the actions by name, with the rank that each needs."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from acc_ray.console import actions, governing, holdings, watching, work
from acc_ray.console.blocks import Block
from acc_ray.console.seat import Seat
from acc_ray.core.errors import BadInput, NotFound
from acc_ray.core.grants import Rank

_T = TypeVar("_T")


class Page(NamedTuple):
    title: str
    draw: Callable[..., list[Block]]
    group: str = ""  # of the menu. A page with none is reached by links.
    rank: Rank = "operator"
    is_live: bool = True


PAGES = {
    page.draw.__name__: page
    for page in [
        Page("Overview", watching.overview, "Work", "monitor"),
        Page("Inbox", watching.inbox, "Work", "reviewer"),
        Page("Tasks", work.tasks, "Work"),
        Page("Task", work.task),
        Page("Chat", work.chat, "Work", "requester"),
        Page("Audit", watching.audit, "Govern"),
        Page("Rules", governing.rules, "Govern"),
        Page("Setpoints", governing.setpoints, "Govern"),
        Page("Compliance", governing.compliance, "Govern"),
        Page("Memory", holdings.memory, "Learn", is_live=False),
        Page("Genomes", holdings.genomes, "Learn"),
        Page("Packs", holdings.packs, "Learn"),
        Page("Peers", holdings.peers, "Connect"),
        Page("Outside", holdings.outside, "Connect"),
        Page("Roles", governing.roles, "Set up"),
        Page("Role", governing.role, is_live=False),
        Page("Models", governing.models, "Set up"),
        Page("Evaluations", governing.evals, "Set up"),
        Page("Doctor", governing.doctor, "Set up"),
    ]
}
_ACTIONS: dict[str, tuple[Rank, Callable[..., str]]] = {
    "answer": ("reviewer", actions.answer),
    "say": ("requester", actions.say),
}
_OF_OPERATORS: list[Callable[..., str]] = [
    actions.stop,
    actions.resume,
    actions.steer,
    actions.withdraw,
    actions.setpoint,
    actions.edit,
    actions.reload,
    actions.install,
    actions.nudge,
    actions.job,
]
_ACTIONS |= {action.__name__: ("operator", action) for action in _OF_OPERATORS}


def draw(seat: Seat, name: str, query: Mapping[str, str]) -> list[Block]:
    if name not in PAGES:
        raise NotFound(f"There is no page {name!r:.40}.")
    return _call(seat, PAGES[name].rank, PAGES[name].draw, query)


def act(seat: Seat, name: str, given: Mapping[str, str]) -> str:
    if name not in _ACTIONS:
        raise NotFound(f"There is no action {name!r:.40}.")
    return _call(seat, *_ACTIONS[name], given)


def _call(seat: Seat, rank: Rank, function: Callable[..., _T], given: Mapping[str, Any]) -> _T:
    seat.caller.need(rank)
    signature = inspect.signature(function)
    known = {name: value for name, value in given.items() if name in [*signature.parameters][1:]}
    if any("\0" in value for value in known.values()):
        raise BadInput("The text holds a NUL character.")
    try:
        signature.bind(seat, **known)
    except TypeError as error:
        raise BadInput(f"The form is incomplete: {error}.") from None
    return function(seat, **known)
