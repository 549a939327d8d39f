"""The network: tokens in, scores for the next token out, and no work done twice for a prefix it has seen."""

import mmap
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read at import
import onnxruntime

CACHED_SEQUENCES = 4
MAX_THREADS = 8
Scores = NDArray[np.float32]


@dataclass(eq=False)
class Sequence:
    cache: NDArray[np.float32]  # keys and values by layer: [2 x layers, 1, heads, window, head size]
    binding: Any
    tokens: list[int] = field(default_factory=list)


class Network:
    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = min(len(os.sched_getaffinity(0)), MAX_THREADS)
        options.add_session_config_entry("session.force_spinning_stop", "1")  # threads rest between runs
        self._session = onnxruntime.InferenceSession(folder / "graph.onnx", options, ["CPUExecutionProvider"])
        self.window: int = config["max_position_embeddings"]
        self._scores = np.empty((1, config["vocab_size"]), np.float32)
        self._sequences = [self._new_sequence(config) for _ in range(CACHED_SEQUENCES)]  # least recently used first

    def sequence_for(self, prompt: list[int]) -> Sequence:
        """One that already holds as much of the prompt as any does, short of its last token."""
        shared = {sequence: _common_length(sequence.tokens, prompt[:-1]) for sequence in self._sequences}
        best = chosen = max(reversed(self._sequences), key=shared.__getitem__)
        if shared[best] < len(best.tokens) / 2:  # another role's prompt, which is worth keeping
            chosen = self._sequences[0]
            chosen.cache[..., : shared[best], :] = best.cache[..., : shared[best], :]
        chosen.tokens = prompt[: shared[best]]
        self._sequences.remove(chosen)
        self._sequences.append(chosen)
        return chosen

    def extend(self, sequence: Sequence, tokens: list[int]) -> Scores:
        length = len(sequence.tokens) + len(tokens)
        sequence.binding.bind_cpu_input("tokens", np.array([tokens], np.int64))
        sequence.binding.bind_cpu_input("last_position", np.array([length - 1], np.int32))
        sequence.binding.bind_cpu_input("length", np.array(length, np.int32))
        self._session.run_with_iobinding(sequence.binding)
        sequence.tokens += tokens
        return self._scores

    def _new_sequence(self, config: dict[str, Any]) -> Sequence:
        head_size = config["hidden_size"] // config["num_attention_heads"]
        shape = (2 * config["num_hidden_layers"], 1, config["num_key_value_heads"], self.window, head_size)
        # A mapping takes memory only where it is written. numpy would ask for huge pages and so fill it all.
        cache = np.frombuffer(mmap.mmap(-1, 4 * int(np.prod(shape)), mmap.MAP_PRIVATE), np.float32).reshape(shape)
        binding = self._session.io_binding()
        binding.bind_output("logits", *_place(self._scores))
        for index, part in enumerate(cache):
            name = f"{('key', 'value')[index % 2]}{index // 2}"
            binding.bind_input(f"past_{name}", *_place(part))
            binding.bind_output(f"present_{name}", *_place(part))  # the same memory, so it is updated in place
        return Sequence(cache, binding)


def _place(array: NDArray[np.float32]) -> tuple[object, ...]:
    return "cpu", 0, np.float32, array.shape, array.ctypes.data


def _common_length(one: list[int], other: list[int]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(one), len(other)))
