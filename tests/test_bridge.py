"""Delegation between two collectives in one process, over a wire that the test can cut and tap."""

import asyncio
import time
from contextlib import suppress

import msgspec
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from helpers import cli, recalled, said, until
from hypothesis import given
from hypothesis import strategies as st
from world import CLERK, EXPERT

import acc_ray as acc
from acc_ray.bridge.envelope import Envelope, Identity, Unacceptable
from acc_ray.bridge.freshness import LIFETIME, Body, Clocks
from acc_ray.core.errors import ModelError
from acc_ray.core.keys import Key
from acc_ray.testing import call, local


def inject(team, envelope):
    team._channel.loop.block(team._crew().call("bridge", "receive", envelope))


def refusals(team):
    return {record.body.reason for record in team.events() if record.kind == "envelope.refused"}


def accepted(hub):
    return [record.body for record in hub.events() if record.kind == "task.accepted"]


async def never(prompt):
    await asyncio.sleep(1000)


def test_a_peers_role_does_the_task_under_a_principal_of_that_peer_and_both_sides_are_tainted(world):
    hub, edge = world.pair()
    result = edge.run("hub/expert", "A secret question", principal="alice", mode="PLAN")
    assert (result.output, result.source, result.taint, result.usage.steps) == (
        "A secret question",
        "delegated",
        ("peer (hub)",),
        1,
    )
    (theirs,) = accepted(hub)
    assert (theirs.request.principal, theirs.request.mode, theirs.taint) == ("edge/alice", "PLAN", ("peer (edge)",))
    assert (hub.verify().ok, edge.verify().ok, hub.peers()[0].it_may_call) == (True, True, ["expert"])
    assert not any(b"secret" in envelope or b"alice" in envelope for _, envelope in world.carried)


@pytest.mark.parametrize(
    ("role", "script", "source"),
    [
        (CLERK, [call("ask_hub_expert", task="go"), said], "model"),
        (CLERK, ["[DELEGATE:hub:too hard]"], "delegated"),
        (CLERK.but(delegates=[], escalate_to="hub/expert"), [ModelError("Down.")], "delegated"),
        (CLERK.but(escalate_to="hub/expert", escalate="always"), [], "delegated"),
    ],
)
def test_a_tool_call_a_marker_or_a_failure_hands_work_to_the_peer(world, role, script, source):
    _, edge = world.pair(role, script=script, experts=["From the hub."])
    result = edge.run("clerk", "go")
    assert (result.output, result.source) == ("From the hub.", source)


def test_a_failure_after_an_effect_is_not_escalated(world, shop):
    role = CLERK.but(escalate_to="hub/expert", tools=shop.tools())
    hub, edge = world.pair(role, script=[call("refund", order="A"), ModelError("Down.")])
    with pytest.raises(acc.TaskError, match="model_error"):
        edge.run("clerk", "go")
    assert accepted(hub) == []


def test_a_plan_fans_out_to_a_peer(world):
    _, edge = world.pair()
    assert edge.run_plan({"steps": [{"step_id": "a", "role": "hub/expert", "for_each": ["x", "y"]}]}).output == [
        "x",
        "y",
    ]


def test_the_gate_sees_what_is_about_to_leave(world):
    hub, edge = world.start("hub", EXPERT), world.start("edge", CLERK)
    deny = acc.Rule("no-cards", on="input", when={"text": {"matches": r"\d{16}"}}, then="deny")
    edge.join(hub.invite("edge", ["expert"]), rules=[deny, acc.Rule("ask", on="input", then="ask")])
    with pytest.raises(acc.TaskError, match="no-cards"):
        edge.run("hub/expert", "4242424242424242")
    with pytest.raises(acc.TaskWaiting) as stuck:
        edge.run("hub/expert", "go")
    edge.stop_all()
    edge.approve(stuck.value.decisions[0])
    until(lambda: stuck.value.task.peek().reason == "held")
    assert accepted(hub) == []
    edge.resume()
    assert (stuck.value.task.result(10).output, edge.verify().ok) == ("go", True)


def test_work_waits_in_the_outbox_across_a_restart_and_what_is_cancelled_or_expired_there_never_leaves(world):
    hub, edge = world.pair()
    world.cut(edge)
    with pytest.raises(acc.TaskWaiting, match="link to hub is down"):
        edge.run("hub/expert", "kept", id="kept")
    edge.submit("hub/expert", "cancelled", id="cancelled").cancel()
    with pytest.raises(acc.TaskError, match="expired"):
        edge.submit("hub/expert", "expired", expires_in=0.2).result(10)
    assert (edge.peers()[0].outbox, edge.task("cancelled").state) == (1, "cancelled")
    edge.stop()
    edge, world.is_cut = world.start("edge", CLERK), False
    assert edge.task("kept").result(10).output == "kept"
    assert [each.request.input for each in accepted(hub)] == ["kept"]


