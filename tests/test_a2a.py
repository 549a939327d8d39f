"""The official A2A client against the gateway, and A2A agents as a role's delegates."""

import asyncio
import json

import httpx2
import jwt
import pytest
from a2a import types as pb
from a2a.client import A2ACardResolver, ClientConfig, ClientFactory
from a2a.utils import errors
from a2a.utils.signing import InvalidSignaturesError, create_signature_verifier
from google.protobuf.json_format import MessageToDict, ParseDict
from helpers import said, told, until, waiting

import acc_ray as acc
from acc_ray.testing import call

CARD = "/.well-known/agent-card.json"
WAYS = [("JSONRPC", "1.0"), ("HTTP+JSON", "1.0"), ("JSONRPC", "0.3")]
State = pb.TaskState


def talk(door, story, binding="JSONRPC", version="1.0", name="alice", **config):
    async def main():
        headers = {"Authorization": f"Bearer {door.team.access.token(name)}"}
        async with httpx2.AsyncClient(headers=headers, timeout=20) as http:
            card = await A2ACardResolver(http, door.url).get_agent_card()
            (way,) = [
                i for i in card.supported_interfaces if (i.protocol_binding, i.protocol_version) == (binding, version)
            ]
            card.ClearField("supported_interfaces")
            card.supported_interfaces.append(way)
            options = ClientConfig(
                httpx_client=http, supported_protocol_bindings=[binding], **{"streaming": False} | config
            )
            return await story(ClientFactory(options).create(card))

    return asyncio.run(main())


async def send(client, text, **more):
    message = ParseDict({"messageId": "m", "role": "ROLE_USER", "parts": [{"text": text}]} | more, pb.Message())
    return [each async for each in client.send_message(pb.SendMessageRequest(message=message))]


@pytest.mark.parametrize(("binding", "version"), WAYS)
def test_a_context_is_a_session(start, serve, model, binding, version):
    model.will("Hi.", "Again.")

    async def story(client):
        (first,) = await send(client, "hello")
        assert (first.task.status.state, first.task.artifacts[0].parts[0].text) == (State.TASK_STATE_COMPLETED, "Hi.")
        await send(client, "more", contextId=first.task.context_id)
        assert (await client.get_task(pb.GetTaskRequest(id=first.task.id))).artifacts == first.task.artifacts
        for error, doomed in (
            (errors.TaskNotFoundError, client.get_task(pb.GetTaskRequest(id="none"))),
            (errors.TaskNotCancelableError, client.cancel_task(pb.CancelTaskRequest(id=first.task.id))),
            (errors.UnsupportedOperationError, send(client, "x", taskId=first.task.id)),
            (errors.ContentTypeNotSupportedError, send(client, "", parts=[{"url": "http://127.0.0.1:9/x"}])),
        ):
            with pytest.raises(error):
                await doomed

    talk(serve(start()), story, binding, version)
    assert [message["content"] for message in model.prompts[1].messages] == ["hello", "Hi.", "more"]


@pytest.mark.parametrize(("binding", "version"), WAYS)
def test_a_stream_has_the_task_then_its_text_then_its_ending(start, serve, binding, version):
    door = serve(start(on=acc.testing.ScriptedModel(["one two three"], delay=0.1)))
    first, *pieces, whole, last = talk(door, lambda client: send(client, "go"), binding, version, streaming=True)
    assert first.task.status.state in (State.TASK_STATE_SUBMITTED, State.TASK_STATE_WORKING)
    assert "".join(each.artifact_update.artifact.parts[0].text for each in pieces).startswith("one two")
    update = whole.artifact_update
    assert (update.artifact.parts[0].text, update.append, update.last_chunk) == ("one two three", False, True)
    assert last.status_update.status.state == State.TASK_STATE_COMPLETED


def test_gated_work_needs_authorisation_and_can_be_followed_or_cancelled(start, serve, model, shop):
    door = serve(start(*shop.tools(risk="high")))
    model.will(call("refund", order="A"), call("refund", order="B"), "Refunded.")

    async def story(client):
        (one, *_, asked), (other, *_) = [await send(client, "go") for _ in "ab"]
        assert asked.status_update.status.state == State.TASK_STATE_AUTH_REQUIRED
        one, other = one.task, other.task
        assert (await client.cancel_task(pb.CancelTaskRequest(id=other.id))).status.state == State.TASK_STATE_CANCELED
        await anext(events := client.subscribe(pb.SubscribeToTaskRequest(id=one.id)))
        door.team.approve(*door.team.decisions())
        assert [each async for each in events][-1].status_update.status.state == State.TASK_STATE_COMPLETED

    talk(door, story, streaming=True)
    assert len(shop.refunds) == 1


def test_a_subscriber_is_told_when_the_task_comes_to_need_a_person(start, serve, model, shop):
    door = serve(start(*shop.tools(risk="high")))
    model.will(lambda _: asyncio.sleep(1, call("refund", order="A")))

    async def story(client):
        task = door.team.submit("clerk", "go", principal="alice")
        async for each in client.subscribe(pb.SubscribeToTaskRequest(id=task.id)):
            if State.TASK_STATE_AUTH_REQUIRED in (each.status_update.status.state, each.task.status.state):
                return each

    assert talk(door, story, streaming=True)


