"""SmolLM2's published weights as an ONNX graph with 8-bit matrices. It needs no PyTorch."""

import json
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper

Array = NDArray[Any]
BLOCK = 32  # weights that share one scale. At 4 bits the output is ruined; at 8 it is not.
CONTRIB = "com.microsoft"


class _Weights:
    """A safetensors file of bfloat16, which is the upper half of a float32."""

    def __init__(self, path: Path) -> None:
        raw = np.memmap(path, np.uint8, "r")
        header_end = 8 + int.from_bytes(raw[:8].tobytes(), "little")
        self._index, self._data = json.loads(raw[8:header_end].tobytes()), raw[header_end:]

    def __call__(self, name: str) -> Array:
        entry = self._index[f"{name}.weight"]
        if entry["dtype"] != "BF16":
            raise ValueError(f"its weights are {entry['dtype']}, not BF16")
        halves = self._data[slice(*entry["data_offsets"])].view("<u2")
        return np.asarray(np.left_shift(halves, 16, dtype=np.uint32).view(np.float32).reshape(entry["shape"]))


class _Graph:
    """Large constants go to a side file, which onnxruntime maps."""

    def __init__(self, side_file: BinaryIO, epsilon: float) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self._file, self._epsilon = side_file, epsilon

    def constant(self, array: Array) -> str:
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = TensorProto(name=f"constant{len(self.constants)}", dims=array.shape, data_type=kind)
        if array.ndim:
            offset = self._file.seek(-self._file.tell() % 4096, 1)
            self._file.write(array.tobytes())
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in (("location", Path(self._file.name).name), ("offset", offset), ("length", array.nbytes)):
                tensor.external_data.add(key=key, value=str(value))
        else:
            tensor.raw_data = array.tobytes()
        self.constants.append(tensor)
        return tensor.name

    def op(self, kind: str, *inputs: str, also: tuple[str, ...] = (), **attributes: Any) -> str:
        output = f"value{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [output, *also], **attributes))
        return output

    def norm(self, value: str, scale: Array) -> str:
        return self.op("SimplifiedLayerNormalization", value, self.constant(scale), axis=-1, epsilon=self._epsilon)

    def project(self, value: str, matrix: Array) -> str:
        rows, columns = matrix.shape
        blocks = matrix.reshape(rows, -1, BLOCK)
        scales = np.maximum(np.abs(blocks).max(axis=2) / 127, np.float32(1e-12))
        levels = (np.rint(blocks / scales[..., None]) + 128).astype(np.uint8)
        shape: dict[str, Any] = {"K": columns, "N": rows, "bits": 8, "block_size": BLOCK, "accuracy_level": 4}
        return self.op("MatMulNBits", value, self.constant(levels), self.constant(scales), domain=CONTRIB, **shape)


def convert(source: Path, target: Path) -> None:
    config = json.loads((source / "config.json").read_bytes())
    if config["model_type"] != "llama" or config.get("rope_scaling") or not config["tie_word_embeddings"]:
        raise ValueError("its architecture differs")
    if "<|im_start|>" not in (source / "tokenizer.json").read_text(encoding="utf-8"):
        raise ValueError("its chat format differs")
    weights, layers = _Weights(source / "model.safetensors"), range(config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    with (target / "weights.bin").open("wb") as side_file:
        graph = _Graph(side_file, config["rms_norm_eps"])
        frequencies = config["rope_theta"] ** -(np.arange(0, head_size, 2) / head_size)
        angles = np.arange(config["max_position_embeddings"])[:, None] * frequencies
        rotation = [graph.constant(wave(angles).astype(np.float32)) for wave in (np.cos, np.sin)]
        embeddings = weights("model.embed_tokens")
        state = graph.op("Gather", graph.constant(embeddings.astype(np.float16)), "tokens")
        state = graph.op("Cast", state, to=TensorProto.FLOAT)
        for layer in layers:
            state = graph.op("Add", state, _attention(graph, weights, config, layer, state, rotation))
            state = graph.op("Add", state, _feed_forward(graph, weights, layer, state))
        last = graph.op("Gather", state, graph.constant(np.array(-1, np.int64)), axis=1)
        graph.project(graph.norm(last, weights("model.norm")), embeddings)
        graph.nodes[-1].output[0] = "logits"

    def caches(when: str) -> list[Any]:
        shape = [1, config["num_key_value_heads"], when, head_size]
        names = (f"{when}_{part}{layer}" for layer in layers for part in ("key", "value"))
        return [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in names]

    inputs = [
        helper.make_tensor_value_info("tokens", TensorProto.INT64, [1, "new"]),
        helper.make_tensor_value_info("last_position", TensorProto.INT32, [1]),
        helper.make_tensor_value_info("length", TensorProto.INT32, []),
        *caches("past"),
    ]
    outputs = [
        helper.make_tensor_value_info("logits", TensorProto.FLOAT, [1, config["vocab_size"]]),
        *caches("present"),
    ]
    model = helper.make_model(
        helper.make_graph(graph.nodes, "smollm2", inputs, outputs, graph.constants),
        opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid(CONTRIB, 1)],
        ir_version=10,
    )
    (target / "graph.onnx").write_bytes(model.SerializeToString())


def _attention(graph: _Graph, weights: _Weights, config: Any, layer: int, state: str, rotation: list[str]) -> str:
    name = f"model.layers.{layer}"
    packed = np.vstack([weights(f"{name}.self_attn.{part}_proj") for part in ("q", "k", "v")])
    query = graph.project(graph.norm(state, weights(f"{name}.input_layernorm")), packed)
    attended = graph.op(
        "GroupQueryAttention",
        *(query, "", "", f"past_key{layer}", f"past_value{layer}", "last_position", "length", *rotation),
        also=(f"present_key{layer}", f"present_value{layer}"),
        domain=CONTRIB,
        num_heads=config["num_attention_heads"],
        kv_num_heads=config["num_key_value_heads"],
        do_rotary=1,
    )
    return graph.project(attended, weights(f"{name}.self_attn.o_proj"))


def _feed_forward(graph: _Graph, weights: _Weights, layer: int, state: str) -> str:
    name = f"model.layers.{layer}"
    normed = graph.norm(state, weights(f"{name}.post_attention_layernorm"))
    gate, up = (graph.project(normed, weights(f"{name}.mlp.{part}_proj")) for part in ("gate", "up"))
    activated = graph.op("Mul", gate, graph.op("Sigmoid", gate))
    return graph.project(graph.op("Mul", activated, up), weights(f"{name}.mlp.down_proj"))
