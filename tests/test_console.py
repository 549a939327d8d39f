"""The web console in a real browser, and the terminal's in tmux."""

import re
import subprocess
import uuid

import pytest
from helpers import ACC, program, said, until, waiting, write
from playwright.sync_api import expect, sync_playwright
from shop import BIG

import acc_ray as acc
from acc_ray.console.pages import PAGES
from acc_ray.testing import ScriptedModel, call

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
QUERIES = {"task": "?id=t", "role": "?name=clerk"}


def refunds(prompt):
    return call("refund", order=said(prompt), cents=20_000) if prompt.messages[-1]["role"] == "user" else said(prompt)


def proof_of(client, page):
    return re.search(r'name="proof" value="(\w+)"', client.get(f"/console/{page}").text)[1]


def press(client, page, action, choice, **fields):
    return client.post(
        f"/console/{page}", data={"proof": proof_of(client, page), "do": action, "choice": choice} | fields
    )


@pytest.fixture
def page():
    chromium = program("chromium", "your distribution")
    with sync_playwright() as driver:
        words = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-quic"]
        page = driver.chromium.launch(executable_path=chromium, args=words).new_page()
        expect.set_options(timeout=30_000)
        page.problems = []
        page.on("pageerror", lambda error: page.problems.append(error))
        page.on("console", lambda line: page.problems.append(line.text) if "Content Security" in line.text else None)
        yield page


def test_log_in_chat_approve_follow_the_waterfall_stop_and_resume(start, serve, shop, page):
    door = serve(team := start(*shop.tools(), on=ScriptedModel(refunds), rules=[BIG]))
    page.goto(door.url)
    page.get_by_label("Token").fill(team.access.token("dana", "operator"))
    page.keyboard.press("Enter")
    page.get_by_role("link", name="Chat").click()
    page.get_by_label("Mode").select_option("ASK_PERMISSIONS")
    page.get_by_label("Message").fill(MARKUP)
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="Approval: refund")).to_be_visible()
    assert team.decisions()[0].rule_ids == ["A-mode", "big-refund"]

    page.get_by_label("Reason").fill("Checked.")
    team.submit("clerk", "another")  # so the page changes under what was typed
    expect(page.get_by_role("link", name="Inbox 2")).to_be_visible()
    page.get_by_role("button", name="Approve").click()
    expect(page.locator(".said p").last).to_have_text(f"refunded {MARKUP}")
    page.get_by_role("link", name="waterfall").click()
    steps = page.locator("tr:has(.bar) td:first-child").all_inner_texts()
    assert [step.split()[0] for step in steps] == ["model", "a", "tool", "model"]
    assert "approved by dana. Checked." in page.inner_text("main")
    assert (page.locator("main img, main b").count(), shop.refunds) == (0, [(MARKUP, 20_000)])

    page.get_by_role("link", name="Overview").click()
    page.get_by_role("button", name="STOP ALL").click()
    until(lambda: team.status().stopped)
    page.get_by_role("button", name="Resume").click()
    until(lambda: not team.status().stopped)
    team.access.revoke("dana")
    expect(page.get_by_label("Token")).to_be_visible()
    assert page.problems == []


@pytest.mark.both_engines
def test_every_page_shows_markup_as_text_to_an_operator_and_nothing_to_others(start, serve, shop):
    door = serve(team := start(*shop.tools(), on=ScriptedModel(refunds), rules=[BIG], purpose=MARKUP))
    dana, alice, stranger = door.caller("dana", "operator"), door.caller(), door.client()
    waiting(team, f"private {MARKUP}", id="t", principal=MARKUP)
    team.drive.add(acc.Genome.of("g", MARKUP, about="x"))
    activity = {"action": "READ", "target": MARKUP, "metadata": {"agent_name": MARKUP}}
    assert door.caller("bot", "reporter").post("/api/action", json=activity).status_code == 200
    shown = []
    for name in PAGES:
        response, refused = (each.get(f"/console/{name}{QUERIES.get(name, '')}") for each in (dana, alice))
        assert (response.status_code, "<img" in response.text) == (200, False), name
        assert "default-src 'none'" in response.headers["content-security-policy"]
        assert (refused.status_code, "private" in refused.text) == (200 if name == "chat" else 403, False)
        assert stranger.get(f"/console/{name}").status_code == 401
        shown += [name] * ("&lt;img" in response.text)
    assert shown == ["inbox", "tasks", "task", "audit", "genomes", "outside", "roles", "role"]


