"""Webhooks, in and out."""

import hmac
import json
import time
from base64 import b64decode, b64encode

import pytest
from helpers import cli, on_disk, said, until, waiting

import acc_ray as acc
from acc_ray.testing import call

SECRET = "whsec_" + b64encode(b"a key of thirty-two bytes, or so").decode()


@pytest.fixture(autouse=True)
def secret(monkeypatch, apart_from_the_user):
    monkeypatch.setenv("SIGNING", SECRET)


def standard(id, body, at=None):
    at = str(int(at or time.time()))
    signature = b64encode(hmac.digest(b64decode(SECRET[6:]), f"{id}.{at}.".encode() + body, "sha256")).decode()
    return {"webhook-id": id, "webhook-timestamp": at, "webhook-signature": f"v1,old v1,{signature}"}


@pytest.mark.both_engines
def test_a_signed_request_is_one_tainted_task(start, serve, model, shop):
    anyone = (door := serve(team := start(*shop.tools()))).client()
    team.hooks.add(acc.Hook("orders", role="clerk", secret_env="SIGNING", prompt="Handle this."))
    model.will(call("refund", order="A"))
    body = b'{"order": "A"}'
    good = standard("1", body)
    for path, content, headers in (
        ("orders", body, {}),
        ("orders", body + b" ", good),
        ("orders", body, good | {"webhook-id": "2"}),
        ("orders", body, standard("1", body, time.time() - 400)),
        ("other", body, good),
    ):
        assert anyone.post(f"/hooks/{path}", content=content, headers=headers).status_code == 401
    assert team.status().tasks == {}
    assert anyone.post("/hooks/orders", content=body, headers=good).status_code == 202
    (decision,) = until(team.decisions)
    assert (decision.principal, said(model.prompts[0]), shop.refunds) == (
        "hook:orders",
        'Handle this.\n\n{"order": "A"}',
        [],
    )
    team.hooks.add(acc.Hook("orders", role="clerk", secret_env="SIGNING", prompt="Changed."))
    again = serve(door.team).client().post("/hooks/orders", content=body, headers=good)
    assert again.json() == {"task_id": decision.task_id}
    team.hooks.remove("orders")
    assert anyone.post("/hooks/orders", content=body, headers=standard("3", body)).status_code == 401
    assert (sum(team.status().tasks.values()), team.verify().ok) == (1, True)


def test_slacks_events(start, serve):
    anyone = serve(team := start(on=acc.testing.ScriptedModel(said))).client()
    team.hooks.add(acc.Hook("slack", role="clerk", secret_env="SIGNING", format="slack"))

    def post(sent, key=SECRET):
        body, at = json.dumps(sent), str(int(time.time()))
        signature = "v0=" + hmac.new(key.encode(), f"v0:{at}:{body}".encode(), "sha256").hexdigest()
        return anyone.post(
            "/hooks/slack", content=body, headers={"X-Slack-Request-Timestamp": at, "X-Slack-Signature": signature}
        )

    assert post({"type": "url_verification", "challenge": "abc"}).json() == {"challenge": "abc"}
    event = {"type": "event_callback", "token": "legacy", "event_id": "Ev1", "event": {"text": "hi"}}
    assert post(event, "wrong").status_code == 401
    (id,) = {post(event).json()["task_id"] for _ in "ab"}
    assert team.task(id).result(10).output == '{"text":"hi"}'
    assert post(event | {"event_id": "Ev2", "event": {"text": "hi", "bot_id": "B"}}).json() == {"ignored": True}


@pytest.mark.both_engines
def test_a_pending_approval_is_sent_signed_and_retried_across_a_restart(start, model, shop, server):
    team = start(*shop.tools(risk="high"))
    team.hooks.add(acc.Hook("pager", url=server.url, secret_env="SIGNING"))
    server.script.extend([(503, {}, b"")] * 100)
    model.will(call("refund", order="zebra-9917"))
    (decision,) = waiting(team).decisions
    assert "answered 503" in until(lambda: team.hooks.list()[0].problem)
    team.stop(0)
    server.script.clear()
    server.script.extend([{}] * 5)
    team = start(*shop.tools(risk="high"))
    until(lambda: not team.hooks.list()[0].problem)
    sent, headers = server.requests[-1], server.headers[-1]
    assert (sent["type"], sent["decision_id"], sent["tool"], len(server.script)) == (
        "decision.requested",
        decision.id,
        "refund",
        4,
    )
    assert "zebra" not in str(sent)
    assert len({each["webhook-id"] for each in server.headers}) == 1
    right = standard(
        headers["webhook-id"], json.dumps(sent, separators=(",", ":")).encode(), headers["webhook-timestamp"]
    )
    assert headers["webhook-signature"] in right["webhook-signature"]


def test_a_message_that_is_refused_does_not_hold_up_the_next(start, model, server, monkeypatch, home):
    monkeypatch.setenv("CHANNEL", f"{server.url}/T0/zebra-9917")
    team = start()
    team.stop_all(by="earlier")
    team.hooks.add(acc.Hook("chat", url_env="CHANNEL", format="slack", on="stop.changed task.failed"))
    server.script.extend([(400, {}, b""), {}])
    team.resume()
    team.stop_all(by="<!channel>")
    until(lambda: len(server.requests) == 2)
    assert server.requests[1]["text"] == "stop.changed, collective test, stopped true, by &lt;!channel&gt;"
    assert b"zebra-9917" not in on_disk(home)


def test_the_commands(server):
    cli("hooks", "add", "pager", "--url", server.url, "--secret-env", "SIGNING", "--on", "task.failed")
    server.script.extend([{}, (500, {}, b"")])
    cli("hooks", "test", "pager")
    assert "answered 500" in cli("hooks", "test", "pager", code=1).stderr
    assert json.loads(cli("hooks", "list", "--json").stdout)[0]["on"] == ["task.failed"]
    assert "secret_env" in cli("hooks", "add", "x", "--role", "clerk", code=2).stderr
    assert "task.failed" in cli("hooks", "add", "x", "--url-env", "U", "--on", "task.faild", code=2).stderr
    cli("hooks", "remove", "pager")
    assert "no hooks" in cli("hooks", "list").stdout
