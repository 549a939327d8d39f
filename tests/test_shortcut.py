"""The three ways to an agent: its socket, a call through the crew, and the journal."""

import io
import os
import random
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
from helpers import journal_in, said, until
from shop import refunder

import acc_ray as acc
from acc_ray.journal.leases import Leases
from acc_ray.runtime import shortcut
from acc_ray.testing import ScriptedModel


def was_handed_over(handle, home):
    """What a client writes to the journal itself has no owner at first."""
    result = handle.run("clerk", "hi")
    assert result.state == "completed"
    return journal_in(home).task(result.task_id).accepted.owner is not None


@pytest.fixture
def team(start):
    return start(on=ScriptedModel(said))


@pytest.fixture
def outside(home):
    with acc.connect(home=home, attach=False) as handle:
        yield handle


def test_a_handle_without_ray_reaches_the_agent_and_then_its_successor(team, outside, home):
    assert was_handed_over(outside, home)
    team.crash()
    until(lambda: was_handed_over(outside, home))


def test_with_no_socket_the_crew_carries_the_task_and_with_neither_the_journal(team, outside, home, monkeypatch):
    monkeypatch.setattr(shortcut, "_connected_to", lambda _: None)
    assert (was_handed_over(team, home), was_handed_over(outside, home)) == (True, False)


def test_work_is_left_to_the_journal_if_an_agent_is_on_another_machine(team, outside, home, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "elsewhere")
    assert not was_handed_over(outside, home)


def test_neither_end_talks_to_another_user(team, outside, home, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    incarnation = Leases(journal_in(home)).live()["clerk-1"].holder
    assert shortcut._connected_to(incarnation) is None
    with socket.socket(socket.AF_UNIX) as end:
        end.settimeout(5)
        end.connect(shortcut.address_of(incarnation))
        assert end.recv(1) == b""
    assert not was_handed_over(outside, home)


def test_a_task_that_a_frozen_agent_never_took_goes_on_after_a_timeout(team, outside, monkeypatch):
    monkeypatch.setattr(shortcut._AgentsEnd, "take", lambda *_: None)
    with pytest.raises(TimeoutError, match="goes on"):
        outside.run("clerk", "hi", id="late", timeout=0.2)
    assert team.task("late").result(10).output == outside.run("clerk", "hi", id="late", timeout=0).output == "hi"
    with pytest.raises(acc.BadInput, match="timeout takes"):
        outside.run("clerk", "hi", timeout="1")


def test_a_handle_that_is_never_closed_leaves_in_silence(team, home):
    program = f"""import gc, acc_ray as acc
for _ in range(2):
    gc.collect()
    handle = acc.connect(home={str(home)!r}, attach=False)
    print(handle.run("clerk", "hi").output)"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("hi\nhi\n", "")


def test_a_caller_that_leaves_takes_no_task_with_it(start, shop, home):
    team, shop.hang = start(*shop.tools(), on=ScriptedModel(refunder)), True
    with acc.connect(home=home, attach=False) as handle:
        task_id = handle.submit("clerk", {"order": "A"}).id
        until(lambda: shop.refunds)
    shop.hang = False
    assert (team.task(task_id).result(20).output, shop.refunds) == ("Done.", [("A", 100)])


def test_messages_arrive_whole_however_the_bytes_are_cut():
    dice, wire, taken = random.Random(1), io.BytesIO(), []
    sent = [(number, dice.randbytes(dice.choice([0, 1, 15, 16, 17, 300]))) for number in range(500)]
    end = shortcut._End()
    end.connection_made(SimpleNamespace(is_closing=lambda: False, write=wire.write))
    end.take = lambda *message: taken.append(message)
    for message in sent:
        end.send(*message)
    wire.seek(0)
    while piece := wire.read(dice.randint(1, 100)):
        end.data_received(piece)
    assert taken == sent