def test_a_form_needs_its_logins_proof_and_the_rank(start, serve):
    door = serve(team := start())
    dana, alice = door.caller("dana", "operator"), door.caller()
    form = {"do": "stop", "choice": "STOP ALL"}
    for client, proof in [(dana, ""), (dana, proof_of(alice, "chat")), (alice, proof_of(alice, "chat"))]:
        assert client.post("/console/overview", data=form | {"proof": proof}).status_code == 403
    assert team.status().stopped is None
    login, browser = {"token": team.access.token("erin", "operator")}, door.client()
    assert browser.post("/console/login", data=login, headers={"Origin": "https://other.example"}).status_code == 403
    cookie = browser.post("/console/login", data=login).headers["set-cookie"]
    assert ("HttpOnly" in cookie, "SameSite=strict" in cookie, login["token"] in cookie) == (True, True, False)
    assert door.client().get("/v1/whoami", headers={"Cookie": cookie.partition(";")[0]}).status_code == 401


def test_an_edit_shows_its_diff_and_roles_setpoints_and_jobs_can_be_steered(start, serve, model, workspace):
    write(workspace / "a.txt", "kept\nold\n")
    team = start("fs_write", workspace=workspace, mode="ASK_PERMISSIONS")
    dana = serve(team).caller("dana", "operator")
    model.will(call("fs_write", path="a.txt", content="kept\nnew\n"))
    waiting(team, untrusted=True)
    assert re.search(r"taint</th>.*input.*>-old<.*>\+new<", dana.get("/console/inbox").text, re.DOTALL)

    fields = {
        "name": "clerk",
        "version": "1",
        "purpose": "New.",
        "instructions": "a\r\nb",
        "mode": "AUTO",
        "replicas": "1",
    }
    assert "at version 2" in press(dana, "role?name=clerk", "edit", "Infuse", **fields).text
    stale = press(dana, "role?name=clerk", "edit", "Infuse", **fields | {"purpose": "Typed with care."})
    assert (stale.status_code, "Typed with care." in stale.text) == (409, True)
    assert team._channel.role("clerk").instructions == "a\nb"
    for value, status in [("7", 200), ("many", 400)]:
        assert (
            press(dana, "setpoints", "setpoint", "Set", role="clerk", name="max_hops", value=value).status_code
            == status
        )
    assert team.role("clerk").get()["max_hops"].value == 7
    for name, job, outcome in [("audit", "verify", "The journal verifies"), ("compliance", "scan", "covered")]:
        press(dana, name, "job", "Go", name=job)
        until(lambda name=name, outcome=outcome: outcome in dana.get(f"/console/{name}").text)


def test_the_terminal_does_the_same_at_80_by_24_and_no_text_moves_its_cursor(start, shop, home):
    def reply(prompt):
        return refunds(prompt) if prompt.messages[-1]["role"] == "user" else "[b]Paid[/b] \x1b[2J\x1b[1;1H\x9b\rout"

    team = start(*shop.tools(), on=ScriptedModel(reply), rules=[BIG])
    words = [program("tmux", "your distribution"), "-u", "-f", "/dev/null", "-L", uuid.uuid4().hex]

    def tmux(*more):
        return subprocess.run([*words, *more], capture_output=True, text=True, check=True).stdout

    def after(keys, shown):
        tmux("send-keys", *keys) if keys else None
        until(lambda: shown in tmux("capture-pane", "-p"), 60)
        return tmux("capture-pane", "-p")

    tmux("new-session", "-d", "-x", "80", "-y", "24", ACC, "tui", "--home", str(home))
    try:
        after([], "q quit")
        after(["4"], "Role: clerk")
        tmux("set-buffer", "B\n42", ";", "paste-buffer", "-p")
        after([], "B 42")
        after(["Enter", "Enter"], "Approval: refund")
        after(["F2"], "big-refund")
        until(lambda: "you:" not in tmux("capture-pane", "-p"))
        after(["Tab", "Tab", "Enter"], "Nothing needs you")
        after(["3"], "completed")
        screen = after(["Down", "Enter"], "Waterfall")
        assert r"[b]Paid[/b] \u001b[2J\u001b[1;1H\u009b\u000dout" in screen
        assert screen.startswith(" 1 Overview") and shop.refunds == [("B 42", 20_000)]
        after(["1"], "STOP ALL")
        after(["Tab", "Tab", "Enter"], "STOPPED")
        after([], "No call starts")
        after(["Tab", "Enter"], "Resumed")
        assert team.status().stopped is None
    finally:
        print(tmux("capture-pane", "-p"))
        tmux("kill-server")
