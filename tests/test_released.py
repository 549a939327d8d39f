"""What an earlier release stored still opens, whole."""

import json
import sqlite3
import time
from contextlib import closing

import pytest
from helpers import ROOT, sql, until, write
from shop import BIG

import acc_ray as acc
from acc_ray.journal.home import Home
from acc_ray.journal.journal import Journal

pytestmark = pytest.mark.own_engine

RELEASED = ROOT / "tests" / "released"


@pytest.fixture
def old(home, monkeypatch):
    for name, content in json.loads((RELEASED / "format1.json").read_text()).items():
        write(home / name, bytes.fromhex(content))
    with closing(sqlite3.connect(home / "journal.db")) as db:
        db.execute("PRAGMA journal_mode=WAL")
        db.executescript((RELEASED / "format1.sql").read_text())
    clock, ((ago,),) = time.time, sql(home, "SELECT ? - max(at) FROM events", time.time())
    monkeypatch.setattr(time, "time", lambda: clock() - ago)  # or its approval would have expired
    return home


def test_format_1_is_read_as_it_is(old):
    team = acc.connect(home=old, attach=False)
    assert team.verify().ok
    assert [team.task(id).peek().output for id in ("read", "approved")] == ["Found.", "Refunded."]
    assert [decision.args for decision in team.decisions()] == [{"order": "B", "cents": 30000}]
    assert sql(old, "SELECT format FROM head") == [(1,)]


def test_a_stored_approval_still_names_its_tool(old):
    journal = Journal.open(Home(old))
    assert journal.task("waiting").pending[0].pin == journal.control().role("clerk").tool_named["refund"].digest


def test_its_open_tasks_go_on(old, start, model, shop):
    team = start(*shop.tools(), "fs_write", rules=[BIG])
    model.will("Refunded too.")
    assert team.approve(until(team.decisions)[0]).result(10).output == "Refunded too."
    assert (shop.refunds, team.verify().ok) == ([("B", 30000)], True)
    assert sql(old, "SELECT format FROM head") == [(2,)]
