"""The plain operations from which a family assembles its graph. Fusing is left to the passes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from trtstack_builder import graph as g
from trtstack_builder.checkpoint.tensors import Tensors
from trtstack_builder.errors import Notify
from trtstack_builder.graph.parameter import from_array, shifted
from trtstack_builder.graph.splits import Dimension, Split, by_outputs, declare_split
from trtstack_builder.models.rope import Rope
from trtstack_builder.operations import Operation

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
    intermediate_size: int  # an expert's, if every layer has experts
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    max_positions: int
    num_experts: int = 0  # in each layer that has any
    expert_size: int = 0
    shared_expert_size: int = 0
    top_k: int = 0  # experts for each token
    rotated_size: int = 0  # of each head
    max_short_length: int | None = None  # a longer sequence turns by the long frequencies
    caps_scores: bool = False
    overflows_float16: bool = False  # whether its activations are known to

    @property
    def qkv_widths(self) -> list[int]:
        return [n * self.head_size for n in (self.num_heads, self.num_kv_heads, self.num_kv_heads)]

    @property
    def column_counts(self) -> list[int]:
        """The numbers of inputs that the model's matrices have."""
        heads = self.num_heads * self.head_size
        mlps = self.intermediate_size, self.expert_size, self.shared_expert_size
        return sorted({self.hidden_size, heads, *mlps} - {0})


