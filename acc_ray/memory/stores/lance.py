"""LanceDB, in the home."""

import math
import shutil
import threading
import time
import warnings
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import lancedb
import numpy as np
import pyarrow
from lancedb.index import BTree, IvfSq

from acc_ray.journal.schema import chunks
from acc_ray.memory.embedders import Vectors

INDEX_FROM = 1000  # rows. Fewer are compared one by one, as are those of a small scope.
MAX_UNINDEXED, MAX_SMALL_FRAGMENTS, MAX_SMALL_SEGMENTS = 4096, 16, 16
FRAGMENT_ROWS = 16_384  # by default a million, so that each compaction would rewrite the whole table
READERS_GRACE = 5.0  # seconds for which a search may still read the files that a compaction replaced
PROBES = 12
INDEX_CACHE_BYTES = 256 * 2**20


class Lance:
    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._name, self._adding = folder, name, threading.Lock()
        self._table: Any = self._connect().open_table(name) if (folder / f"{name}.lance").exists() else None
        self._trained_on, self._scopes = self._indexed(), self._distinct("scope")
        # What was added since the index was last brought up to date. Lance takes twice as long if it looks for that.
        self._recent: list[pyarrow.Table] = []
        self._knows_all_recent = False
        self._sweep_at: float | None = 0

    def keys(self) -> set[int]:
        return self._distinct("key")

    def add(self, keys: Sequence[int], scopes: Sequence[int], vectors: Vectors) -> None:
        column = pyarrow.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
        rows = pyarrow.table({"key": np.array(keys), "scope": np.array(scopes), "vector": column})
        self._scopes.update(scopes)
        with self._adding:
            if self._table is None:
                self._table = self._connect().create_table(self._name, rows)
            else:
                self._table.add(rows)
        self._recent.append(rows)

    def nearest(self, scopes: Sequence[int], vector: Vectors, k: int, rows: int) -> dict[int, float]:
        query = self._table.search(vector).distance_type("dot")
        if not (self._scopes and self._scopes.issubset(scopes)):  # a filter that passes every row doubles the time
            query = query.where(_among("scope", scopes), prefilter=True)
        # The smaller a scope's share of each partition, the more of them hold its nearest.
        probes = PROBES * max(self._trained_on // rows, 1)
        query = query.bypass_vector_index() if rows < INDEX_FROM else query.nprobes(probes)
        cosines = {}
        if rows >= INDEX_FROM and self._knows_all_recent:
            query, cosines = query.fast_search(), _nearest_in([*self._recent], scopes, vector, k)
        found = query.select(["key", "_distance"]).limit(k).to_arrow().to_pydict()
        cosines = {key: 1 - distance for key, distance in zip(found["key"], found["_distance"], strict=True)} | cosines
        return {key: cosines[key] for key in sorted(cosines, key=cosines.__getitem__, reverse=True)[:k]}

    def vectors(self, keys: Sequence[int]) -> dict[int, Vectors]:
        rows = self._table.search().where(_among("key", keys)).select(["key", "vector"]).limit(None).to_arrow()
        return dict(zip(rows["key"].to_pylist(), rows["vector"].to_numpy(), strict=True))

    def erase(self, keys: Sequence[int]) -> None:
        """A deleted row stays in its file and in the index until both are written again, and in older versions."""
        for some in chunks(keys, 10_000):
            self._table.delete(_among("key", some))
        for index in self._table.list_indices():
            self._table.drop_index(index.name)
        self._trained_on, self._recent, self._knows_all_recent = 0, [], False
        self._optimize(materialize_deletions_threshold=0.0)
        warnings.filterwarnings("ignore", r"optimize\(cleanup_older_than=0")  # it warns of other readers: none here
        self._optimize(timedelta(0), delete_unverified=True)

    def tidy(self) -> bool:
        if self._table is None:
            return False
        taken_in, rows = len(self._recent), self._table.count_rows()
        # Tidying adds a segment to the index, and Lance merges no fragments of different segments.
        segments = found.num_indices if (found := self._table.index_stats("vector_idx")) else 0
        fragments = self._table.stats()["fragment_stats"]["num_fragments"] - rows // FRAGMENT_ROWS - segments
        has_outgrown = rows >= max(INDEX_FROM, 4 * self._trained_on)  # the partitions were made for far fewer
        must_train = has_outgrown or segments >= MAX_SMALL_SEGMENTS + rows // MAX_UNINDEXED
        if must_train:
            self._table.create_index("scope", config=BTree())
            self._table.create_index("vector", config=IvfSq(distance_type="dot", num_partitions=int(math.sqrt(rows))))
            self._trained_on = rows
        is_due = must_train or rows - self._indexed() >= MAX_UNINDEXED or fragments >= MAX_SMALL_FRAGMENTS
        if is_due or (self._sweep_at is not None and time.monotonic() > self._sweep_at):
            self._optimize()
            del self._recent[:taken_in]
            self._knows_all_recent = self._trained_on > 0
            self._sweep_at = time.monotonic() + READERS_GRACE if is_due else None
        return self._sweep_at is not None

    def drop(self) -> None:
        self._table = None
        shutil.rmtree(self._folder / f"{self._name}.lance", ignore_errors=True)

    def close(self) -> None:
        self._table = None

    def _optimize(
        self, keep: timedelta = timedelta(seconds=READERS_GRACE), delete_unverified: bool = False, **compaction: float
    ) -> None:
        options = {"target_rows_per_fragment": FRAGMENT_ROWS} | compaction
        self._table.optimize(cleanup_older_than=keep, delete_unverified=delete_unverified, compaction_options=options)
        with self._adding:  # Lance's caches would keep every index that was replaced
            self._table = self._connect().open_table(self._name)

    def _connect(self) -> Any:
        return lancedb.connect(self._folder, session=lancedb.Session(INDEX_CACHE_BYTES, INDEX_CACHE_BYTES // 8))

    def _distinct(self, column: str) -> set[int]:
        if self._table is None:
            return set()
        return {*self._table.search().select([column]).limit(None).to_arrow()[column].to_pylist()}

    def _indexed(self) -> int:
        found = self._table.index_stats("vector_idx") if self._table is not None else None
        return int(found.num_indexed_rows) if found else 0


def _nearest_in(tables: list[pyarrow.Table], scopes: Sequence[int], vector: Vectors, k: int) -> dict[int, float]:
    cosines: dict[int, float] = {}
    for table in tables:
        keys, of_scope, vectors = (column.chunk(0) for column in table.columns)
        found = np.flatnonzero(np.isin(of_scope.to_numpy(), scopes))
        closeness = (vectors.values.to_numpy().reshape(len(keys), -1) @ vector)[found]
        best = np.argsort(-closeness)[:k]
        cosines |= zip(keys.to_numpy()[found[best]].tolist(), closeness[best].tolist(), strict=True)
    return cosines


def _among(column: str, numbers: Sequence[int]) -> str:
    return f"{column} IN ({', '.join(map(str, numbers))})"
