"""ONNX graphs for the peer, built from a checkpoint's weights with ONNX Runtime's fused operators."""

import json
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (lets safetensors read bf16)
import numpy as np
import onnx
from onnx import helper, numpy_helper
from safetensors import safe_open

from .inputs import SIDE, Array

FUSED = ("BiasGelu", "GroupQueryAttention", "MultiHeadAttention", "Skip")
Shape = Sequence[int | str]


class Graph:
    """Weights are converted once, side by side, into files that all graphs of a model and dtype share."""

    def __init__(self, folder: Path, dtype: str) -> None:
        self.config = json.loads((folder / "config.json").read_text())
        self.file = safe_open(folder / "model.safetensors", "numpy")
        self.names, self.dtype = set(self.file.keys()), dtype
        self.classifies = "classifier.weight" in self.names
        self.home = folder.with_name(f"{folder.name}-onnx-{dtype}")
        self.home.mkdir(exist_ok=True)
        self.nodes: list[onnx.NodeProto] = []
        self.inputs: list[onnx.ValueInfoProto] = []
        self.outputs: list[onnx.ValueInfoProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.weights: dict[str, Future[onnx.TensorProto]] = {}
        self.pool = ThreadPoolExecutor()

    def value(self, name: str, shape: Shape, dtype: str | None = None) -> onnx.ValueInfoProto:
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype or self.dtype))
        return helper.make_tensor_value_info(name, kind, shape)

    def input(self, name: str, shape: Shape, dtype: str | None = None) -> str:
        self.inputs.append(self.value(name, shape, dtype))
        return name

    def constant(self, values: Any, dtype: str | None = None) -> str:
        name = f"constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(values, dtype or self.dtype), name))
        return name

    def read(self, name: str) -> Array:
        """A classifier keeps its encoder's weights under a prefix."""
        return np.asarray(self.file.get_tensor(name if name in self.names else f"bert.{name}"))

    def derived(self, name: str, make: Callable[[], Array]) -> str:
        def convert() -> onnx.TensorProto:
            path = self.home / f"{name}.npy"
            if not path.exists():
                np.save(draft := self.home / f"{name}.partial.npy", np.ascontiguousarray(make(), self.dtype))
                draft.rename(path)
            array = np.load(path, mmap_mode="r")
            kind = helper.np_dtype_to_tensor_dtype(array.dtype)
            tensor = onnx.TensorProto(name=name, dims=array.shape, data_type=kind, data_location="EXTERNAL")
            for key, value in {"location": path.name, "offset": array.offset, "length": array.nbytes}.items():
                tensor.external_data.add(key=key, value=str(value))
            return tensor

        self.weights[name] = self.pool.submit(convert)
        return name

    def weight(self, *names: str) -> str:
        """The checkpoint's tensors, joined along their first axis."""
        return self.derived(names[0], lambda: np.concatenate([self.read(name) for name in names]))

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        return self.ops(kind, inputs, ["y"], **attributes)[0]

    def ops(self, kind: str, inputs: Sequence[str], outputs: list[str], **attributes: Any) -> list[str]:
        """A node with several outputs. An empty name leaves an optional one out."""
        names = [name and f"{name}{len(self.nodes)}" for name in outputs]
        domain = "com.microsoft" if kind.startswith(FUSED) else ""
        self.nodes.append(helper.make_node(kind, inputs, names, domain=domain, **attributes))
        return [name for name in names if name]

    def project(self, x: str, *layers: str) -> str:
        """One product with the layers' weights side by side. Fused operators add the biases."""

        def joined() -> Array:
            return np.concatenate([self.read(f"{layer}.weight") for layer in layers]).T

        return self.op("MatMul", x, self.derived(f"{layers[0]}.transposed", joined))

    def affine(self, layer: str) -> tuple[str, str]:
        return self.weight(f"{layer}.weight"), self.weight(f"{layer}.bias")

    def save(self, result: str, shape: Shape) -> Path:
        outputs = [self.value(result, shape), *self.outputs]
        weights = [*self.constants, *(weight.result() for weight in self.weights.values())]
        self.pool.shutdown()
        graph = helper.make_graph(self.nodes, "peer", self.inputs, outputs, weights)
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
        path = self.home / "model.onnx"
        path.write_bytes(helper.make_model(graph, ir_version=10, opset_imports=opsets).SerializeToString())
        return path


