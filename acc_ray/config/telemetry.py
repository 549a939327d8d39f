"""OpenTelemetry's standard variables."""

import logging
import os
from pathlib import Path

from acc_ray.config.settings import Observability
from acc_ray.core.errors import BadInput
from acc_ray.core.hosts import check_server_url
from acc_ray.core.telemetry import HEADERS, Telemetry, Tracing

_RATIOS = {"always_on": "1", "always_off": "0", "traceidratio": None}
log = logging.getLogger("acc_ray")


def telemetry_of(section: Observability) -> Telemetry:
    """Its fields are set only where the settings say something, be it that there are no traces."""
    said: dict[str, object] = {}
    if (address := section.metrics_address) is not None:
        said["metrics_address"] = _checked_address(address)
    if _variable("SDK_DISABLED").lower() == "true" or "otlp" not in (_variable("TRACES_EXPORTER") or "otlp").lower():
        said["tracing"] = None
    elif _exporter("ENDPOINT"):
        try:
            said["tracing"] = _tracing(section.otel_service_name)
        except ValueError as error:
            raise BadInput(f"The OTEL_* variables: {error}") from None
    return Telemetry().but(**said)


def _tracing(service: str | None) -> Tracing:
    from opentelemetry.sdk.resources import OTELResourceDetector

    endpoint, is_grpc = _exporter("ENDPOINT"), _exporter("PROTOCOL").lower() == "grpc"
    if is_grpc and "://" not in endpoint:
        endpoint = f"{'http' if _exporter('INSECURE').lower() == 'true' else 'https'}://{endpoint}"
    elif not is_grpc and not _variable("EXPORTER_OTLP_TRACES_ENDPOINT"):
        endpoint = f"{endpoint.rstrip('/')}/v1/traces"
    check_server_url(endpoint, "the endpoint must be like http://collector:4318.", HEADERS[1])
    sampler = _variable("TRACES_SAMPLER").lower() or "parentbased_always_on"
    if (kind := sampler.removeprefix("parentbased_")) not in _RATIOS:
        log.warning("The sampler %s is not supported, so every trace is sent.", sampler)
    files = {name: _exporter(name.upper()) for name in ("certificate", "client_certificate", "client_key")}
    resource = {key: str(value) for key, value in OTELResourceDetector().detect().attributes.items()}
    content = _variable("INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT").lower()
    return Tracing(endpoint).but(
        protocol="grpc" if is_grpc else "http/protobuf",
        timeout_s=_exporter("TIMEOUT") or 10,
        gzip=_exporter("COMPRESSION").lower() == "gzip",
        resource={"service.name": service or "acc-ray"} | resource,
        ratio=_RATIOS.get(kind, "1") or _variable("TRACES_SAMPLER_ARG") or 1,
        follows_parent=kind != sampler,
        content=content in ("true", "span_only", "span_and_event"),
        **{name: str(Path(path).absolute()) for name, path in files.items() if path},
    )


def _checked_address(address: str) -> str | None:
    host, _, port = address.rpartition(":")
    if address.lower() == "off":
        return None
    if not port.isdecimal() or not 0 < int(port) < 65_536 or "/" in host:
        raise BadInput(f"metrics_address takes a port, HOST:PORT or off, not {address!r:.60}.")
    return f"{host or '127.0.0.1'}:{port}"


def _exporter(name: str) -> str:
    return _variable(f"EXPORTER_OTLP_TRACES_{name}") or _variable(f"EXPORTER_OTLP_{name}")


def _variable(name: str) -> str:
    return os.environ.get(f"OTEL_{name}", "").strip()
