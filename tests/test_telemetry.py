"""Traces as a receiver gets them, and metrics as Prometheus scrapes them."""

import json
from concurrent.futures import ThreadPoolExecutor
from urllib.request import urlopen

import grpc
import pytest
from helpers import METRICS, ending, on_disk, until, waiting
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from opentelemetry.sdk.trace import TracerProvider
from prometheus_client.parser import text_string_to_metric_families
from receiver import Receiver
from shop import BIG

import acc_ray as acc
from acc_ray.core.errors import ModelError
from acc_ray.runtime.holder import free_port, listens
from acc_ray.testing import call

TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    monkeypatch.setattr("acc_ray.runtime.observer.EVERY", 0.02)


@pytest.fixture
def receiver(monkeypatch):
    with Receiver() as receiver:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
        yield receiver


def said_of(span):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in span.attributes}


def tree(spans, parent=b""):
    below = sorted((span for span in spans if span.parent_span_id == parent), key=lambda s: s.start_time_unix_nano)
    return [(span.name, inner) if (inner := tree(spans, span.span_id)) else span.name for span in below]


def refund_with_approval(team, model):
    model.will(call("refund", order="Zanzibar", cents=20_000), "Sent to Zanzibar.")
    team.approve(waiting(team, "Refund Zanzibar").decisions[0]).result(10)


def test_a_task_is_a_trace_in_the_genai_conventions_with_no_content(receiver, start, model, shop):
    refund_with_approval(start(*shop.tools(), rules=[BIG]), model)
    task, chat, approval, tool, _ = spans = until(receiver.spans)
    assert tree(spans) == [("invoke_agent clerk", [chat.name, "approval refund", "execute_tool refund", chat.name])]
    assert said_of(task).items() >= {"gen_ai.agent.name": "clerk", "acc.task.state": "completed"}.items()
    assert (chat.name, said_of(chat)["gen_ai.provider.name"]) == ("chat scripted", "openai")
    assert said_of(chat)["gen_ai.usage.input_tokens"] > 0 and said_of(approval)["acc.decision.answer"] == "approved"
    assert approval.end_time_unix_nano <= tool.start_time_unix_nano <= tool.end_time_unix_nano < task.end_time_unix_nano
    assert b"Zanzibar" not in receiver.requests[0].SerializeToString()


