"""Many inputs for one role. Each row is a task with a fixed id, which is all that resuming takes."""

import asyncio
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, overload

import msgspec
from msgspec.structs import replace
from tqdm import tqdm

from acc_ray.client.channel import Channel, MapOptions, new_id, operator_name
from acc_ray.core import events as ev
from acc_ray.core.display import Displayed, Table
from acc_ray.core.errors import BadInput, NotFound, QueueFull
from acc_ray.core.events import ENDED
from acc_ray.core.results import Result, result_of
from acc_ray.core.roles import ANY_ROLE
from acc_ray.core.values import JsonObject, as_text, checked_input, checked_name, plain
from acc_ray.journal.commit import Write
from acc_ray.journal.schema import chunks
from acc_ray.runtime.holder import holder_of
from acc_ray.runtime.intake import Submission, check_same
from acc_ray.telemetry.context import callers_traceparent

if TYPE_CHECKING:
    import pandas
    import pyarrow

MAX_CONCURRENCY = 10_000
ROWS_SHOWN = 20


class Batch(Sequence[Result], Displayed):
    """Results in the order of the inputs, failed and waiting ones included."""

    def __init__(self, channel: Channel, name: str, rows: list[Submission], results: dict[str, Result]) -> None:
        self._channel, self._rows, self._results = channel, rows, results
        self.name = name
        self.reused = sum(result.state in ENDED for result in results.values())  # rows that had ended beforehand

    @classmethod
    def of(
        cls,
        channel: Channel,
        role: str,
        inputs: Iterable[object],
        name: str | None,
        ids: Iterable[object] | None,
        options: MapOptions,
    ) -> "Batch":
        """Raises BadInput, with nothing run, if a row is unfit or its id stands for other work."""
        if isinstance(inputs, str | bytes | dict) or hasattr(inputs, "columns"):
            raise BadInput(f"map takes a sequence of inputs, such as one column, not a {type(inputs).__name__}.")
        name = checked_name("batch's name", name) if name is not None else f"batch{new_id()[1:]}"
        rest: dict[str, Any] = dict(options)
        task_type, values, rows = rest.pop("task_type", None), list(inputs), []
        template = cache(lambda role: channel.request(role, "-", batch=name, **rest))
        if role != ANY_ROLE:
            template(role)
        for position, (row_id, value) in enumerate(zip(_row_ids(ids, len(values)), values, strict=True)):
            try:
                chosen = channel.chosen_role(role, value, task_type, f"{name}/{row_id}")
                request = replace(template(chosen), input=checked_input(value))
            except BadInput as error:
                raise type(error)(f"Row {row_id}: {error}") from None
            rows.append(
                Submission(f"{name}/{row_id}", request, True, channel.headless, position, trace=callers_traceparent())
            )
        return cls._resumed(channel, name, rows)

    @classmethod
    def _resumed(cls, channel: Channel, name: str, rows: list[Submission]) -> "Batch":
        requests, results = {row.task_id: row.request for row in rows}, {}
        for ids in chunks([task_id for task_id in channel.journal.batch_ids(name) if task_id in requests]):
            for task in channel.journal.tasks(ids):
                check_same(task, requests[task.id])
                results[task.id] = channel.typed(result_of(task))
        for task_id in channel.journal.forgotten([*requests.keys() - results.keys()]):
            results[task_id] = Result(
                task_id, "cancelled", "forgotten", "It was erased.", None, False, "model", [], [], ev.Usage()
            )
        return cls(channel, name, rows, results)

    @classmethod
    def load(cls, channel: Channel, name: str) -> "Batch":
        tasks = sorted(channel.journal.tasks(channel.journal.batch_ids(name)), key=lambda task: task.accepted.position)
        if not tasks:
            raise NotFound(f"There is no batch {name!r}. Pass name= to map to make one.")
        rows = [Submission(task.id, task.request, True, False, task.accepted.position) for task in tasks]
        return cls(channel, name, rows, {task.id: channel.typed(result_of(task)) for task in tasks})

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> Result: ...
    @overload
    def __getitem__(self, index: slice) -> list[Result]: ...
    def __getitem__(self, index: int | slice) -> Result | list[Result]:
        if isinstance(index, slice):
            return [self._results[row.task_id] for row in self._rows[index]]
        return self._results[self._rows[index].task_id]

    def __repr__(self) -> str:
        return f"<Batch {self.name}: {self.summary()}>"

    def summary(self) -> str:
        counts = Counter(result.state for result in self)
        return ", ".join(f"{count} {state}" for state, count in counts.most_common()) or "no rows"

    def finish(self, concurrency: int = 64, progress: bool | None = None) -> "Batch":
        """See each open row to its end, or to where it needs a person."""
        if not isinstance(concurrency, int) or not 1 <= concurrency <= MAX_CONCURRENCY:
            raise BadInput(f"concurrency must be from 1 to {MAX_CONCURRENCY:,}, not {concurrency!r}.")
        known = self._results
        todo = [row for row in self._rows if row.task_id not in known or known[row.task_id].state not in ENDED]
        shown = (sys.stderr.isatty() or "ipykernel" in sys.modules) if progress is None else progress
        with tqdm(total=len(self), initial=len(self) - len(todo), unit="task", disable=not shown) as bar:
            self._channel.loop.block(self._work(iter(todo), min(concurrency, len(todo)), bar))
        return self

    def retry_failed(self, concurrency: int = 64, progress: bool | None = None) -> "Batch":
        """Reopen failed and blocked rows with a fresh budget. Each goes on from its last step, repeating no effect."""
        channel, retried = self._channel, ev.TaskRetried(operator_name(None))
        for ids in chunks([result.task_id for result in self if result.state in ("failed", "blocked")]):
            channel.journal.commit(channel.key, [Write(task_id, [retried]) for task_id in ids])
            self._results |= {task.id: result_of(task) for task in channel.journal.tasks(ids)}
        return self.finish(concurrency, progress)

    def to_rows(self) -> list[JsonObject]:
        """With feedback as it stands now: `feedback` is the right output, if a person gave another."""
        verdicts = self._channel.journal.feedback_on([row.task_id for row in self._rows])
        return [
            {
                "id": row.task_id.removeprefix(f"{self.name}/"),
                "input": row.request.input,
                "output": msgspec.to_builtins(result.output, enc_hook=plain),
                "state": result.state,
                "reason": result.reason,
                "source": result.source,
                "tokens": result.usage.total_tokens,
                "task_id": result.task_id,
                "good": verdicts[row.task_id].good if row.task_id in verdicts else None,
                "feedback": verdicts[row.task_id].output if row.task_id in verdicts else None,
            }
            for row, result in zip(self._rows, self, strict=True)
        ]

    def to_arrow(self) -> "pyarrow.Table":
        return arrow_table(self.to_rows())

    def to_pandas(self) -> "pandas.DataFrame":
        try:
            import pandas
        except ImportError:
            raise BadInput("to_pandas needs pandas. Install it, or use to_arrow or to_rows.") from None
        return pandas.DataFrame(self.to_rows())

    def tables(self) -> list[Table]:
        shown = zip(self._rows[:ROWS_SHOWN], self, strict=False)
        rows = [(row.request.input, result.output, result.state, result.reason) for row, result in shown]
        return [Table(f"Batch {self.name}: {self.summary()}", ("input", "output", "state", "reason"), rows)]

    async def _run_when_there_is_room(self, row: Submission) -> Result:
        while True:
            try:
                return await self._channel.run(row)
            except QueueFull:
                if not holder_of(self._channel.journal):
                    raise
                await asyncio.sleep(0.2)

    async def _work(self, todo: Iterator[Submission], workers: int, bar: "tqdm[Any]") -> None:
        async def work() -> None:
            for row in todo:
                self._results[row.task_id] = await self._run_when_there_is_room(row)
                bar.update()

        tasks = [asyncio.create_task(work()) for _ in range(workers)]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()


def arrow_table(rows: Sequence[JsonObject]) -> "pyarrow.Table":
    """A column whose values share no Arrow type becomes JSON text."""
    import pyarrow

    columns = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row.get(name) for row in rows]
        try:
            columns[name] = pyarrow.array(values)
        except (pyarrow.ArrowException, OverflowError):
            columns[name] = pyarrow.array([None if value is None else as_text(value) for value in values])
    return pyarrow.table(columns)


def _row_ids(ids: Iterable[object] | None, count: int) -> list[str]:
    names = [checked_name("id of a row", str(id)) for id in (range(count) if ids is None else ids)]
    if len(names) != count:
        raise BadInput(f"map got {count} inputs and {len(names)} ids. Give one id for each input.")
    if len(set(names)) != count:
        raise BadInput(f"The id {Counter(names).most_common(1)[0][0]!r} is given twice. Each row needs its own.")
    return names
