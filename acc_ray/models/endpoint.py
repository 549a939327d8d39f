"""A model server over HTTP: one pool of connections, bounded replies, and errors that say what to do.

It uses aiohttp's connector and parser without its session, which builds each request anew at twice the cost.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple, TypeVar
from urllib.request import getproxies, proxy_bypass

import aiohttp
from aiohttp.connector import Connection
from aiohttp.http import HttpProcessingError
from yarl import URL

from acc_ray.core.errors import ModelError
from acc_ray.core.models import Model
from acc_ray.core.values import Json, parse_json
from acc_ray.models import failures

MAX_REPLY_BYTES = 32 * 2**20
CONNECT_TIMEOUT = 10.0  # a host that is switched off must not hold a failover up for long
END_TIMEOUT = 0.1
_T = TypeVar("_T")


class Response(NamedTuple):
    status: int
    headers: Mapping[str, str]
    content: aiohttp.StreamReader
    on_piece: Callable[[], None]


class Endpoint:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._connecting = aiohttp.ClientTimeout(sock_connect=min(CONNECT_TIMEOUT, model.request_timeout_s))
        self._requests: dict[URL, aiohttp.ClientRequest] = {}

    async def send(
        self, url: URL, data: bytes | None, take: Callable[[Response], Awaitable[_T]], stream: bool = False
    ) -> _T:
        """A POST, or with no data a GET. `take` reads a good response, and raises ValueError for a useless one."""
        timeout = self._model.request_timeout_s

        def on_piece() -> None:
            if stream and not deadline.expired():  # it may run long, and only its silences are timed
                deadline.reschedule(asyncio.get_running_loop().time() + timeout)

        try:
            async with asyncio.timeout(timeout) as deadline:
                request = self._requests.get(url) or self._prepare(url)
                connection = await self._pool.connect(request, [], self._connecting)
                try:
                    response = await _ask(connection, request, data, on_piece)
                    if response.status == 200:
                        taken = await take(response)
                        connection.release()
                        return taken
                    text = (await read(response)).decode(errors="replace")
                finally:
                    connection.close()  # which, after a cancel, is what makes the server stop generating
        except HttpProcessingError as error:
            raise failures.unusable(self._model, " ".join(error.message.split())) from None
        except (aiohttp.ClientError, OSError) as error:
            raise failures.unreachable(self._model, error) from None
        except ValueError as error:
            raise failures.unusable(self._model, error) from None
        if response.status == 401:  # the key's file may have been renewed
            self._requests.clear()
        raise failures.of_status(self._model, response.status, text, response.headers)

    async def close(self) -> None:
        if pool := vars(self).get("_pool"):
            await pool.close()

    @cached_property
    def _pool(self) -> aiohttp.TCPConnector:
        return aiohttp.TCPConnector(limit=0)

    def _prepare(self, url: URL) -> aiohttp.ClientRequest:
        key, proxy = failures.api_key(self._model), proxy_for(str(url))
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        self._requests[url] = aiohttp.ClientRequest(
            "GET", url, headers=headers, loop=asyncio.get_running_loop(), proxy=URL(proxy) if proxy else None
        )
        return self._requests[url]


async def _ask(
    connection: Connection, request: aiohttp.ClientRequest, data: bytes | None, on_piece: Callable[[], None]
) -> Response:
    if (protocol := connection.protocol) is None or protocol.transport is None or connection.closed:
        raise aiohttp.ServerDisconnectedError
    if protocol.should_close:
        raise ValueError("it spoke before it was asked")  # which would pass for the answer to this request
    target = request.url if request.proxy and not request.is_ssl() else request.url.raw_path_qs
    headers = "".join([f"{name}: {value}\r\n" for name, value in request.headers.items()])
    method, body = ("GET", b"") if data is None else ("POST", data)
    protocol.set_response_params(read_until_eof=True)
    protocol.transport.write(
        f"{method} {target} HTTP/1.1\r\n{headers}Content-Length: {len(body)}\r\n\r\n".encode() + body
    )
    while True:
        message, content = await protocol.read()
        on_piece()
        if message.code >= 200:  # else it only says that the answer is on its way
            return Response(message.code, message.headers, content, on_piece)


async def read(response: Response) -> bytes:
    if response.content.is_eof() and response.content.total_bytes <= MAX_REPLY_BYTES:
        return response.content.read_nowait()
    return b"".join([piece async for piece in _pieces(response)])


async def read_json(response: Response) -> Json:
    return parse_json(await read(response))


async def lines(response: Response) -> AsyncIterator[bytes]:
    rest: list[bytes] = []  # joined only at a line's end, or one endless line would be copied again and again
    async for piece in _pieces(response):
        *ended, last = piece.split(b"\n")
        for line in ended:
            yield b"".join([*rest, line]).strip()
            rest = []
        rest.append(last)
    yield b"".join(rest).strip()


async def await_end(response: Response) -> None:
    """After a stream's last event, for a moment: only a body that has ended leaves its connection fit for reuse."""
    with suppress(TimeoutError, aiohttp.ClientError):
        async with asyncio.timeout(END_TIMEOUT):
            await response.content.wait_eof()


def proxy_for(address: str) -> str | None:
    """Looked up once: aiohttp's own lookup takes a thread on every request."""
    url = URL(address)
    local = url.host in ("localhost", "127.0.0.1", "::1")
    proxy = None if local or proxy_bypass(url.host or "") else getproxies().get(url.scheme)
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy  # as curl reads it


async def _pieces(response: Response) -> AsyncIterator[bytes]:
    while piece := await response.content.readany():
        response.on_piece()
        if response.content.total_bytes > MAX_REPLY_BYTES:
            raise ModelError(f"The model's reply is over the limit of {MAX_REPLY_BYTES:,} bytes. Set max_tokens.")
        yield piece
