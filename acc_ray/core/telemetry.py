"""Where a collective's traces and metrics go. It is journaled, and so holds no header."""

from typing import Annotated, Literal

from pydantic import Field

from acc_ray.core.spec import Spec

HEADERS = ("OTEL_EXPORTER_OTLP_TRACES_HEADERS", "OTEL_EXPORTER_OTLP_HEADERS")


class Tracing(Spec):
    endpoint: str
    protocol: Literal["http/protobuf", "grpc"] = "http/protobuf"
    timeout_s: Annotated[float, Field(gt=0)] = 10
    gzip: bool = False
    certificate: str | None = None
    client_certificate: str | None = None
    client_key: str | None = None
    resource: dict[str, str] = Field(default_factory=dict)
    ratio: Annotated[float, Field(ge=0, le=1)] = 1
    follows_parent: bool = True  # in whether a trace is sampled
    content: bool = False
    since: int = 0  # the event at which tracing was turned on


class Telemetry(Spec):
    tracing: Tracing | None = None
    metrics_address: str | None = None
