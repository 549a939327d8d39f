"""What a model server sees of our HTTP, and which of its habits we bear."""

import gzip
import json
import os
import socket
import ssl
import subprocess
import sys
import time

import pytest
from helpers import ChatServer, certify_loopback, completion, ending, until

import acc_ray as acc
from acc_ray.models.endpoint import MAX_REPLY_BYTES

BODY = json.dumps(completion("hello")).encode()


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(10)
        yield listener


@pytest.fixture
def team(start, listener):
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
    return start(on=acc.Model("openai_compat", model="m", base_url=url, max_retries=0))


def asked(listener):
    connection = listener.accept()[0]
    connection.settimeout(10)
    assert connection.recv(2**16).startswith(b"POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1:")
    return connection


def whole(body=BODY, more=b""):
    return b"HTTP/1.1 200 OK\r\n%bContent-Length: %d\r\n\r\n%b" % (more, len(body), body)


@pytest.mark.parametrize(
    "reply",
    [
        pytest.param(whole(), id="plain"),
        pytest.param(b"HTTP/1.1 103 Early Hints\r\n\r\n" + whole(), id="after a hint"),
        pytest.param(whole(gzip.compress(BODY), b"Content-Encoding: gzip\r\n"), id="gzip"),
        pytest.param(
            b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (len(BODY), BODY),
            id="chunked",
        ),
    ],
)
def test_a_connection_serves_the_next_call_too(team, listener, reply):
    first = team.submit("clerk", "one")
    with asked(listener) as connection:
        connection.sendall(reply)
        assert first.result(10).output == "hello"
        second = team.submit("clerk", "two")
        assert b"two" in connection.recv(2**16)
        connection.sendall(reply)
        assert second.result(10).output == "hello"


def test_a_connection_that_the_server_closed_is_not_used_again(team, listener):
    for _ in range(2):
        task = team.submit("clerk", "go")
        with asked(listener) as connection:
            connection.sendall(whole(more=b"Connection: close\r\n"))
            assert task.result(10).output == "hello"


def test_a_reply_that_nobody_asked_for_answers_no_later_task(team, listener):
    first = team.submit("clerk", "one")
    with asked(listener) as connection:
        connection.sendall(whole())
        assert first.result(10).output == "hello"
        connection.sendall(whole())
        assert "before it was asked" in ending(team).detail


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (b"HTTP/1.1 102 Processing\r\n\r\n", "no answer in 1 s"),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n{\r\nzz\r\n", "The model"),
        (b"SSH-2.0\r\n\r\n", "no usable reply"),
    ],
    ids=["a promise", "a bad chunk", "no HTTP"],
)
def test_a_stream_that_goes_nowhere_ends_with_its_cause(start, listener, reply, cause):
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
    model = acc.Model("openai_compat", model="m", base_url=url, max_retries=0, request_timeout_s=1)
    task = start(on=model).submit("clerk", "go")
    with asked(listener) as connection:
        for piece in reply.partition(b"zz"):
            connection.sendall(piece)
            time.sleep(0.05)
        until(lambda: task.state == "failed")
    assert cause in task.peek().detail


def test_a_stream_is_over_at_its_last_event_though_the_body_stays_open(team, listener):
    event = json.dumps({"choices": [{"delta": {"content": "hello"}, "finish_reason": "stop"}]})
    task = team.submit("clerk", "go")
    with asked(listener) as connection:
        head = "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n"
        connection.sendall(f"{head}data: {event}\n\ndata: [DONE]\n\n".encode())
        assert task.result(10).output == "hello"


def test_a_cancel_hangs_up_so_that_the_server_stops_generating(team, listener):
    task = team.submit("clerk", "go")
    with asked(listener) as connection:
        task.cancel()
        assert connection.recv(1) == b""
    until(lambda: task.state == "cancelled")


def test_the_limit_on_a_reply_counts_what_it_unpacks_to(start, server):
    server.script.append((200, {"Content-Encoding": "gzip"}, gzip.compress(b" " * 2 * MAX_REPLY_BYTES, 1)))
    assert "over the limit" in ending(start(on=server.model(max_retries=0))).detail


@pytest.mark.parametrize("scheme", ["http://", ""])
def test_a_proxy_gets_the_whole_address_and_its_login(start, server, monkeypatch, scheme):
    monkeypatch.setenv("http_proxy", f"{scheme}bob:pw@127.0.0.1:{server.server_port}")
    monkeypatch.setenv("no_proxy", "")
    assert start(on=server.model().but(base_url="http://model.invalid/v1")).run("clerk", "hi").output == "answer: hi"
    assert (server.headers[0]["Host"], server.headers[0]["Proxy-Authorization"]) == ("model.invalid", "Basic Ym9iOnB3")


def test_tls_is_verified_against_the_authorities_that_the_environment_names(start):
    certify_loopback()
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain("cert.pem", "key.pem")
    with ChatServer(tls=context) as server:
        assert "certificate" in ending(start(on=server.model(max_retries=0))).detail
        program = f"""import acc_ray as acc
model = acc.Model("openai_compat", model="m", base_url={server.url!r})
with acc.testing.start([acc.Role("clerk", memory=False)], model) as team:
    print(team.run("clerk", "hi").output)"""
        trusting = os.environ | {"SSL_CERT_FILE": "cert.pem"}
        assert subprocess.check_output([sys.executable, "-c", program], env=trusting) == b"answer: hi\n"