def test_the_standard_variables_take_effect_and_no_header_is_stored(receiver, start, model, shop, monkeypatch, home):
    variables = {"SERVICE_NAME": "shop", "RESOURCE_ATTRIBUTES": "site=oslo", "EXPORTER_OTLP_COMPRESSION": "gzip"}
    variables |= {"EXPORTER_OTLP_HEADERS": "x-mlflow-experiment-id=7,authorization=Bearer%20sesame"}
    for name, value in (variables | {"INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "true"}).items():
        monkeypatch.setenv(f"OTEL_{name}", value)
    refund_with_approval(start(*shop.tools(), rules=[BIG]), model)
    task, _, _, tool, _ = until(receiver.spans)
    assert json.loads(said_of(task)["gen_ai.output.messages"])[0]["parts"][0]["content"] == "Sent to Zanzibar."
    assert json.loads(said_of(tool)["gen_ai.tool.call.arguments"])["order"] == "Zanzibar"
    resource = said_of(receiver.requests[0].resource_spans[0].resource)
    assert resource == {"service.name": "shop", "site": "oslo", "acc.collective": "test"}
    assert (receiver.headers[0]["x-mlflow-experiment-id"], receiver.headers[0]["authorization"]) == (
        "7",
        "Bearer sesame",
    )
    assert b"sesame" not in on_disk(home)


def test_a_plan_that_crosses_the_bridge_is_one_trace_under_the_callers_span(receiver, world, monkeypatch):
    _, edge = world.pair()
    monkeypatch.setenv("TRACEPARENT", f"00-{TRACE}-{CALLER}-01")
    steps = [
        acc.Step("a", role="clerk", task_description="hi"),
        acc.Step("b", role="hub/expert", task_description="ho", depends_on=["a"]),
    ]
    edge.run_plan(acc.Plan(steps, plan_id="survey"))
    until(lambda: len(receiver.spans()) == 6)
    assert {span.trace_id.hex() for span in receiver.spans()} == {TRACE}
    there = ("invoke_agent hub/expert", [("invoke_agent expert", ["chat scripted"])])
    here = ("invoke_agent clerk", ["chat scripted"])
    assert tree(receiver.spans(), bytes.fromhex(CALLER)) == [("invoke_workflow survey", [here, there])]


def test_the_current_span_is_continued_and_a_callers_choice_not_to_sample_holds(receiver, start, model, monkeypatch):
    team = start()
    model.will("one", "two", "three")
    monkeypatch.setenv("TRACEPARENT", f"00-{TRACE}-{CALLER}-00")
    team.run("clerk", "unsampled")
    with TracerProvider().get_tracer("app").start_as_current_span("request") as span:
        team.run("clerk", "inside")
    monkeypatch.setenv("TRACEPARENT", "nonsense")
    team.run("clerk", "by itself")
    team.stop()
    inside, _, alone, _ = receiver.spans()
    assert (int.from_bytes(inside.parent_span_id), alone.parent_span_id) == (span.get_span_context().span_id, b"")


def test_a_ratio_samples_whole_traces(receiver, cast, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "parentbased_traceidratio")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "0.25")
    with cast(acc.Role("clerk")) as team:
        team.map("clerk", ["hi"] * 400)
    assert 50 < len(traces := tree(receiver.spans())) == len(receiver.spans()) / 2 < 150
    assert traces[0] == ("invoke_agent clerk", ["chat scripted"])


@pytest.mark.both_engines
def test_an_outage_of_the_receiver_across_a_restart_loses_and_repeats_no_span(receiver, cast, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("OTEL_SDK_DISABLED", "true")
        with cast(acc.Role("clerk")) as team:
            team.run("clerk", "hi", id="untraced")
    with cast(acc.Role("clerk")) as team:
        team.run("clerk", "hi", id="before")
        until(receiver.spans)
        receiver.status = 503
        team.run("clerk", "hi", id="during")
        until(lambda: len(receiver.headers) > 2)
    receiver.status = 200
    with cast(acc.Role("clerk")) as team:
        team.run("clerk", "hi", id="after")
    assert [said_of(span).get("acc.task.id") for span in receiver.spans()[::2]] == ["before", "during", "after"]


def test_a_failure_and_its_retry_are_two_spans_of_one_trace(receiver, start, model):
    team = start()
    model.will(ModelError("Zanzibar is down."), "Done.")
    team.task(ending(team).task_id).retry().result(10)
    team.stop()
    failed, retried, _ = receiver.spans()
    assert (said_of(failed)["error.type"], failed.status.code, retried.status.code) == ("model_error", 2, 0)
    assert failed.trace_id == retried.trace_id and failed.span_id != retried.span_id


def test_spans_reach_a_grpc_receiver(start, model, monkeypatch):
    class Service(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):
            names.extend(span.name for span in request.resource_spans[0].scope_spans[0].spans)
            return trace_service_pb2.ExportTraceServiceResponse()

    names, server = [], grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Service(), server)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    server.start()
    model.will("hello")
    with start() as team:
        team.run("clerk", "hi")
    server.stop(0).wait()
    assert names == ["invoke_agent clerk", "chat scripted"]


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "collector:4318", "like http://collector:4318"),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "http://me:sesame@collector", "Use OTEL_EXPORTER_OTLP_HEADERS"),
        ("ACC_METRICS_ADDRESS", "everywhere", "HOST:PORT"),
    ],
)
def test_a_bad_setting_is_named_before_anything_starts(start, monkeypatch, home, name, value, advice):
    monkeypatch.setenv(name, value)
    with pytest.raises(acc.BadInput, match=advice):
        start()
    assert not home.exists()


@pytest.mark.both_engines
def test_metrics_count_what_happened_and_are_those_that_the_dashboard_asks_for(world, shop, monkeypatch):
    hub = world.start("hub", acc.Role("expert", memory=False))
    monkeypatch.setenv("ACC_METRICS_ADDRESS", str(port := free_port()))
    script = [call("refund", order="A", cents=5), "Done.", call("refund", order="B", cents=20_000)]
    team = world.start("edge", acc.Role("clerk", tools=shop.tools(), rules=[BIG], memory=False), clerk=script)
    team.join(hub.invite("edge", ["expert"]))
    until(lambda: listens(f"127.0.0.1:{port}"))
    team.run("clerk", "small")
    waiting(team)

    def scraped():
        families = text_string_to_metric_families(urlopen(f"http://127.0.0.1:{port}/metrics").read().decode())
        samples[:] = [sample for family in families for sample in family.samples]
        return {" ".join([sample.name, *sample.labels.values()]): sample.value for sample in samples}

    samples, expected = [], {"acc_tasks_ended_total edge clerk completed": 1, "acc_model_calls_total edge clerk": 3}
    expected |= {"acc_tool_calls_total edge ok clerk": 1, "acc_tasks_open edge approval clerk waiting": 1}
    expected |= {"acc_decisions_open edge approval": 1, "acc_agents edge clerk up": 1, "acc_peer_link_up edge hub": 1}
    until(lambda: scraped().items() >= expected.items(), 10)
    found = {sample.name: sample.labels.keys() - {"collective"} for sample in samples}
    assert {name: found.get(name) for name in METRICS} == METRICS
