"""`validate` and `compile`, and `run` and `chat` for an ADL spec."""

import asyncio
import os
import signal
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import acc_ray as acc
from acc_ray.cli.output import note, read_line, say, say_json
from acc_ray.core.errors import BadInput

if TYPE_CHECKING:
    from acc_ray.adl.runner import Runner
    from acc_ray.core.values import Json, JsonObject

SpecFile = Annotated[Path, typer.Argument(metavar="SPEC", help="An ADL file.")]
Binding = Annotated[Path | None, typer.Option(help="For a spec: a RuntimeBinding.")]
Resume = Annotated[str | None, typer.Option(metavar="SESSION", help="For a spec: continue this session.")]


def is_spec(word: str) -> bool:
    return word.lower().endswith((".yaml", ".yml"))


def validate(path: SpecFile) -> None:
    """Check an ADL Agent or RuntimeBinding."""
    from acc_ray.adl.spec import Agent, RuntimeBinding, load

    if isinstance(found := load(path, Agent, RuntimeBinding), Agent) and found.spec.outputSchema is not None:
        from acc_ray.tools.json_schema import checked_callers

        checked_callers(found.spec.outputSchema)
    say("ok")


def compile_spec(path: SpecFile) -> None:
    """Print an ADL Agent as an adapter gets it."""
    from acc_ray.adl.spec import Agent, load

    say_json(load(path, Agent).compiled())


@dataclass
class Turn:
    runner: "Runner"
    session: str
    text: str
    id: str
    options: "JsonObject"
    wait: bool = False
    output: "Json" = None
    ending: "JsonObject" = field(default_factory=dict)

    async def envelopes(self, team: "acc.Collective") -> AsyncIterator["JsonObject"]:
        """Afterwards, `ending` says how it went."""
        from acc_ray.adl.events import failure
        from acc_ray.client.collective import channel_of

        problem, adapter = None, self.runner.adapter
        principal = self.options.get("principal") or ""
        source = adapter.turn(channel_of(team), principal, self.session, self.text) if adapter else self._ours(team)
        async for each in source:
            match each["type"], each["data"]:
                case "message", {"role": "assistant", "text": str(text)}:
                    self.output = text
                case "error", data:
                    problem = str(data.get("message"))
                case "session.ended", data:
                    self.ending = each
                    continue
            yield each
        if self.ending["data"].get("reason") == "completed" and (problem := problem or self._misfit()):
            error, self.ending = failure(self.session, problem)
            yield error

    @property
    def code(self) -> int:
        return {"completed": 0, "cancelled": 130}.get(str(self.ending["data"].get("reason")), 1)

    async def _ours(self, team: "acc.Collective") -> AsyncIterator["JsonObject"]:
        from acc_ray.adl.events import Narrator, envelope, failure

        task = await team.asubmit(self.runner.role, self.text, id=self.id, session=self.session, **self.options)
        is_over = False
        async for each in Narrator(self.runner.started).tell(task, self.wait):
            is_over = each["type"] == "session.ended"
            yield each
        if not is_over:
            yield envelope("session.paused", self.session, {"sessionId": self.session, "reason": task.peek().reason})
            advice = f"See `acc oversight`, then run this again with --id {task.id}."
            yield failure(self.session, f"Task {task.id} waits. {task.peek().detail} {advice}")[1]

    def _misfit(self) -> str:
        from acc_ray.core.answers import json_in
        from acc_ray.core.values import parse_json
        from acc_ray.tools.json_schema import check_callers, checked_callers

        if self.output is None:
            return "The run gave no answer."
        if (schema := self.options.get("output")) is not None:
            try:
                self.output = parse_json(json_in(self.output, schema))
                check_callers(checked_callers(schema), self.output)
            except ValueError as error:
                return f"The answer does not fit outputSchema: {error}."
        return ""


