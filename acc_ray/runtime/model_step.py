"""The step that calls the model."""

import math
import random
import time
from collections.abc import Sequence

from acc_ray.core import events as ev
from acc_ray.core.budgets import left_of, share_of
from acc_ray.core.decisions import input_action
from acc_ray.core.errors import ContextOverflow, ModelBusy, ModelError, ModelStarting
from acc_ray.core.images import Image
from acc_ray.core.memories import Memory
from acc_ray.core.models import EMBEDDED_MODEL, Model
from acc_ray.core.pii import redact, redact_answer
from acc_ray.core.prompts import Prompt, RawCall, Reply, conversation, recollection, room_for, size_of, tokens_in
from acc_ray.core.proposals import INFUSING, PROPOSING
from acc_ray.core.roles import PROPOSALS, READ_RESULT
from acc_ray.core.steps import end, escalation, may_stream, missing_tools
from acc_ray.core.task import TaskState, apply
from acc_ray.core.text_calls import recover_calls, take_markers, take_team_markers
from acc_ray.core.values import as_text
from acc_ray.governance.secrets import mask
from acc_ray.runtime.advice import advice_of, choose_advice
from acc_ray.runtime.clearance import rule_on, withhold
from acc_ray.runtime.desk import Kit
from acc_ray.runtime.ownership import Owned
from acc_ray.runtime.recall_step import recall, recalled_by
from acc_ray.runtime.streaming import Stream

SMALL_REMAINDER = 2048  # a larger max_tokens is more than some servers accept
BUSY_PAUSE = (2.0, 6.0)  # when a rate-limiting server names none


async def call_model(owned: Owned, history: Sequence[TaskState]) -> None:
    recalls = owned.desk.kit.role.memory and not (owned.task.recalled or owned.task.turns)
    if owned.desk.kit.role.setpoints.rate_limit_rpm and not recalls:
        with owned.limited(math.inf):
            await owned.desk.pace_model_call()
    kit, task = owned.desk.kit_for(owned.task.request), owned.task
    if owned.interrupted or isinstance(kit.loaded, str):
        return
    action = input_action(kit.role, task.request)
    upfront = tokens_in(_prompt(owned, kit, kit.models.chain[0], task, history)) if share_of(task, kit.role) else 0
    ruling = await rule_on(kit, task, action, upfront)
    if ruling.verdict != "allow":
        return await owned.commit(withhold(kit, task, action, ruling), ruling.control)
    if recalls:  # only now, since an embedder must not read an input that the gate denies
        return await recall(owned, kit, history, ruling)
    if kit.role.escalate == "always" and (escalated := escalation(task, kit.role, "")):
        return owned.note(escalated[0])
    if not (task.advised or task.attempt) and (advised := choose_advice(owned)):
        return owned.note(advised)
    asked = kit.models.chain[0]

    def prompt_for(model: Model) -> Prompt:
        nonlocal asked
        asked = model
        return _prompt(owned, kit, model, task, history)

    stream = Stream(owned) if may_stream(task, kit.role) else None
    allowed, began, reply = left_of(task, kit.role).millis / 1000, time.monotonic(), None
    try:
        with owned.limited(allowed):
            try:
                reply = await kit.models.reply(prompt_for, stream.on_text if stream else None, owned.note)
            finally:
                if stream:
                    stream.close(keep=reply is None)
    except ModelError as error:
        return await _recover(owned, kit, asked, history, error)
    seconds = time.monotonic() - began
    if reply is None:
        return owned.note(ev.ModelInterrupted(seconds, ruling))
    text, raws = _text_and_calls(kit, reply, [*history, task], owned.memories or ())
    calls = kit.toolbox.calls_of(raws, len(task.turns) + 1, reply.truncated) if raws else ()
    cached = (reply.cache_read_tokens, reply.cache_write_tokens)
    usage = ev.Usage(reply.input_tokens, reply.output_tokens, 1, round(seconds, 4), *cached)
    fallback = "" if asked is kit.models.chain[0] else str(asked)
    name = f"{asked.backend} {asked.model or EMBEDDED_MODEL}"
    return owned.note(ev.ModelReplied(text, calls, usage, ruling, reply.truncated, fallback, name))


