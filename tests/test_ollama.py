"""Ollama's wire format, on a scripted server. The real one is in isolated/."""

import json

import pytest
from helpers import ending

import acc_ray as acc


def ndjson(*messages, read=20, reason="stop"):
    chunks = [{"message": message, "done": False} for message in messages]
    chunks.append({"done": True, "done_reason": reason, "prompt_eval_count": read, "eval_count": 3})
    return 200, {}, [json.dumps(chunk).encode() + b"\n" for chunk in chunks]


@pytest.fixture
def ollama(server):
    return acc.Model("ollama", model="m", base_url=server.url, max_retries=1)


def test_a_native_call_makes_the_round_trip(start, server, ollama, shop):
    server.script.append(ndjson({"tool_calls": [{"function": {"name": "lookup", "arguments": {"key": "k"}}}]}))
    server.script.append(ndjson(*({"content": f"{n} "} for n in range(6))))
    task = start(*shop.tools(), on=ollama).submit("clerk", "go")
    pieces = list(task.stream())
    assert ("".join(pieces), len(pieces) > 1, task.result().usage.input_tokens) == ("0 1 2 3 4 5 ", True, 40)
    request = server.requests[1]
    assert (request["options"], request["truncate"]) == ({"num_ctx": 8192}, False)
    assert request["messages"][-2]["tool_calls"][0]["function"] == {"name": "lookup", "arguments": {"key": "k"}}
    assert (request["messages"][-1]["tool_name"], request["messages"][-1]["content"]) == ("lookup", "value-of-k")


def test_a_model_without_tools_gets_a_schema_from_then_on(start, server, ollama, shop):
    server.script.append((400, {}, {"error": "m does not support tools"}))
    server.script.append(ndjson({"content": '{"tool": "lookup", "arguments": {"key": "k"}}'}))
    server.script.append(ndjson({"content": '{"answer": "ok"}'}))
    assert (start(*shop.tools(), on=ollama).run("clerk", "go").output, shop.lookups) == ("ok", ["k"])
    assert [("tools" in r, "format" in r) for r in server.requests] == [(True, False), (False, True), (False, True)]


@pytest.mark.parametrize(("words", "read"), [(7900, 2050), (4300, 2050), (7900, 4096), (7900, 17)])
def test_a_prompt_that_was_cut_in_silence_is_an_error(start, server, ollama, words, read):
    server.script.append(ndjson({"content": "A confident answer."}, read=read))
    result = ending(start(on=ollama.but(context_window=4096)), "the " * words)
    assert (result.reason, result.output) == ("context_overflow", None)


def test_a_long_prompt_that_was_read_whole_is_not(start, server, ollama):
    server.script.append(ndjson({"content": "Fine."}, read=2050))
    assert start(on=ollama.but(context_window=4096)).run("clerk", "the " * 2040).output == "Fine."


@pytest.mark.parametrize("body", [b'{"message": {"content": "half"}}\n', b'{"error": "runner died"}\n', b"[1]\n"])
def test_a_broken_stream_is_retried(start, server, ollama, body):
    server.script.extend([(200, {}, body), ndjson({"content": "Whole."})])
    assert start(on=ollama).run("clerk", "go").output == "Whole."
