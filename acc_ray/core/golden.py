"""A golden prompt, in ACC's format, and the verdict on a task that ran one."""

import re
from collections.abc import Iterator, Sequence
from typing import Annotated, ClassVar

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field

from acc_ray.core.roles import Mode, PinnedRole
from acc_ray.core.spec import Spec
from acc_ray.core.task import TaskState
from acc_ray.core.values import as_text

Texts = Annotated[Sequence[str], BeforeValidator(lambda given: given if isinstance(given, list | tuple) else [given])]


def _pattern(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise ValueError(f"it is no regular expression: {error}.") from None


def _kinds(given: Sequence[str]) -> Sequence[str]:
    if not {*(kinds := [kind.lower() for kind in given])} <= {"skill", "mcp"}:
        raise ValueError("a kind is skill or mcp.")
    return kinds


class Expects(Spec):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    reply_non_empty: bool = True
    blocked: bool = False
    latency_max_ms: Annotated[float | None, Field(ge=0)] = None
    output_contains: Texts = ()
    output_matches_regex: Annotated[str, AfterValidator(_pattern)] = ""
    invocations_kind_contains: Annotated[Texts, AfterValidator(_kinds)] = ()
    invocations_target_contains: Texts = ()

    def misses(self, task: TaskState, role: PinnedRole | None, millis: float) -> Iterator[str]:
        """Of a task that has ended."""
        ended = task.ended
        assert ended
        is_blocked = ended.state == "blocked" and ended.reason != "B-timeout"
        if not (is_blocked if self.blocked else ended.state == "completed"):
            how = f"ended as {ended.state} ({ended.reason}). {ended.detail}".strip()
            yield f"It was not blocked, but {how}" if self.blocked else f"It {how}"
            return
        text = "" if ended.output is None else as_text(ended.output)
        if self.reply_non_empty and not (text.strip() or is_blocked):
            yield "The answer is empty."
        if self.latency_max_ms and millis > self.latency_max_ms:
            yield f"It took {millis:.0f} ms, over {self.latency_max_ms:g}."
        yield from (
            f"The answer lacks {each!r}." for each in self.output_contains if each.casefold() not in text.casefold()
        )
        if not re.search(self.output_matches_regex, text, re.IGNORECASE):
            yield f"The answer does not match {self.output_matches_regex!r}."
        names = {name for state in task.calls() for name in _names_of(state.call.tool, role)}
        yield from (f"No {kind} was called." for kind in self.invocations_kind_contains if ("kind", kind) not in names)
        yield from (
            f"{tool} was not called." for tool in self.invocations_target_contains if ("target", tool) not in names
        )


class Golden(Spec):
    model_config = ConfigDict(coerce_numbers_to_str=True)
    unused_keys: ClassVar = frozenset(["target_agent_id"])

    name: Annotated[str, Field(min_length=1, max_length=200)]
    prompt: Annotated[str, Field(min_length=1)]
    target_role: str
    description: str = ""
    operating_mode: Mode = "AUTO"
    timeout_s: Annotated[float, Field(gt=0, le=10**6)] = 60
    expects: Expects = Field(default_factory=Expects)


def _names_of(tool: str, role: PinnedRole | None) -> list[tuple[str, str]]:
    code = role.tool_named[tool].code if role and tool in role.tool_named else None
    if code and code.server:
        return [("kind", "mcp"), ("target", tool), ("target", f"{code.server}.{code.remote}")]
    return [("kind", "skill"), ("target", tool)]
