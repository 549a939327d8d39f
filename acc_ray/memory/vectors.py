"""The vectors of the memories that are live: embedded in batches, searchable at once, and stored a moment later."""

import threading
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import islice

import numpy as np

from acc_ray.core.errors import AccError
from acc_ray.memory.embedders import Embedder, Vectors
from acc_ray.memory.stores.store import Store

BATCH = 32
FLUSH_ROWS, FLUSH_SECONDS = 512, 5.0
QUERIES_KEPT = 4096  # a task's input is embedded once, for its recall and for its episode


class VectorIndex:
    """Nothing here is lost in a crash that the journal cannot give again."""

    def __init__(self, embedder: Embedder, open_store: Callable[[], Store]) -> None:
        self._embedder, self._open_store = embedder, open_store
        self._stored: set[int] = set()
        self._unembedded: dict[int, tuple[int, str]] = {}  # by key: scope and text
        self._fresh: dict[int, tuple[int, Vectors]] = {}
        self._doomed: set[int] = set()
        self._queries: dict[str, Vectors] = {}
        self._flushed = time.monotonic()
        self._untidy, self._tidying = True, threading.Lock()
        self._dimensions = 0

    @cached_property
    def _store(self) -> Store:
        """Opened only once there is something to keep, since its import takes seconds."""
        return self._open_store()

    @property
    def backlog(self) -> int:
        return len(self._unembedded)

    def want(self, key: int, scope: int, text: str) -> None:
        self._doomed.discard(key)
        if key in self._stored or key in self._fresh:
            return
        if text in self._queries:
            self._fresh[key] = scope, self._queries[text]
        else:
            self._unembedded[key] = scope, text

    def discard(self, key: int) -> None:
        self._unembedded.pop(key, None)
        self._fresh.pop(key, None)
        if key in self._stored:
            self._doomed.add(key)

    def reconcile(self) -> None:
        """After all that is live has been wanted: use what the store has of it, and erase the rest."""
        self._stored = self._store.keys()
        self._doomed = self._stored - self._unembedded.keys()
        self._unembedded = {key: row for key, row in self._unembedded.items() if key not in self._stored}
        for key in islice(self._stored, 1):
            self._dimensions = len(self._store.vectors([key])[key])

    def embed_queries(self, texts: Sequence[str]) -> list[Vectors]:
        if new := [text for text in dict.fromkeys(texts) if text not in self._queries]:
            self._queries |= zip(new, self._embed(new), strict=True)
        vectors = [self._queries[text] for text in texts]
        for text in [*islice(self._queries, max(len(self._queries) - QUERIES_KEPT, 0))]:
            del self._queries[text]
        return vectors

    def forget_queries(self) -> None:
        self._queries = {}

    def embed_some(self) -> None:
        """The newest first, so that a long backlog does not hide what was just told."""
        if batch := [*islice(reversed(self._unembedded.items()), BATCH)]:
            for (key, (scope, _)), vector in zip(batch, self._embed([text for _, (_, text) in batch]), strict=True):
                self._fresh[key] = scope, vector
                del self._unembedded[key]

    def save(self, all_now: bool = False, erase_now: bool = False) -> None:
        is_due = all_now or len(self._fresh) >= FLUSH_ROWS or time.monotonic() - self._flushed > FLUSH_SECONDS
        if self._fresh and is_due:
            scopes, vectors = zip(*self._fresh.values(), strict=True)
            self._store.add([*self._fresh], scopes, np.stack(vectors))
            self._stored.update(self._fresh)
            self._fresh, self._untidy = {}, True
        if not self._fresh:
            self._flushed = time.monotonic()
        if self._doomed and self._tidying.acquire(blocking=erase_now):
            try:
                self._store.erase([*self._doomed])
            finally:
                self._tidying.release()
            self._stored -= self._doomed
            self._doomed, self._untidy = set(), True

    def nearest(self, scopes: Sequence[int], vector: Vectors, k: int, rows: int) -> dict[int, float]:
        fresh = {key: each for key, (scope, each) in self._fresh.items() if scope in scopes}
        found = self._store.nearest(scopes, vector, k, rows) if self._stored and rows > len(fresh) else {}
        if fresh:
            found |= zip(fresh, (np.stack([*fresh.values()]) @ vector).tolist(), strict=True)
        return {key: found[key] for key in sorted(found, key=found.__getitem__, reverse=True)[:k]}

    def of(self, keys: Sequence[int]) -> dict[int, Vectors]:
        stored = [*self._stored.intersection(keys)]
        fresh = {key: self._fresh[key][1] for key in keys if key in self._fresh}
        return self._store.vectors(stored) | fresh if stored else fresh

    def tidy(self) -> None:
        """For a thread of its own."""
        with self._tidying:
            if self._untidy and self._stored:
                self._untidy = False
                if self._store.tidy():
                    self._untidy = True

    def close(self, save: bool = False, drop: bool = False) -> None:
        if save:  # a few are quicker embedded again than the store is to open
            self.save(all_now="_store" in vars(self) or len(self._fresh) > BATCH, erase_now=True)
        with self._tidying:
            self._embedder.close()
            if "_store" in vars(self):
                if drop:
                    self._store.drop()
                self._store.close()
            self._stored = set()

    def _embed(self, texts: Sequence[str]) -> Vectors:
        vectors = self._embedder.embed(texts)
        self._dimensions = self._dimensions or vectors.shape[1]
        if vectors.shape[1] != self._dimensions:
            raise AccError(
                f"The embedder gives {vectors.shape[1]} dimensions, and the index has {self._dimensions}. "
                "Run `acc memory rebuild`."
            )
        return vectors