def test_tasks_are_listed_in_pages_and_only_to_their_owner(start, serve):
    door = serve(start(on=acc.testing.ScriptedModel(said)))

    async def story(client):
        ids = [(await send(client, text))[0].task.id for text in "abc"]
        first = await client.list_tasks(pb.ListTasksRequest(page_size=2))
        rest = await client.list_tasks(pb.ListTasksRequest(page_size=2, page_token=first.next_page_token))
        assert ([t.id for t in (*first.tasks, *rest.tasks)], first.total_size, rest.next_page_token) == (
            ids[::-1],
            3,
            "",
        )
        assert not (await client.list_tasks(pb.ListTasksRequest(status=State.TASK_STATE_FAILED))).tasks

    talk(door, story)
    assert not talk(door, lambda client: client.list_tasks(pb.ListTasksRequest()), name="bob").tasks


def test_metadata_picks_the_role_and_data_stays_data(cast, serve):
    door = serve(cast(acc.Role("clerk"), acc.Role("sorter", output={"type": "object"})))
    with pytest.raises(errors.InvalidParamsError, match="clerk, sorter"):
        talk(door, lambda client: send(client, "go"))
    (done,) = talk(door, lambda client: send(client, "", parts=[{"data": {"n": 1}}], metadata={"role": "sorter"}))
    assert said(door.team.scripts["sorter"].prompts[0]) == '{"n":1}'
    assert MessageToDict(done.task.artifacts[0].parts[0].data) == {"n": 1}


def test_the_card_is_signed_for_our_own_address_alone(start, serve):
    anyone = (door := serve(start())).client()
    key = jwt.PyJWK(anyone.get("/.well-known/jwks.json").json()["keys"][0])
    verify = create_signature_verifier(lambda kid, jku: key, ["ES256"])
    response = anyone.get(CARD)
    verify(card := ParseDict(response.json(), pb.AgentCard(), ignore_unknown_fields=True))
    assert "clerk" not in response.text
    card.supported_interfaces[0].url = "https://elsewhere.example"
    with pytest.raises(InvalidSignaturesError):
        verify(card)
    assert "signatures" not in anyone.get(CARD, headers={"Host": "elsewhere.example"}).json()
    assert anyone.get(CARD, headers={"If-None-Match": response.headers["ETag"]}).status_code == 304
    extended = talk(door, lambda client: client.get_extended_agent_card(pb.GetExtendedAgentCardRequest()))
    verify(extended)
    assert [skill.id for skill in extended.skills] == ["clerk"]


@pytest.fixture
def elsewhere(serve, tmp_path, monkeypatch, shop):
    script = acc.testing.ScriptedModel()
    with acc.testing.start(
        [acc.Role("payer", tools=shop.tools(risk="high"), memory=False)], script, name="far", home=tmp_path / "far"
    ) as far:
        monkeypatch.setenv("FAR_TOKEN", far.access.token("near"))
        yield far, script, acc.A2aAgent("payer", url=(door := serve(far)).url, token_env="FAR_TOKEN", purpose="Pays.")
        door.server.stop()
        door.server.thread.join()


def test_a_role_delegates_over_a2a_and_is_tainted_by_the_answer(elsewhere, start, model, shop):
    far, script, agent = elsewhere
    team = start(a2a=[agent])
    script.will(call("refund", order="A"), "Paid.")
    model.will(call("ask_payer", task="pay A"), "Done.")
    task = team.submit("clerk", "go")
    far.approve(*until(far.decisions))
    assert (task.result(20).taint, told(model), len(shop.refunds)) == (("tool:ask_payer (127.0.0.1)",), ["Paid."], 1)


def test_a_refusal_is_an_error_and_a_loss_is_doubt(start, model, server, elsewhere, monkeypatch):
    monkeypatch.setenv("WRONG", "acc_wrong-token")
    card = {
        "name": "x",
        "supportedInterfaces": [{"url": server.url, "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}],
    }
    server.pages |= {
        f"/v1{CARD}": card,
        f"/moved{CARD}": json.loads(json.dumps(card).replace(server.url, elsewhere[2].url)),
    }
    moved = acc.A2aAgent("moved", url=server.url.replace("v1", "moved"), token_env="FAR_TOKEN")
    team = start(a2a=[elsewhere[2].but(token_env="WRONG"), moved, acc.A2aAgent("lost", url=server.url)])
    for name, why in (("payer", "nothing was sent"), ("moved", "another host")):
        model.will(call(f"ask_{name}", task="pay"), "Sorry.")
        team.run("clerk", "go")
        assert why in told(model)[0]
    server.script.append((502, {}, b""))
    model.will(call("ask_lost", task="pay"))
    assert waiting(team).decisions[0].kind == "in_doubt"
    assert (len(server.requests), elsewhere[0].status().tasks) == (1, {})
