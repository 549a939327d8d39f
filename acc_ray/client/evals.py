"""Evaluations. A golden prompt runs as a task that carries what is expected, so the journal is their history."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from msgspec.structs import replace

from acc_ray.client.channel import Channel, new_id
from acc_ray.client.standing import StandingTask, establish, on_cron
from acc_ray.client.task import Task
from acc_ray.config.files import mapping_in, read_text
from acc_ray.config.project import Project, StrPath
from acc_ray.core import events as ev
from acc_ray.core.display import Displayed, Table, clock
from acc_ray.core.errors import BadInput, NotFound
from acc_ray.core.golden import Expects, Golden
from acc_ray.core.models import Model, chain_of
from acc_ray.core.prompts import system_text
from acc_ray.core.roles import PinnedRole
from acc_ray.core.standing import EVALUATED
from acc_ray.core.values import as_text
from acc_ray.journal.schema import TaskRow
from acc_ray.runtime.intake import Submission

FOLDER, CURRENT, LOOK_BACK, GRACE = "evals", "current", 1000, 30
Source = StrPath | Golden


@dataclass(frozen=True)
class Verdict:
    name: str
    role: str
    side: str  # "current", or the version or the model that stood in
    passed: bool
    misses: list[str]
    millis: int
    tokens: int
    output: str
    task_id: str


@dataclass(frozen=True)
class Evaluation(Displayed):
    id: str
    at: float
    verdicts: list[Verdict]
    total: int = 0  # more than its verdicts, if it was interrupted

    @property
    def sides(self) -> dict[str, list[Verdict]]:
        return {
            side: [v for v in self.verdicts if v.side == side] for side in dict.fromkeys(v.side for v in self.verdicts)
        }

    @property
    def ok(self) -> bool:
        """Of two sides, the second is the one that is judged."""
        return len(self.verdicts) >= self.total and all(verdict.passed for verdict in [*self.sides.values()][-1])

    @property
    def score(self) -> str:
        scores = [f"{side} {sum(v.passed for v in own)}/{len(own)}" for side, own in self.sides.items()]
        missing = self.total - len(self.verdicts)
        return ", ".join([*scores, f"{missing} missing"] if missing > 0 else scores)

    def tables(self) -> list[Table]:
        rows: dict[str, list[str]] = defaultdict(list)
        for each in (each for own in self.sides.values() for each in own):
            rows[each.name].append(f"pass, {each.millis} ms" if each.passed else f"FAIL: {' '.join(each.misses)}")
        title = f"Evaluation of {clock(self.at)}: {self.score}"
        return [Table(title, ("prompt", *self.sides), [[name, *cells] for name, cells in rows.items()])]


def load_goldens(sources: Sequence[Source]) -> list[Golden]:
    """From files, and from all the YAML files below a folder. By default, the project's `evals`."""
    found: dict[str, Golden] = {}
    for golden in (golden for source in sources or [Project.load().folder / FOLDER] for golden in _goldens_in(source)):
        if found.setdefault(golden.name, golden) != golden:
            raise BadInput(f"Two golden prompts are called {golden.name!r}. Rename one.")
    return [*found.values()]


def _goldens_in(source: Source) -> Iterator[Golden]:
    if isinstance(source, Golden):
        yield source
        return
    below = (path for path in sorted(Path(source).rglob("*")) if path.suffix.lower() in (".yaml", ".yml"))
    if not (paths := [Path(source)] if Path(source).is_file() else [path for path in below if path.name[0] != "."]):
        raise NotFound(f"There is no golden prompt in {source}. Write a YAML file with name, prompt and target_role.")
    for path in paths:
        given = mapping_in(
            read_text(path), path, as_typed=("name", "prompt", "output_contains", "output_matches_regex")
        )
        try:
            yield Golden(**given)
        except BadInput as error:
            raise BadInput(f"{path}: {error}") from None


