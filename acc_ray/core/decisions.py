"""Durable questions to a person. An answer is signed, and bound to the digest of what the person saw."""

from msgspec.structs import replace

from acc_ray.core import events as ev
from acc_ray.core.control import Control
from acc_ray.core.keys import OPERATOR, Key
from acc_ray.core.pii import kinds_in
from acc_ray.core.roles import PinnedRole
from acc_ray.core.values import Json, JsonObject, digest_of, words_of

ANSWERS_OF_A_PERSON: dict[ev.DecisionKind, tuple[ev.Answer, ...]] = {
    "approval": ("approved", "rejected"),
    "proposal": ("approved", "rejected"),
    "in_doubt": ("retry", "done", "fail"),
}


class Action(ev.Value, frozen=True):
    """Something that a task is about to do, as the gate and a reviewer see it."""

    kind: str  # "input" (a model call), "tool" or "output"
    subject: str  # which one, within the task
    tool: str
    args: JsonObject
    pin: str = ""

    def digest(self, task_id: str) -> str:
        return digest_of([task_id, self.subject, self.tool, self.args, self.pin])


def text_action(role: PinnedRole, kind: str, subject: str, value: Json) -> Action:
    """The input or the answer, as rules read it."""
    if kind not in role.ruled:
        return Action(kind, subject, kind, {})
    is_plain = kind == "output" and role.output is None and isinstance(value, str)
    args = {"text": value} if is_plain else {"text": words_of(value), "value": value}
    if role.rules_read_pii:
        args["pii"] = " ".join(kinds_in(args["text"], role.pii.kinds))
    return Action(kind, subject, kind, args)


def input_action(role: PinnedRole, request: ev.Request) -> Action:
    """A caller's history and instructions are part of the text, or they would be a way around a rule."""
    action = text_action(role, "input", "input", request.said)
    if request.frame and action.args:
        action.args["value"] = action.args["text"] if isinstance(request.input, str) else request.input
    return action


def plan_action(role: PinnedRole, subject: str, value: Json) -> Action:
    """Its steps' answers have passed their roles' rules, so only a user's policy reads the whole."""
    return Action("output", subject, "plan", {"text": words_of(value), "value": value} if role.has_policy else {})


def asked_digest(task_id: str, asked: ev.DecisionRequested) -> str:
    return Action("", asked.subject, asked.tool, asked.args, asked.pin).digest(task_id)


def sign_answer(key: Key, control: Control, digest: str, answer: ev.DecisionAnswered) -> ev.DecisionAnswered:
    return replace(answer, signature=key.sign(_message(control, digest, answer)))


def is_authentic(control: Control, digest: str, answer: ev.DecisionAnswered) -> bool:
    return control.is_signed_by(OPERATOR, _message(control, digest, answer), answer.signature)


def is_approved(control: Control, digest: str, answer: ev.DecisionAnswered | None) -> bool:
    return answer is not None and answer.answer == "approved" and is_authentic(control, digest, answer)


def _message(control: Control, digest: str, answer: ev.DecisionAnswered) -> bytes:
    return digest_of(["answer", control.uuid, answer.id, digest, answer.answer, answer.by, answer.reason]).encode()
