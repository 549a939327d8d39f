"""A model server over HTTP: one pool of connections, bounded replies, and errors that say what to do."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar
from urllib.request import getproxies, proxy_bypass

import aiohttp
from yarl import URL

from acc_ray.core.errors import ModelError
from acc_ray.core.models import Model
from acc_ray.core.values import Json, parse_json
from acc_ray.models import failures

MAX_REPLY_BYTES = 32 * 2**20
CONNECT_TIMEOUT = 10.0  # a host that is switched off must not hold a failover up for long
Response = aiohttp.ClientResponse
_T = TypeVar("_T")


class Endpoint:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._session: aiohttp.ClientSession | None = None
        # A stream may run long, so only its silences are timed.
        connect = min(CONNECT_TIMEOUT, model.request_timeout_s)
        self._whole = aiohttp.ClientTimeout(total=model.request_timeout_s, sock_connect=connect)
        self._streamed = aiohttp.ClientTimeout(sock_connect=connect, sock_read=model.request_timeout_s)

    async def send(
        self, url: URL, data: bytes | None, take: Callable[[Response], Awaitable[_T]], stream: bool = False
    ) -> _T:
        """A POST, or with no data a GET. `take` reads a good response, and raises ValueError for a useless one."""
        method, timeout = "GET" if data is None else "POST", self._streamed if stream else self._whole
        try:
            async with self._http().request(method, url, data=data, timeout=timeout, allow_redirects=False) as response:
                if response.status == 200:
                    return await take(response)
                text = (await read(response)).decode(errors="replace")
        except (aiohttp.ClientError, TimeoutError) as error:
            raise failures.unreachable(self._model, error) from None
        except ValueError as error:
            raise failures.unusable(self._model, error) from None
        if response.status == 401 and (key := failures.api_key(self._model)):  # its file may have been renewed
            self._http().headers["Authorization"] = f"Bearer {key}"
        raise failures.of_status(self._model, response.status, text, response.headers)

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    def _http(self) -> aiohttp.ClientSession:
        if self._session is None:
            key = failures.api_key(self._model)
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0),
                headers={"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {}),
                cookie_jar=aiohttp.DummyCookieJar(),
                proxy=proxy_for(self._model.url),
            )
        return self._session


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


def proxy_for(address: str) -> str | None:
    """Looked up once: aiohttp's own lookup takes a thread on every request."""
    url = URL(address)
    local = url.host in ("localhost", "127.0.0.1", "::1")
    return None if local or proxy_bypass(url.host or "") else getproxies().get(url.scheme)


async def _pieces(response: Response) -> AsyncIterator[bytes]:
    while piece := await response.content.readany():
        if response.content.total_bytes > MAX_REPLY_BYTES:
            raise ModelError(f"The model's reply is over the limit of {MAX_REPLY_BYTES:,} bytes. Set max_tokens.")
        yield piece