def test_each_task_is_done_once_though_envelopes_are_lost_and_the_hub_restarts(world):
    hub, edge = world.pair()
    world.lose = lambda to: len(world.carried) % 3 == 0
    tasks = [edge.submit("hub/expert", f"n{number}") for number in range(60)]
    hub.stop(drain=0)
    hub = world.start("hub", EXPERT)
    assert [task.result(30).output for task in tasks] == [f"n{number}" for number in range(60)]
    assert (len(accepted(hub)), hub.verify().ok, edge.verify().ok) == (60, True, True)


def test_a_slow_peer_is_cancelled_and_the_task_goes_on_alone_and_asks_before_a_write(world, shop):
    role = CLERK.but(tools=shop.tools(), setpoints=acc.Setpoints(peer_timeout_s=0.2))
    hub, edge = world.pair(role, script=[call("ask_hub_expert", task="pay"), call("refund", order="A")], experts=never)
    with pytest.raises(acc.TaskWaiting) as stuck:
        edge.run("clerk", "go")
    assert (stuck.value.decisions[0].rule_ids, "no result in time" in stuck.value.task.peek().tool_calls[0].result) == (
        ["A-taint"],
        True,
    )
    until(lambda: hub.status().tasks == {"cancelled": 1} and stuck.value.task.children()[0].state == "cancelled")


def test_a_late_result_is_recorded_and_overwrites_nothing(world):
    async def slow(prompt):
        await asyncio.sleep(0.3)
        world.is_cut = True
        return "Late."

    _, edge = world.pair(
        CLERK.but(setpoints=acc.Setpoints(peer_timeout_s=0.5)), script=["[DELEGATE:hub:x]", "Mine."], experts=slow
    )
    assert edge.run("clerk", "go", id="t").output == "Mine."
    assert edge.task("t").peek().detail.startswith("Done without hub/expert.")
    world.is_cut = False
    assert (edge.task("t/1.0").result(10).output, edge.task("t").peek().output, edge.verify().ok) == (
        "Late.",
        "Mine.",
        True,
    )


def test_a_caller_may_wait_instead(world):
    role = CLERK.but(setpoints=acc.Setpoints(peer_timeout_s=0.05))
    _, edge = world.pair(role, script=["[DELEGATE:hub:x]"], experts=lambda prompt: asyncio.sleep(0.6, "Slow."))
    assert edge.run("clerk", "go", wait_for_peer=True).output == "Slow."


def test_an_approval_at_the_peer_shows_here_and_a_retry_goes_on_there(world, shop):
    script = [call("refund", order="A"), ModelError("http://inner.example is down"), "Paid."]
    hub, edge = world.pair(expert=EXPERT.but(tools=shop.tools()), experts=script)
    with pytest.raises(acc.TaskWaiting, match="needs a person at hub") as stuck:
        edge.run("hub/expert", "go")
    hub.approve(hub.decisions()[0])
    with pytest.raises(acc.TaskError, match="model_error") as failed:
        stuck.value.task.result(10)
    assert "inner.example" not in str(failed.value)
    assert (stuck.value.task.retry().result(10).output, shop.refunds) == ("Paid.", [("A", 100)])


def test_path_and_budget_cross_the_bridge(world):
    back = EXPERT.but(delegates=["edge/clerk"])
    hub, edge = world.pair(
        CLERK.but(budget=acc.Budget(steps=5)), back, ["[DELEGATE:hub:x]"], [call("ask_edge_clerk", task="no"), said]
    )
    hub.join(edge.invite("hub", ["clerk"]))
    result = edge.run("clerk", "go")
    assert ("A-cycle" in result.output, result.usage.steps, accepted(hub)[0].lineage.share.steps) == (True, 3, 3)


def test_a_peer_spends_only_its_rate(world):
    hub, edge = world.pair(rate_per_minute=3)
    tasks = [edge.submit("hub/expert", "go") for _ in range(5)]
    until(lambda: edge.peers()[0].outbox == 2)
    time.sleep(0.6)
    assert (len(accepted(hub)), sorted(task.state for task in tasks)) == (3, ["completed"] * 3 + ["waiting"] * 2)


