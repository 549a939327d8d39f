"""Who gets in at the gateway, what they see there, and its limits."""

import asyncio
import json
import re
import ssl
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from doors import chat, frames
from helpers import certify_loopback, sql, until, write
from jwt.algorithms import ECAlgorithm, RSAAlgorithm

import acc_ray as acc
from acc_ray.testing import call

PRIVATE = "zebra-9917"
OPEN = {"/healthz", "/readyz", "/.well-known/agent-card.json", "/.well-known/jwks.json"}


def submit(who, text="go", **more):
    response = who.post("/v1/tasks", json={"role": "clerk", "input": text} | more)
    assert response.status_code == 202, response.text
    return response.json()["task_id"]


@pytest.fixture
def busy(remembering, serve, model, shop):
    """Alice has a session, a finished task that is remembered, and one that waits. An outside agent has reported."""
    door = serve(remembering(*shop.tools(risk="high"), purpose=PRIVATE))
    alice, team = door.caller("alice"), door.team
    model.will(PRIVATE, call("refund", order=PRIVATE))
    session = alice.post("/v1/sessions").json()["id"]
    alice.post(f"/v1/sessions/{session}/turns", json={"input": PRIVATE})
    team.index_memory()
    waiting = submit(alice, PRIVATE, session=session)
    (decision,) = until(team.decisions)
    until(lambda: team.task(waiting).state == "waiting")
    started = door.caller("bot", "reporter").post("/api/action", json={"action": "READ", "target": PRIVATE})
    door.ids = [
        session,
        decision.id,
        started.json()["activity_id"],
        *(t["task_id"] for t in alice.get("/v1/tasks").json()),
    ]
    assert PRIVATE in alice.get("/v1/memory", params={"role": "clerk", "q": PRIVATE}).text
    return door


def walk(door, client):
    """Every operation, with each of Alice's ids, and with a body that would do something."""
    body = {"answer": "approve"}, {"input": "x"}, {"reason": "x"}, {"action": "x", "message": "x", "todos": []}
    methods = ("GetTask", "CancelTask", "SubscribeToTask", "ListTasks", "tasks/get", "tasks/cancel", "status/get")
    paths = door.client().get("/openapi.json").json()["paths"]
    assert len(paths) > 55
    for path, operations in paths.items():
        for method in operations:
            for id in door.ids if "{" in path or "rpc" in path or path == "/a2a" else door.ids[:1]:
                calls = [{"jsonrpc": "2.0", "id": 1, "method": name, "params": {"id": id}} for name in methods]
                for sent in calls if "rpc" in path or path == "/a2a" else body if method == "post" else [None]:
                    query = {"role": "clerk", "q": "zebra", "session": door.ids[0], "contextId": door.ids[0]}
                    version = {"A2A-Version": "0.3" if "/" in str(sent and sent.get("method")) else "1.0"}
                    url = re.sub(r"\{.*?\}", id, path)
                    yield path, client.request(method, url, json=sent, params=query, headers=version)


def test_without_a_good_token_no_route_leaks_or_runs(busy):
    access, team = busy.team.access, busy.team
    revoked, expired = access.token("eve", "operator"), access.token("old", "operator", expires_in=0.01)
    access.revoke("eve")
    head = team.events()[-1].seq
    for token in (None, "acc_wrong", revoked, expired):
        for path, response in walk(busy, busy.client(token)):
            assert response.status_code == 401 or path in OPEN, path
            assert PRIVATE not in response.text, path
    assert team.events(head) == []


def test_another_principal_sees_and_moves_nothing(busy):
    bob, team = busy.caller("bob"), busy.team
    head = team.events()[-1].seq
    for path, response in walk(busy, bob):
        assert response.status_code < 500, (path, response.text)
        if "ard" not in path:  # he may call the role, and so may read its purpose
            assert PRIVATE not in response.text, path
        assert not any(
            id in response.text for id in busy.ids if id not in str(response.url) + response.request.content.decode()
        ), path
    assert {(r.body.principal, r.body.what) for r in team.events(head)} == {("bob", "opened")}


def test_schemathesis_finds_no_server_error(start, serve):
    door = serve(start(on=acc.testing.ScriptedModel(lambda _: "{}")))
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{door.url}/openapi.json"]
    command += ["-H", f"Authorization: Bearer {door.team.access.token('root', 'operator')}", "-H", "A2A-Version: 1.0"]
    command += ["--checks", "not_a_server_error", "--max-examples", "8", "--phases", "coverage,fuzzing", "--seed", "1"]
    command += ["--exclude-path-regex", "/stop$"]  # or all that follows would only wait
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr
    assert door.team.verify().ok


