"""What is particular to a journal on PostgreSQL. Tests that hold on both engines are marked `both_engines`."""

import asyncio
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psycopg
import pytest
from helpers import Cast, cli, journal_in, on_disk, sql, until, waiting, write
from postgres import postgres
from shop import BIG

import acc_ray as acc
from acc_ray.core import events as ev
from acc_ray.core.errors import Fenced, JournalError
from acc_ray.journal import postgres as engine
from acc_ray.journal.commit import Write
from acc_ray.journal.writer import Writer
from acc_ray.testing import call

pytestmark = pytest.mark.own_engine
KEY = "k" * 32
CLERK = acc.Role("clerk", instructions="<clerk>", memory=False)
ACCEPTED = ev.TaskAccepted(ev.Request("nobody", "hi"))


def start(home, url=None, role=CLERK, **scripts):
    return acc.testing.start([role], Cast(scripts), home=home, journal=url)


@pytest.fixture
def journal(home, database):
    start(home, database).stop()
    return journal_in(home)


@contextmanager
def commit_breaks(monkeypatch, after):
    """The connection is lost at the next commit: before the server has it, or before its answer comes."""
    script = engine.Connection.script

    def breaking(db, statements):
        if statements != "COMMIT":
            return script(db, statements)
        patch.undo()
        if after:
            script(db, statements)
        db.close()
        raise psycopg.OperationalError("server closed the connection unexpectedly")

    with monkeypatch.context() as patch:
        patch.setattr(engine.Connection, "script", breaking)
        yield


def test_a_commit_whose_answer_was_lost_is_known_for_what_it_was(journal, monkeypatch):
    key = journal.vault.key("operator")
    with commit_breaks(monkeypatch, after=True):
        journal.write(key, Write("landed", [ACCEPTED]))
    with commit_breaks(monkeypatch, after=False), pytest.raises(JournalError):
        journal.write(key, Write("lost", [ACCEPTED]))
    monkeypatch.setattr("acc_ray.journal.journal.ASK_AFTER_COMMIT_FOR", 0)
    with commit_breaks(monkeypatch, after=True), pytest.raises(Fenced, match="may have been stored"):
        journal.write(key, Write("unknown", [ACCEPTED]))
    assert sorted(journal.open_ids()) == ["landed", "unknown"]


def test_payments_go_on_through_cut_connections_and_a_crash_of_the_server_and_none_is_in_doubt(home, database_server):
    paid = []

    @acc.tool(effect="write")
    async def pay(ctx: acc.Context) -> str:
        paid.append(ctx.task_id)
        await asyncio.sleep(0.05)
        return "paid"

    def script(prompt):
        return "Done." if prompt.messages[-1]["role"] == "tool" else call("pay")

    role = CLERK.but(tools=[pay], replicas=2, max_parallel_tasks=8)
    with postgres(durable=False) as server, start(home, server.url(), role, clerk=script) as team:
        team.stop_all()
        tasks = [team.submit("clerk", "pay") for _ in range(300)]
        team.resume()
        for _ in range(8):
            server.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'acc-ray'")
            until(lambda before=len(paid): len(paid) > before + 4)  # noqa: B008
        server.crash()
        assert len(paid) < len(tasks)
        server.start()
        assert {task.result(60).output for task in tasks} == {"Done."}
        assert sorted(paid) == sorted(task.id for task in tasks) and team.verify().ok
        assert sql(home, "SELECT count(*) FROM events WHERE kind = 'tool.finished'") == [(300,)]


def test_an_outage_costs_a_running_effect_none_of_its_time(home):
    @acc.tool(effect="write", timeout=2)
    async def pay() -> str:
        for _ in range(10):
            steps.append(await asyncio.sleep(0.1))
        return "paid"

    steps, role = [], CLERK.but(tools=[pay])
    with postgres(durable=False) as server, start(home, server.url(), role, clerk=[call("pay"), "Done."]) as team:
        task = team.submit("clerk", "pay")
        until(lambda: steps)
        server.crash()
        until(lambda: len(steps) == 10, 10)
        server.start()
        assert task.result(30).tool_calls[0].result == "paid"


def test_a_writer_leaves_a_server_that_has_become_read_only(journal):
    with journal.db.transaction() as db:
        db.query("SET default_transaction_read_only = on")
    with pytest.raises(JournalError, match="read-only"):
        journal.write(key := journal.vault.key("operator"), Write("t", [ACCEPTED]))
    journal.write(key, Write("t", [ACCEPTED]))
    assert journal.open_ids() == ["t"]


@pytest.mark.parametrize(
    "holding",
    ["SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1", "LOCK acc_test.events IN ACCESS SHARE MODE"],
)
def test_forgetting_says_so_if_a_backup_keeps_the_text(home, database, monkeypatch, holding):
    monkeypatch.setattr(engine, "PURGE_PATIENCE", 1)
    with start(home, database) as team:
        team.run("clerk", "Zanzibar", principal="ada")
        with psycopg.connect(database) as backup, pytest.raises(JournalError, match="such as a backup"):
            backup.execute(holding)
            team.forget(principal="ada")
        monkeypatch.setattr(engine, "PURGE_PATIENCE", 10)
        team.forget(principal="ada")
        sql(home, "CHECKPOINT")
        assert b"Zanzibar" not in sql(home, "SELECT pg_read_binary_file(pg_relation_filepath('events'))")[0][0]


