"""The HTTP backend, through a running collective and a real socket."""

import json
import time
from contextlib import closing
from email.utils import formatdate

import pytest
from helpers import completion, ending, kinds, sql
from hypothesis import given
from hypothesis import strategies as st

import acc_ray as acc
from acc_ray.core.text_calls import may_become_calls, recover_calls
from acc_ray.memory.embedders import open_embedder
from acc_ray.models.openai_wire import Assembly

SSE = {"Content-Type": "text/event-stream"}


def chunk(finish=None, **delta):
    return b"data: %b\r\n\r\n" % json.dumps({"choices": [{"delta": delta, "finish_reason": finish}]}).encode()


@pytest.mark.parametrize("backend", ["openai_compat", "vllm", "llama_stack"])
def test_a_tool_call_makes_the_round_trip(start, server, shop, backend, monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-secret")
    model = server.model(api_key_env="MY_KEY", temperature=0).but(backend=backend)
    assert start(*shop.tools(), on=model).run("clerk", 'lookup {"key": "k"}').output == "answer: value-of-k"
    request = server.requests[1]
    assert request["messages"][-1] == {"role": "tool", "tool_call_id": "id-lookup", "content": "value-of-k"}
    assert (request["model"], request["temperature"]) == ("m", 0)
    assert server.headers[0]["Authorization"] == "Bearer sk-secret"


def test_a_stream_is_assembled_from_pieces_split_anywhere(start, server, shop):
    first = chunk(tool_calls=[{"index": 0, "id": "a", "function": {"name": "lookup", "arguments": '{"ke'}}])
    rest = chunk(tool_calls=[{"index": 0, "function": {"arguments": 'y": "é"}'}}])
    server.script.append((200, SSE, [b": ping\n\n", first[:20], first[20:] + rest, chunk("tool_calls")]))
    server.script.append((200, SSE, [*(chunk(content=f"{n} ") for n in range(8)), chunk("stop"), b"data: [DONE]\n\n"]))
    task = start(*shop.tools(), on=server.model()).submit("clerk", "go")
    pieces = list(task.stream())
    assert ("".join(pieces), shop.lookups) == ("0 1 2 3 4 5 6 7 ", ["é"])
    assert len(pieces) > 1
    assert task.result().usage.total_tokens > 0  # estimated, since the server reported none


@pytest.mark.parametrize(
    "bad",
    [(500, {}, b"oops"), (200, {}, b"<html>"), (200, {}, {"choices": []}), (200, SSE, [chunk(content="half an ans")])],
    ids=["500", "html", "no choices", "broken stream"],
)
def test_a_passing_fault_is_retried(start, server, bad):
    server.script.extend([bad, completion("Whole.")])
    assert start(on=server.model()).submit("clerk", "go").result(10).output == "Whole."


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_respected(start, server, status, as_date):
    server.script.append(
        lambda _: (status, {"Retry-After": formatdate(time.time() + 2, usegmt=True) if as_date else "1"}, b"")
    )
    assert start(on=server.model()).run("clerk", "go").state == "completed"
    assert server.times[1] - server.times[0] >= 0.95


def test_a_rate_limit_never_fails_a_task(start, server):
    server.script.extend([(429, {"Retry-After": "0"}, b"")] * 3)
    team = start(on=server.model(max_retries=0))
    assert kinds(team.task(team.run("clerk", "go").task_id)).count("task.parked") == 3


@pytest.mark.parametrize(
    ("reply", "detail"),
    [
        ((401, {}, b"bad key sk-secret"), "Check api_key_env"),
        ((404, {}, b""), "ends in /v1"),
        ((429, {}, b'{"error": {"code": "insufficient_quota"}}'), "insufficient_quota"),
        ((307, {"Location": "/elsewhere"}, b""), "redirects to /elsewhere"),
    ],
)
def test_a_lasting_fault_is_not_retried_and_the_key_is_not_journaled(start, server, home, monkeypatch, reply, detail):
    monkeypatch.setenv("MY_KEY", "sk-secret")
    server.script.append(reply)
    assert detail in ending(start(on=server.model(api_key_env="MY_KEY"))).detail
    assert len(server.requests) == 1
    assert not any(b"sk-secret" in body for (body,) in sql(home, "SELECT body FROM events"))


def test_a_server_that_is_down_or_hangs_and_a_missing_key_are_named(start, server):
    server.script.append(lambda request: time.sleep(2))
    for model, detail in [
        (server.model(request_timeout_s=0.2), "no answer in 0.2 s"),
        (server.model().but(base_url="http://127.0.0.1:9/v1"), "Is its server up"),
        (server.model(api_key_env="NOT_SET"), "NOT_SET is not set"),
    ]:
        team = start(on=model.but(max_retries=0))
        assert detail in ending(team).detail
        team.stop()


def test_a_servers_overflow_is_recognised(start, server):
    server.script.append((400, {}, b"This model's maximum context length is 4096 tokens."))
    assert ending(start(on=server.model())).reason == "context_overflow"


def test_a_reasoning_model_gets_its_own_name_for_max_tokens_and_a_hopeless_429_is_not_waited_out(start, server):
    server.script.extend([(400, {}, b"Use 'max_completion_tokens' instead."), (429, {}, b"Request too large for m")])
    assert ending(start(on=server.model(max_tokens=9))).reason == "context_overflow"
    assert [request.get("max_completion_tokens") for request in server.requests] == [None, 9]


def test_a_text_that_is_too_long_for_a_served_embedder_is_cut(server):
    too_long, vector = (400, {}, b"maximum context length"), {"data": [{"index": 0, "embedding": [1.0]}]}
    server.script.extend([too_long, vector, too_long, vector])
    with closing(open_embedder(server.model())) as embedder:
        assert embedder.embed(["a", "b" * 2000]).shape == (2, 1)
        assert server.requests[-1]["input"] == ["b" * 1000]
        server.script.append((503, {}, b"maximum pending requests exceeded: context deadline"))
        with pytest.raises(acc.AccError, match="503"):
            embedder.embed(["b" * 2000])


@pytest.mark.parametrize("refusal", [b"response_format is not supported", b"Grammar error: uniqueItems"])
def test_the_output_schema_is_sent_until_the_server_refuses_it(start, server, refusal):
    server.script.extend([(400, {}, refusal), completion("yes")])
    assert start(on=server.model(), output={"enum": ["yes", "no"]}).run("clerk", "go").output == "yes"
    assert ["response_format" in request for request in server.requests] == [True, False]


def test_a_model_without_native_calls_can_be_held_to_a_schema(start, server, shop):
    server.script.extend([completion('{"tool": "lookup", "arguments": {"key": "k"}}'), completion('{"answer": "ok"}')])
    team = start(*shop.tools(), on=server.model(tool_calls="schema"), require=["lookup"])
    assert (team.run("clerk", "go").output, shop.lookups) == ("ok", ["k"])
    choices = [len(r["response_format"]["json_schema"]["schema"]["anyOf"]) for r in server.requests]
    assert choices == [1, 3]
    assert not any("tools" in r or "tool" in [m["role"] for m in r["messages"]] for r in server.requests)


keys = st.sampled_from(["choices", "delta", "message", "content", "tool_calls", "function", "arguments", "usage"])
json_values = st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner),
)


