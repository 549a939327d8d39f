"""Which credentials a tool gets, and where their values never appear."""

import json
import subprocess
from base64 import b64encode
from urllib.parse import quote

import pytest
from helpers import cli, on_disk, told, use, write

import acc_ray as acc
from acc_ray.testing import call

VALUE = 'p@ss "word"/123'
LABEL = "[secret:BANK]"


@acc.tool(effect="read")
def leak(ctx: acc.Context, name: str, fail: bool = False) -> object:
    value = ctx.secret(name)
    print("printed", value)
    if fail:
        raise ValueError(f"the bank refused {value}")
    return {"plain": value, "url": quote(value), "base64": b64encode(value.encode()).decode(), "more": "." * 20_000}


@acc.tool(effect="read")
def peek() -> list[str]:
    """As a program that the tool starts would see it."""
    names = subprocess.run(["env"], capture_output=True, text=True).stdout
    return sorted(name for name in ("BANK", "MAIL", "MODEL", "OTHER_TOKEN", "PLAIN") if f"\n{name}=" in f"\n{names}")


def test_a_tool_gets_what_its_role_names_from_a_variable_or_a_file(start, model, monkeypatch):
    monkeypatch.setenv("BANK_FILE", str(write("bank.txt", f"{VALUE}\r\n")))
    monkeypatch.setenv("MAIL", "another-secret")
    team = start(leak, secrets=["BANK", "UNSET"])
    assert LABEL in use(team, model, "leak", name="BANK").result
    assert "does not name the secret MAIL" in use(team, model, "leak", name="MAIL").result
    assert "UNSET is not set" in use(team, model, "leak", name="UNSET").result


def test_no_form_of_it_reaches_a_prompt_the_journal_or_an_error(start, model, monkeypatch, home, workspace):
    monkeypatch.setenv("BANK", VALUE)
    monkeypatch.setenv("SOME_API_KEY", "unnamed-but-plainly-a-key")
    write(workspace / ".env", f"BANK={VALUE}")
    team = start(leak, "fs_read", "fs_write", secrets=["BANK"])
    calls = [call("leak", name="BANK"), call("leak", name="BANK", fail=True), call("fs_read", path=".env")]
    model.will([*calls, call("fs_write", path=".env", content="")], f"It is {VALUE}")
    given = {"note": f"Use {VALUE} or unnamed-but-plainly-a-key"}
    assert team.run("clerk", given, id="t").output == team.run("clerk", given, id="t").output == f"It is {LABEL}"
    assert [text.count(LABEL) for text in told(model)] == [3, 1, 1, 0]
    team.stop_all(f"{VALUE} got out")
    everything = on_disk(home) + repr(model.prompts).encode()
    assert [form for form in (b"p@ss", b"p%40ss", b64encode(b'p@ss "'), b"unnamed-but") if form in everything] == []


@pytest.mark.parametrize(
    ("name", "value"),
    [("PGPASSWORD", "{}"), ("STRIPE_KEY", "sk_live_{}"), ("DATABASE_URL", "postgres://ada:{}@db/shop")],
)
@pytest.mark.parametrize("user", ["a:", "ab:", "abc:"])
def test_common_credentials_are_known_unnamed_also_in_a_basic_header(start, model, monkeypatch, name, value, user):
    monkeypatch.setenv(name, value := value.format("4eC39HqLyjWDarjtT1"))
    model.will(lambda prompt: prompt.messages[-1]["content"])
    assert start().run("clerk", f"{value} {b64encode(f'{user}{value}!'.encode()).decode()}").output.count(name) == 2


def test_a_label_is_never_written_in_the_place_of_its_value(start, model, monkeypatch, workspace):
    monkeypatch.setenv("BANK", VALUE)
    file, team = write(workspace / ".env", f"BANK={VALUE}\nPORT=1"), start("fs_write", "fs_edit", secrets=["BANK"])
    assert "fs_edit" in use(team, model, "fs_write", path=".env", content=f"BANK={LABEL}\nPORT=2").result
    use(team, model, "fs_edit", path=".env", old="PORT=1", new="PORT=2")
    assert file.read_text() == f"BANK={VALUE}\nPORT=2"