def test_a_peer_calls_only_what_its_grant_names_and_nothing_once_revoked(world):
    hub, edge = world.start("hub", EXPERT, EXPERT.but(name="boss"), expert=never), world.start("edge", CLERK)
    edge.join(hub.invite("edge", ["expert", "boss"]))
    edge.run("hub/boss", "go")
    hub.invite("edge", ["expert"])
    with pytest.raises(acc.TaskError, match=r"A-peer.*only these roles: expert"):
        edge.run("hub/boss", "go")
    running = edge.submit("hub/expert", "go")
    until(lambda: hub.scripts["expert"].prompts)
    hub.remove_peer("edge")
    hub.invite("edge", ["expert"])  # which gives the old key nothing
    for task in (running, edge.submit("hub/expert", "go")):
        with pytest.raises(acc.TaskError, match="does not admit edge"):
            task.result(10)
    until(lambda: refusals(hub) == {"ungranted", "revoked"} and hub.status().tasks == {"completed": 1, "cancelled": 1})


@pytest.mark.own_engine  # a database holds one collective of a name
def test_an_invite_is_for_one_name_once_and_in_time(world):
    hub, edge = world.start("hub", EXPERT), world.start("edge", CLERK)
    for wrong, why in (
        (hub.invite("other", ["expert"]), "is for 'other'"),
        (hub.invite("edge", ["expert"])[:-9], "whole"),
    ):
        with pytest.raises(acc.BadInput, match=why):
            edge.join(wrong)
    edge.join(hub.invite("edge", ["expert"], expires_in=1e-6))
    with pytest.raises(acc.TaskError, match="new invite"):
        edge.run("hub/expert", "go")
    invite = hub.invite("edge", ["expert"])
    edge.join(f" {invite[:50]}\r\n{invite[50:]}\n")
    edge.run("hub/expert", "go")
    edge.stop()
    (thief := world.start("edge", CLERK, home="thief")).join(invite)
    with pytest.raises(acc.TaskError, match="new invite"):
        thief.run("hub/expert", "go")
    assert len(accepted(hub)) == 1


def test_forged_replayed_expired_and_misaddressed_envelopes_are_refused_and_journaled(world, monkeypatch):
    hub, edge = world.pair()
    edge.run("hub/expert", "x" * 5000)
    ask = max((envelope for to, envelope in world.carried if to == "hub"), key=len)
    genuine = msgspec.msgpack.decode(ask, type=Envelope)
    inject(hub, ask)
    inject(hub, msgspec.msgpack.encode(msgspec.structs.replace(genuine, sealed=genuine.sealed[::-1])))
    inject(hub, b"noise")
    inject(edge, ask)
    inject(hub, Identity("stranger", edge._channel.key).seal(edge._journal.control().hosts["hub"].card, b"{}"))
    until(
        lambda: refusals(hub) == {"replayed", "forged", "malformed", "stranger"} and refusals(edge) == {"misaddressed"}
    )
    edge.stop()
    hub.stop()
    hub = world.start("hub", EXPERT)
    inject(hub, ask)
    until(lambda: "expired" in refusals(hub))
    assert (len(accepted(hub)), hub.verify().ok) == (1, True)


def test_a_shut_bridge_lets_nothing_in_or_out(world):
    hub, edge = world.pair()
    hub.stop()
    hub = world.start("hub", EXPERT, options={"bridge_enabled": False})
    assert (hub.peers()[0].link, "bridge" in hub.status().services) == ("shut", False)
    with pytest.raises(acc.BadInput, match="bridge_enabled"):
        hub.invite("edge", ["expert"])
    with pytest.raises(acc.TaskWaiting):
        edge.run("hub/expert", "go")


def test_the_edge_learns_from_the_hub_and_answers_when_the_link_is_cut(world, embedder):
    labels = {"enum": ["card", "loan"]}
    role = acc.Role("clerk", output=labels, reflexes=True, escalate_to="hub/expert", escalate="always")
    _, edge = world.pair(
        role, EXPERT.but(output=labels), [], lambda prompt: "card" if "card" in said(prompt) else "loan"
    )
    texts = [f"Case {n}: {'my card is broken' if n % 2 else 'I want a mortgage'}" for n in range(200)]
    assert {result.source for result in edge.map("clerk", texts[:50])} == {"delegated"}
    edge.map("clerk", texts[50:120])
    assert edge.learn("clerk").notes >= 2
    world.cut(edge)
    offline = edge.map("clerk", texts[120:])
    by_reflex = [
        (text, result.output) for text, result in zip(texts[120:], offline, strict=True) if result.state == "completed"
    ]
    assert len(by_reflex) > 50 and all(("card" in text) == (output == "card") for text, output in by_reflex)
    assert edge.peers()[0].outbox == 80 - len(by_reflex)


