"""A person's verdict on a task's answer."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from acc_ray.client.channel import Channel, operator_name
from acc_ray.core import events as ev
from acc_ray.core.errors import BadInput, NotFound, suggest
from acc_ray.core.task import apply
from acc_ray.core.values import Json, JsonObject, as_text, checked_input, is_blank, parse_json
from acc_ray.drive.standing import outcomes_of, score_of
from acc_ray.governance.secrets import mask, mask_json
from acc_ray.journal.commit import Write
from acc_ray.journal.schema import chunks

FIELDS = ("task_id", "output", "good", "comment")
_TRUTHS = dict.fromkeys(["true", "yes", "y", "1", "good"], True) | dict.fromkeys(
    ["false", "no", "n", "0", "bad"], False
)


def give(channel: Channel, verdicts: Iterable[Mapping[str, Any]], by: str | None) -> int:
    """All are checked before any is stored. One that repeats a task's present verdict is left out."""
    who, journal, writes = operator_name(by), channel.journal, []
    outcomes: dict[str, list[ev.Event]] = {}  # of the genomes that advised each task
    changed: list[str] = []  # the tasks whose earlier standing a genome may rest on
    checkers = cache(lambda role: _checker(channel.role(role).output))
    for some in chunks([*map(_checked_keys, verdicts)]):
        tasks = {task.id: task for task in journal.tasks([verdict["task_id"] for verdict in some])}
        for verdict in some:
            task = tasks.get(verdict["task_id"]) or journal.task(verdict["task_id"])
            output, good = verdict.get("output"), verdict.get("good")
            try:
                if task.ended is None:
                    raise ValueError(f"it is {task.state}, and has no answer yet")
                if output is None and (not isinstance(good, bool) or task.state != "completed"):
                    raise ValueError("give the right output, or for a completed task good=True or good=False")
                output = None if output is None else mask_json(checkers(task.request.role)(checked_input(output)))
            except ValueError as error:
                raise BadInput(f"Task {task.id}: {str(error).rstrip('.')}. No feedback was stored.") from None
            is_same = task.state == "completed" and output == task.ended.output
            good, comment = (
                good if output is None else is_same,
                "" if is_blank(said := verdict.get("comment")) else mask(as_text(checked_input(said)))[:2000],
            )
            corrected = output is not None and not is_same
            event = ev.FeedbackGiven(bool(good), who, corrected, output if corrected else None, comment)
            if event != task.feedback:
                changed += [task.id] if task.outcome or not event.good else []
                writes.append(Write(task.id, [event]))
                outcomes[task.id] = outcomes_of(apply(task, event), score_of(task))
    for group in chunks(writes):
        if refusal := next(filter(None, journal.commit(channel.key, group, patient=False).refusals), None):
            raise refusal
    if scored := [event for events in outcomes.values() for event in events]:
        journal.write(channel.key, Write(None, scored))
    if changed and channel.control().has_genomes:
        from acc_ray.client.drive import Drive

        Drive(channel).retract(changed, who)
    return len(writes)


def in_file(path: Path) -> Iterator[JsonObject]:
    """The rows that have a verdict, in the columns `feedback` (the right output), `good` and `comment`."""
    from acc_ray.client.table_files import read_table

    try:
        rows, id_column = read_table(path, "acc_task_id")
    except BadInput:
        rows, id_column = read_table(path, "task_id")
    columns = {name.strip().casefold(): name for row in rows for name in row}
    if not columns.keys() & {"feedback", "good"}:
        raise BadInput(f"{path} needs a column `feedback`, with the right output, or `good`, with yes or no.")
    for row in rows:
        output, good, comment = (row.get(columns.get(name, "")) for name in ("feedback", "good", "comment"))
        truth = None if is_blank(good) else _TRUTHS.get(as_text(good).strip().casefold())
        if truth is None and not is_blank(good):
            raise BadInput(f"{path}: `good` takes yes or no, not {good!r:.40}.")
        if truth is not None or not is_blank(output):
            output = None if is_blank(output) else output
            yield {"task_id": as_text(row[id_column]).strip(), "output": output, "good": truth, "comment": comment}


def _checked_keys(verdict: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(verdict, Mapping) or not isinstance(verdict.get("task_id"), str):
        raise BadInput(f"Feedback takes a task's id, or a list of dicts with {', '.join(FIELDS)}.")
    for key in verdict.keys() - {*FIELDS}:
        raise NotFound(f"Feedback has no field {key!r}. {suggest(str(key), FIELDS)}")
    return verdict


def _checker(schema: JsonObject | None) -> Any:
    """Gives the output as the role would. Text stands for JSON where the schema wants that, as in a CSV file."""
    if schema is None:
        return as_text
    from acc_ray.tools.json_schema import checker

    check = checker(schema)

    def checked(output: Json) -> Json:
        if isinstance(output, str):
            for reading in (str.strip, parse_json):
                with suppress(ValueError):
                    check(value := reading(output))
                    return value
        try:
            check(output)
        except ValueError as error:
            raise ValueError(f"the output does not fit the role's schema: {error}") from None
        return output

    return checked