def _prompt(owned: Owned, kit: Kit, model: Model, task: TaskState, history: Sequence[TaskState]) -> Prompt:
    role, tools = kit.role, kit.role.tools
    if role.proposes and not any(s.call.tool in PROPOSALS for turn in (*history, task) for s in turn.calls()):
        tools = tuple(tool for tool in tools if tool.name not in PROPOSALS)  # a small model calls whatever it is shown
    if task.has_artifacts or any(earlier.has_artifacts for earlier in history):
        tools = (*tools, kit.toolbox.tools[READ_RESULT].spec)

    def hide(text: str) -> str:
        text = mask(text)  # a secret may have been named only after this text was stored
        return redact(text, role.pii.kinds) if role.pii.input == "redact" else text

    recalled = recollection([*recalled_by(owned, kit), *advice_of(owned)])
    messages = conversation(kit.system, history, recalled, task, room_for(model, task, tools), hide)
    images = {}
    for message in messages:
        if message["content"] and message["role"] != "system":
            message["content"] = hide(message["content"])
        for digest in message.get("images", ()):
            images[digest] = Image.of(owned.desk.journal.artifact(digest))
    left = max(left_of(task, role).tokens - (tokens_in(Prompt(messages, tools)) if share_of(task, role) else 0), 1)
    max_tokens = left if left < (model.max_tokens or SMALL_REMAINDER) else model.max_tokens
    stuck_on = [state.call.tool for turn in task.turns[-1:] for state in turn.calls if state.status == "repeated"]
    require = missing_tools(task, role)
    schema = role.output or task.request.output
    return Prompt(messages, tools, schema, require, max_tokens, model.temperature, images, stuck_on)


def _text_and_calls(
    kit: Kit, reply: Reply, seen: Sequence[TaskState], memories: Sequence[Memory]
) -> tuple[str, Sequence[RawCall]]:
    role, has_schema = kit.role, kit.role.output or seen[-1].request.output
    text, raws = mask(reply.text), [RawCall(raw.tool, mask(raw.arguments), raw.ref) for raw in reply.calls]
    if role.tools and not raws:
        recovered = recover_calls(text) if role.has_own_tools else ()
        # Under an output schema, JSON that names none of the tools is the answer.
        if any(not has_schema or raw.tool in role.tool_named for raw in recovered):
            return "", recovered
        if "[" in text and not (has_schema and text.lstrip().startswith(("{", '"'))):
            results = [call.text for task in seen for call in task.calls()]
            inputs = [as_text(task.request.said) for task in seen]
            read = results + inputs + [memory.text for memory in memories]
            text, marked = take_markers(text, read) if role.has_own_tools else (text, ())
            text, for_team = take_team_markers(text, [*results, inputs[-1], PROPOSING, INFUSING], role, inputs[-1])
            raws += for_team if for_team and for_team[0].routes else [*marked, *for_team]
    return (redact_answer(text, role.pii.kinds) if role.pii.output == "redact" else text), raws


async def _recover(owned: Owned, kit: Kit, model: Model, history: Sequence[TaskState], error: ModelError) -> None:
    task = owned.task
    if isinstance(error, ModelBusy):
        pause = random.uniform(*BUSY_PAUSE) if error.retry_after is None else error.retry_after
        reason = "model_starting" if isinstance(error, ModelStarting) else "rate_limited"
        await owned.commit([ev.TaskParked(reason, str(error), time.time() + max(pause, 0.1))])
    elif isinstance(error, ContextOverflow):
        sent, own = (_prompt(owned, kit, model, task, earlier).messages for earlier in (history, ()))
        shrunk = ev.ContextShrunk(size_of(sent) // 2)
        # The task's own text is cut once. Earlier turns go on being dropped, or a long session would stay stuck.
        may_shrink = not task.just_shrunk or len(sent) > len(own)
        if may_shrink and size_of(_prompt(owned, kit, model, apply(task, shrunk), history).messages) < size_of(sent):
            return owned.note(shrunk)
        detail = f"{error} Shorten the input, lower max_result_chars or set the model's context_window."
        await owned.commit(end(task, kit.role, "failed", "context_overflow", detail))
    else:  # with the control version, so that a cancel that came meanwhile wins
        await owned.commit(end(task, kit.role, "failed", "model_error", str(error)), kit.control.version)