def test_the_edges_own_model_is_shown_what_the_hub_answered(world, embedder):
    _, edge = world.pair(CLERK.but(memory=True), script=["[DELEGATE:hub:x]", "1814"], experts=["In 1814."])
    edge.run("clerk", "When did Norway get its constitution?")
    edge.run("clerk", "How old is the constitution of Norway?")
    assert "confirmed by a peer: In 1814." in recalled(edge.scripts["clerk"])[0]["text"]


def test_the_commands_invite_join_list_and_remove(world):
    hub, edge = world.start("hub", EXPERT), world.start("edge", CLERK)
    invite = cli("peers", "invite", "edge", "--role", "expert", "--home", hub.home).stdout
    assert "hub/expert" in cli("peers", "join", "-", "--home", edge.home, input=invite).stdout
    assert cli("run", "hub/expert", "hello", "--home", edge.home).stdout == "hello\n"
    assert "up ray" in cli("peers", "list", "--home", edge.home).stdout
    world.cut(edge)
    assert "Its link is down" in cli("doctor", "--no-probe", "--home", edge.home).stdout
    task = edge.submit("hub/expert", "go")
    cli("peers", "remove", "hub", "--home", edge.home)
    with pytest.raises(acc.TaskError, match="peer_removed"):
        task.result(10)


@given(st.floats(0, 1e9), st.floats(0, 1e9), st.floats(0, 50), st.floats(0, 300))
def test_whatever_the_two_clocks_say_a_body_is_fresh_for_its_lifetime_at_most(mine, theirs, lag, delay):
    here, there, read = Clocks(1), Clocks(2), lambda body: msgspec.json.decode(body, type=Body)
    hello = read(there.body(theirs, [], True))
    assert here.age_of(hello, mine) is None
    assert there.age_of(read(here.greeting(mine, hello)), theirs + lag) is not None
    age = here.age_of(read(there.body(theirs + lag + 1, [], False)), mine + lag + 1 + delay)
    assert age >= delay - 0.01 if age is not None else delay + lag > LIFETIME - 0.01


@given(st.binary(max_size=200), st.integers(0), st.integers(1, 255))
def test_no_altered_envelope_opens_to_another_body(body, place, change):
    one, other = (Identity(name, Key(name, Ed25519PrivateKey.from_private_bytes(name.encode() * 32))) for name in "ab")
    altered = bytearray(envelope := one.seal(other.card, body))
    altered[place % len(altered)] ^= change
    assert other.open(envelope)[1] == body
    with suppress(Unacceptable):
        assert other.open(bytes(altered)) == other.open(envelope)


def test_an_accepted_task_outlasts_its_expiry_and_a_cut(world):
    _, edge = world.pair(experts=lambda prompt: asyncio.sleep(0.5, "Done."))
    task = edge.submit("hub/expert", "go", expires_in=0.4)
    until(lambda: task.peek().reason == "peer")
    world.cut(edge)
    time.sleep(0.3)
    world.is_cut = False
    assert task.result(10).output == "Done."


def test_a_retry_is_taken_up_once_however_often_it_is_asked_for(world):
    hub, edge = world.pair(experts=[])
    world.cut(edge)
    task = edge.submit("hub/expert", "go", expires_in=1.5)
    until(lambda: task.state == "failed")
    world.is_cut = False
    until(lambda: edge.peers()[0].link == "up")
    world.lose = lambda to: to == "edge" and len(world.carried[-1][1]) > 560
    task.retry()
    until(lambda: hub.status().tasks.get("failed"))
    time.sleep(0.6)
    assert len(hub.scripts["expert"].prompts) == 1


@pytest.mark.own_engine  # a database holds one collective of a name
def test_another_key_under_a_known_name_is_refused(world):
    hub, edge = world.pair()
    hub.stop()
    with pytest.raises(acc.BadInput, match="another key"):
        edge.join(world.start("hub", EXPERT, home="new").invite("edge", ["expert"]))


def test_a_slow_link_does_not_fill_with_repeats(world, monkeypatch):
    deliver = local._call_peer

    async def slowly(to, envelope):
        await asyncio.sleep(len(envelope) / 2e6)
        await deliver(to, envelope)

    monkeypatch.setattr(local, "_call_peer", slowly)
    _, edge = world.pair(experts=lambda prompt: "ok")
    for task in [edge.submit("hub/expert", "x" * 200_000) for _ in range(15)]:
        task.result(30)
    assert edge.submit("hub/expert", "go").result(2).output == "ok"
    assert sum(len(envelope) for _, envelope in world.carried) < 3 * 15 * 200_000
