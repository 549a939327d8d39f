"""The chain, its seals and its state tables."""

import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from helpers import sql, waiting
from hypothesis import given, settings
from hypothesis import strategies as st
from shop import BIG, Shop

import acc_ray as acc
from acc_ray.core import events as ev
from acc_ray.core.errors import Duplicate, JournalError
from acc_ray.core.keys import OPERATOR, Key
from acc_ray.journal.commit import Write
from acc_ray.journal.home import Home
from acc_ray.journal.journal import Journal
from acc_ray.journal.verify import verify
from acc_ray.testing import ScriptedModel, call

pytestmark = pytest.mark.own_engine  # they copy and alter the file. test_postgres.py has their like.
ACCEPTED = ev.TaskAccepted(ev.Request("clerk", "hi"))


def new_journal(path):
    (home := Home(Path(path))).create()
    return (journal := Journal.create(home, "test")), journal.vault.key(OPERATOR)


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """A stopped collective that has used a tool, an artifact and an approval."""

    @acc.tool(effect="read")
    def dump() -> str:
        return "x" * 20_000

    home, role = tmp_path_factory.mktemp("history"), acc.Role("clerk", tools=[dump, *Shop().tools()], rules=[BIG])
    model = ScriptedModel([call("dump"), call("refund", order="A", cents=20_000), "Done."])
    with acc.testing.start([role], model, home=home) as team:
        team.approve(waiting(team).decisions[0]).result(10)
    sql(home, "PRAGMA wal_checkpoint(TRUNCATE)")
    return home


@pytest.fixture
def copy(history, home):
    return shutil.copytree(history, home)


def test_an_untouched_journal_verifies_and_is_sealed_to_its_end(copy):
    found = acc.verify(home=copy)
    assert found.ok
    assert found.events == found.sealed == sql(copy, "SELECT count(*) FROM events")[0][0]


@given(st.data())
def test_any_change_to_any_event_is_found_and_named(history, data):
    with tempfile.TemporaryDirectory() as folder:
        home = shutil.copytree(history, Path(folder, "home"))
        seq = data.draw(st.sampled_from(sql(home, "SELECT seq FROM events")))[0]
        column = data.draw(st.sampled_from(["at", "kind", "task", "writer", "digest", "hash", "salt", "body", "row"]))
        if column == "row":
            sql(home, "DELETE FROM events WHERE seq = ?", seq)
        else:
            ((old,),) = sql(home, f"SELECT {column} FROM events WHERE seq = ?", seq)
            new = data.draw(
                (st.binary(max_size=40) | st.text("abc", min_size=1) | st.integers(0, 9)).filter(lambda v: v != old)
            )
            sql(home, f"UPDATE events SET {column} = ? WHERE seq = ?", new, seq)
        found = acc.verify(home=home)
        assert (found.ok, found.first_bad) == (False, seq)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ("UPDATE events SET signature = NULL WHERE seq = (SELECT max(seq) FROM events)", "no signature"),
        ("UPDATE events SET signature = zeroblob(64) WHERE kind = 'task.accepted'", "not signed by 'clerk-1'"),
        ("UPDATE tasks SET state = 'failed'", "tasks table"),
        ("UPDATE decisions SET answer = NULL", "decisions table"),
        ("DELETE FROM control WHERE id LIKE 'role%'", "control table"),
        ("UPDATE head SET completed = 7", "head row"),
        ("UPDATE artifacts SET content = x'00'", "altered"),
    ],
)
def test_signatures_artifacts_and_state_tables_are_checked(copy, change, problem):
    sql(copy, change)
    assert problem in acc.verify(home=copy).problem


def test_a_well_chained_event_under_a_strangers_key_does_not_verify(home):
    journal, _ = new_journal(home)
    journal.write(Key(OPERATOR, Ed25519PrivateKey.generate()), Write("t", [ACCEPTED]))
    assert (verify(journal).first_bad, "not signed" in verify(journal).problem) == (3, True)


def test_only_the_arbiter_registers_keys(home):
    journal, key = new_journal(home)
    journal.write(key, Write(None, [ev.KeyRegistered("clerk-1", key.public)]))
    assert "may not write" in verify(journal).problem


