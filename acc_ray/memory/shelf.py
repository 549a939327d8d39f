"""The memories of one scope, ranked by meaning and by words together. No other scope has any effect on a rank."""

import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from acc_ray.core.memories import Memory
from acc_ray.memory.terms import terms_of

CANDIDATES = 64  # that the vector store is asked for
CHANCE_COSINE = 0.15  # of texts that have nothing to do with each other
WORDS_WEIGHT = 0.5
# What a memory lends to those after and before it in its thread: an answer seldom repeats the words of its question.
NEIGHBOURS = {1: 0.4, -1: 0.2, 2: 0.2, -2: 0.2}
LEAST_COSINE, LEAST_WORDS = 0.3, 0.4  # for a task, a memory must reach one of these
REVIEWED_BONUS = 0.05
MAX_TERMS = 32
Scores = NDArray[np.float32]


class Shelf:
    def __init__(self) -> None:
        self.position_of: dict[int, int] = {}  # of the live memories, by key
        self.ids = array("q")
        self._digests, self._threads, self._lengths = array("q"), array("q"), array("f")
        self._live, self._tainted, self._reviewed = bytearray(), bytearray(), bytearray()
        self._postings: dict[str, tuple[array[int], array[float]]] = defaultdict(lambda: (array("i"), array("f")))

    def put(self, key: int, memory: Memory) -> bool:
        """Of memories with one key, the newest stands, unless only an older one was reviewed."""
        if (old := self.position_of.get(key)) is not None:
            if self._reviewed[old] and not memory.reviewed and memory.kind == "episode":
                return False
            if self._digests[old] == hash(memory.text):
                self.ids[old] = memory.id
                return True
            self._live[old] = False
        position = self.position_of[key] = len(self.ids)
        counts = Counter(terms_of(f"{memory.about}\n{memory.text}" if len(memory.about) > 600 else memory.text))
        for term, count in counts.items():
            self._postings[term][0].append(position)
            self._postings[term][1].append(count)
        self.ids.append(memory.id)
        self._digests.append(hash(memory.text))
        self._threads.append(hash(memory.thread))
        self._lengths.append(counts.total())
        self._live.append(True)
        self._tainted.append(bool(memory.taint))
        self._reviewed.append(memory.reviewed or memory.kind == "note")
        return True

    def take(self, key: int, id: int) -> bool:
        """Whether that memory stood for its key, which is now gone."""
        position = self.position_of.get(key)
        if position is None or self.ids[position] != id:
            return False
        self._live[self.position_of.pop(key)] = False
        return True

    def rank(
        self, text: str, cosines: Mapping[int, float], k: int, clean_only: bool, relevant_only: bool
    ) -> list[tuple[int, float]]:
        """Ids and scores, best first, from the cosines of the nearest keys."""
        allowed = np.array(self._live, dtype=bool)
        if clean_only:
            allowed &= ~np.array(self._tainted, dtype=bool)
        threads = np.array(self._threads)
        near = {self.position_of[key]: cosine for key, cosine in cosines.items() if key in self.position_of}
        positions, closeness = np.array([*near], dtype=int), np.array([*near.values()], dtype=np.float32)
        floor = max(min(cosines.values()), 0) if len(cosines) >= CANDIDATES else CHANCE_COSINE
        scores, above = np.zeros(len(allowed), dtype=np.float32), np.maximum(closeness - floor, 0)
        scores[positions] = above + (1 + closeness) / 1000  # which orders those under the floor
        for neighbours, lenders, share in _lending(positions, threads):
            scores[neighbours] += share * above[lenders]
        words, share_known = self._word_scores(text, allowed, threads)
        scores += WORDS_WEIGHT * words
        if relevant_only:
            relevant = words * share_known >= LEAST_WORDS
            relevant[positions[closeness >= LEAST_COSINE]] = True
            allowed &= relevant
        found = np.flatnonzero(allowed & (scores > 0))
        scores = scores[found] + floor + REVIEWED_BONUS * np.array(self._reviewed, dtype=bool)[found]
        best = np.argpartition(-scores, k)[:k] if len(found) > k else np.arange(len(found))
        return sorted(
            ((self.ids[found[i]], round(float(scores[i]), 4)) for i in best), key=lambda hit: (-hit[1], -hit[0])
        )

    def _word_scores(self, text: str, allowed: NDArray[np.bool_], threads: NDArray[np.int64]) -> tuple[Scores, float]:
        """BM25, where 1 means every known word once, and the share of the text's weight that is in known words."""
        count, lengths, terms = len(allowed), np.array(self._lengths), dict.fromkeys(terms_of(text))
        known = sorted((term for term in terms if term in self._postings), key=lambda t: len(self._postings[t][0]))
        total, weight, average = np.zeros(count, dtype=np.float32), 0.0, max(lengths.mean(), 1)
        for term in known[:MAX_TERMS]:
            positions, times = map(np.array, self._postings[term])
            weight += (rarity := _rarity(len(positions), count))
            positions, times = positions[allowed[positions]], times[allowed[positions]]
            own = rarity * times * 2.2 / (times + 0.6 + 0.6 * lengths[positions] / average)
            best = np.zeros(count, dtype=np.float32)
            best[positions] = own
            for neighbours, lenders, share in _lending(positions, threads):
                best[neighbours] = np.maximum(best[neighbours], 2 * share * own[lenders])
            total += best
        unknown = min(len(terms) - len(known), MAX_TERMS) * _rarity(0, count)
        return total / (weight or 1), weight / (weight + unknown or 1)


def _rarity(found_in: int, count: int) -> float:
    return math.log(1 + (count - found_in + 0.5) / (found_in + 0.5))


def _lending(
    positions: NDArray[np.int64], threads: NDArray[np.int64]
) -> Iterator[tuple[NDArray[np.int64], NDArray[np.int64], float]]:
    """For each distance: the neighbours in the same thread, the indexes of their lenders, and the share."""
    threaded = np.flatnonzero(threads[positions])  # the empty thread hashes to 0
    for distance, share in NEIGHBOURS.items():
        neighbours = positions[threaded] + distance
        inside = (neighbours >= 0) & (neighbours < len(threads))
        neighbours, lenders = neighbours[inside], threaded[inside]
        same = threads[neighbours] == threads[positions[lenders]]
        yield neighbours[same], lenders[same], share
