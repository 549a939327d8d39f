"""Which memories are live, on which shelf, and the search over them."""

from collections import defaultdict
from hashlib import blake2b
from typing import NamedTuple

from acc_ray.core.memories import Memory, Query
from acc_ray.memory.embedders import Vectors
from acc_ray.memory.shelf import CANDIDATES, Shelf
from acc_ray.memory.vectors import VectorIndex


class Scope(NamedTuple):
    role: str
    principal: str | None
    documents: bool = False


class Catalog:
    def __init__(self, vectors: VectorIndex) -> None:
        self.vectors = vectors
        self._shelves: dict[Scope, Shelf] = defaultdict(Shelf)
        self._placed: dict[int, tuple[Shelf, int]] = {}  # by id: its shelf and key
        self._repeated: set[int] = set()

    def put(self, memory: Memory, to_embed: str) -> int:
        """Returns its key, which is the same for a repeat of the same input or text."""
        scope = Scope(memory.role, memory.principal, memory.kind == "document")
        apart = (memory.source, memory.place) if memory.kind != "episode" else ()
        key = fingerprint(*scope, memory.kind, bool(memory.taint), to_embed, *apart)
        shelf = self._shelves[scope]
        old = shelf.ids[shelf.position_of[key]] if key in shelf.position_of else None
        if old not in (None, memory.id):
            self._repeated.add(key)
        if shelf.put(key, memory):
            self._placed.pop(old or 0, None)
            self._placed[memory.id] = shelf, key
            self.vectors.want(key, fingerprint(*scope, bool(memory.taint)), to_embed)
        return key

    def covers_another(self, id: int) -> bool:
        return id in self._placed and self._placed[id][1] in self._repeated

    def remove(self, id: int) -> None:
        if placed := self._placed.pop(id, None):
            shelf, key = placed
            if shelf.take(key, id):
                self.vectors.discard(key)

    def _shelves_for(self, query: Query) -> dict[Scope, Shelf]:
        scopes = (Scope(query.role, principal, query.documents) for principal in (query.principal, None))
        return {scope: shelf for scope in scopes if (shelf := self._shelves.get(scope)) and shelf.position_of}

    def search(self, query: Query, vector: Vectors) -> list[tuple[int, float]]:
        hits = []
        for scope, shelf in self._shelves_for(query).items():
            numbers = [fingerprint(*scope, tainted) for tainted in ([False] if query.clean_only else [False, True])]
            cosines = self.vectors.nearest(numbers, vector, max(CANDIDATES, query.k), len(shelf.position_of))
            hits += shelf.rank(query.text, cosines, query.k, query.clean_only, query.relevant_only)
        return sorted(hits, key=lambda hit: -hit[1])[: query.k]


def fingerprint(*parts: object) -> int:
    return int.from_bytes(blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1
