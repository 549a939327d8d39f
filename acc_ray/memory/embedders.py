"""Text to unit vectors: all-MiniLM-L6-v2 on this machine, or any OpenAI-compatible server."""

import asyncio
import json
import os
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from acc_ray.core.errors import ModelError
from acc_ray.core.models import Model
from acc_ray.models.embedded.files import embedder_files

Vectors = NDArray[np.float32]
MAX_TOKENS = 256


class Embedder(Protocol):
    def embed(self, texts: Sequence[str]) -> Vectors:
        """Raises ModelError."""

    def close(self) -> None: ...


def open_embedder(model: Model) -> Embedder:
    return MiniLm(model.model) if model.backend == "embedded" else Served(model)


class MiniLm:
    def __init__(self, folder: str | None) -> None:
        self._folder = folder

    def embed(self, texts: Sequence[str]) -> Vectors:
        """One at a time: at 8 bits a vector would otherwise depend on its batch."""
        tokenizer, network = _loaded(embedder_files(self._folder))
        rows = []
        for text in texts:
            tokens = [*tokenizer.encode(text).ids]
            ids = np.array([tokens[:-1][: MAX_TOKENS - 1] + tokens[-1:]], dtype=np.int64)
            given = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
            rows.append(network.run(None, given)[0][0].mean(axis=0))
        return _unit(rows)

    def close(self) -> None:
        pass


@cache
def _loaded(folder: Path) -> tuple[Any, Any]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    from tokenizers import Tokenizer

    definition = json.loads((folder / "tokenizer.json").read_bytes()) | {"padding": None, "truncation": None}
    tokenizer, options = Tokenizer.from_str(json.dumps(definition)), onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    compiled = getattr(tokenizer, "compile", lambda: tokenizer)()  # needed from 1.0 on, which vLLM does not allow
    return compiled, onnxruntime.InferenceSession(folder / "model_quantized.onnx", options)


class _Embedding(msgspec.Struct):
    index: int
    embedding: list[float]


class _Embeddings(msgspec.Struct):
    data: list[_Embedding]


_TOO_LONG = re.compile(
    r"answered (413|(400|422|500):.*(context (length|size)|too (large|long|many tokens)|maximum \w* ?length))",
    re.I | re.S,
)


class Served:
    def __init__(self, model: Model) -> None:
        from yarl import URL

        from acc_ray.models.endpoint import Endpoint

        self._model, self._endpoint, self._runner = model, Endpoint(model), asyncio.Runner()
        self._url = URL(f"{model.url}{'/v1' * (model.backend == 'ollama')}/embeddings")

    def embed(self, texts: Sequence[str]) -> Vectors:
        """Servers refuse a text that is longer than their model takes, and with it all that came beside it."""
        try:
            return self._embed(texts)
        except ModelError as error:
            if not _TOO_LONG.search(str(error)) or max(map(len, texts)) < 100:
                raise
        if len(texts) == 1:
            return self.embed([texts[0][: len(texts[0]) // 2]])
        return np.concatenate([self.embed([text]) for text in texts])

    def _embed(self, texts: Sequence[str]) -> Vectors:
        from acc_ray.models.endpoint import Response, read

        async def take(response: Response) -> Vectors:
            rows = sorted(msgspec.json.decode(await read(response), type=_Embeddings).data, key=lambda row: row.index)
            if len(rows) != len(texts) or not rows[0].embedding:
                raise ValueError(f"it has {len(rows)} vectors for {len(texts)} texts")
            return _unit([row.embedding for row in rows])

        body = msgspec.json.encode({"model": self._model.model, "input": texts})
        return self._runner.run(self._endpoint.send(self._url, body, take))

    def close(self) -> None:
        self._runner.run(self._endpoint.close())
        self._runner.close()


def _unit(rows: Sequence[Any]) -> Vectors:
    vectors = np.array(rows, dtype=np.float32)
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-9), dtype=np.float32)
