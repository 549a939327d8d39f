"""The gateway on a socket of its own, with a graceful end."""

import asyncio
import gc
import signal
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ipaddress import ip_address

import uvicorn

from acc_ray.adl.runner import Runner
from acc_ray.client.collective import Collective
from acc_ray.config.gateway import Gateway
from acc_ray.core.errors import AccError, BadInput
from acc_ray.gateway.app import make_app
from acc_ray.gateway.state import State

KEEP_ALIVE = 75  # longer than a client's or a proxy's, so that they are the ones to close


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """It would close the socket at once, where a load balancer should first see /readyz fail."""
        yield


class Server:
    def __init__(self, settings: Gateway) -> None:
        """Binds now, so that a port in use shows before a collective starts."""
        self._settings, self._ending = settings, threading.Event()
        try:
            if settings.tls_cert:
                ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(settings.tls_cert, settings.tls_key, "")
        except OSError as error:
            raise BadInput(f"{settings.tls_cert} and {settings.tls_key} are no certificate and key: {error}") from None
        try:
            family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
            self._socket = socket.create_server((settings.host, settings.port), family=family, backlog=2048)
        except (OSError, TypeError) as error:
            raise AccError(f"Cannot listen on {settings.host}:{settings.port}: {error}. Pass another --port.") from None
        host, port = self._socket.getsockname()[:2]
        self.is_on_loopback = ip_address(host).is_loopback
        self.url = f"http{'s' * bool(settings.tls_cert)}://{f'[{host}]' if ':' in host else host}:{port}"

    def run(self, team: Collective, runner: Runner | None, on_ready: Callable[[], None]) -> None:
        """Until `stop` or, on the main thread, SIGTERM or SIGINT."""
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, lambda *_: self.stop())
            gc.freeze()
            gc.set_threshold(50_000)
        state = State(team, self._settings, runner)
        state.channel.loop.block(self._serve(state, on_ready))  # the client's own loop, which spares each task two hops

    def stop(self) -> None:
        self._ending.set()

    async def _serve(self, state: State, on_ready: Callable[[], None]) -> None:
        settings = self._settings
        config = uvicorn.Config(
            make_app(state),
            ws="none",
            lifespan="off",
            log_level="error",
            access_log=False,
            proxy_headers=False,  # or a caller could pass for the trusted proxy
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE,
            timeout_graceful_shutdown=1,
            ssl_certfile=settings.tls_cert,
            ssl_keyfile=settings.tls_key,
        )
        serving = asyncio.create_task((server := _Uvicorn(config)).serve([self._socket]))
        while not (server.started or serving.done()):
            await asyncio.sleep(0.01)
        on_ready()
        while not (self._ending.is_set() or serving.done()):
            await asyncio.sleep(0.05)
        state.is_draining, deadline = True, time.monotonic() + settings.drain_s
        self._ending.clear()  # a second signal cuts the wait short
        while state.in_flight and time.monotonic() < deadline and not self._ending.is_set():
            await asyncio.sleep(0.05)
        state.is_cut = True
        for wait in (wait for wait in state.waits if not wait.expired()):
            wait.reschedule(0)  # its caller gets the handle, where an error would invite a second task
        server.should_exit = True
        await serving
