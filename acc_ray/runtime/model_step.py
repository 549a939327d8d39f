"""The step that calls the model."""

import asyncio
import math
import random
import time
from collections.abc import Sequence

from acc_ray.core import events as ev
from acc_ray.core.errors import ContextOverflow, ModelBusy, ModelError
from acc_ray.core.prompts import Prompt, Reply, conversation, exchange_of, room_for, size_of
from acc_ray.core.roles import READ_RESULT
from acc_ray.core.steps import end, may_show_early, missing_tools
from acc_ray.core.task import TaskState, apply
from acc_ray.core.text_calls import may_become_calls, recover_calls
from acc_ray.journal.commit import Write
from acc_ray.runtime.clearance import rule_on, text_action, withhold
from acc_ray.runtime.desk import Kit
from acc_ray.runtime.ownership import Owned

STREAM_INTERVAL = 0.05
SMALL_REMAINDER = 2048  # a larger max_tokens is more than some servers accept
BUSY_PAUSE = (2.0, 6.0)  # when a rate-limiting server names none


async def call_model(owned: Owned, history: Sequence[TaskState]) -> None:
    if owned.desk.kit.role.setpoints.rate_limit_rpm:
        with owned.limited(math.inf):
            await owned.desk.pace_model_call()
    kit, task = owned.desk.kit, owned.task
    if owned.interrupted or isinstance(kit.loaded, str):
        return
    action = text_action(kit, "input", "input", task.request.input)
    ruling = await rule_on(kit, task, action)
    if ruling.verdict != "allow":
        return await owned.commit(withhold(kit, task, action, ruling), ruling.control)
    prompt = _prompt(kit, task, history)
    stream = _Stream(owned, bool(prompt.tools)) if task.accepted.stream and may_show_early(kit.role) else None
    allowed, began, reply = kit.role.budget.seconds - task.spent.seconds, time.monotonic(), None
    try:
        with owned.limited(allowed):
            try:
                reply = await kit.backend.reply(prompt, stream.on_text if stream else None)
            finally:
                if stream:
                    stream.close(keep=reply is None)
    except ModelError as error:
        return await _recover(owned, kit, history, prompt, error)
    seconds = time.monotonic() - began
    if reply:
        owned.note(_replied(kit, task, reply, round(seconds, 4), ruling))
    else:
        owned.note(ev.ModelInterrupted(seconds, ruling))


def _prompt(kit: Kit, task: TaskState, history: Sequence[TaskState]) -> Prompt:
    role, tools = kit.role, kit.role.tools
    if task.has_artifacts or any(earlier.has_artifacts for earlier in history):
        tools = (*tools, kit.toolbox.tools[READ_RESULT].spec)
    messages = conversation(kit.system, [*map(exchange_of, history)], task, room_for(role, task, tools))
    left = role.budget.tokens - task.spent.total_tokens
    max_tokens = left if left < (role.model.max_tokens or SMALL_REMAINDER) else role.model.max_tokens
    return Prompt(messages, tools, role.output, missing_tools(task, role), max_tokens, role.model.temperature)


def _replied(kit: Kit, task: TaskState, reply: Reply, seconds: float, ruling: ev.Ruling) -> ev.ModelReplied:
    text, raws = reply.text, reply.calls
    recovered = recover_calls(text) if kit.role.tools and not raws else ()
    # Under an output schema, JSON that names none of the tools is the answer.
    if any(not kit.role.output or raw.tool in kit.role.tool_named for raw in recovered):
        text, raws = "", recovered
    calls = kit.toolbox.calls_of(raws, len(task.turns) + 1, reply.truncated) if raws else ()
    usage = ev.Usage(reply.input_tokens, reply.output_tokens, 1, seconds)
    return ev.ModelReplied(text, calls, usage, ruling, reply.truncated)


async def _recover(owned: Owned, kit: Kit, history: Sequence[TaskState], prompt: Prompt, error: ModelError) -> None:
    task = owned.task
    if isinstance(error, ModelBusy):
        pause = random.uniform(*BUSY_PAUSE) if error.retry_after is None else error.retry_after
        await owned.commit([ev.TaskParked("rate_limited", str(error), time.time() + max(pause, 0.1))])
    elif isinstance(error, ContextOverflow):
        size = size_of(prompt.messages)
        shrunk = ev.ContextShrunk(size // 2)
        # The task's own text is cut once. Earlier turns go on being dropped, or a long session would stay stuck.
        may_shrink = not task.just_shrunk or len(prompt.messages) > len(_prompt(kit, task, ()).messages)
        if may_shrink and size_of(_prompt(kit, apply(task, shrunk), history).messages) < size:
            return owned.note(shrunk)
        detail = f"{error} Shorten the input, lower max_result_chars or set the model's context_window."
        await owned.commit(end(task, kit.role, "failed", "context_overflow", detail))
    else:
        await owned.commit(end(task, kit.role, "failed", "model_error", str(error)))


class _Stream:
    """Journals text as it comes, in few events. Whatever a client has seen is then on disk."""

    def __init__(self, owned: Owned, has_tools: bool) -> None:
        self._owned, self._has_tools = owned, has_tools
        self._text = self._sent = ""
        self._timer: asyncio.TimerHandle | None = None

    def on_text(self, text: str) -> None:
        self._text = text
        self._timer = self._timer or asyncio.get_running_loop().call_later(STREAM_INTERVAL, self._flush)

    def close(self, keep: bool) -> None:
        if self._timer:
            self._timer.cancel()
        if keep and self._showable():
            self._owned.note(ev.ModelStreamed(0, self._text))

    def _showable(self) -> bool:
        kit = self._owned.desk.kit
        held_back = kit.control.stop or (self._has_tools and may_become_calls(self._text))
        return bool(self._text) and not held_back and may_show_early(kit.role)

    def _flush(self) -> None:
        self._timer = None
        if self._showable():
            offset = len(self._sent) if self._text.startswith(self._sent) else 0
            event, desk, self._sent = ev.ModelStreamed(offset, self._text[offset:]), self._owned.desk, self._text
            write = Write(self._owned.task.id, [event], desk.incarnation, desk.kit.control.version)
            desk.writer.write(write).add_done_callback(self._written)

    def _written(self, write: asyncio.Future[int]) -> None:
        if write.exception():
            self._sent = ""  # the next event starts the text afresh