def test_a_cleanly_cut_tail_shows_only_against_a_seal_which_the_arbiter_does_not_overwrite(
    history, copy, model, tmp_path
):
    with acc.testing.start([], model, home=copy) as team:
        team.stop_all()
        team.resume()
        team.submit("clerk", "more")
    team.export_seal(tmp_path / "kept-elsewhere.json")
    rolled_back = shutil.copytree(history, tmp_path / "rolled-back")

    assert acc.verify(home=rolled_back).ok  # what a chain alone cannot prove
    assert "tail was cut" in acc.verify(home=rolled_back, seals=[tmp_path / "kept-elsewhere.json"]).problem

    shutil.copy(copy / "seal.json", rolled_back)
    with acc.testing.start([], model, home=rolled_back) as team:
        for _ in range(20):
            team.resume()
    assert "rewritten" in team.verify().problem


def test_a_refused_write_fails_alone_and_leaves_no_part_of_itself(home):
    journal, key = new_journal(home)
    journal.write(key, Write("old", [ACCEPTED]))
    half_good = Write("old", [ev.TaskEnded("failed", "x"), ev.TaskParked("too late")])
    receipt = journal.commit(key, [Write("a", [ACCEPTED]), Write("old", [ACCEPTED]), half_good, Write("b", [ACCEPTED])])
    assert [refusal is None for refusal in receipt.refusals] == [True, False, False, True]
    assert isinstance(receipt.refusals[1], Duplicate)
    assert (journal.task("old").state, journal.head().failed, verify(journal).events) == ("accepted", 0, 5)


task_events = st.sampled_from(
    [
        ACCEPTED,
        ev.TaskClaimed("x"),
        ev.TaskClaimed("y", "x"),
        ev.TaskParked("approval", until=5),
        ev.TaskParked("stopped", held=True),
        ev.CancelRequested("me"),
        ev.TaskEnded("completed", "done"),
        ev.TaskEnded("failed", "loop"),
        ev.TaskRetried("me"),
    ]
)
writes = st.builds(
    Write, st.sampled_from("ab"), st.lists(task_events, min_size=1, max_size=2), st.sampled_from([None, None, "x"])
)


@settings(max_examples=60)
@given(st.lists(st.lists(writes, max_size=8), max_size=8))
def test_whatever_is_written_the_tables_agree_with_the_fold_and_verify(commits):
    with tempfile.TemporaryDirectory() as folder:
        journal, key = new_journal(folder)
        accepted = 2
        for group in [[Write("a", [ACCEPTED])], *commits]:
            refusals = journal.commit(key, group).refusals
            accepted += sum(len(write.events) for write, no in zip(group, refusals, strict=True) if not no)
        for row in journal.task_rows(["a", "b"]):
            assert (row.state, row.owner) == (journal.task(row.id).state, journal.task(row.id).owner)
        assert (verify(journal).ok, verify(journal).events) == (True, accepted)
        journal.close()


def test_many_writers_make_one_gapless_chain(home):
    journal, key = new_journal(home)

    def write_some(writer):
        own = Journal.open(Home(home))
        for number in range(30):
            own.write(key, Write(f"{writer}-{number}", [ACCEPTED]))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(write_some, range(6)))
    assert (verify(journal).ok, verify(journal).events) == (True, 182)


def test_every_commit_is_synced(home):
    journal, _ = new_journal(home)
    with journal.db.transaction() as db:
        assert (db.query("PRAGMA synchronous"), db.query("PRAGMA journal_mode")) == ([(2,)], [("wal",)])


def test_a_journal_of_a_newer_format_is_refused_untouched(copy, model):
    sql(copy, "UPDATE head SET format = 3")
    before = sql(copy, "SELECT * FROM head")
    with pytest.raises(JournalError, match="Upgrade acc-ray"):
        acc.testing.start([], model, home=copy)
    assert sql(copy, "SELECT * FROM head") == before


def test_a_file_that_is_no_journal_is_named(copy):
    (copy / "journal.db").write_bytes(b"nonsense" * 1000)
    for side in copy.glob("journal.db-*"):
        side.unlink()
    with pytest.raises(JournalError, match="not a database"):
        acc.verify(home=copy)