@dataclass
class Run:
    path: Path
    task: str | None
    inputs: Sequence[str]
    input_file: Path | None
    output_file: Path | None
    skip_if_output_exists: bool
    resume: str | None
    binding: Path | None
    workspace: str | None
    raw_out: Path | None
    ndjson: bool

    def perform(self, id: str | None, options: "JsonObject", wait: bool) -> int:
        from acc_ray.adl.events import envelope
        from acc_ray.adl.inputs import write_output

        if self.skip_if_output_exists and not self.output_file:
            raise BadInput("--skip-if-output-exists needs --output-file.")
        if self.skip_if_output_exists and self.output_file and self.output_file.is_file():
            note(f"[skip] {self.output_file} exists, so nothing was run.")
            return 0
        turn = self._turn(id, options, wait)

        async def tell(team: "acc.Collective") -> None:
            for warning in turn.runner.match.warnings:
                self._show(envelope("warning", turn.session, warning))
            async for each in turn.envelopes(team):
                self._show(each)

        def work(team: "acc.Collective") -> int:
            try:
                asyncio.run(tell(team))
            except KeyboardInterrupt:
                _cancel(team, turn)
                self._show(envelope("session.ended", turn.session, {"reason": "cancelled"}))
                raise
            if self.output_file and turn.code == 0:
                write_output(self.output_file, turn.output, "output" in turn.options)
            self._show(turn.ending)
            if turn.code:
                note(str(turn.ending["data"].get("message") or "The run did not complete."))
            return turn.code

        signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))  # as a scheduler cancels a step
        return turn.runner.with_team(work)

    def _turn(self, id: str | None, options: "JsonObject", wait: bool) -> Turn:
        from acc_ray.adl.inputs import interpolated, keys_in, read_inputs
        from acc_ray.adl.runner import Runner
        from acc_ray.client.channel import new_id
        from acc_ray.core.values import checked_input, checked_name, digest_of
        from acc_ray.tools.json_schema import checked_callers

        runner = Runner(self.path, self.binding, self.workspace is not None)
        if runner.adapter and (id or options.get("mode") or options.get("untrusted")):
            raise BadInput("An adapter passes no gate and has no task, so it takes no --mode, --untrusted or --id.")
        text, inputs = self.task or runner.agent.spec.task, read_inputs(self.inputs, self.input_file)
        if unused := sorted(inputs.keys() - keys_in(text)):
            note(f"The task does not use the input {', '.join(unused)}.")
        if self.inputs or self.input_file:
            text = interpolated(text, inputs)
        elif keys_in(text):
            note("The task has placeholders and no --input, so they go to the model as they are.")
        checked_input(text)
        if self.workspace is not None:
            options = options | {"folder": str(_folder(self.workspace))}
        for path in filter(None, [self.output_file, self.raw_out]):
            if path.is_dir() or not os.access(_folder(str(path.parent)), os.W_OK):
                raise BadInput(f"{path} cannot be written. Name a file in a folder of yours.")
        if self.output_file and (schema := runner.agent.spec.outputSchema) is not None:
            options = options | {"output": checked_callers(schema)}
        task_id = id or new_id()
        session = checked_name("session's id", self.resume or f"s_{digest_of(task_id)[:24]}")
        return Turn(runner, session, text, task_id, options, wait)

    def _show(self, each: "JsonObject") -> None:
        from acc_ray.adl.events import DELTA
        from acc_ray.core.values import as_text
        from acc_ray.journal.home import open_private

        if each["type"] == DELTA:
            return
        if self.raw_out:
            with os.fdopen(open_private(self.raw_out), "a", encoding="utf-8") as file:
                file.write(as_text(each) + "\n")
        if self.ndjson:
            return say_json(each, indent=-1)
        shown: JsonObject = {key: each[key] for key in ("ts", "selfReported") if key in each}
        shown |= {"sessionId": each["sessionId"]} if each["type"] == "session.started" else {}
        return say(f"[{each['type']}] {as_text(each['data'] | shown)}")


def chat_through_adapter(runner: "Runner", team: "acc.Collective", session: str, principal: str | None) -> int:
    from acc_ray.client.channel import new_id

    async def tell(turn: Turn) -> None:
        async for each in turn.envelopes(team):
            if each["type"] in ("error", "warning"):
                note(str(each["data"].get("message")))
        if turn.output is not None:
            say(turn.output)

    note(f"Session {session} with {runner.role}, whose runtime passes no gate.")
    code = 0
    while (line := read_line("> " * sys.stdin.isatty())) not in (None, "/exit", "/quit"):
        try:
            if line:
                asyncio.run(tell(turn := Turn(runner, session, line, new_id(), {"principal": principal})))
                code = max(code, turn.code)
        except KeyboardInterrupt:
            note("\nCancelled.")
    return 0 if sys.stdin.isatty() else code


def _cancel(team: "acc.Collective", turn: Turn) -> None:
    with suppress(acc.NotFound):
        team.task(turn.id).cancel()


def _folder(given: str) -> Path:
    try:
        if not given:
            raise BadInput("--workspace takes a folder.")
        Path(given).mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"{given} cannot be a folder: {error.strerror}.") from None
    return Path(given).resolve()
