"""A gateway on a thread, and its callers."""

import json
import threading
from contextlib import ExitStack, contextmanager

import httpx2

from acc_ray.config.gateway import Gateway


class Door:
    def __init__(self, team, server, stack):
        self.team, self.server, self.url, self._stack = team, server, server.url, stack

    def client(self, token=None, **options):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return self._stack.enter_context(httpx2.Client(base_url=self.url, headers=headers, timeout=30, **options))

    def caller(self, name="alice", rank="requester", **options):
        return self.client(self.team.access.token(name, rank, **options))


@contextmanager
def gateway(team, runner=None, **settings):
    from acc_ray.gateway.server import Server

    server, ready = Server(Gateway(**{"port": 0, "drain_s": 0} | settings)), threading.Event()
    server.thread = threading.Thread(target=server.run, args=(team, runner, ready.set))
    server.thread.start()
    try:
        assert ready.wait(30)
        with ExitStack() as stack:
            yield Door(team, server, stack)
    finally:
        server.stop()
        server.thread.join()


def frames(response):
    """Each server-sent event as its id and its data."""
    fields = {}
    for line in response.iter_lines():
        if line and not line.startswith(":"):
            fields[line.partition(": ")[0]] = line.partition(": ")[2]
        elif fields:
            yield fields.get("id"), fields["data"] if fields["data"] == "[DONE]" else json.loads(fields["data"])
            fields = {}


def chat(text, **more):
    return {"model": "clerk", "messages": [{"role": "user", "content": text}]} | more
