"""Anthropic's wire format, errors and stream, through its SDK on a scripted server."""

import json

import pytest
from helpers import PNG, ending, kinds, on_disk

import acc_ray as acc

SSE = {"Content-Type": "text/event-stream"}
CACHED = {"type": "ephemeral"}


def event(type, **fields):
    return f"event: {type}\ndata: {json.dumps({'type': type} | fields)}\n\n".encode()


def events(text=(), tool=None, stop="end_turn", **usage):
    message = {"id": "m", "type": "message", "role": "assistant", "model": "m", "content": []}
    yield event("message_start", message=message | {"usage": {"input_tokens": 10, "output_tokens": 1} | usage})
    if tool:
        block = {"type": "tool_use", "id": "toolu_a", "name": tool[0], "input": {}}
        deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in tool[1:]]
    else:
        block, deltas = {"type": "text", "text": ""}, [{"type": "text_delta", "text": piece} for piece in text]
    yield event("content_block_start", index=0, content_block=block)
    yield from (event("content_block_delta", index=0, delta=delta) for delta in deltas)
    yield event("content_block_stop", index=0)
    yield event("message_delta", delta={"stop_reason": stop}, usage={"output_tokens": 7})
    yield event("message_stop")


def stream(*text, **options):
    return 200, SSE, [*events(text, **options)]


def error(type, message="No."):
    return {"type": "error", "error": {"type": type, "message": message}}


@pytest.fixture
def claude(server, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-ant-secret")
    return acc.Model("anthropic", model="claude", base_url=server.url, max_retries=1)


def test_a_tool_call_makes_the_round_trip_with_the_prompt_cached(start, server, claude, shop):
    server.script.append(stream(tool=("lookup", '{"ke', 'y": "k"}'), stop="tool_use", cache_creation_input_tokens=900))
    server.script.append(stream(*"abcdef", cache_read_input_tokens=900))
    task = start(*shop.tools(), on=claude, purpose="Look up.").submit("clerk", "go")
    pieces, usage = list(task.stream()), task.result().usage
    assert ("".join(pieces), len(pieces) > 1, shop.lookups) == ("abcdef", True, ["k"])
    assert (usage.input_tokens, usage.cache_write_tokens, usage.cache_read_tokens) == (1820, 900, 900)

    request = server.requests[1]
    assert server.headers[1]["Authorization"] == "Bearer sk-ant-secret"
    assert request["system"] == [{"type": "text", "text": "Look up.", "cache_control": CACHED}]
    assert request["tools"][0]["input_schema"]["required"] == ["key"]
    assert [turn["role"] for turn in request["messages"]] == ["user", "assistant", "user"]
    (used,), (result,) = (turn["content"] for turn in request["messages"][1:])
    assert (used["name"], used["input"]) == ("lookup", {"key": "k"})
    assert result == {
        "type": "tool_result",
        "tool_use_id": used["id"],
        "content": "value-of-k",
        "cache_control": CACHED,
    }


def test_no_id_of_a_call_repeats_within_a_session(start, server, claude, shop):
    server.script.extend([stream(tool=("lookup", '{"key": "k"}')), stream("ok")] * 2)
    chat = start(*shop.tools(), on=claude.but(prompt_cache=False)).session("clerk")
    chat.run("one", images=[PNG])
    chat.run("two")
    blocks = [block for turn in server.requests[-1]["messages"] for block in turn["content"]]
    assert len({block["id"] for block in blocks if block["type"] == "tool_use"}) == 2
    assert blocks[0]["source"]["media_type"] == "image/png"
    assert "cache_control" not in json.dumps(server.requests)


@pytest.mark.parametrize(
    "bad",
    [
        (529, {}, error("overloaded_error")),
        (200, SSE, [*events("half")][:3]),
        (200, SSE, [*[*events("half")][:3], event(**error("overloaded_error"))]),
        (200, {}, b"<html>"),
        (200, SSE, b"event: message_start\ndata: {]\n\n"),
    ],
    ids=["529", "broken stream", "error in the stream", "html", "bad json"],
)
def test_a_passing_fault_is_retried_by_one_layer_only(start, server, claude, bad):
    team = start(on=claude)
    server.script.extend([bad, stream("Whole.")])
    assert team.run("clerk", "go").output == "Whole."
    server.script.extend([bad] * 3)
    assert (ending(team).reason, len(server.script)) == ("model_error", 1)


def test_a_rate_limit_parks_the_task(start, server, claude):
    server.script.extend([(429, {"retry-after": "0"}, error("rate_limit_error")), stream("ok")])
    team = start(on=claude)
    assert "task.parked" in kinds(team.task(team.run("clerk", "go").task_id))


@pytest.mark.parametrize(
    ("reply", "reason", "detail"),
    [
        ((401, {}, error("authentication_error", "bad sk-ant-secret")), "model_error", "Check api_key_env"),
        ((429, {}, error("rate_limit_error", "enforced_spend_limit_reached")), "model_error", "spend_limit"),
        ((400, {}, error("invalid_request_error", "prompt is too long")), "context_overflow", "too long"),
        ((307, {"Location": "/v1/messages"}, b""), "model_error", "not followed"),
        (stream("I", stop="refusal"), "model_error", "declined"),
    ],
)
def test_a_lasting_fault_is_not_retried(start, server, claude, home, reply, reason, detail):
    server.script.append(reply)
    result = ending(start(on=claude))
    assert (result.reason, detail in result.detail, len(server.requests)) == (reason, True, 1)
    assert b"sk-ant-secret" not in on_disk(home)


def test_a_call_that_the_token_limit_cut_is_not_run(start, server, claude, shop):
    server.script.extend([stream(tool=("refund", '{"order": "A", "cents": 1'), stop="max_tokens"), stream("Sorry.")])
    assert (start(*shop.tools(), on=claude).run("clerk", "go").output, shop.refunds) == ("Sorry.", [])


def test_a_missing_key_and_a_server_that_is_down_are_named(start, claude, monkeypatch):
    team = start(on=claude.but(base_url="http://127.0.0.1:9", max_retries=0))
    assert "Is its server up" in ending(team).detail
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    assert "ANTHROPIC_API_KEY is not set" in ending(team).detail
