"""One suite for both vector stores."""

import secrets
from concurrent.futures import ThreadPoolExecutor

import lancedb
import numpy as np
import pytest
from helpers import on_disk, until

import acc_ray as acc
from acc_ray.memory.stores import lance
from acc_ray.memory.stores.store import open_store

VECTORS = np.random.default_rng(0).normal(size=(1500, 16)).astype(np.float32)
VECTORS /= np.linalg.norm(VECTORS, axis=1, keepdims=True)
BIG = 2**63 - 2000


@pytest.fixture(params=["lancedb", "milvus"])
def reopen(request, tmp_path):
    index, name = (
        request.getfixturevalue("milvus") if request.param == "milvus" else acc.Index(),
        f"v{secrets.token_hex(4)}",
    )
    return lambda: open_store(index, tmp_path / "index", name)


@pytest.fixture
def store(reopen):
    store = reopen()
    assert store.keys() == set()
    for rows in np.array_split(np.arange(1500), 20):
        store.add([BIG + int(row) for row in rows], [BIG if row % 100 == 0 else 7 for row in rows], VECTORS[rows])
    store.tidy()
    return store


def test_a_search_stays_within_its_scopes_and_gives_cosines(store):
    found = store.nearest([BIG], VECTORS[1], 64, 15)
    assert found == pytest.approx({BIG + row: VECTORS[row] @ VECTORS[1] for row in range(0, 1500, 100)}, abs=0.02)
    found = store.nearest([BIG, 7], VECTORS[1], 5, 1500)
    assert (len(found), max(found, key=found.get)) == (5, BIG + 1)


def test_it_is_whole_when_opened_again_until_it_is_dropped(store, reopen):
    store.close()
    store = reopen()
    assert store.keys() == {BIG + row for row in range(1500)}
    assert store.vectors([BIG + 3])[BIG + 3] == pytest.approx(VECTORS[3])
    store.drop()
    assert reopen().keys() == set()


def test_what_is_erased_is_not_found_and_in_no_file_of_ours(store, tmp_path):
    store.erase([BIG + 1])
    assert BIG + 1 not in store.nearest([7], VECTORS[1], 5, 1500).keys() | store.keys()
    assert VECTORS[1].tobytes() not in on_disk(tmp_path)
    store.erase([*store.keys()])
    store.add([1], [7], VECTORS[:1])
    assert [*store.nearest([7], VECTORS[0], 5, 1)] == [1]


@pytest.mark.parametrize("reopen", ["lancedb"], indirect=True)
def test_lance_compacts_and_indexes_itself(store, tmp_path):
    assert (store._table.stats()["fragment_stats"]["num_fragments"], store._indexed()) == (1, 1500)
    assert VECTORS[1].tobytes() in on_disk(tmp_path)


def test_what_the_index_lacks_as_yet_is_found_within_its_scope(store, reopen):
    store.add([1, 2], [7, 8], np.stack([-VECTORS[1], -VECTORS[1]]))
    for each in (store, reopen()):
        found = each.nearest([7], -VECTORS[1], 5, 1500)
        assert (max(found, key=found.get), 2 in found) == (1, False)


@pytest.mark.parametrize("reopen", ["lancedb"], indirect=True)
def test_lance_removes_the_files_that_it_replaced(store, tmp_path):
    until(lambda: not store.tidy())
    assert len([*tmp_path.glob("index/*/data/*")]) == 1


@pytest.mark.parametrize("reopen", ["lancedb"], indirect=True)
def test_lance_comes_to_rest_after_a_trickle(store, monkeypatch):
    monkeypatch.setattr(lance, "MAX_SMALL_FRAGMENTS", 3)
    monkeypatch.setattr(lance, "MAX_SMALL_SEGMENTS", 4)
    for key in range(40):
        store.add([key], [7], -VECTORS[[key]])
        store.tidy()
    assert store._table.stats()["fragment_stats"]["num_fragments"] < 8
    until(lambda: not store.tidy())


@pytest.mark.parametrize("reopen", ["lancedb"], indirect=True)
def test_lance_caches_no_index_that_it_replaced_and_misses_no_row_that_came_meanwhile(reopen, monkeypatch):
    caches, new = [], lancedb.Session
    monkeypatch.setattr(lancedb, "Session", lambda *sizes: caches.append(new(*sizes)) or caches[-1])
    store, sizes = reopen(), []
    store.add(range(1000), [7] * 1000, VECTORS[:1000])
    with ThreadPoolExecutor(1) as tidier:
        for key in range(1000, 1150):
            tidied = tidier.submit(store.tidy)
            store.add([key], [7], VECTORS[[key]])
            tidied.result()
            assert [*store.nearest([7], VECTORS[key], 1, key)] == [key]
            sizes.append(caches[-1].size_bytes)
    assert (len(store.keys()), max(sizes[100:]) < 1.5 * max(sizes[:50])) == (1150, True)
