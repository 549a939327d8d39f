"""MCP servers, as an operator declares them."""

import re
import shlex
from collections.abc import Sequence
from typing import Annotated, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from acc_ray.core.credentials import credential_in
from acc_ray.core.hosts import check_server_url
from acc_ray.core.spec import Effect, Risk, SecretName, Spec
from acc_ray.core.values import digest_of


class McpTool(Spec):
    """What the operator says of one tool. The server's own hints count for nothing."""

    effect: Effect = "write"
    risk: Risk = "medium"
    idempotent: bool = False
    polling: bool = False
    untrusted_output: bool = True
    destination: str | None = None
    timeout: Annotated[float, Field(gt=0)] = 300


class McpServer(Spec):
    """A program to start (`command`), or a server that runs already (`url`)."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    name: Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_-]{0,31}$")]
    command: Annotated[Sequence[str], BeforeValidator(lambda c: shlex.split(c) if isinstance(c, str) else c)] = ()
    cwd: str | None = None
    env: dict[str, str] = Field(default_factory=dict)
    secrets: Sequence[SecretName] = ()  # handed to the program as variables
    url: str | None = None
    token_env: SecretName | None = None  # sent as a bearer token
    allowed_tools: Sequence[str] | None = None
    denied_tools: Sequence[str] = ()
    tools: dict[str, McpTool] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("an MCP server takes either a command or a url.")
        if self.url:
            check_server_url(self.url, "url must be like https://example.org/mcp.", "token_env")
        if (self.secrets or self.env or self.cwd) if self.url else self.token_env:
            raise ValueError("cwd, env and secrets go with a command, and token_env goes with a url.")
        if risky := [name for name, value in self.env.items() if credential_in(name, value)]:
            raise ValueError(f"env is journaled, and {risky[0]} looks like a credential. Name it under secrets.")
        return self

    @property
    def secret_names(self) -> tuple[str, ...]:
        return (*self.secrets, *filter(None, [self.token_env]))

    @property
    def digest(self) -> str:
        return digest_of(self.model_dump(mode="json"))


def local_name(server: str, tool: str) -> str:
    """Model APIs allow fewer characters in a tool's name than MCP does."""
    name = f"{server}__{tool}"
    safe = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    return name if safe == name and len(name) <= 64 else f"{safe[:57]}_{digest_of(name)[:6]}"