class Network:
    """Appends operations to a graph. A layer's `name` is its name in the checkpoint."""

    def __init__(
        self, dims: Dimensions, tensors: Tensors, notify: Notify = lambda notice: None
    ) -> None:
        self.dims = dims
        self.notify = notify
        self._tensors = tensors
        self._tied_table: ir.Value | None = None
        self._attentions = 0
        self._rotations: dict[Rope, tuple[list[ir.Value], dict[str, Any]]] = {}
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
        declare_split(table, by_outputs("vocabulary"))
        self._tied_table = table if tied else None
        return self._emit("Gather", name, [table, self._input_ids], g.TOKENS, shape[1])

    def embed_positions(self, name: str) -> ir.Value:
        shape = (self.dims.max_positions, self.dims.hidden_size)
        table = self._declare(f"{name}.weight", shape)
        return self._emit("Gather", name, [table, self._positions], g.TOKENS, shape[1])

    def linear(
        self,
        name: str,
        x: ir.Value,
        width: int,
        split: Split,
        *,
        bias: bool,
        transposed: bool = False,
    ) -> ir.Value:
        weight = self._declare(f"{name}.weight", (width, g.width_of(x)), transposed=transposed)
        declare_split(weight, split)
        y = self._emit("Gemm", name, [x, weight], g.rows_of(x), width, transB=1)
        return self.add(y, self.vector(f"{name}.bias", width, *split.outputs)) if bias else y

    def vector(self, name: str, width: int, *layout: Dimension) -> ir.Value:
        """A tensor of the checkpoint, to add to or multiply an activation that is split so."""
        return declare_split(self._declare(name, (width,)), by_outputs(*layout))

    def rms_norm(self, name: str, x: ir.Value, epsilon: float, offset: float = 0) -> ir.Value:
        """`offset` is added to the stored scale."""
        scale = self._norm_scale(name, g.width_of(x), offset)
        return self._map("RMSNormalization", x, scale, name=name, epsilon=epsilon)

    def head_norm(self, name: str, x: ir.Value, epsilon: float, offset: float = 0) -> ir.Value:
        """An RMS norm of each head of Q or K. All heads share its scale."""
        size = self.dims.head_size
        scale = self._norm_scale(name, size, offset)
        return self._map("trtstack.HeadNorm", x, scale, name=name, epsilon=epsilon, head_size=size)

    def layer_norm(self, name: str, x: ir.Value, epsilon: float, *, bias: bool = True) -> ir.Value:
        parts = ("weight", "bias") if bias else ("weight",)
        vectors = [self._declare(f"{name}.{part}", (g.width_of(x),)) for part in parts]
        return self._map("LayerNormalization", x, *vectors, name=name, epsilon=epsilon)

    def apply(self, operation: type[Operation], name: str, x: ir.Value, **fields: Any) -> ir.Value:
        """An operation that has no plain form. Its result has the shape of `x`."""
        result = g.activation(name, g.rows_of(x), g.width_of(x))
        self._graph.append(operation(name, [result], x=x, **fields))
        return result

    def activate(self, kind: str, x: ir.Value) -> ir.Value:
        op, attributes = ACTIVATIONS[kind]
        return self._map(op, x, **attributes)

    def add(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self._map("Add", a, b)

    def multiply(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self._map("Mul", a, b)

    def scale(self, x: ir.Value, factor: float) -> ir.Value:
        return self._map("trtstack.Scale", x, factor=factor)

    def scale_by_position(self, x: ir.Value, beta: float, period: int) -> ir.Value:
        """x * (1 + beta * ln(1 + position // period))"""
        settings = {"position_beta": beta, "position_period": period}
        return self._map("trtstack.PositionScale", x, self._positions, name=None, **settings)

    def soft_cap(self, x: ir.Value, cap: float) -> ir.Value:
        """cap * tanh(x / cap)"""
        return self._map("trtstack.SoftCap", x, cap=cap)

    def halves(self, x: ir.Value) -> Sequence[ir.Value]:
        return self._split(x, dict.fromkeys("01", g.width_of(x) // 2))

    def split_qkv(self, x: ir.Value) -> Sequence[ir.Value]:
        return self._split(x, dict(zip("qkv", self.dims.qkv_widths, strict=True)))

    def experts(
        self,
        name: str,
        x: ir.Value,
        scores: ir.Value,
        activation: str,
        *,
        normalize: bool,
        groups: tuple[int, int] | None = None,
    ) -> ir.Value:
        """Each row's best few gated MLPs, by the softmax of `scores` or, in `groups`, a sigmoid."""
        count, wide = self.dims.num_experts, (self.dims.expert_size, g.width_of(x))
        weights = [
            self._declare(f"{name}.experts.{expert}.{part}_proj.weight", shape)
            for expert in range(count)
            for part, shape in (("gate", wide), ("up", wide), ("down", wide[::-1]))
        ]
        op, attributes = ACTIVATIONS[activation]
        rule: dict[str, Any] = {"top_k": self.dims.top_k, "normalize": int(normalize)}
        if groups:
            weights.append(self._declare(f"{name}.gate.e_score_correction_bias", (count,)))
            rule["num_groups"], rule["top_groups"] = groups
        rule |= {"num_experts": count, "activation": op, **attributes}
        return self._map("trtstack.Mixture", x, scores, *weights, name=f"{name}.experts", **rule)

    # ONNX's own RotaryEmbedding and Attention take padded batches, not packed tokens.

    def rotate(self, x: ir.Value, rope: Rope) -> ir.Value:
        """Only the first two dimensions for each frequency turn; the rest of a head passes."""
        if rope not in self._rotations:
            self._rotations[rope] = self._rotation(f"rope_{len(self._rotations)}", rope)
        frequencies, attributes = self._rotations[rope]
        return self._map("trtstack.Rotary", x, self._positions, *frequencies, **attributes)

    def attention(
        self,
        name: str,
        q: ir.Value,
        k: ir.Value,
        v: ir.Value,
        *,
        window: int | None = None,
        scale: float | None = None,
        cap: float | None = None,
    ) -> ir.Value:
        """`scale` and then `cap` apply to the scores. A window that no sequence fills is none."""
        optional: dict[str, Any] = {} if cap is None else {"soft_cap": cap}
        if window is not None and window < self.dims.max_positions:
            optional["window"] = window
        cache = self._map("trtstack.CacheWrite", k, v, self._positions, layer=self._attentions)
        self._attentions += 1
        return self._map(
            "trtstack.Attend",
            q,
            cache,
            self._positions,
            name=name,
            num_heads=self.dims.num_heads,
            num_kv_heads=self.dims.num_kv_heads,
            head_size=self.dims.head_size,
            scale=scale or self.dims.head_size**-0.5,
            **optional,
        )

    def logits(self, x: ir.Value) -> ir.Value:
        """The head, for only those tokens that want it."""
        vocab_size, width = self.dims.vocab_size, g.width_of(x)
        wanted = self._emit("Gather", "wanted", [x, self._output_rows], g.OUTPUTS, width)
        weight = self._tied_table or self._declare(_HEAD, (vocab_size, width))
        declare_split(weight, by_outputs("vocabulary"))
        return self._emit("Gemm", "lm_head", [wanted, weight], g.OUTPUTS, vocab_size, transB=1)

    def _rotation(self, name: str, rope: Rope) -> tuple[list[ir.Value], dict[str, Any]]:
        found = rope.frequencies(self.dims.head_size)
        if found.notice:
            self.notify(found.notice)
        vectors = [from_array(f"{name}.inverse_frequencies", found.usual)]
        attributes = {"head_size": self.dims.head_size, "rope_magnitude": found.magnitude}
        attributes["interleaved"] = int(rope.interleaved)
        if found.long is not None and self.dims.max_short_length:
            vectors.append(from_array(f"{name}.long_inverse_frequencies", found.long))
            attributes["max_short_length"] = self.dims.max_short_length
        return [g.add_parameter(self._graph, vector) for vector in vectors], attributes

    def _split(self, x: ir.Value, widths: dict[str, int]) -> Sequence[ir.Value]:
        parts = [g.activation(f"{x.name}.{part}", g.rows_of(x), n) for part, n in widths.items()]
        self._graph.append(g.make_node("trtstack.Split", f"{x.name}.split", [x], parts))
        return parts

    def _norm_scale(self, name: str, width: int, offset: float) -> ir.Value:
        stored = self._tensors.declare(f"{name}.weight", (width,))
        return g.add_parameter(self._graph, shifted(stored, offset))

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
