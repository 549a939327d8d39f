"""`http_fetch`. The gate judges the URL that the model gave; this guards each redirect and each connection."""

import asyncio
import socket
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any

import aiohttp
from pydantic import AfterValidator, Field
from yarl import URL

from acc_ray.core.errors import ToolError
from acc_ray.core.hosts import is_listed, may_connect, place_of
from acc_ray.governance.secrets import mask
from acc_ray.tools.builtin.pages import text_of

MAX_BYTES = 5 * 2**20
MAX_REDIRECTS = 5
SECONDS = 30
_REDIRECTS = (301, 302, 303, 307, 308)


def checked_url(text: str) -> str:
    """As it will be sent, so that the gate and the HTTP client cannot read different hosts in it."""
    url = URL(text.strip()).with_fragment(None)
    if url.scheme not in ("http", "https") or url.user is not None or url.password is not None:
        raise ValueError("give a URL that starts with http:// or https://, and holds no user name")
    if place_of(str(url)) != (url.raw_host, url.port):
        raise ValueError("its host is not clear")
    return str(url)


class Fetch:
    def __init__(self, destinations: Sequence[str]) -> None:
        self._destinations = destinations

    async def http_fetch(self, url: Annotated[str, Field(max_length=8000), AfterValidator(checked_url)]) -> str:
        """Get the text of a web page or an API."""
        asked = place_of(url)
        try:
            async with asyncio.timeout(SECONDS):
                for _ in range(MAX_REDIRECTS + 1):
                    text, onward = await self._get(url)
                    if onward is None:
                        return text
                    place = place_of(url := onward)
                    is_same = place == asked or (place == (asked.host, 443) and asked.port == 80)
                    if not (is_same or is_listed(place, self._destinations)):
                        raise ToolError(
                            f"It redirects to {url:.2000}, which the role does not list. Fetch that itself."
                        )
        except TimeoutError:
            raise ToolError(f"{url} gave no whole answer in {SECONDS} s.") from None
        except (aiohttp.ClientError, ValueError) as error:
            raise ToolError(f"{url} cannot be fetched: {error}") from None
        raise ToolError(f"It redirects more than {MAX_REDIRECTS} times.")

    async def _get(self, url: str) -> tuple[str, str | None]:
        """The text, or else where it redirects to."""
        guard = partial(self._socket, place_of(url).host)
        connector = aiohttp.TCPConnector(socket_factory=guard, resolver=aiohttp.ThreadedResolver())
        async with (
            aiohttp.ClientSession(connector=connector, headers={"User-Agent": "acc-ray"}) as session,
            session.get(URL(url, encoded=True), allow_redirects=False) as response,
        ):
            if response.status in _REDIRECTS and "Location" in response.headers:
                return "", checked_url(str(URL(url).join(URL(response.headers["Location"]))))
            text = await _text(response)
        if response.status >= 300:
            raise ToolError(f"{url} answered {response.status}. {text:.2000}")
        return text, None

    def _socket(self, host: str, found: Any) -> socket.socket:
        """Called with the very address that is about to be dialled, so a name cannot change after the check."""
        family, kind, protocol, _, (address, port, *_) = found
        if not may_connect(host, address, port, self._destinations):
            # An OSError, so that the name's other addresses are still tried.
            raise OSError(0, f"{address} is not a public address, and the role's destinations do not list it")
        return socket.socket(family, kind, protocol)


async def _text(response: aiohttp.ClientResponse) -> str:
    body = bytearray()
    async for piece in response.content.iter_any():
        body += piece
        if len(body) > MAX_BYTES:
            raise ToolError(f"The page is over the limit of {MAX_BYTES:,} bytes.")
    return mask(await asyncio.to_thread(text_of, bytes(body), response.content_type, response.charset))