def test_a_writer_that_stalls_with_the_lock_is_evicted(journal, home, monkeypatch):
    monkeypatch.setattr(engine, "_EVICT_A_STALLED_WRITER", engine._EVICT_A_STALLED_WRITER.replace("10s", "200ms"))
    with pytest.raises(JournalError), journal_in(home).db.transaction() as stalled:
        stalled.query("UPDATE head SET completed = 7")
        journal.write(journal.vault.key("operator"), Write("t", [ACCEPTED]))
    assert (journal.open_ids(), journal.head().completed) == (["t"], 0)


def test_a_name_that_the_database_cannot_hold_fails_alone(journal):
    async def write_together():
        writer = Writer(journal, journal.vault.key("operator"))
        writes = [writer.write(Write(id, [ACCEPTED])) for id in ("a", "b\0", "c")]
        return await asyncio.gather(*writes, return_exceptions=True)

    assert [isinstance(found, acc.BadInput) for found in asyncio.run(write_together())] == [False, True, False]


def test_writers_on_many_connections_make_one_gapless_chain_with_synced_commits(journal, home, database_server):
    database_server.sql(f"ALTER DATABASE {sql(home, 'SELECT current_database()')[0][0]} SET synchronous_commit = off")
    before, together = journal.head().seq, threading.Barrier(6)

    def write_some(writer):
        own = journal_in(home)
        together.wait()
        for number in range(30):
            own.write(own.vault.key("operator"), Write(f"{writer}-{number}", [ACCEPTED]))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(write_some, range(6)))
    assert (acc.verify(home=home).events, sql(home, "SHOW synchronous_commit")) == (before + 180, [("on",)])


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ("UPDATE events SET body = '{}' WHERE seq = 3", "does not match its digest"),
        ("DELETE FROM events WHERE seq = (SELECT max(seq) FROM events)", "tail was cut"),
        ("UPDATE files SET content = 'x' WHERE name = 'seal.json'", "is damaged"),
    ],
)
def test_tampering_shows(journal, home, change, problem):
    sql(home, change)
    assert problem in acc.verify(home=home).problem


def test_the_database_and_the_secret_are_all_that_a_collective_needs(tmp_path, database, monkeypatch, shop):
    monkeypatch.setenv("ACC_JOURNAL_KEY", KEY)
    role, url = CLERK.but(tools=shop.tools(), rules=[BIG]), database.replace("acc@", "acc:open-sesame@")
    with start(tmp_path / "first", url, role, clerk=[call("refund", order="A", cents=20_000)]) as team:
        decision, secret = waiting(team).decisions[0], team._journal.vault.secret("arbiter")
    stored = on_disk(team.home) + b"".join(row[0] for row in sql(team.home, "SELECT content FROM files"))
    assert not [found for found in (secret, KEY.encode(), b"open-sesame") if found in stored]
    shutil.rmtree(team.home)

    for wrong in ("", "w" * 32):
        monkeypatch.setenv("ACC_JOURNAL_KEY", wrong)
        assert acc.verify("test", journal=url).ok
        with pytest.raises(acc.AccError, match="Set ACC_JOURNAL_KEY"):
            start(tmp_path / "second", url, role.but(replicas=2))
    monkeypatch.setenv("ACC_JOURNAL_KEY", KEY)
    with start(tmp_path / "second", url, role.but(replicas=2), clerk=["Done."]) as team:
        assert team.approve(decision.id).result(10).output == "Done."


@pytest.mark.parametrize(
    ("url", "code", "cause"),
    [
        ("postgresql://acc:open-sesame@127.0.0.1:9/acc", 1, "Connection refused"),
        ("postgresql://acc:open-sesame%zz@127.0.0.1:9/acc", 2, "malformed"),
        ("postgresql://acc:open@sesame@127.0.0.1:9/acc", 2, "malformed"),
        ("postgres:acc:open-sesame", 2, "must be like postgresql://"),
    ],
)
def test_a_bad_url_is_named_without_its_password(monkeypatch, url, code, cause):
    monkeypatch.setenv("ACC_JOURNAL_URL", url)
    said = cli("up", code=code).stderr
    assert cause in said and "sesame" not in said


def test_a_collective_moves_there_and_back_whole_with_an_approval_open(home, database, shop):
    role = CLERK.but(tools=shop.tools(), rules=[BIG])
    with start(home, None, role, clerk=["Hello.", *[call("refund", order="A", cents=20_000)] * 2]) as team:
        team.forget(task=team.run("clerk", "hi"))
        first, second = (waiting(team).decisions[0].id for _ in range(2))
        assert "acc down" in cli("journal", "migrate", "--to", database, "--home", home, code=1).stderr
    with pytest.raises(acc.BadInput, match="acc journal migrate"):
        start(home, database)

    for target, decision in ((database, first), ("sqlite", second)):
        left_open, events = acc.connect(home=home, attach=False), acc.verify(home=home).events
        assert f"verified its {events} events" in cli("journal", "migrate", "--to", target, "--home", home).stdout
        with pytest.raises(JournalError, match="has moved"):
            left_open.stop_all()
        with start(home, None, role, clerk=["Done."]) as team:
            assert (team.approve(decision).result(10).output, team.verify().ok) == ("Done.", True)
            assert bool(team._journal.home.database) == (target == database)
    with pytest.raises(acc.BadInput, match="has moved"):
        start(home, database)


def test_a_migration_replaces_no_other_journal_and_moves_no_damaged_one(tmp_path, home, database):
    start(tmp_path / "other", database).stop()
    start(home).stop()
    write("acc-config.yaml", f"journal: {{url: '{database}'}}")
    assert "events that this one lacks" in cli("journal", "migrate", "--home", home, code=2).stderr
    sql(home, "UPDATE events SET at = 0 WHERE seq = 2")
    assert "Nothing was moved" in cli("journal", "migrate", "--home", home, code=1).stderr
    assert acc.verify(home=tmp_path / "other").ok
