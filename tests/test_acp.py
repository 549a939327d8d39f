"""Agents outside, as ACP's clients."""

import pytest
from helpers import on_disk


@pytest.fixture
def door(start, serve):
    return serve(start())


def login(door, name="bot", rank="reporter"):
    return door.client(auth=("admin", door.team.access.token(name, rank)))


def act(client, name="one", **more):
    body = {"action": "READ", "target": "a.py", "metadata": {"agent_name": name}} | more
    return client.post("/api/action", json=body)


def rpc(client, method, path="/jsonrpc", **params):
    return client.post(path, json={"jsonrpc": "2.0", "id": 7, "method": method, "params": params}).json()


@pytest.mark.both_engines
def test_activities_are_journaled_counted_and_known_to_every_gateway(door, serve):
    bot = login(door)
    first = act(bot, content_size=342).json()
    assert (first["success"], first["session_tokens"], first["running_count"]) == (True, 100, 1)
    second = act(bot, complete_id=first["activity_id"], result="x" * 700).json()
    assert (second["session_tokens"], second["running_count"]) == (302, 1)
    assert act(bot, "two", content_size=3500).json()["session_tokens"] == 302
    done = bot.post("/api/complete", json={"activity_id": second["activity_id"], "error": "boom"}).json()
    assert (done["activity"]["status"], done["hints"]["last_error"]) == ("error", "boom")
    assert bot.post("/api/complete", json={"activity_id": second["activity_id"]}).status_code == 404
    other = login(serve(door.team))
    assert len(other.get(f"/api/activity/{first['activity_id']}").json()["activity"]["result"]) == 500
    status = other.get("/api/status").json()
    assert (status["primary_agent"], status["last_agent"], status["other_agents_tokens"]) == ("one", "two", 1002)
    third = status["running"][0]["id"]
    assert bot.post("/api/complete", json={"activity_id": third}).json()["hints"]["loop_detected"]
    assert bot.get("/api/stats/duration").json()["stats"]["by_action"]["READ"]["count"] == 3
    assert door.team.verify().ok


def test_a_reporter_obeys_a_stop_and_cannot_lift_it(door):
    bot, root = login(door), login(door, "root", "operator")
    id = act(bot).json()["activity_id"]
    door.team.stop_all("drill")
    assert (act(bot).status_code, act(bot).json()) == (403, {"success": False, "error": "Stop requested"})
    assert bot.get(f"/api/activity/{id}").json()["activity"]["status"] == "cancelled"
    assert [bot.post(f"/api/{path}").status_code for path in ("resume", "reset")] == [403, 403]
    assert (rpc(bot, "activity/start", action="x")["error"]["code"], "error" in rpc(bot, "session/reset")) == (
        -32001,
        True,
    )
    root.post("/api/reset")
    assert bot.get("/api/status").json()["stop_reason"] == "drill"
    root.post("/api/resume")
    assert act(bot).status_code == 200
    bot.post("/api/stop", content=b"not JSON")
    assert act(bot).status_code == 403


def test_a_reset_erases_nothing_and_forgetting_does(door, home):
    bot = login(door)
    bot.post("/api/notes/add", json={"content": "zebra-9917"})
    act(bot, target="gnu-4410")
    assert login(door, "root", "operator").post("/api/reset").json()["success"]
    assert (bot.get("/api/notes").json()["notes"], bot.get("/api/status").json()["primary_agent"]) == ([], None)
    assert b"zebra-9917" in on_disk(home)
    act(bot, target="gnu-4410")
    door.team.forget(principal="bot")
    assert (b"zebra-9917" in on_disk(home), "gnu" in bot.get("/api/all").text, door.team.verify().ok) == (
        False,
        False,
        True,
    )


def test_a_nudge_goes_to_the_primary_agent_until_it_is_acknowledged(door):
    bot, other = login(door), login(door, "other")
    act(bot)
    assert bot.post("/api/nudge", json={"message": "x"}).status_code == 403
    login(door, "root", "operator").post("/api/nudge", json={"message": "Look at b.py"})
    assert (act(bot).json()["nudge"]["message"], act(other, "two").json()["nudge"]) == ("Look at b.py", None)
    assert [who.post("/api/nudge/ack").status_code for who in (other, bot)] == [403, 200]
    assert act(bot).json()["nudge"] is None


def test_no_agent_passes_for_another_or_reads_its_messages(door):
    bot, other, third = (login(door, name) for name in ("bot", "other", "third"))
    id = act(bot).json()["activity_id"]
    other.post("/api/agents/register", json={"agent_name": "two", "capabilities": ["x"]})
    assert act(other).status_code == 403
    assert other.post("/api/complete", json={"activity_id": id}).status_code == 404
    assert bot.post("/api/agents/unregister", json={"agent_name": "two"}).status_code == 403
    bot.post("/api/a2a/send", json={"from_agent": "one", "to_agent": "two", "payload": {"n": 1}})
    assert act(other, "two").json()["hints"]["a2a"]["senders"] == ["one"]
    assert [who.get("/api/a2a/history?to=two&from=one").json()["count"] for who in (other, third)] == [1, 0]
    assert bot.get("/api/agents/two").json()["agent"]["online"]


def test_todos_notes_and_the_shell_reach_the_summary_as_text(door):
    bot = login(door)
    (todo,) = bot.post("/api/todos/update", json={"todos": [{"content": "mend a.py"}]}).json()["todos"]
    assert act(bot).json()["hints"]["related_todos"][0]["id"] == todo["id"]
    assert bot.post("/api/todos/toggle", json={"id": todo["id"]}).json()["todo"]["status"] == "completed"
    bot.post("/api/todos/add", json={"todo": {"content": "next"}})
    assert [each["content"] for each in bot.post("/api/todos/clear").json()["todos"]] == ["next"]
    bot.post("/api/shell/add", json={"command": "ls", "agent_name": "one"})
    assert bot.get("/api/shell").json()["shell_history"][0]["metadata"] == {"agent_name": "one"}
    bot.post("/api/notes/add", json={"content": "<b>\n# ![x](y)"})
    assert r"- context: \<b\> \# \!\[x\](y)" in bot.get("/api/summary/export").json()["summary"]
    batch = bot.post("/api/activity/batch", json={"operations": [{"type": "start", "action": "A"}, {"type": "x"}]})
    assert [each["success"] for each in batch.json()["results"]] == [True, False]
    refused = bot.post("/api/notes/add", content=b"{")
    assert (refused.status_code, refused.json()["success"]) == (400, False)


def test_json_rpc_and_the_card_are_acps_for_a_basic_login(door):
    bot = login(door)
    id = rpc(bot, "activity/start", "/a2a", action="READ")["result"]["activity_id"]
    assert rpc(bot, "GetTask", "/api/jsonrpc", id=id)["result"]["status"]["state"] == "RUNNING"
    assert rpc(bot, "CancelTask", id=id)["result"]["status"]["state"] == "CANCELED"
    wrong = [rpc(bot, "CancelTask", id=id), rpc(bot, "GetTask", id="x"), rpc(bot, "GetTask"), rpc(bot, "none")]
    assert [each["error"]["code"] for each in wrong] == [-32002, -32001, -32602, -32601]
    assert rpc(bot, "SendMessage", to_agent="x")["result"]["status"]["state"] == "COMPLETED"
    assert bot.get("/.well-known/agent-card.json").json()["skills"][0]["id"] == "activity_tracking"
    refused = door.client(auth=("admin", "secret")).get("/api/status")
    assert (refused.status_code, refused.text, refused.headers["WWW-Authenticate"]) == (401, "", 'Basic realm="ACP"')