def llama(g: Graph, tokens: int, capacity: int) -> Path:
    """Takes `tokens` ids, extends the KV buffers in place, and gives the last token's logits."""
    config, epsilon = g.config, g.config["rms_norm_eps"]
    heads, kv_heads, width = config["num_attention_heads"], config["num_key_value_heads"], config["head_dim"]
    layers, cache_shape = config["num_hidden_layers"], (1, kv_heads, capacity, width)
    rates = config["rope_parameters"]["rope_theta"] ** -(np.arange(0, width, 2) / width)
    angles = np.outer(np.arange(capacity), rates)
    ids = g.input("ids", (1, tokens), "int32")
    lengths = g.input("last", (1,), "int32"), g.input("total", (), "int32")
    rotary = g.constant(np.cos(angles)), g.constant(np.sin(angles))

    def add_norm(residual: str, branch: str, norm: str) -> list[str]:
        inputs = [residual, branch, g.weight(f"model.{norm}.weight")]
        return g.ops("SkipSimplifiedLayerNormalization", inputs, ["y", "", "", "sum"], epsilon=epsilon)

    residual = g.op("Gather", g.weight("model.embed_tokens.weight"), ids)
    first_norm = g.weight("model.layers.0.input_layernorm.weight")
    x = g.op("SimplifiedLayerNormalization", residual, first_norm, epsilon=epsilon)
    for index in range(layers):
        attn, mlp = f"model.layers.{index}.self_attn", f"model.layers.{index}.mlp"
        past = [g.input(f"past_{kind}{index}", cache_shape) for kind in "kv"]
        inputs = [g.project(x, *(f"{attn}.{kind}_proj" for kind in "qkv")), "", "", *past, *lengths, *rotary]
        x, *present = g.ops(
            "GroupQueryAttention",
            inputs,
            ["y", "k", "v"],
            num_heads=heads,
            kv_num_heads=kv_heads,
            do_rotary=1,
        )
        g.outputs += [g.value(name, cache_shape) for name in present]
        x, residual = add_norm(
            residual, g.project(x, f"{attn}.o_proj"), f"layers.{index}.post_attention_layernorm"
        )
        gate = g.project(x, f"{mlp}.gate_proj")
        x = g.op("Mul", g.op("Mul", gate, g.op("Sigmoid", gate)), g.project(x, f"{mlp}.up_proj"))
        norm = f"layers.{index + 1}.input_layernorm" if index + 1 < layers else "norm"
        x, residual = add_norm(residual, g.project(x, f"{mlp}.down_proj"), norm)
    if tokens > 1:
        x = g.op("Gather", x, g.constant([tokens - 1], "int32"), axis=1)
    return g.save(g.project(x, "model.embed_tokens"), (1, 1, config["vocab_size"]))


def attend(g: Graph, x: str, layer: str, mask: str = "") -> str:
    parts = [f"{layer}.{part}" for part in ("query", "key", "value")]
    inputs = [
        *(g.project(x, part) for part in parts),
        g.weight(*(f"{part}.bias" for part in parts)),
        "",
        mask,
    ]
    return g.op("MultiHeadAttention", *inputs, num_heads=g.config["num_attention_heads"])


def expand(g: Graph, x: str, layer: str) -> str:
    return g.op("BiasGelu", g.project(x, layer), g.weight(f"{layer}.bias"))


def skip_norm(g: Graph, x: str, dense: str, residual: str, norm: str, keep_sum: bool = False) -> list[str]:
    inputs = [g.project(x, dense), residual, *g.affine(norm), g.weight(f"{dense}.bias")]
    outputs = ["y", "", "", "sum"] if keep_sum else ["y"]
    return g.ops("SkipLayerNormalization", inputs, outputs, epsilon=g.config["layer_norm_eps"])


