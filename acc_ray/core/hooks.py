"""Webhooks, and their signatures: those of Standard Webhooks, and Slack's."""

import hmac
from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Literal, Self, get_args

from pydantic import Field, model_validator

from acc_ray.core.errors import suggest
from acc_ray.core.hosts import check_server_url
from acc_ray.core.roles import Mode
from acc_ray.core.spec import LOWER, NAMES, SecretName, Spec

Topic = Literal[
    "decision.requested",
    "task.completed",
    "task.failed",
    "task.blocked",
    "task.cancelled",
    "stop.changed",
    "agent.moved",
    "drive.changed",
]
TOPICS = get_args(Topic)
TOLERANCE = 300  # seconds between a signature's time and ours
SHORTEST_SECRET = 16


class Hook(Spec):
    """Inbound, it gives each signed request to a `role`. Outbound, it posts events to a `url`."""

    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,62}$")]
    format: Annotated[Literal["generic", "slack"], LOWER] = "generic"
    secret_env: SecretName | None = None
    role: str | None = None
    prompt: Annotated[str, Field(max_length=10_000)] = ""  # stands before the body
    mode: Mode | None = None
    url: str | None = None
    url_env: SecretName | None = None  # for a URL that is itself a secret, as Slack's are
    on: Annotated[Sequence[str], NAMES] = ("decision.requested",)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if sum(map(bool, (self.role, self.url, self.url_env))) != 1:
            raise ValueError("a hook takes one of role, which makes it inbound, url and url_env.")
        if not (self.secret_env or self.url_env):
            raise ValueError("a hook needs secret_env, the name of the variable that holds its signing secret.")
        if "on" in self.model_fields_set if self.role else (self.prompt or self.mode):
            raise ValueError("prompt and mode go with a role, and `on` goes with a URL.")
        if self.url:
            check_server_url(self.url, "url must be like https://example.org/hook.", "url_env")
            if "hooks.slack.com" in self.url:
                raise ValueError("the URL is journaled, and Slack's are secrets. Use url_env.")
        for topic in self.on or [""]:
            if topic not in TOPICS:
                raise ValueError(f"there is no event {topic!r}. {suggest(topic, TOPICS)}")
        return self

    @property
    def secret_names(self) -> list[str]:
        return [*filter(None, [self.secret_env, self.url_env])]

    def is_signed(self, secret: str, headers: Mapping[str, str], body: bytes, now: float) -> bool:
        if self.format == "slack":
            sent_at, given = headers.get("x-slack-request-timestamp", ""), [headers.get("x-slack-signature", "")]
            right = "v0=" + hmac.new(secret.encode(), f"v0:{sent_at}:".encode() + body, "sha256").hexdigest()
        else:
            sent_at, given = headers.get("webhook-timestamp", ""), headers.get("webhook-signature", "").split()
            right = signed_headers(secret, id := headers.get("webhook-id", ""), sent_at, body)["webhook-signature"]
            given = given if id and "." not in id else []  # with a dot, one signature would fit several ids
        is_fresh = sent_at.isdecimal() and len(sent_at) < 12 and abs(now - int(sent_at)) <= TOLERANCE
        return is_fresh and any(hmac.compare_digest(each.encode(), right.encode()) for each in given)


def signed_headers(secret: str, id: str, sent_at: str, body: bytes) -> dict[str, str]:
    key = secret.encode()
    if secret.startswith("whsec_"):
        with suppress(ValueError):
            key = b64decode(secret.removeprefix("whsec_") + "==")
    signature = b64encode(hmac.digest(key, f"{id}.{sent_at}.".encode() + body, "sha256")).decode()
    return {"webhook-id": id, "webhook-timestamp": sent_at, "webhook-signature": f"v1,{signature}"}