@pytest.mark.both_engines
def test_the_ranks_are_distinct(start, serve, model, shop):
    door = serve(start(*shop.tools(risk="high")))
    alice, rita = door.caller("alice", ["requester", "reviewer"]), door.caller("rita", "reviewer")
    model.will(call("refund", order="A"), "Refunded.")
    task = door.team.task(submit(alice))
    (decision,) = until(lambda: rita.get("/v1/decisions").json())
    assert decision["args"]["order"] == "A"
    url, yes = f"/v1/decisions/{decision['id']}", {"answer": "approve"}
    for who in (alice, door.caller("bob"), door.caller("m", "monitor")):
        assert who.post(url, json=yes).status_code == 403
    assert [who.post("/v1/stop").status_code for who in (alice, rita)] == [403, 403]
    assert rita.post("/v1/chat/completions", json=chat("hi")).status_code == 403
    assert shop.refunds == []
    assert rita.post(url, json=yes).status_code == 200
    assert task.result(10).output == "Refunded."
    assert [r.body.by for r in task.events() if r.kind == "decision.answered"] == ["rita"]
    assert door.team.verify().ok


def test_a_grant_can_be_kept_to_roles_and_can_taint(cast, serve, shop):
    team = cast(acc.Role("clerk", tools=shop.tools()), acc.Role("vault"), clerk=[call("refund", order="A")])
    door = serve(team)
    alice = door.caller(roles=["clerk"], untrusted=True)
    assert [model["id"] for model in alice.get("/v1/models").json()["data"]] == ["clerk"]
    for role in ("vault", "auto"):
        assert alice.post("/v1/chat/completions", json=chat("hi", model=role)).status_code == 404
    assert "vault" not in alice.post("/v1/chat/completions", json=chat("hi", model="vaul")).text
    assert alice.post("/v1/chat/completions", json=chat("hi")).status_code == 202
    assert door.caller("rita", "reviewer", roles=["vault"]).get("/v1/decisions").json() == []
    with pytest.raises(acc.NotFound):
        team.access.token("bob", roles=["clrk"])


def test_only_an_operator_approves_a_change_to_the_collective(start, serve, model):
    door = serve(start(proposes=True))
    model.will(call("propose_spawn", role="clerk"))
    submit(door.caller())
    until(lambda: door.caller("root", "operator").get("/v1/decisions").json())
    assert door.caller("rita", "reviewer").get("/v1/decisions").json() == []


def test_what_a_rule_withholds_shows_nowhere(start, serve, model, shop):
    rule = acc.Rule("no-zebra", on="output", when={"text": {"contains": "zebra"}}, then="deny")
    alice = serve(start(*shop.tools(), rules=[rule])).caller()
    model.will(call("refund", order=PRIVATE), PRIVATE)
    id = submit(alice)
    events = alice.get(f"/v1/tasks/{id}/events").text
    others = [
        alice.get(url).text for url in (f"/v1/tasks/{id}", f"/v1/chat/completions/{id}", f"/v1/tasks?session={id}")
    ]
    assert ("tool.result" in events, "no-zebra" in events, PRIVATE in events + "".join(others)) == (True, True, False)


def test_a_token_is_not_stored_and_a_forged_grant_counts_for_nothing(start, serve, home):
    from msgspec.structs import replace

    from acc_ray.journal.commit import Write

    door = serve(team := start())
    token = team.access.token("alice")
    assert token not in str(sql(home, "SELECT body FROM events"))
    forged = replace(team.events()[-1].body, capabilities=("gateway:operator:role:*",))
    team._journal.write(team._journal.key("clerk-1"), Write(None, [forged]))
    assert (door.client(token).post("/v1/stop").status_code, team.verify().ok) == (401, False)


def test_a_revocation_ends_a_stream(start, serve, monkeypatch):
    monkeypatch.setattr("acc_ray.gateway.state.CHECK_EVERY", 0)
    door = serve(start(on=acc.testing.ScriptedModel(["a b c d e f"], delay=0.2)))
    with door.caller().stream("POST", "/v1/chat/completions", json=chat("go", stream=True)) as response:
        next(events := frames(response))
        door.team.access.revoke("alice")
        assert [*events][-1][1]["error"]["code"] == 401


def jwks(*keys, **more):
    algorithms = {rsa.RSAPrivateKey: RSAAlgorithm, ec.EllipticCurvePrivateKey: ECAlgorithm}
    return {
        "keys": [
            algorithm.to_jwk(key.public_key(), as_dict=True) | {"kid": str(number)} | more
            for number, key in enumerate(keys)
            for kind, algorithm in algorithms.items()
            if isinstance(key, kind)
        ]
    }


def test_jwts_are_checked_against_their_issuers_keys(start, serve, server, monkeypatch):
    monkeypatch.setattr("acc_ray.gateway.identity.ASK_AGAIN_AFTER", 0)
    old, new, svid = rsa.generate_private_key(65537, 2048), *(ec.generate_private_key(ec.SECP256R1()) for _ in "ab")
    server.pages["/v1/certs"] = jwks(old)
    issuers = [
        {"name": "sso", "issuer": "https://sso", "audience": "acc", "jwks_url": f"{server.url}/certs"},
        {"name": "spire", "audience": "acc", "jwks_file": str(write("b.json", json.dumps(jwks(svid, use="jwt-svid"))))},
    ]
    door = serve(team := start(), issuers=issuers)

    def status(key=old, algorithm="RS256", kid="0", **changes):
        claims = {"iss": "https://sso", "aud": "acc", "sub": "ann", "exp": time.time() + 60} | changes
        token = jwt.encode({k: v for k, v in claims.items() if v}, key, algorithm, {"kid": kid})
        return door.client(token).get("/v1/whoami").status_code

    assert status() == 403
    team.access.admit("sso:ann")
    team.access.admit("spire:*", "reviewer")
    assert (status(), status(sub="bob"), status(svid, "ES256", iss=None, sub="spiffe://x/y")) == (200, 403, 200)
    wrong = [status(aud="other"), status(iss="https://other"), status(exp=time.time() - 120), status(exp=None)]
    assert {*wrong, status(None, "none"), status("k" * 40, "HS256"), status(new, "ES256"), status(sub=None)} == {401}
    server.pages["/v1/certs"] = jwks(old, new)
    assert status(new, "ES256", "1") == 200
    with pytest.raises(acc.BadInput, match="No admission makes an operator"):
        team.access.admit("sso:ann", "Operator")


