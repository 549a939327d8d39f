import socket

import pytest
from helpers import ChatServer

ADDRESSES = {
    "docs.test": ["1.2.3.4"],
    "cdn.docs.test": ["1.2.3.4"],
    "evil.test": ["1.2.3.5"],
    "inside.test": ["127.0.0.1"],
    "both.test": ["127.0.0.1", "1.2.3.4"],
    "localhost": ["127.0.0.1"],
}


@pytest.fixture(autouse=True, scope="session")
def loopback_only():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "test_isolated.py runs these tests"


@pytest.fixture
def resolver(monkeypatch):
    """Names resolve by this table, and numbers as the system reads them."""
    table, real = dict(ADDRESSES), socket.getaddrinfo

    def getaddrinfo(host, port, family=0, type=0, proto=0, flags=0):
        hosts = table.get(host, [host])
        return [found for each in hosts for found in real(each, port, 0, type, proto, socket.AI_NUMERICHOST)]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    # uvloop would look names up in C.
    monkeypatch.setattr(
        "uvloop.Loop.getaddrinfo",
        lambda loop, *a, **k: loop.run_in_executor(None, lambda: getaddrinfo(*a, **k)),
        raising=False,
    )
    return table


@pytest.fixture
def docs(resolver):
    with ChatServer("1.2.3.4", 80) as server:
        yield server


@pytest.fixture
def evil(resolver):
    with ChatServer("1.2.3.5", 80) as server:
        yield server


@pytest.fixture
def inside(resolver):
    with ChatServer("127.0.0.1", 80) as server:
        server.pages["/"] = (200, {}, b"internal")
        yield server