class Evals:
    """`team.evals`."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._journal = channel, channel.journal

    def run(
        self, *sources: Source, versions: Sequence[int] = (), models: Sequence[Model | str] = (), concurrency: int = 1
    ) -> Evaluation:
        """One version or model is compared with the role as it is, and two with each other."""
        if len(sides := [*dict.fromkeys([*versions, *models])]) > 2 or concurrency < 1:
            raise BadInput("Compare two versions or models at most, with a concurrency of 1 or more.")
        trials, run = [*product([*[None] * (len(sides) < 2), *sides], load_goldens(sources))], new_id()
        requests = [self._request(each, run, side, len(trials)) for side, each in trials]
        ids = self._channel.loop.block(self._run_all(requests, concurrency))
        rows = {row.id: row for row in self._journal.task_rows(ids)}
        return self._evaluations([rows[id] for id in ids])[0]

    def schedule(self, cron: str, *sources: Source, timezone: str = "UTC") -> list[StandingTask]:
        """One schedule for each prompt, called `eval-NAME`."""
        named: dict[str, Golden] = {}
        for each in load_goldens(sources):
            if (other := named.setdefault(re.sub(r"[^\w.-]+", "-", f"eval-{each.name}")[:64], each)) is not each:
                raise BadInput(f"{other.name!r} and {each.name!r} would get the same schedule. Rename one.")
        work = [(self._request(each, "", None), on_cron(name, cron, timezone)) for name, each in named.items()]
        return [establish(self._channel, *each) for each in work]

    def history(self, limit: int = LOOK_BACK) -> list[Evaluation]:
        """Of so many tasks, the newest first."""
        return self._evaluations(self._journal.newest_of_batch(EVALUATED, limit)[::-1])[::-1]

    def _request(self, golden: Golden, run: str, side: int | Model | str | None, total: int = 0) -> ev.Request:
        role = self._channel.role(golden.target_role)
        if "/" in role.name:
            raise BadInput(f"{golden.name} is for a peer's role. Evaluate it in that collective.")
        check = ev.Check(golden.name, run, golden.expects.model_dump(mode="json", exclude_defaults=True), total=total)
        if isinstance(side, int):
            from acc_ray.client.versions import version_of

            then = PinnedRole(**version_of(self._journal, role.name, side).definition)
            system = system_text(role.but(purpose=then.purpose, instructions=then.instructions))
            check = replace(check, side=f"version {side}", system=system, models=_dumped([then.model, *then.fallbacks]))
        elif side is not None:
            chain = chain_of(Project.load().registry.resolve(side) if isinstance(side, str) else side)
            check = replace(check, side=str(side), models=_dumped(chain))
        request = self._channel.request(role.name, golden.prompt, mode=golden.operating_mode, principal="(evaluation)")
        return replace(request, batch=EVALUATED, timeout=golden.timeout_s, check=check)

    async def _run_all(self, requests: Sequence[ev.Request], concurrency: int) -> list[str]:
        slots = asyncio.Semaphore(concurrency)

        async def run(request: ev.Request) -> str:
            async with slots:
                submission = Submission(new_id(), request, True, headless=True)
                with suppress(TimeoutError):
                    async with asyncio.timeout((request.timeout or 0) + GRACE):
                        await self._channel.run(submission)
                if (task := Task(self._channel, submission.task_id)).state not in ev.ENDED:
                    await task.acancel("the evaluation")
                return submission.task_id

        return await asyncio.gather(*map(run, requests))

    def _evaluations(self, rows: Sequence[TaskRow]) -> list[Evaluation]:
        """Scheduled runs of the same minute count as one."""
        control, tasks = self._channel.control(), {task.id: task for task in self._journal.tasks([r.id for r in rows])}
        found: dict[str, Evaluation] = {}
        for row, task, check in ((r, t, t.request.check) for r in rows if (t := tasks.get(r.id)) and t.request.check):
            if not (check.run or task.ended):
                continue
            millis = ((row.ended_at or row.created_at) - row.created_at) * 1000
            misses = (
                [*Expects(**check.expects).misses(task, control.role(row.role), millis)]
                if task.ended
                else ["It has not ended."]
            )
            output = as_text(task.ended.output) if task.ended and task.ended.output is not None else ""
            run = check.run or f"scheduled {clock(row.created_at)[:-3]}"
            figures = (round(millis), task.usage.total_tokens, output, task.id)
            verdict = Verdict(check.name, row.role, check.side or CURRENT, not misses, misses, *figures)
            found.setdefault(run, Evaluation(run, row.created_at, [], check.total)).verdicts.append(verdict)
        return [*found.values()]


def _dumped(chain: Sequence[Model | str]) -> tuple[dict[str, object], ...]:
    return tuple(model.model_dump(mode="json", exclude_defaults=True) for model in chain if isinstance(model, Model))