def test_a_proxys_header_counts_only_from_the_proxy(start, serve, monkeypatch):
    monkeypatch.setenv("PROXY_SECRET", "s" * 20)
    (team := start()).access.admit("proxy:ann")
    ann, secret = {"X-Forwarded-User": "ann", "X-Forwarded-For": "10.0.0.1"}, {"X-Proxy-Secret": "s" * 20}
    near = serve(team, proxy={"addresses": "127.0.0.1", "secret_env": "PROXY_SECRET"}).client()
    assert near.get("/v1/whoami", headers=ann | secret).json()["principal"] == "proxy:ann"
    assert near.get("/v1/whoami", headers=ann).status_code == 401
    assert near.get("/v1/whoami", headers=[*(ann | secret).items(), ("X-Forwarded-User", "eve")]).status_code == 403
    assert near.post("/v1/sessions", headers=ann | secret | {"Sec-Fetch-Site": "cross-site"}).status_code == 403
    for other in (serve(team), serve(team, proxy={"addresses": "10.0.0.0/8"})):
        assert other.client().get("/v1/whoami", headers=ann | secret).status_code == 401


def test_size_rate_and_concurrency_are_limited(start, serve, model):
    team = start()
    alice = serve(team, max_body_bytes=1000).caller()
    assert alice.post("/v1/chat/completions", json=chat("x" * 1000)).status_code == 413
    assert alice.post("/v1/tasks", content=iter([b" " * 600] * 2)).status_code == 413
    for body in (b"[" * 900, b'{"role": "clerk", "input": "\\ud800"}', b"\xff"):
        assert alice.post("/v1/tasks", content=body).status_code == 400
    door = serve(team, rate_per_second=0.1)
    alice, bob = door.caller(), door.caller("bob")
    assert [who.get("/v1/whoami").status_code for who in (alice, alice, bob)] == [200, 429, 200]
    door = serve(team, max_concurrent=1, max_concurrent_total=1)
    alice, bob, root = door.caller(), door.caller("bob"), door.caller("root", "operator")
    model.will(lambda _: asyncio.sleep(60))
    with alice.stream("GET", f"/v1/tasks/{(id := submit(alice))}/events"):
        assert [who.get("/v1/whoami").status_code for who in (alice, bob, root)] == [429, 429, 200]
    until(lambda: alice.get("/v1/whoami").status_code == 200)
    assert alice.post(f"/v1/tasks/{id}/cancel").json()["state"] == "cancelled"


def test_a_drain_finishes_what_is_in_flight_and_takes_nothing_new(start, serve, model):
    door = serve(start(), drain_s=20)
    alice = door.caller()
    model.will(lambda _: asyncio.sleep(1.5, "done"))
    assert (alice.get("/healthz").text, alice.get("/readyz").text) == ("ok", "ready")
    with ThreadPoolExecutor() as pool:
        running = pool.submit(alice.post, "/v1/chat/completions", json=chat("go"))
        until(lambda: model.prompts)
        door.server.stop()
        until(lambda: alice.get("/readyz").status_code == 503)
        assert alice.post("/v1/chat/completions", json=chat("more")).status_code == 503
        assert running.result().status_code == 200
    door.server.thread.join(5)
    assert not door.server.thread.is_alive()


def test_metrics_are_for_monitors(start, serve, model):
    door = serve(start())
    model.will("ok")
    (alice := door.caller()).post("/v1/chat/completions", json=chat("go"))
    assert alice.get("/metrics").status_code == 403
    text = door.caller("prometheus", "monitor").get("/metrics").text
    assert 'acc_http_requests_total{status="403"} 1.0' in text
    assert 'acc_tasks_ended_total{collective="test",role="clerk",state="completed"} 1.0' in text


def test_tls(start, serve):
    certify_loopback()
    door = serve(start(), tls_cert="cert.pem", tls_key="key.pem")
    assert door.client(verify=ssl.create_default_context(cafile="cert.pem")).get("/healthz").text == "ok"
    with pytest.raises(httpx2.TransportError):
        httpx2.get(door.url.replace("https", "http") + "/healthz")
    with pytest.raises(acc.BadInput, match="no certificate and key"):
        serve(door.team, tls_cert="key.pem", tls_key="cert.pem")
