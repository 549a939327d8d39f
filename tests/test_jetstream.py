"""The bridge over a real hub and leaf, as `acc bridge init` sets them up."""

import asyncio
import json
import socket
from contextlib import ExitStack

import nats
import partition
import psutil
import pytest
from helpers import cli, missing, said, until, write
from rig import broker, write_nats

import acc_ray as acc
from acc_ray.bridge import jetstream
from acc_ray.bridge.server import find_program
from acc_ray.runtime.holder import free_port, listens
from acc_ray.testing import ScriptedModel, local

EXPERT = acc.Role("expert", memory=False)


@pytest.fixture(autouse=True)
def installed():
    try:
        find_program()
    except acc.BadInput as error:
        missing(str(error))


@pytest.fixture
def linked(tmp_path, monkeypatch):
    """A hub and an edge, which run their own servers, and the folder of a second edge."""

    async def no_ray(name, envelope):
        raise ConnectionError("another cluster")

    monkeypatch.setattr(local, "_call_peer", no_ray)
    with ExitStack() as stack:
        stack.callback(write_nats(tmp_path / "nats", ["edge", "other"]).close)
        hub, edge = (
            stack.enter_context(
                acc.testing.start(
                    [EXPERT], ScriptedModel(said), name=name, nats=acc.Nats(folder=f"nats/{name}", run_server=True)
                )
            )
            for name in ("hub", "edge")
        )
        edge.join(hub.invite("edge", ["expert"]))
        until(lambda: edge.peers()[0].via == "nats")
        yield hub, edge


def test_the_largest_input_crosses_in_chunks_and_a_server_that_dies_comes_back(linked):
    _, edge = linked
    large = "x" * (4 * 2**20 - 2)
    assert edge.submit("hub/expert", large).result(60).output == large
    servers = [child for child in psutil.Process().children() if child.name() == "nats-server"]
    for server in servers:
        server.kill()
    assert (len(servers), edge.submit("hub/expert", "go").result(60).output) == (2, "go")


def test_one_edge_cannot_read_or_write_anothers_subjects_even_as_root_of_its_own_leaf(linked, tmp_path):
    hub, edge = linked
    folder = tmp_path / "nats" / "other"
    conf = json.loads((folder / "nats.conf").read_text())
    write(folder / "nats.conf", json.dumps({key: value for key, value in conf.items() if key != "authorization"}))
    hub.invite("other", ["expert"])
    leaf, heard = broker(folder), []

    async def listen():
        client = await nats.connect(f"nats://{conf['listen']}", inbox_prefix=jetstream.inbox_of("other"))

        async def keep(message):
            heard.append(message)

        async def is_taken(subject, body=b""):
            try:
                return bool(await client.request(subject, body, timeout=0.7))
            except (nats.errors.NoRespondersError, nats.errors.TimeoutError):
                return False

        while not await is_taken(jetstream.subject("other", "hub")):  # which shows that its link is up
            await asyncio.sleep(0.1)
        for subject in ("acc.bridge.*.edge.>", "acc.bridge.edge.>", "_INBOX_edge.>", "_INBOX_hub.>"):
            await client.subscribe(subject, cb=keep)
        await asyncio.sleep(0.3)
        await edge.arun("hub/expert", "go")
        await client.drain()
        client = await nats.connect(f"nats://{conf['listen']}", inbox_prefix=jetstream.inbox_of("other"))
        tried = [
            jetstream.pull_subject("edge", "hub"),
            "$JS.hub.API.STREAM.INFO.ACC_edge",
            jetstream.subject("edge", "hub"),
        ]
        taken = [await is_taken(subject, b'{"batch":1,"no_wait":true}') for subject in tried]
        await client.close()
        return taken

    try:
        until(lambda: listens(conf["listen"]))
        assert (asyncio.run(asyncio.wait_for(listen(), 60)), heard) == ([False] * 3, [])
    finally:
        leaf.kill()


def test_init_keeps_its_keys_when_an_edge_is_added_and_up_says_how_to_get_the_server(tmp_path, monkeypatch):
    cli("bridge", "init", "--host", "hub.example.org", "--edge", "a")
    before = {path: path.read_bytes() for path in (tmp_path / "nats" / "a").iterdir()}
    cli("bridge", "init", "--host", "hub.example.org", "--edge", "b")
    assert all(path.read_bytes() == content and not path.stat().st_mode & 0o077 for path, content in before.items())
    assert len(json.loads((tmp_path / "nats" / "sol-01" / "nats.conf").read_text())["authorization"]["users"]) == 3
    monkeypatch.setattr("shutil.which", lambda *given, **more: None)
    with pytest.raises(acc.BadInput, match="apt install nats-server"):
        acc.testing.start([EXPERT], ScriptedModel(), nats=acc.Nats(folder="nats/a", run_server=True))


def test_two_clusters_lose_and_repeat_nothing_under_faults():
    found = partition.main(600, 1, ["store wiped", "hub's cluster killed", "edge's cluster killed"])
    assert [found[key] for key in ("right answers", "accepted once", "answered once", "both journals verify")] == [
        600,
        600,
        600,
        True,
    ]


def test_calls_go_both_ways_and_an_edge_can_leave_and_join_again(linked):
    hub, edge = linked
    hub.join(edge.invite("hub", ["expert"]))
    assert hub.submit("edge/expert", "down").result(30).output == "down"
    edge.remove_peer("hub")
    edge.join(hub.invite("edge", ["expert"]))
    assert edge.submit("hub/expert", "up").result(30).output == "up"


def test_a_server_that_cannot_start_shows_in_the_status(monkeypatch):
    monkeypatch.setattr("acc_ray.runtime.bridge.SILENCE", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cli(
            "bridge",
            "init",
            "--host",
            "127.0.0.1",
            "--edge",
            "a",
            "--port",
            free_port(),
            "--leaf-port",
            taken.getsockname()[1],
        )
        with acc.testing.start([EXPERT], ScriptedModel(), nats=acc.Nats(folder="nats/sol-01", run_server=True)) as hub:
            until(lambda: "address already in use" in hub.status().nats_problem)
            assert not hub.status().healthy