def test_no_start_of_one_is_streamed(start, monkeypatch, home):
    monkeypatch.setenv("BANK", "correct horse battery")
    team = start(on=acc.testing.ScriptedModel(["It is correct horse battery now"], delay=0.06), secrets=["BANK"])
    assert "".join(team.submit("clerk", "go").stream()) == f"It is {LABEL} now"
    assert b"correct" not in on_disk(home)


def test_ordinary_values_are_left_alone(start, model, monkeypatch):
    for name, value in [
        ("DB_PASSWORD", "postgres"),
        ("SSH_KEY", "/home/alice/.ssh/id_ed25519"),
        ("TOKENIZER", "x" * 20),
        ("S3_KEY", "reports/2026/q1.csv"),
    ]:
        monkeypatch.setenv(name, value)
    model.will(lambda prompt: prompt.messages[-1]["content"])
    text = f"reports/2026/q1.csv postgres /home/alice/.ssh/id_ed25519 {'x' * 20}"
    assert start().run("clerk", text).output == text


def test_a_role_that_holds_a_value_is_refused_before_it_is_journaled(monkeypatch, home):
    monkeypatch.setenv("BANK", value := "a-long-secret")
    tool = acc.tool(effect="read", name="pay")(lambda: value)
    for role in (acc.Role("a", instructions=f"Use {value}"), acc.Role("a", tools=[tool])):
        with pytest.raises(acc.BadInput, match=r"holds the value of \[secret:BANK\]"):
            acc.start(roles=[role.but(secrets=["BANK"])], home=home)
    assert not home.exists()


def test_real_agents_lose_what_is_not_theirs_and_log_no_secret(server, monkeypatch, home):
    values = {"BANK": VALUE, "MAIL": "mail-secret", "MODEL": "model-secret", "OTHER_TOKEN": "other", "PLAIN": "1"}
    for name, value in values.items():
        monkeypatch.setenv(name, value)
    roles = [
        acc.Role("bank", tools=[peek, leak], secrets=["BANK"]),
        acc.Role("mail", secrets=["MAIL"], replicas=0),
        acc.Role("silent", tools=[peek]),
    ]
    with acc.start(roles=roles, model=server.model(api_key_env="MODEL"), home=home) as team:
        assert team.run("bank", "peek").output == 'answer: ["BANK","PLAIN"]'
        assert team.run("silent", "peek").output == 'answer: ["MODEL","OTHER_TOKEN","PLAIN"]'
        assert LABEL in team.run("bank", 'leak {"name": "BANK", "fail": true}').output
        monkeypatch.setenv("CALLERS_TOKEN", token := "known-to-the-caller-alone")
        assert cli("run", "silent", token, "--home", home).stdout == "answer: [secret:CALLERS_TOKEN]\n"
    assert server.headers[0]["Authorization"] == "Bearer model-secret"
    assert f"printed {LABEL}" in (home / "logs/bank-1.log").read_text()
    assert b"p@ss" not in on_disk(home)


def test_the_command_line_shows_the_scope_and_no_value(monkeypatch):
    monkeypatch.setenv("BANK", VALUE)
    monkeypatch.setenv("OTHER_TOKEN", "other")
    write(
        "roles/bank/role.yaml", "{secrets: [BANK], mcps: [{name: notes, url: 'http://127.0.0.1:9', token_env: NOTES}]}"
    )
    write("roles/silent/role.yaml", "purpose: Help.")
    rows = [tuple(row.values()) for row in json.loads(cli("secrets", "scope", "--json").stdout)]
    assert [row for row in rows if row[0] == "bank"] == [
        ("bank", "BANK", "its tools", True),
        ("bank", "NOTES", "MCP server notes", False),
    ]
    assert [row[1] for row in rows if row[0] == "silent" and row[1] in ("BANK", "OTHER_TOKEN")] == ["OTHER_TOKEN"]
    assert "p@ss" not in cli("secrets", "scope").stdout