def bert(g: Graph, shape: tuple[int, int] | None) -> Path:
    """Mean-pooled states, or logits. With no shape, it takes padded batches of any size, and their mask."""
    size: Shape = shape or ("batch", "length")
    words = g.op("Gather", g.weight("embeddings.word_embeddings.weight"), g.input("ids", size, "int32"))
    places = (
        g.read("embeddings.position_embeddings.weight") + g.read("embeddings.token_type_embeddings.weight")[0]
    )
    if shape:
        positions, mask = g.constant(places[: shape[1]]), ""
    else:
        positions = g.op("Gather", g.constant(places), g.input("positions", ["length"], "int32"))
        keep = g.input("keep", ("batch", 1, "length"))
        keys, queries = (g.op("Unsqueeze", keep, g.constant([axis], "int64")) for axis in (1, 3))
        mask = g.op("Mul", g.op("Sub", keys, g.constant(1)), g.op("Mul", queries, g.constant(1e4)))
    x = g.op("Add", words, positions)
    if g.classifies:  # The positions hold the first type already.
        types = g.read("embeddings.token_type_embeddings.weight")
        x = g.op("Add", x, g.op("Gather", g.constant(types - types[0]), g.input("types", size, "int32")))
    x = g.op("LayerNormalization", x, *g.affine("embeddings.LayerNorm"), epsilon=g.config["layer_norm_eps"])
    for index in range(g.config["num_hidden_layers"]):
        at = f"encoder.layer.{index}"
        mixed = attend(g, x, f"{at}.attention.self", mask)
        [x] = skip_norm(g, mixed, f"{at}.attention.output.dense", x, f"{at}.attention.output.LayerNorm")
        wide = expand(g, x, f"{at}.intermediate.dense")
        [x] = skip_norm(g, wide, f"{at}.output.dense", x, f"{at}.output.LayerNorm")
    if g.classifies:
        first = g.op("Gather", x, g.constant(0, "int32"), axis=1)
        x = g.op("Gemm", first, *g.affine("pooler.dense"), transB=1)
        logits = g.op("Gemm", g.op("Tanh", x), *g.affine("classifier"), transB=1)
        return g.save(logits, (size[0], len(g.config["id2label"])))
    pooled = g.op("ReduceMean", x, axes=[1]) if shape else g.op("MatMul", keep, x)
    return g.save(pooled, (size[0], 1, g.config["hidden_size"]))


def vit(g: Graph, batch: int) -> Path:
    layers, patch, width = (g.config[key] for key in ("num_hidden_layers", "patch_size", "hidden_size"))
    projection = g.affine("vit.embeddings.patch_embeddings.projection")
    x = g.op("Conv", g.input("images", (batch, 3, SIDE, SIDE)), *projection, strides=[patch, patch])
    x = g.op("Reshape", g.op("Transpose", x, perm=[0, 2, 3, 1]), g.constant([batch, -1, width], "int64"))
    x = g.op("Concat", g.constant(g.read("vit.embeddings.cls_token").repeat(batch, 0)), x, axis=1)
    residual = g.op("Add", x, g.weight("vit.embeddings.position_embeddings"))
    first_norm = g.affine("vit.encoder.layer.0.layernorm_before")
    x = g.op("LayerNormalization", residual, *first_norm, epsilon=g.config["layer_norm_eps"])
    for index in range(layers):
        at = f"vit.encoder.layer.{index}"
        x = attend(g, x, f"{at}.attention.attention")
        x, residual = skip_norm(g, x, f"{at}.attention.output.dense", residual, f"{at}.layernorm_after", True)
        norm = f"vit.encoder.layer.{index + 1}.layernorm_before" if index + 1 < layers else "vit.layernorm"
        x = expand(g, x, f"{at}.intermediate.dense")
        x, residual = skip_norm(g, x, f"{at}.output.dense", residual, norm, True)
    x = g.op("Gemm", g.op("Gather", x, g.constant(0, "int32"), axis=1), *g.affine("classifier"), transB=1)
    return g.save(x, (batch, len(g.config["id2label"])))


def resnet(g: Graph, batch: int) -> Path:
    def conv(x: str, at: str, size: int, stride: int = 1) -> str:
        """A convolution with its batch norm folded in."""
        norm = f"{at}.normalization"
        scale = g.read(f"{norm}.weight") / np.sqrt(g.read(f"{norm}.running_var") + 1e-5)
        weight = g.derived(at, lambda: g.read(f"{at}.convolution.weight") * scale[:, None, None, None])
        bias = g.constant(g.read(f"{norm}.bias") - g.read(f"{norm}.running_mean") * scale)
        return g.op(
            "Conv", x, weight, bias, kernel_shape=[size] * 2, strides=[stride] * 2, pads=[size // 2] * 4
        )

    x = g.op("Relu", conv(g.input("images", (batch, 3, SIDE, SIDE)), "resnet.embedder.embedder", 7, 2))
    x = g.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, depth in enumerate(g.config["depths"]):
        for index in range(depth):
            at, stride = f"resnet.encoder.stages.{stage}.layers.{index}", 2 if stage and not index else 1
            y = g.op("Relu", conv(x, f"{at}.layer.0", 1))
            y = conv(g.op("Relu", conv(y, f"{at}.layer.1", 3, stride)), f"{at}.layer.2", 1)
            x = g.op("Relu", g.op("Add", y, x if index else conv(x, f"{at}.shortcut", 1, stride)))
    x = g.op("Gemm", g.op("Flatten", g.op("GlobalAveragePool", x)), *g.affine("classifier.1"), transB=1)
    return g.save(x, (batch, len(g.config["id2label"])))
