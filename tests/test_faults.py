"""A full disk, a clock that jumps, a bad model server, a corrupt index, and input past each limit."""

import asyncio
import gzip
import itertools
import resource
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress

import pytest
from helpers import ACC, recalled, said, until, write
from hypothesis import given
from hypothesis import strategies as st
from shop import refunder

import acc_ray as acc
from acc_ray.journal.journal import Journal
from acc_ray.memory.vectors import FLUSH_ROWS
from acc_ray.models.openai_wire import Assembly
from acc_ray.testing import ScriptedModel

CHUNK = b'data: {"choices": [{"delta": {"content": "x"}}]}\n\n'


@contextmanager
def raw_server(pieces, pause):
    def serve():
        with suppress(OSError), listener.accept()[0] as client:
            client.recv(2**16)
            for piece in pieces:
                client.sendall(piece)
                time.sleep(pause)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        yield acc.Model("openai_compat", model="m", base_url=url, max_retries=0, request_timeout_s=1)


def reply(kind, then):
    return itertools.chain([f"HTTP/1.1 200 OK\r\nContent-Type: {kind}\r\n\r\n".encode()], then)


@pytest.mark.parametrize(
    ("pieces", "pause", "reason"),
    [
        pytest.param([b""], 30, "model_error", id="hangs"),
        pytest.param(reply("application/json", itertools.repeat(b" ")), 0.05, "B-seconds", id="trickles a body"),
        pytest.param(reply("text/event-stream", itertools.repeat(CHUNK)), 0.05, "B-seconds", id="trickles for ever"),
        pytest.param(
            reply("text/event-stream", itertools.repeat(b"x" * 2**14)), 0, "model_error", id="floods one line"
        ),
        pytest.param(reply("text/event-stream", [CHUNK]), 0, "model_error", id="breaks off"),
        pytest.param([bytes(range(256))], 0, "model_error", id="speaks no HTTP"),
    ],
)
def test_a_task_ends_whatever_the_model_server_does(start, pieces, pause, reason):
    with raw_server(pieces, pause) as model, pytest.raises(acc.TaskError) as ended:
        start(on=model, budget={"seconds": 2 if reason == "B-seconds" else 20}).submit("clerk", "go").result(30)
    assert ended.value.result.reason == reason


@given(
    st.lists(
        st.sampled_from([CHUNK[6:-2], b"[DONE]", b"{}", b'{"choices": [{"delta": {"tool_calls": [{}]}}]}'])
        | st.binary(max_size=20)
    )
)
def test_any_stream_is_a_reply_or_a_value_error(chunks):
    assembly = Assembly()
    with suppress(ValueError):
        for chunk in chunks:
            assembly.add_chunk(chunk)
        assert assembly.reply(1).text == "x" * chunks.count(CHUNK[6:-2])


@pytest.mark.own_engine
def test_on_a_full_disk_new_work_is_refused_and_running_work_waits(start, shop):
    team = start(*shop.tools(), on=ScriptedModel(refunder))
    shop.hang, task = True, team.submit("clerk", {"order": "A"})
    until(lambda: shop.refunds)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1, limits[1]))  # no file can then be written, as with no space
    try:
        shop.hang = False
        with pytest.raises(acc.AccError, match="its disk"):
            team.submit("clerk", {"order": "B"})
        state = task.state
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (state, task.result(20).output, shop.refunds, team.verify().ok) == ("running", "Done.", [("A", 100)], True)


@pytest.mark.own_engine
def test_a_slow_disk_does_not_hold_the_loop_up(start, monkeypatch):
    team, commit, on_a_thread = start(on=ScriptedModel(said), max_parallel_tasks=4), Journal.commit, []

    def slowly(*arguments, **options):
        on_a_thread.append(threading.current_thread().name.startswith("journal"))
        time.sleep(0.02)
        return commit(*arguments, **options)

    monkeypatch.setattr(Journal, "commit", slowly)
    assert team.map("clerk", map(str, range(60))).summary() == "60 completed"
    assert sum(on_a_thread) > len(on_a_thread) / 2


@pytest.mark.parametrize("jump", [-86_400, 86_400])
def test_a_jump_of_the_clock_loses_and_repeats_nothing(start, shop, monkeypatch, jump):
    async def slowly(prompt):
        await asyncio.sleep(0.05)
        return refunder(prompt)

    team, now = start(*shop.tools(), on=ScriptedModel(slowly), replicas=2, max_parallel_tasks=2), time.time
    tasks = [team.submit("clerk", {"order": f"{n}"}) for n in range(30)]
    until(lambda: shop.refunds)
    monkeypatch.setattr(time, "time", lambda: now() + jump)
    for task in [*tasks, team.submit("clerk", {"order": "later"})]:
        assert task.result(60).output == "Done."
    assert (len(shop.refunds), len({*shop.refunds}), team.verify().ok) == (31, 31, True)


@pytest.mark.own_engine
@pytest.mark.parametrize("files", ["*", "data/*"])
def test_a_corrupt_index_is_made_again(remembering, model, home, files):
    team = remembering()
    team.memory("clerk").remember(["The spare key is under the blue pot.", *map(str, range(FLUSH_ROWS))])
    team.index_memory()
    team.stop()
    assert [path.write_bytes(b"garbage") for path in (home / "index").rglob(files) if path.is_file()]
    write(home / "index/.DS_Store", "")
    team = remembering()
    team.index_memory()
    model.will(said)
    team.run("clerk", "Where is the spare key?")
    assert "blue pot" in recalled(model)[0]["text"]


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))
MERGES = "a0: &a0 {x: 1}\n" + "".join(f"a{n}: &a{n} {{<<: [*a{n - 1}, *a{n - 1}]}}\n" for n in range(1, 60))


@pytest.mark.parametrize(
    ("words", "content", "why"),
    [
        ("config check --config f", BOMB, "aliases are expanded"),
        ("config check --config f", MERGES, "aliases are expanded"),
        ("plan validate f", "a: !!bool x", "not valid YAML"),
        ("plan validate f", "[" * 100_000, "not valid YAML"),
        ("eval validate f", "a: " + "x" * 2**21, "larger than the limit"),
        ("eval validate /dev/zero", "", "no golden prompt"),
        ("config check --config /dev/zero", "", "larger than the limit"),
        ("pkg inspect /dev/zero", "", "over the limit"),
        ("pkg inspect f", gzip.compress(bytes(2**24), 1) * 200, "more than the limit"),
        ("restore /dev/zero", "", "no backup"),
        ("run assistant -", "", "limit"),
    ],
    ids=lambda each: each if len(each) < 40 else "",
)
def test_input_past_a_limit_is_refused_under_a_cap_on_memory_and_time(words, content, why, monkeypatch):
    write("f", content)
    monkeypatch.setenv("ACC_BACKUP_PASSPHRASE", "any phrase at all")
    done = subprocess.run(
        ["sh", "-c", f'ulimit -d 1000000 -t 20; exec "$0" {words} </dev/zero', ACC], capture_output=True, text=True
    )
    assert (done.returncode, why in done.stderr, "Traceback" in done.stderr) == (2, True, False), done.stderr[-500:]
