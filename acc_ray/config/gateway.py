"""The `gateway` section of `acc-config.yaml`."""

from collections.abc import Sequence
from ipaddress import ip_network
from typing import Annotated, Self

from pydantic import Field, model_validator

from acc_ray.core.hosts import check_server_url, place_of
from acc_ray.core.spec import NAMES, SecretName, Spec

Count = Annotated[int, Field(ge=1)]
Seconds = Annotated[float, Field(gt=0, le=10**9)]


class Issuer(Spec):
    """Of JWTs. Its subjects become the principals `NAME:SUBJECT`."""

    name: Annotated[str, Field(pattern=r"^[A-Za-z][\w-]{0,31}$")]
    audience: Annotated[str, Field(min_length=1)]
    issuer: str | None = None  # a JWT-SVID need not name one
    jwks_url: str | None = None
    jwks_file: str | None = None
    claim: str = "sub"
    ca_path: str | None = None
    token_env: SecretName | None = None  # for the request of the keys, as Kubernetes wants

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.name in ("proxy", "hook"):
            raise ValueError(f"the name {self.name!r} is taken. Choose another.")
        if bool(self.jwks_url) == bool(self.jwks_file):
            raise ValueError("an issuer takes either jwks_url or jwks_file.")
        if url := self.jwks_url:
            check_server_url(url, advice := "jwks_url must start with https://, unless it is on loopback.", "token_env")
            if not url.startswith("https:") and place_of(url).host not in ("127.0.0.1", "::1", "localhost"):
                raise ValueError(advice)
        return self


class Proxy(Spec):
    """A reverse proxy that has logged its users in. They become the principals `proxy:USER`."""

    addresses: Annotated[Sequence[str], NAMES, Field(min_length=1)]
    header: str = "X-Forwarded-User"
    secret_env: SecretName | None = None  # which it sends as X-Proxy-Secret

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not all(ip_network(address).prefixlen for address in self.addresses) and not self.secret_env:
            raise ValueError("these addresses would let anyone name any user. Narrow them, or set secret_env.")
        return self


class Gateway(Spec):
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65_535)] = 8080
    public_url: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None
    role: str | None = None  # for a request that names none
    issuers: Sequence[Issuer] = ()
    proxy: Proxy | None = None
    max_body_bytes: Count = 8 * 2**20
    rate_per_second: Annotated[float, Field(gt=0)] = 2000  # this and the next two for each caller
    max_concurrent: Count = 256
    max_sessions: Count = 1000
    max_concurrent_total: Count = 1024
    max_concurrent_turns: Count | None = None
    session_ttl_s: Seconds = 7 * 86_400
    answer_within_s: Seconds = 300
    drain_s: Annotated[float, Field(ge=0, le=10**6)] = 25

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.tls_cert) != bool(self.tls_key):
            raise ValueError("TLS takes both a certificate and its key.")
        if len({issuer.name for issuer in self.issuers}) < len(self.issuers):
            raise ValueError("two issuers have one name. Rename one.")
        if self.public_url:
            check_server_url(self.public_url, "public_url must be like https://agents.example.org.", "a token")
        return self
