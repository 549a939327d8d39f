"""An agent's `exchange` for callers on its own machine, over a Unix socket, which spares them a Ray call.

The socket is in Linux's abstract namespace, so it leaves no file. Each end talks only to a process of its own user,
who could as well write the journal.
"""

import asyncio
import itertools
import os
import socket
import struct
from collections.abc import Awaitable, Callable
from contextlib import suppress
from hashlib import sha256
from typing import Any

Exchange = Callable[[str, bytes], Awaitable[bytes]]
_HEADER = struct.Struct("!QQ")  # a call's number, and the size of what follows
_CREDENTIALS = struct.Struct("iII")  # process, user and group


async def listen(incarnation: str, exchange: Exchange) -> None:
    """Until it is cancelled, which also ends every connection."""
    callers: set[_AgentsEnd] = set()
    with suppress(OSError):  # not Linux
        loop = asyncio.get_running_loop()
        server = await loop.create_unix_server(lambda: _AgentsEnd(exchange, callers), address_of(incarnation))
        try:
            await asyncio.Event().wait()
        finally:
            server.close()
            for caller in [*callers]:
                caller.transport.abort()


class _End(asyncio.Protocol):
    """Sends and takes numbered messages. A task that reads would print an error when an unclosed handle goes."""

    def connection_made(self, transport: Any) -> None:
        self.transport, self._unread = transport, bytearray()

    def send(self, number: int, message: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(_HEADER.pack(number, len(message)) + message)

    def data_received(self, data: bytes) -> None:
        self._unread += data
        while len(self._unread) >= _HEADER.size:
            number, size = _HEADER.unpack_from(self._unread)
            if len(self._unread) < (end := _HEADER.size + size):
                return
            self.take(number, bytes(self._unread[_HEADER.size : end]))
            del self._unread[:end]

    def take(self, number: int, message: bytes) -> None:
        raise NotImplementedError


class _AgentsEnd(_End):
    def __init__(self, exchange: Exchange, callers: set["_AgentsEnd"]) -> None:
        self._exchange, self._callers = exchange, callers
        self._calls: set[asyncio.Task[None]] = set()

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._callers.add(self)
        if not _is_own_user(transport.get_extra_info("socket")):
            transport.abort()

    def take(self, number: int, message: bytes) -> None:
        self._calls.add(call := asyncio.create_task(self._answer(number, message)))
        call.add_done_callback(self._calls.discard)

    def connection_lost(self, error: Exception | None) -> None:
        self._callers.discard(self)
        for call in self._calls:
            call.cancel()

    async def _answer(self, number: int, message: bytes) -> None:
        client, _, submissions = message.partition(b" ")
        try:
            self.send(number, await self._exchange(client.decode(), submissions))
        except Exception:
            self.transport.abort()  # so that the caller turns to the journal at once
            raise


class _CallersEnd(_End):
    def __init__(self) -> None:
        self.replies: dict[int, asyncio.Future[bytes]] = {}

    def take(self, number: int, message: bytes) -> None:
        if not (reply := self.replies.pop(number)).done():
            reply.set_result(message)

    def connection_lost(self, error: Exception | None) -> None:
        for reply in (reply for reply in self.replies.values() if not reply.done()):
            reply.set_exception(ConnectionError("The agent has gone."))


class Shortcut:
    def __init__(self, incarnation: Callable[[], str]) -> None:
        self._incarnation, self._numbers = incarnation, itertools.count()
        self._end: _CallersEnd | None = None
        self._connecting = asyncio.Lock()

    @property
    def is_open(self) -> bool:
        return self._end is not None and not self._end.transport.is_closing()

    async def open(self) -> bool:
        """False if the agent is elsewhere, another user's, or not listening now."""
        async with self._connecting:
            if not self.is_open and (end := _connected_to(self._incarnation())):
                _, self._end = await asyncio.get_running_loop().create_unix_connection(_CallersEnd, sock=end)
        return self.is_open

    async def exchange(self, client: str, submissions: bytes) -> bytes:
        assert self._end
        self._end.replies[number := next(self._numbers)] = asyncio.get_running_loop().create_future()
        self._end.send(number, b"%b %b" % (client.encode(), submissions))
        return await self._end.replies[number]

    def close(self) -> None:
        if self._end and self.is_open:
            self._end.transport.abort()


def address_of(incarnation: str) -> str:
    return f"\0acc-ray/{sha256(incarnation.encode()).hexdigest()}"


def _connected_to(incarnation: str) -> socket.socket | None:
    """uvloop cannot connect to an abstract address by itself."""
    with suppress(OSError), socket.socket(socket.AF_UNIX) as end:
        end.setblocking(False)
        end.connect(address_of(incarnation))
        if _is_own_user(end):
            return end.dup()
    return None


def _is_own_user(end: socket.socket) -> bool:
    _, user, _ = _CREDENTIALS.unpack(end.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return bool(user == os.geteuid())
