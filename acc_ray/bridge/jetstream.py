"""Envelopes over NATS JetStream: one stream for each recipient. It may lose them all, and nothing is lost for that."""

import asyncio
import logging
import ssl
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.errors import Error as NatsError
from nats.js import api

from acc_ray.bridge.envelope import MAX_BYTES
from acc_ray.bridge.freshness import LIFETIME
from acc_ray.core.peers import Nats

CHUNK_BYTES = 256 * 2**10
CONSUMER = "inbox"
PULL_SECONDS, PULL_MESSAGES = 0.5, 256
SEND_SECONDS, SLOWEST_LINK = 2.0, 16_000  # bytes a second
STREAM_BYTES = 16 * MAX_BYTES
log = logging.getLogger(__name__)


def subject(sender: str, recipient: str) -> str:
    return f"acc.bridge.{sender}.{recipient}.envelope"


def stream_of(name: str) -> str:
    return f"ACC_{name}"


def inbox_of(name: str) -> str:
    return f"_INBOX_{name}"


def pull_subject(name: str, domain: str | None) -> str:
    return f"$JS.{f'{domain}.' if domain else ''}API.CONSUMER.MSG.NEXT.{stream_of(name)}.{CONSUMER}"


class JetStream:
    def __init__(
        self, settings: Nats, name: str, receive: Callable[[bytes], None], guests: Callable[[], Collection[str]]
    ) -> None:
        """Whoever has guests makes their streams and its own, so that a guest needs no right to make one."""
        self._settings, self._name, self._receive, self._guests = settings, name, receive, guests
        self._client = Client()
        self._parts: dict[str, list[bytes]] = {}  # by subject
        self._made: set[str] = set()
        self._error = "it has not connected yet"
        self._loops = [asyncio.create_task(self._run()), asyncio.create_task(self._keep_streams())]

    @property
    def problem(self) -> str:
        return "" if self._client.is_connected else f"NATS at {self._settings.url} cannot be reached: {self._error}"

    async def send(self, to: str, envelope: bytes, confirm: bool) -> None:
        """With `confirm`, it returns once the broker has it. Raises ConnectionError."""
        if self.problem:
            raise ConnectionError(self.problem)
        starts, where = range(0, len(envelope), CHUNK_BYTES), subject(self._name, to)
        try:
            for number, start in enumerate(starts):
                chunk = bytes([number, len(starts)]) + envelope[start : start + CHUNK_BYTES]
                if confirm:
                    await self._client.jetstream().publish(where, chunk, SEND_SECONDS + len(chunk) / SLOWEST_LINK)
                else:
                    await self._client.publish(where, chunk)
        except (NatsError, OSError) as error:
            raise ConnectionError(f"NATS did not take it: {error}") from None

    async def close(self) -> None:
        for loop in self._loops:
            loop.cancel()
        await asyncio.wait(self._loops)
        with suppress(NatsError, OSError, AttributeError):  # the last if it never connected
            await self._client.close()

    async def _run(self) -> None:
        while True:
            try:
                await self._connect()
                await self._pull()
            except (NatsError, OSError, ValueError) as error:
                await self._note(error)
                self._client = Client() if not self._client.is_connected else self._client
                await asyncio.sleep(1)

    async def _connect(self) -> None:
        settings = self._settings
        if not self._client.is_connected:
            await self._client.connect(
                settings.url or "",
                name=self._name,
                inbox_prefix=inbox_of(self._name),
                nkeys_seed=settings.seed_path,
                tls=ssl.create_default_context(cafile=settings.ca_path) if settings.ca_path else None,
                max_reconnect_attempts=-1,
                reconnect_time_wait=1,
                ping_interval=5,
                error_cb=self._note,
            )

    async def _pull(self) -> None:
        """Requests overlap and expire, so one that was lost with a link or a broker holds nothing up."""
        client, inbox = self._client, self._client.new_inbox()
        taking = await client.subscribe(inbox, cb=self._take)
        request = b'{"batch":%d,"expires":%d}' % (PULL_MESSAGES, 3 * PULL_SECONDS * 1e9)
        try:
            while not client.is_closed:
                if client.is_connected:
                    await client.publish(pull_subject(self._name, self._settings.domain), request, inbox)
                else:
                    self._made.clear()  # it may come back with an empty store
                await asyncio.sleep(PULL_SECONDS)
        finally:
            with suppress(NatsError):
                await taking.unsubscribe()

    async def _keep_streams(self) -> None:
        """An edge that has guests of its own may make none, and goes on with those of its hub."""
        while True:
            try:
                if self._client.is_connected:
                    await self._make_streams()
                await asyncio.sleep(PULL_SECONDS / 2)
            except (NatsError, OSError) as error:
                await self._note(error)
                await asyncio.sleep(5)

    async def _make_streams(self) -> None:
        guests, streams = self._guests(), self._client.jetstream(domain=self._settings.domain)
        for name in (
            sorted({self._name, *guests} - self._made, key=self._name.__ne__) if guests else ()
        ):  # its own first
            limits: dict[str, Any] = {"max_age": LIFETIME, "max_bytes": STREAM_BYTES, "discard": api.DiscardPolicy.NEW}
            await streams.add_stream(
                name=stream_of(name), subjects=[subject("*", name)], retention=api.RetentionPolicy.WORK_QUEUE, **limits
            )
            await streams.add_consumer(stream_of(name), durable_name=CONSUMER, max_deliver=1)
            self._made.add(name)

    async def _take(self, message: Msg) -> None:
        if not message.reply:  # word from the server, such as that a request has expired
            if (message.headers or {}).get("Status") == "503":
                self._made.clear()
            return
        await message.ack()
        (number, count), parts = message.data[:2].ljust(2, b"\0"), self._parts.pop(message.subject, [])
        parts = [*parts, message.data[2:]] if number else [message.data[2:]]
        if len(parts) != number + 1 or count * CHUNK_BYTES > MAX_BYTES:  # one was lost, and all will be sent again
            return
        if len(parts) < count:
            self._parts[message.subject] = parts
        else:
            self._receive(b"".join(parts))

    async def _note(self, error: Exception) -> None:
        if (problem := str(error) or type(error).__name__) != self._error:
            log.warning("NATS at %s: %s", self._settings.url, problem)
        self._error = problem
