"""Sending spans to an OTLP receiver, over HTTP or gRPC."""

import gzip
import ssl
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.util.re import parse_env_headers

from acc_ray.core.errors import AccError
from acc_ray.core.telemetry import HEADERS, Tracing
from acc_ray.governance import secrets
from acc_ray.models.endpoint import proxy_for


class Unwanted(AccError):
    """The receiver would never take this request."""


async def send(tracing: Tracing, request: ExportTraceServiceRequest) -> None:
    """Raises ConnectionError if it is worth sending again."""
    headers = dict(parse_env_headers(next(filter(None, map(secrets.read, HEADERS)), ""), liberal=True))
    try:
        await (_over_grpc if tracing.protocol == "grpc" else _over_http)(tracing, request, headers)
    except (aiohttp.ClientError, OSError) as error:
        raise ConnectionError(f"{tracing.endpoint}: {str(error) or 'no answer in time'}") from None


async def _over_http(tracing: Tracing, request: ExportTraceServiceRequest, headers: dict[str, str]) -> None:
    body, headers = request.SerializeToString(), headers | {"content-type": "application/x-protobuf"}
    if tracing.gzip:
        body, headers["content-encoding"] = gzip.compress(body, 1), "gzip"
    async with aiohttp.request(
        "POST",
        tracing.endpoint,
        data=body,
        headers=headers,
        timeout=aiohttp.ClientTimeout(tracing.timeout_s),
        proxy=proxy_for(tracing.endpoint),
        allow_redirects=False,
        ssl=_tls(tracing),
    ) as response:
        if response.status >= 300:
            raise (Unwanted if response.status == 413 else OSError)(f"it answered {response.status}")


def _tls(tracing: Tracing) -> ssl.SSLContext | bool:
    if not (tracing.certificate or tracing.client_certificate):
        return True
    context = ssl.create_default_context(cafile=tracing.certificate)
    if tracing.client_certificate:
        context.load_cert_chain(tracing.client_certificate, tracing.client_key)
    return context


async def _over_grpc(tracing: Tracing, request: ExportTraceServiceRequest, headers: dict[str, str]) -> None:
    import grpc
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import TraceServiceStub

    url, compression = urlsplit(tracing.endpoint), grpc.Compression.Gzip if tracing.gzip else None
    if url.scheme == "https":
        files = (tracing.certificate, tracing.client_key, tracing.client_certificate)
        credentials = grpc.ssl_channel_credentials(*(file and Path(file).read_bytes() for file in files))
        channel = grpc.aio.secure_channel(url.netloc, credentials, compression=compression)
    else:
        channel = grpc.aio.insecure_channel(url.netloc, compression=compression)
    try:
        async with channel:
            await TraceServiceStub(channel).Export(request, metadata=[*headers.items()], timeout=tracing.timeout_s)  # type: ignore[no-untyped-call]
    except grpc.aio.AioRpcError as error:
        raise (Unwanted if "larger than max" in str(error.details()) else OSError)(error.code().name) from None
