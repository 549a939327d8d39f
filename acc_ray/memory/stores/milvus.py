"""Milvus: one collection for the collective, which the server compacts and indexes."""

from collections.abc import Sequence

import numpy as np
from pymilvus import DataType, MilvusClient

from acc_ray.core.errors import AccError
from acc_ray.core.memories import Index
from acc_ray.governance import secrets
from acc_ray.journal.schema import chunks
from acc_ray.memory.embedders import Vectors

TIMEOUT, LOAD_TIMEOUT = 10.0, 120.0
PAGE = 2000


class Milvus:
    def __init__(self, index: Index, name: str) -> None:
        token = index.token_env and secrets.read(index.token_env)
        if index.token_env and not token:
            raise AccError(secrets.missing(index.token_env))
        self._name, self._client = name, MilvusClient(index.uri, token=token or "", timeout=TIMEOUT)
        self._exists = self._client.has_collection(name, timeout=TIMEOUT)
        if self._exists:
            self._client.load_collection(name, timeout=LOAD_TIMEOUT)

    def keys(self) -> set[int]:
        keys: set[int] = set()
        if self._exists:
            pages = self._client.query_iterator(
                self._name, PAGE, output_fields=["key"], consistency_level="Strong", timeout=LOAD_TIMEOUT
            )
            while page := pages.next():
                keys.update(row["key"] for row in page)
            pages.close()
        return keys

    def add(self, keys: Sequence[int], scopes: Sequence[int], vectors: Vectors) -> None:
        if not self._exists:
            self._create(vectors.shape[1])
        rows = [{"key": k, "scope": s, "vector": v} for k, s, v in zip(keys, scopes, vectors.tolist(), strict=True)]
        for some in chunks(rows, PAGE):
            self._client.upsert(self._name, [*some], timeout=TIMEOUT)

    def nearest(self, scopes: Sequence[int], vector: Vectors, k: int, rows: int) -> dict[int, float]:
        (hits,) = self._client.search(self._name, [vector.tolist()], f"scope in {[*scopes]}", k, timeout=TIMEOUT)
        return {hit["key"]: hit["distance"] for hit in hits}

    def vectors(self, keys: Sequence[int]) -> dict[int, Vectors]:
        pages = (
            self._client.get(self._name, [*some], ["key", "vector"], timeout=TIMEOUT) for some in chunks(keys, PAGE)
        )
        return {row["key"]: np.array(row["vector"], dtype=np.float32) for page in pages for row in page}

    def erase(self, keys: Sequence[int]) -> None:
        for some in chunks(keys, PAGE):
            self._client.delete(self._name, [*some], timeout=TIMEOUT)

    def tidy(self) -> bool:
        return False

    def drop(self) -> None:
        self._client.drop_collection(self._name, timeout=TIMEOUT)
        self._exists = False

    def close(self) -> None:
        self._client.close()

    def _create(self, dimensions: int) -> None:
        schema, indexes = MilvusClient.create_schema(), MilvusClient.prepare_index_params()
        schema.add_field("key", DataType.INT64, is_primary=True)
        schema.add_field("scope", DataType.INT64)
        schema.add_field("vector", DataType.FLOAT_VECTOR, dim=dimensions)
        indexes.add_index("vector", index_type="AUTOINDEX", metric_type="IP")
        # There is one writer, and it must see what it wrote.
        self._client.create_collection(
            self._name, schema=schema, index_params=indexes, consistency_level="Session", timeout=LOAD_TIMEOUT
        )
        self._exists = True
