import json
import os
import pty
import subprocess

import pytest
from helpers import ACC, cli, completion, said, sql

import acc_ray as acc
from acc_ray.core.history import EARLIER
from acc_ray.core.prompts import size_of
from acc_ray.testing import call


def test_a_resume_is_a_new_session_that_names_the_old_and_has_its_turns_and_taint(start, model):
    team = start()
    model.will(*"abcd")
    old = team.session("clerk", "old", principal="alice")
    old.run("I am Alice.", untrusted=True)
    old.resume("new").run("Go on.")
    old.run("Only in the old one.")
    new = team.session("clerk", "new", principal="alice")
    assert (new.continues, new.resume().run("Who am I?").taint) == ("old", ("input",))
    assert [message["content"] for message in model.prompts[-1].messages] == [
        "I am Alice.",
        "a",
        "Go on.",
        "b",
        "Who am I?",
    ]
    assert (len(old.messages()), len(new.messages())) == (4, 4)
    assert [(each.turns, each.continues) for each in team.sessions()] == [(1, "new"), (2, None), (1, "old")]
    with pytest.raises(acc.NotFound):
        team.session("clerk", "old", principal="bob").resume()
    with pytest.raises(acc.BadInput, match="exists"):
        old.resume("new")


@pytest.mark.parametrize("window", [1500, None])
def test_a_long_history_is_compacted_and_keeps_what_the_question_needs(start, server, window):
    chat = start(on=server.model(context_window=window)).session("clerk")
    server.script.extend([completion("Noted.")] * 200)
    for number in range(130):
        chat.run("The locker code is 4711." if number == 9 else f"Turn {number} is about the weather. " * 5)
    chat.run("What was my locker code?")
    messages = server.requests[-1]["messages"]
    assert (messages[0]["content"].startswith(EARLIER), "4711" in messages[0]["content"]) == (True, True)
    assert "Turn 129" in messages[-3]["content"]
    assert size_of(messages) <= (window or 10_000) * 3


def test_a_forgotten_turn_is_in_no_digest(start, server):
    team = start(on=server.model(context_window=600))
    server.script.extend([completion("Noted.")] * 20)
    chat = team.session("clerk")
    first = chat.run("The locker code is 4711.")
    for number in range(10):
        chat.run(f"Turn {number} is about the weather. " * 8)
    assert "4711" in str(server.requests[-1])
    team.forget(task=first)
    chat.run("What was my locker code?")
    assert "4711" not in str(server.requests[-1])


def test_the_commands_list_show_export_and_verify(start, model, shop, home):
    team = start(*shop.tools())
    model.will(call("lookup", key="k"), said, "Hello.")
    team.session("clerk", "s", "alice").run("Look k up.")
    team.session("clerk", "s", "bob").run("Hi.")
    where = ("--home", home)
    assert [each["principal"] for each in json.loads(cli("sessions", "list", "--json", *where).stdout)] == [
        "bob",
        "alice",
    ]
    assert "Say which" in cli("sessions", "show", "s", *where, code=2).stderr
    alices = ("s", "--principal", "alice", *where)
    assert "value-of-k" in cli("sessions", "show", *alices).stdout
    records = [*map(json.loads, cli("sessions", "export", *alices).stdout.splitlines())]
    assert [each["kind"] for each in records if each["kind"] != "governance"] == ["prompt_in", "tool_call", "reply_out"]
    assert json.loads(cli("sessions", "verify", "--json", *alices).stdout)["all_gated"]
    team.stop()
    sql(home, "UPDATE events SET at = at + 1 WHERE kind = 'tool.finished'")
    cli("sessions", "verify", *alices, code=1)


def test_chat_reads_lines_and_a_resume_goes_on_from_them(start, model, home):
    start()
    model.will("Hello, Alice.", "Fine.", "Alice.")
    assert (
        cli("chat", "clerk", "--session", "s", "--home", home, input="I am Alice.\n\nHow are you?\n").stdout
        == "Hello, Alice.\nFine.\n"
    )
    assert "continuing s" in cli("sessions", "resume", "s", "--home", home, input="Who am I?\n/exit\nunread\n").stderr
    assert len(model.prompts[-1].messages) == 5


def test_chat_at_a_terminal_puts_an_approval_to_the_person(start, model, shop, home):
    start(*shop.tools(risk="high"))
    model.will(call("refund", order="A"), "Refunded.")
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"Refund A\nyes\n/exit\n")
    done = subprocess.run([ACC, "chat", "clerk", "--home", home], stdin=terminal, capture_output=True, timeout=60)
    os.close(keyboard), os.close(terminal)
    assert (b"Refunded." in done.stdout, shop.refunds) == (True, [("A", 100)])
