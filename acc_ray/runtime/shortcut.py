"""An agent's `exchange` for callers on its own machine, over a Unix socket, which spares them a Ray call.

The socket is in Linux's abstract namespace, so it leaves no file. Each end talks only to a process of its own user,
who could as well write the journal.
"""

import asyncio
import itertools
import os
import socket
import struct
from asyncio import StreamReader, StreamWriter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import closing, suppress
from hashlib import sha256

Exchange = Callable[[str, bytes], Awaitable[bytes]]
_HEADER = struct.Struct("!QQ")  # a call's number, and the size of what follows
_CREDENTIALS = struct.Struct("iII")  # process, user and group


async def listen(incarnation: str, exchange: Exchange) -> None:
    """Until it is cancelled, which also ends every connection."""
    callers: set[asyncio.Task[None]] = set()

    def welcome(reader: StreamReader, writer: StreamWriter) -> None:
        callers.add(caller := asyncio.create_task(_serve(reader, writer, exchange)))
        caller.add_done_callback(callers.discard)

    with suppress(OSError):  # not Linux
        server = await asyncio.start_unix_server(welcome, address_of(incarnation))
        try:
            await asyncio.Event().wait()
        finally:
            server.close()
            for caller in callers:
                caller.cancel()


async def _serve(reader: StreamReader, writer: StreamWriter, exchange: Exchange) -> None:
    async def answer(number: int, message: bytes) -> None:
        client, _, submissions = message.partition(b" ")
        _send(writer, number, await exchange(client.decode(), submissions))

    with closing(writer):
        if _is_own_user(writer.get_extra_info("socket")):
            async with asyncio.TaskGroup() as calls:
                async for number, message in _messages(reader):
                    calls.create_task(answer(number, message))


class Shortcut:
    def __init__(self, incarnation: Callable[[], str]) -> None:
        self._incarnation, self._numbers = incarnation, itertools.count()
        self._writer: StreamWriter | None = None
        self._reading: asyncio.Task[None] | None = None
        self._replies: dict[int, asyncio.Future[bytes]] = {}
        self._connecting = asyncio.Lock()

    @property
    def is_open(self) -> bool:
        return self._writer is not None

    async def open(self) -> bool:
        """False if the agent is elsewhere, another user's, or not listening now."""
        async with self._connecting:
            if not self._writer and (end := _connected_to(self._incarnation())):
                reader, self._writer = await asyncio.open_unix_connection(sock=end)
                self._reading = asyncio.create_task(self._read(reader, self._writer))
        return self.is_open

    async def exchange(self, client: str, submissions: bytes) -> bytes:
        assert self._writer
        self._replies[number := next(self._numbers)] = asyncio.get_running_loop().create_future()
        _send(self._writer, number, b"%b %b" % (client.encode(), submissions))
        return await self._replies[number]

    def close(self) -> None:
        if self._writer:
            self._writer.transport.abort()

    async def _read(self, reader: StreamReader, writer: StreamWriter) -> None:
        try:
            async for number, message in _messages(reader):
                if not (reply := self._replies.pop(number)).done():
                    reply.set_result(message)
        finally:
            writer.transport.abort()
            unanswered, self._replies, self._writer = self._replies.values(), {}, None
            for reply in (reply for reply in unanswered if not reply.done()):
                reply.set_exception(ConnectionError("The agent has gone."))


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


def _send(writer: StreamWriter, number: int, message: bytes) -> None:
    if not writer.is_closing():
        writer.write(_HEADER.pack(number, len(message)) + message)


async def _messages(reader: StreamReader) -> AsyncIterator[tuple[int, bytes]]:
    with suppress(asyncio.IncompleteReadError, OSError):
        while True:
            number, size = _HEADER.unpack(await reader.readexactly(_HEADER.size))
            yield number, await reader.readexactly(size)
