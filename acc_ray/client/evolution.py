"""Trying a variant of a genome against its own cases."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec
from pydantic import BaseModel

from acc_ray.client.channel import Channel, new_id
from acc_ray.client.task import Task
from acc_ray.core import events as ev
from acc_ray.core.errors import AccError, BadInput
from acc_ray.core.results import Result
from acc_ray.core.standing import TRIED
from acc_ray.core.values import JsonObject, as_text, plain
from acc_ray.drive.holdings import TRIAL, Holdings, Place
from acc_ray.drive.placing import Placing, place, write
from acc_ray.drive.standing import MENDABLE
from acc_ray.drive.versions import next_minor

MAX_CASES, SHOWN = 200, 3
_ASK = """This advice is given to an agent:
{}

With it, the agent got these wrong:
{}

Write better advice. Reply with it alone."""


@dataclass(frozen=True)
class Evolved:
    kept: bool
    cases: int
    passed_before: int
    passed_after: int
    advice: str
    version: str


def evolve(
    channel: Channel,
    holdings: Holdings,
    seqs: Sequence[int],
    role: str,
    advice: str | None,
    proposer: str | None,
    by: str,
) -> Evolved:
    old = holdings.genome(seq := seqs[0])
    cases = old.parts["evaluations"].get("cases")
    if not (isinstance(cases, list) and 0 < len(cases) <= MAX_CASES and all(map(_is_case, cases))):
        raise BadInput(
            f"{old.id} needs 1 to {MAX_CASES} `cases` in its evaluations, each an `input` with `output` or `contains`."
        )
    before = _passes(channel, role, seq, cases)
    if all(before):
        return Evolved(False, len(cases), len(cases), len(cases), "", old.version)
    failed = [case for case, passed in zip(cases, before, strict=True) if not passed]
    advice = advice or _proposal(channel, proposer or role, seq, old.advice, failed[: min(SHOWN, -(-len(failed) // 2))])
    variant = replace(old, parts=old.parts | {"framework": old.parts["framework"] | {"advice": advice}})
    variant = variant.but(version=next_minor(old.version), supersedes=[old.hash]).descended(old, "evolved")
    trial = replace(Placing.of(holdings, seq), genome=variant, tier=TRIAL, owner=new_id())
    place(channel.journal, holdings, [trial], "tried", by)
    on_trial = holdings.live[Place(TRIAL, trial.owner, variant.id)]
    try:
        after = _passes(channel, role, on_trial, cases)
    finally:
        write(channel.journal, holdings, lambda: [ev.GenomesRemoved((on_trial,))], "judged", by)
    if kept := sum(after) > sum(before):
        same = (each for each in seqs if holdings.stored[each].hash == old.hash)
        place(
            channel.journal,
            holdings,
            [replace(Placing.of(holdings, each), genome=variant) for each in same],
            "evolved",
            by,
        )
    return Evolved(kept, len(cases), sum(before), sum(after), advice, (variant if kept else old).version)


def _is_case(case: object) -> bool:
    return isinstance(case, dict) and "input" in case and ("output" in case or "contains" in case)


def _run(channel: Channel, role: str, inputs: Sequence[object], entries: tuple[int, ...]) -> list[Result]:
    """In PLAN mode, so nothing has an effect, and each under a principal of its own, so none recalls another."""

    async def run(input: object) -> Result:
        submission = channel.submission(role, input, True, {"mode": "PLAN", "principal": f"trial:{new_id()}"})
        request = msgspec.structs.replace(submission.request, genomes=entries, batch=TRIED)
        return await channel.run(msgspec.structs.replace(submission, request=request, headless=True))

    async def run_all() -> list[Result]:
        return await asyncio.gather(*map(run, inputs))

    return channel.loop.block(run_all())


def _passes(channel: Channel, role: str, entry: int, cases: Sequence[JsonObject]) -> list[bool]:
    results = _run(channel, role, [case["input"] for case in cases], (entry,))
    for result in results:
        if result.state in ("waiting", "cancelled") or (result.state == "failed" and result.reason not in MENDABLE):
            raise AccError(f"The trial says nothing, since task {result.task_id} is {result.state}. {result.detail}")
    return [
        result.state == "completed" and _is_right(case, result) for case, result in zip(cases, results, strict=True)
    ]


def _is_right(case: JsonObject, result: Result) -> bool:
    got = plain(result.output) if isinstance(result.output, BaseModel) else result.output
    if "contains" in case:
        return as_text(case["contains"]).casefold() in as_text(got).casefold()
    return bool(got == case["output"]) or as_text(got).strip().casefold() == as_text(case["output"]).strip().casefold()


def _proposal(channel: Channel, role: str, entry: int, advice: str, failed: Sequence[JsonObject]) -> str:
    if channel.role(role).output:
        raise BadInput(f"Role {role!r} has an output schema, and so cannot write advice. Name a proposer.")
    (result,) = _run(channel, role, [_ASK.format(advice, "\n".join(map(as_text, failed)))], (entry,))
    if Task(channel, result.task_id).checked(result).taint:
        raise AccError(f"{role} read untrusted text while it wrote the advice. Name a proposer without such tools.")
    return as_text(result.output)