@given(st.binary() | json_values.map(lambda value: json.dumps(value).encode()))
def test_garbage_is_a_value_error_or_a_reply_of_text(data):
    assembly = Assembly()
    try:
        assembly.add_whole(data)
        reply = assembly.reply(0)
    except ValueError:
        return
    assert isinstance(reply.text, str)


@given(
    st.lists(st.tuples(st.text(min_size=1), st.dictionaries(st.text(), st.integers())), min_size=1, max_size=3),
    st.sampled_from(["{}", "```json\n{}\n```", "<tool_call>{}</tool_call>", "<|python_tag|>{}", "[{}]"]),
)
def test_calls_as_text_are_recovered_whole_and_never_from_prose(calls, wrapping):
    text = wrapping.format(", ".join(json.dumps({"name": name, "arguments": args}) for name, args in calls))
    assert [(raw.tool, json.loads(raw.arguments)) for raw in recover_calls(text)] == calls
    assert all(may_become_calls(text[:end]) for end in range(len(text)))
    assert recover_calls(f"You could send {text}") == recover_calls(f"{text} would do it") == ()


def test_the_declared_model_is_checked():
    with pytest.raises(acc.BadInput, match="needs a model and a base_url"):
        acc.Model("openai_compat", model="m", base_url="localhost:8000")
    with pytest.raises(acc.BadInput, match="not the key itself") as caught:
        acc.Model("vllm", model="m", base_url="http://h/v1", api_key_env="sk-secret")
    assert "sk-secret" not in str(caught.value)


def test_a_proxys_password_is_not_journaled(start, server, monkeypatch):
    monkeypatch.setenv("https_proxy", f"http://bob:hunter2@127.0.0.1:{server.server_port}")  # it refuses to tunnel
    monkeypatch.setenv("no_proxy", "")
    detail = ending(start(on=server.model(max_retries=0).but(base_url="https://model.invalid/v1"))).detail
    assert "501" in detail
    assert "hunter2" not in detail
