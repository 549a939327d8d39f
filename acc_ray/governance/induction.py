"""From the calls that were refused again and again to the narrowest plain rule that tells them from the others."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from acc_ray.core.values import Json, JsonObject

ENOUGH = 5
LONGEST_VALUE = 100


class Case(NamedTuple):
    task_id: str
    args: JsonObject


def separating(refused: Sequence[Case], accepted: Sequence[Case]) -> tuple[JsonObject, list[Case]] | None:
    """A rule's `when` that holds for enough of the refused and for none of the accepted, and those it holds for."""
    for when, covered in _candidates(refused, accepted):
        if len({case.task_id for case in covered}) >= ENOUGH:
            return when, covered
    return None


def shared_by(denied: Sequence[Case], allowed: Sequence[Case]) -> tuple[JsonObject, list[Case]] | None:
    """A text that keeps turning up in denied calls, and in a few that get through, as when a limit is probed."""
    for (name, value), _ in _common(denied):
        covered, through = ([case for case in cases if case.args.get(name) == value] for cases in (denied, allowed))
        is_marked = len(covered) / len(denied) > 2 * len(through) / max(len(allowed), 1)
        if isinstance(value, str) and len({case.task_id for case in covered}) >= ENOUGH and through and is_marked:
            return {name: {"eq": value}}, covered
    return None


def _candidates(refused: Sequence[Case], accepted: Sequence[Case]) -> Iterator[tuple[JsonObject, list[Case]]]:
    for (name, value), _ in _common(refused):
        if not _is_number(value) and all(case.args.get(name, value) != value for case in accepted):
            yield {name: {"eq": value}}, [case for case in refused if case.args.get(name) == value]
    for name in dict.fromkeys(name for case in refused for name in case.args if "." not in name):
        if all(_is_number(case.args.get(name)) for case in (*refused, *accepted)):
            most = max((case.args[name] for case in accepted), default=-float("inf"))
            if above := [case for case in refused if case.args[name] > most]:
                yield {name: {"gte": min(case.args[name] for case in above)}}, above
    if not accepted:
        yield {}, [*refused]


def _common(cases: Sequence[Case]) -> list[tuple[tuple[str, Json], int]]:
    pairs = (pair for case in cases for pair in case.args.items() if "." not in pair[0])
    short = (pair for pair in pairs if isinstance(pair[1], str | int | float) and len(str(pair[1])) <= LONGEST_VALUE)
    return Counter(short).most_common(20)


def _is_number(value: Json) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
