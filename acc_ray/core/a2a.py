"""Agents elsewhere that speak A2A, as a role names them."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from acc_ray.core.hosts import check_server_url
from acc_ray.core.spec import Effect, Risk, SecretName, Spec


class A2aAgent(Spec):
    """Its card counts for nothing but its address: what it is for, and what it may do, is the operator's word."""

    name: Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_-]{0,59}$")]
    url: str
    purpose: str = ""
    token_env: SecretName | None = None  # sent as a bearer token
    effect: Effect = "write"
    risk: Risk = "medium"
    timeout: Annotated[float, Field(gt=0)] = 600

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_server_url(self.url, "url must be like https://agent.example.org.", "token_env")
        return self
