"""LanceDB, in the home."""

import math
import shutil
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
MAX_FRAGMENTS = 16
PROBES = 12
INDEX_CACHE_BYTES = 256 * 2**20


class Lance:
    def __init__(self, folder: Path, name: str) -> None:
        caches = lancedb.Session(INDEX_CACHE_BYTES, INDEX_CACHE_BYTES // 8)  # by default, gigabytes of old versions
        self._folder, self._name, self._db = folder, name, lancedb.connect(folder, session=caches)
        self._table: Any = self._db.open_table(name) if (folder / f"{name}.lance").exists() else None
        self._trained_on, self._scopes = self._indexed(), self._distinct("scope")

    def keys(self) -> set[int]:
        return self._distinct("key")

    def add(self, keys: Sequence[int], scopes: Sequence[int], vectors: Vectors) -> None:
        column = pyarrow.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
        rows = pyarrow.table({"key": np.array(keys), "scope": np.array(scopes), "vector": column})
        self._scopes.update(scopes)
        if self._table is None:
            self._table = self._db.create_table(self._name, rows)
        else:
            self._table.add(rows)

    def nearest(self, scopes: Sequence[int], vector: Vectors, k: int, rows: int) -> dict[int, float]:
        query = self._table.search(vector).distance_type("dot")
        if not (self._scopes and self._scopes.issubset(scopes)):  # a filter that passes every row doubles the time
            query = query.where(_among("scope", scopes), prefilter=True)
        # The smaller a scope's share of each partition, the more of them hold its nearest.
        probes = PROBES * max(self._trained_on // rows, 1)
        query = query.bypass_vector_index() if rows < INDEX_FROM else query.nprobes(probes)
        found = query.select(["key", "_distance"]).limit(k).to_arrow().to_pydict()
        return {key: 1 - distance for key, distance in zip(found["key"], found["_distance"], strict=True)}

    def vectors(self, keys: Sequence[int]) -> dict[int, Vectors]:
        rows = self._table.search().where(_among("key", keys)).select(["key", "vector"]).limit(None).to_arrow()
        return dict(zip(rows["key"].to_pylist(), rows["vector"].to_numpy(), strict=True))

    def erase(self, keys: Sequence[int]) -> None:
        """A deleted row stays in its file and in the index until both are written again, and in older versions."""
        for some in chunks(keys, 10_000):
            self._table.delete(_among("key", some))
        for index in self._table.list_indices():
            self._table.drop_index(index.name)
        self._table.optimize(compaction_options={"materialize_deletions_threshold": 0.0})
        self._trained_on = 0
        warnings.filterwarnings(
            "ignore", r"optimize\(cleanup_older_than=0"
        )  # it warns of other readers: there are none
        self._table.optimize(cleanup_older_than=timedelta(0), delete_unverified=True)

    def tidy(self) -> None:
        if self._table is None:
            return
        rows = self._table.count_rows()
        if rows >= max(INDEX_FROM, 4 * self._trained_on):  # the partitions were made for far fewer
            self._table.create_index("scope", config=BTree())
            self._table.create_index("vector", config=IvfSq(distance_type="dot", num_partitions=int(math.sqrt(rows))))
            self._trained_on = rows
        elif (
            rows - self._indexed() < INDEX_FROM
            and self._table.stats()["fragment_stats"]["num_fragments"] < MAX_FRAGMENTS
        ):
            return
        self._table.optimize(cleanup_older_than=timedelta(minutes=1))  # a search may still be reading newer files

    def drop(self) -> None:
        self._table = None
        shutil.rmtree(self._folder / f"{self._name}.lance", ignore_errors=True)

    def close(self) -> None:
        self._table = None

    def _distinct(self, column: str) -> set[int]:
        if self._table is None:
            return set()
        return {*self._table.search().select([column]).limit(None).to_arrow()[column].to_pylist()}

    def _indexed(self) -> int:
        found = self._table.index_stats("vector_idx") if self._table is not None else None
        return int(found.num_indexed_rows) if found else 0


def _among(column: str, numbers: Sequence[int]) -> str:
    return f"{column} IN ({', '.join(map(str, numbers))})"
