"""What the memory asks of a vector store."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from acc_ray.core.memories import Index
from acc_ray.memory.embedders import Vectors


class Store(Protocol):
    """Keys and scopes are 63-bit hashes, so no text reaches a filter. Vectors have unit length.

    One thread calls these, except that `tidy` runs on another beside all but `erase`.
    """

    def keys(self) -> set[int]: ...

    def add(self, keys: Sequence[int], scopes: Sequence[int], vectors: Vectors) -> None:
        """Of keys that it does not hold."""

    def nearest(self, scopes: Sequence[int], vector: Vectors, k: int, rows: int) -> dict[int, float]:
        """The cosines of the k nearest, among the scopes' vectors, of which there are about `rows`."""

    def vectors(self, keys: Sequence[int]) -> dict[int, Vectors]: ...

    def erase(self, keys: Sequence[int]) -> None:
        """From its files too, as far as it can."""

    def tidy(self) -> bool:
        """Compact and index, if that is due. Whether there will be more to do, even if nothing is added."""

    def drop(self) -> None: ...

    def close(self) -> None: ...


def open_store(index: Index, folder: Path, name: str) -> Store:
    if index.store == "milvus":
        from acc_ray.memory.stores.milvus import Milvus

        return Milvus(index, index.prefix + name)
    from acc_ray.memory.stores.lance import Lance

    return Lance(folder, name)
