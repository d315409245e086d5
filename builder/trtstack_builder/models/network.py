"""The plain operations from which a family assembles its graph. Fusing is left to the passes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from trtstack_builder import graph as g
from trtstack_builder.checkpoint.tensors import Tensors
from trtstack_builder.parameter import Floats, from_array

# transformers' names, and the ONNX operation and attributes for each.
ACTIVATIONS: dict[str, tuple[str, dict[str, str]]] = {
    "silu": ("Swish", {}),
    "swish": ("Swish", {}),
    "gelu": ("Gelu", {"approximate": "none"}),
    "gelu_new": ("Gelu", {"approximate": "tanh"}),
    "gelu_fast": ("Gelu", {"approximate": "tanh"}),
    "gelu_pytorch_tanh": ("Gelu", {"approximate": "tanh"}),
    "relu": ("Relu", {}),
}
_HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Dimensions:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    max_positions: int


class Network:
    """Appends operations to a graph. A layer's `name` is its name in the checkpoint."""

    def __init__(self, dims: Dimensions, tensors: Tensors) -> None:
        self.dims = dims
        self._tensors = tensors
        self._tied_table: ir.Value | None = None
        self._input_ids = ir.val(g.INPUT_IDS, ir.DataType.INT32, [g.TOKENS])
        self._positions = ir.val(g.POSITIONS, ir.DataType.INT32, [g.TOKENS])
        self._output_rows = ir.val(g.OUTPUT_ROWS, ir.DataType.INT32, [g.OUTPUTS])
        inputs = [self._input_ids, self._positions, self._output_rows]
        self._graph = ir.Graph(inputs, [], nodes=[], opset_imports=dict(g.OPSETS), name="model")

    def finish(self, logits: ir.Value) -> ir.Graph:
        logits.name = "logits"
        self._graph.outputs.append(logits)
        return self._graph

    def embed_tokens(self, name: str, *, tied: bool) -> ir.Value:
        shape = (self.dims.vocab_size, self.dims.hidden_size)
        table = self._declare(f"{name}.weight", shape, twin=_HEAD if tied else None)
        self._tied_table = table if tied else None
        return self._emit("Gather", name, [table, self._input_ids], g.TOKENS, shape[1])

    def embed_positions(self, name: str) -> ir.Value:
        shape = (self.dims.max_positions, self.dims.hidden_size)
        table = self._declare(f"{name}.weight", shape)
        return self._emit("Gather", name, [table, self._positions], g.TOKENS, shape[1])

    def linear(
        self, name: str, x: ir.Value, width: int, *, bias: bool, transposed: bool = False
    ) -> ir.Value:
        weight = self._declare(f"{name}.weight", (width, g.width_of(x)), transposed=transposed)
        y = self._emit("Gemm", name, [x, weight], g.rows_of(x), width, transB=1)
        return self.add(y, self._declare(f"{name}.bias", (width,))) if bias else y

    def rms_norm(self, name: str, x: ir.Value, epsilon: float) -> ir.Value:
        scale = self._declare(f"{name}.weight", (g.width_of(x),))
        return self._map("RMSNormalization", x, scale, name=name, epsilon=epsilon)

    def layer_norm(self, name: str, x: ir.Value, epsilon: float) -> ir.Value:
        scale = self._declare(f"{name}.weight", (g.width_of(x),))
        bias = self._declare(f"{name}.bias", (g.width_of(x),))
        return self._map("LayerNormalization", x, scale, bias, name=name, epsilon=epsilon)

    def activate(self, kind: str, x: ir.Value) -> ir.Value:
        op, attributes = ACTIVATIONS[kind]
        return self._map(op, x, **attributes)

    def add(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self._map("Add", a, b)

    def multiply(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self._map("Mul", a, b)

    def constant(self, name: str, array: Floats) -> ir.Value:
        return g.add_parameter(self._graph, from_array(name, array))

    # ONNX's own RotaryEmbedding and Attention take padded batches, not packed tokens.

    def split_qkv(self, x: ir.Value) -> Sequence[ir.Value]:
        heads = {"q": self.dims.num_heads, "k": self.dims.num_kv_heads, "v": self.dims.num_kv_heads}
        parts = [
            g.activation(f"{x.name}.{part}", g.TOKENS, count * self.dims.head_size)
            for part, count in heads.items()
        ]
        self._graph.append(g.make_node("trtstack.SplitQkv", f"{x.name}.split", [x], parts))
        return parts

    def rotate(self, x: ir.Value, inverse_frequencies: ir.Value) -> ir.Value:
        inputs = (self._positions, inverse_frequencies)
        return self._map("trtstack.Rotary", x, *inputs, head_size=self.dims.head_size)

    def attention(self, name: str, layer: int, q: ir.Value, k: ir.Value, v: ir.Value) -> ir.Value:
        cache = self._map("trtstack.CacheWrite", k, v, self._positions, layer=layer)
        return self._map(
            "trtstack.Attend",
            q,
            cache,
            self._positions,
            name=name,
            num_heads=self.dims.num_heads,
            num_kv_heads=self.dims.num_kv_heads,
            head_size=self.dims.head_size,
            scale=self.dims.head_size**-0.5,
        )

    def logits(self, x: ir.Value) -> ir.Value:
        """The head, for only those tokens that want it."""
        vocab_size, width = self.dims.vocab_size, g.width_of(x)
        wanted = self._emit("Gather", "wanted", [x, self._output_rows], g.OUTPUTS, width)
        weight = self._tied_table or self._declare(_HEAD, (vocab_size, width))
        return self._emit("Gemm", "lm_head", [wanted, weight], g.OUTPUTS, vocab_size, transB=1)

    def _declare(self, name: str, dims: Sequence[int], **storage: Any) -> ir.Value:
        return g.add_parameter(self._graph, self._tensors.declare(name, dims, **storage))

    def _map(
        self, op: str, x: ir.Value, *others: ir.Value, name: str | None = None, **attributes: Any
    ) -> ir.Value:
        """An operation whose result has the shape of `x`."""
        name = name or f"{op.rpartition('.')[2].lower()}_{len(self._graph)}"
        return self._emit(op, name, [x, *others], g.rows_of(x), g.width_of(x), **attributes)

    def _emit(
        self, op: str, name: str, inputs: list[ir.Value], rows: str, width: int, **attributes: Any
    ) -> ir.Value:
        result = g.activation(name, rows, width)
        self._graph.append(g.make_node(op, name, inputs, [result], **attributes))
        return result
