"""The plain operations from which a family assembles its graph. Fusing is left to the passes."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from trtstack_builder import graph as g
from trtstack_builder.checkpoint.tensors import Tensors
from trtstack_builder.errors import Notify
from trtstack_builder.graph.parameter import (
    Parameter,
    concatenated,
    constant,
    from_array,
    picked,
    reshaped,
    shifted,
)
from trtstack_builder.graph.splits import WHOLE, Dimension, Split, by_outputs, declare_split
from trtstack_builder.models.rope import Rope
from trtstack_builder.operations import Operation
from trtstack_builder.operations.image_input import ImageInput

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
_SQUARED_RELU: tuple[str, dict[str, str]] = ("trtstack.SquaredRelu", {})  # which few targets have
_EVERY_ACTIVATION = ACTIVATIONS | {"relu2": _SQUARED_RELU}
HEAD = "lm_head.weight"


@dataclass(frozen=True)
class LatentSizes:
    """Of attention whose heads share one cached row, which Dimensions counts as one KV head."""

    value_size: int  # the row's first columns
    query_rank: int  # 0 where one matrix makes the queries
    group_heads: int  # that must be on one rank
    group_outputs: int  # the columns that they give the output's matrix
    widths: tuple[tuple[str, int], ...]  # of its matrices, with their names in the config
    indexer: tuple[int, int] | None = None  # its heads, and their size


@dataclass(frozen=True)
class RecurrentSizes:
    """Of layers that keep a state. A convolution alone has a group of one value for each column."""

    num_groups: int  # of heads that share their keys, and so a rank
    group_heads: int = 1
    key_size: int = 0
    value_size: int = 1  # of a head

    @property
    def num_heads(self) -> int:
        return self.num_groups * self.group_heads

    @property
    def key_width(self) -> int:
        return self.num_groups * self.key_size

    @property
    def value_width(self) -> int:
        return self.num_heads * self.value_size


@dataclass(frozen=True)
class ImageUse:
    """What a decoder does with an image's features."""

    deep_layers: int = 0  # the first ones, after each of which further features are added
    lookahead: int = 0  # if an image's tokens see each other both ways: the most that it has
    global_lookahead: int = 0  # the same, for the layers that have no window
    rope_sections: tuple[int, ...] = ()  # how many frequencies turn by time, row and column

    def rope_axes(self, pairs: int) -> list[int]:
        """The three take turns, while row and column last."""
        return [i % 3 if i // 3 < self.rope_sections[i % 3] else 0 for i in range(pairs)]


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
    shared_expert_size: int = 0  # or of any second kind of dense MLP
    top_k: int = 0  # experts for each token
    rotated_size: int = 0  # of each head
    max_short_length: int | None = None  # a longer sequence turns by the long frequencies
    caps_scores: bool = False
    overflows_float16: bool = False  # whether its activations are known to
    has_sinks: bool = False
    chunk_size: int = 0  # of chunked attention
    global_kv_shape: tuple[int, int] | None = None  # KV heads and head size, of some layers
    layer_embedding_size: int = 0
    latent: LatentSizes | None = None
    recurrent: RecurrentSizes | None = None
    expert_input_size: int = 0  # where it is not the hidden size
    is_encoder: bool = False  # whether it reads a whole text at once, and caches nothing
    images: ImageUse | None = None  # with a vision tower

    def kv_shape(self, *, is_global: bool) -> tuple[int, int]:
        return (is_global and self.global_kv_shape) or (self.num_kv_heads, self.head_size)

    @property
    def qkv_widths(self) -> list[int]:
        return [n * self.head_size for n in (self.num_heads, self.num_kv_heads, self.num_kv_heads)]

    @property
    def column_counts(self) -> list[int]:
        """The numbers of inputs that the model's matrices have."""
        heads = [self.num_heads * self.kv_shape(is_global=each)[1] for each in (False, True)]
        if latent := self.latent:
            heads = [latent.query_rank, self.num_heads // latent.group_heads * latent.group_outputs]
        heads += [self.recurrent.value_width] if self.recurrent else []
        mlps = (
            self.intermediate_size,
            self.expert_size,
            self.shared_expert_size,
            self.expert_input_size,
        )
        return sorted({self.hidden_size, self.layer_embedding_size, *heads, *mlps} - {0})


@dataclass
class PartsForHeads:
    """What a draft head may read of a model, or share with it."""

    embedding: ir.Value | None = None
    lm_head: ir.Value | None = None
    layer_inputs: list[ir.Value] = field(default_factory=list)  # and then the last one's output
    final_state: ir.Value | None = None  # that, normed


class Network:
    """Appends operations to a graph. A layer's `name` is its name in the checkpoint."""

    def __init__(
        self,
        dims: Dimensions,
        tensors: Tensors,
        notify: Notify = lambda notice: None,
        *,
        unties_head: bool = False,
        is_hollow: bool = False,
    ) -> None:
        self.dims = dims
        self.notify = notify
        self._tensors = tensors
        self._unties_head = unties_head  # whose `tensors` then make one of the table
        self._is_hollow = is_hollow  # only for sizes, so a layer's first expert stands for all
        self._tied_table: ir.Value | None = None
        self.parts_for_heads = PartsForHeads()
        self._unsplit: set[Dimension] = set()
        self._caches: list[ir.Value] = []
        self._rotations: dict[tuple[Rope, bool], tuple[list[ir.Value], dict[str, Any]]] = {}
        self.input_ids = ir.val(g.INPUT_IDS, ir.DataType.INT32, [g.TOKENS])
        self.positions = ir.val(g.POSITIONS, ir.DataType.INT32, [g.TOKENS])
        self._output_rows = ir.val(g.OUTPUT_ROWS, ir.DataType.INT32, [g.OUTPUTS])
        inputs = [self.input_ids, self.positions, self._output_rows]
        self._graph = ir.Graph(inputs, [], nodes=[], opset_imports=dict(g.OPSETS), name="model")

    def finish(self, logits: ir.Value) -> ir.Graph:
        logits.name = "logits"
        self._graph.outputs.append(logits)
        return self._graph

    def for_head(
        self, dims: Dimensions, tensors: Tensors | None = None, unsplit: Sequence[Dimension] = ()
    ) -> "Network":
        """Appends to the same graph, by other sizes and tensors. No rank splits `unsplit`.

        A head knows of images only through the model's states, so its RoPE has one axis.
        """
        net = copy.copy(self)
        net.dims = replace(dims, images=None)
        net._tensors, net._unsplit = tensors or self._tensors, set(unsplit)
        return net

    def splittable(self, split: Split) -> Split:
        return WHOLE if self._unsplit.intersection(split.inputs + split.outputs) else split

    def add_outputs(self, *values: ir.Value) -> None:
        self._graph.outputs.extend(values)

    @property
    def num_caches(self) -> int:
        return len(self._caches)

    def embed_tokens(self, name: str, *, tied: bool) -> ir.Value:
        shape = (self.dims.vocab_size, self.dims.hidden_size)
        table = self._declare(f"{name}.weight", shape, twin=HEAD if tied else None)
        declare_split(table, by_outputs("vocabulary"))
        self._tied_table = table if tied and not self._unties_head else None
        self.parts_for_heads.embedding = table
        return self.embed_with(name, table)

    def embed_with(self, name: str, table: ir.Value) -> ir.Value:
        return self._emit("Gather", name, [table, self.input_ids], g.TOKENS, g.width_of(table))

    def look_up(self, name: str, width: int) -> ir.Value:
        """Each token's row of a further table."""
        table = self._declare(f"{name}.weight", (self.dims.vocab_size, width))
        declare_split(table, by_outputs("vocabulary"))
        return self.embed_with(name, table)

    def embed_positions(self, name: str) -> ir.Value:
        shape = (self.dims.max_positions, self.dims.hidden_size)
        table = self._declare(f"{name}.weight", shape)
        return self._emit("Gather", name, [table, self.positions], g.TOKENS, shape[1])

    def linear(
        self,
        name: str,
        x: ir.Value,
        width: int,
        split: Split,
        *,
        bias: bool,
        transposed: bool = False,
        stored_as: str | None = None,
    ) -> ir.Value:
        """`stored_as` names another layer, whose tensors it uses too."""
        stored, split = stored_as or name, self.splittable(split)
        weight = self._declare(f"{stored}.weight", (width, g.width_of(x)), transposed=transposed)
        declare_split(weight, split)
        y = self._emit("Gemm", name, [x, weight], g.rows_of(x), width, transB=1)
        return self.add(y, self.vector(f"{stored}.bias", width, *split.outputs)) if bias else y

    def linear_part(
        self,
        name: str,
        x: ir.Value,
        layers: Mapping[str, int],
        rows: NDArray[np.intp],
        split: Split,
        *,
        bias: bool = False,
    ) -> ir.Value:
        """Some outputs of the checkpoint's `layers`, of those widths, counted one after another."""
        weights = [
            self._declare(f"{each}.weight", (n, g.width_of(x))) for each, n in layers.items()
        ]
        y = self._emit("trtstack.GemmPart", name, [x, *weights], g.rows_of(x), len(rows))
        y.meta.update(rows=rows, split=split)
        if not bias:
            return y
        biases = concatenated(
            name, [self.stored(f"{each}.bias", (n,)) for each, n in layers.items()]
        )
        own = self._add(picked(f"{name}.bias", biases, rows))
        return self.add(y, declare_split(own, by_outputs(*split.outputs)))

    def product(self, tensor: str, x: ir.Value, width: int) -> ir.Value:
        """With a matrix that is no layer's `weight`. Every rank holds all of it."""
        weight = self._declare(tensor, (width, g.width_of(x)))
        return self.product_with(f"{tensor}.product", x, weight)

    def product_with(self, name: str, x: ir.Value, weight: ir.Value) -> ir.Value:
        width = g.parameter_of(weight).rows
        return self._emit("Gemm", name, [x, weight], g.rows_of(x), width, transB=1)

    def stored(self, name: str, dims: Sequence[int]) -> Parameter:
        """A tensor of the checkpoint, from which to derive a `constant`."""
        return self._tensors.declare(name, dims)

    def constant(self, parameter: Parameter) -> ir.Value:
        """Those of one name are taken to be the same."""
        return self._graph.initializers.get(str(parameter.name)) or self._add(parameter)

    def ids(self, name: str, rows: int, columns: int, limit: int) -> ir.Value:
        """A matrix of the checkpoint's whole numbers below `limit`, as a vector."""
        table = self._tensors.declare_ids(name, (rows, columns), limit)
        return self._add(reshaped(table, rows * columns))

    def vector(self, name: str, width: int, *layout: Dimension) -> ir.Value:
        """A tensor of the checkpoint, to add to or multiply an activation that is split so."""
        return declare_split(self._declare(name, (width,)), by_outputs(*layout))

    def flattened(self, name: str, rows: int, columns: int) -> ir.Value:
        """A matrix of the checkpoint, as a vector."""
        return self._add(reshaped(self._tensors.declare(name, (rows, columns)), rows * columns))

    def repeated(self, name: str, width: int) -> ir.Value:
        """A tensor of one number, as a vector."""
        return self._add(reshaped(self._tensors.declare(name, (1,)), width))

    def filled(self, name: str, width: int, number: float) -> ir.Value:
        """A vector that the checkpoint does not hold."""
        return self._add(constant(name, width, number))

    def rms_norm(
        self, name: str, x: ir.Value, epsilon: float, offset: float | None = 0
    ) -> ir.Value:
        """`offset` is added to the stored scale. With None, there is no scale."""
        scale = self._norm_scale(name, g.width_of(x), offset)
        return self._map("RMSNormalization", x, scale, name=name, epsilon=epsilon)

    def head_norm(
        self,
        name: str,
        x: ir.Value,
        epsilon: float,
        offset: float | None = 0,
        size: int = 0,
        stored_as: str | None = None,
    ) -> ir.Value:
        """An RMS norm of each head, or of each run of `size` columns. All share its scale."""
        size = size or self.dims.head_size
        scale = self._norm_scale(stored_as or name, size, offset)
        return self._map("trtstack.HeadNorm", x, scale, name=name, epsilon=epsilon, head_size=size)

    def layer_norm(self, name: str, x: ir.Value, epsilon: float, *, bias: bool = True) -> ir.Value:
        parts = ("weight", "bias") if bias else ("weight",)
        vectors = [self._declare(f"{name}.{part}", (g.width_of(x),)) for part in parts]
        return self._map("LayerNormalization", x, *vectors, name=name, epsilon=epsilon)

    def apply(
        self, operation: type[Operation], name: str, x: ir.Value, *, width: int = 0, **fields: Any
    ) -> ir.Value:
        """An operation that has no plain form. Its result has the shape of `x`, or else `width`."""
        result = g.activation(name, g.rows_of(x), width or g.width_of(x))
        self.append(operation(name, [result], x=x, **fields))
        return result

    def take_images(self, x: ir.Value, after_layers: int = 0) -> ir.Value:
        """An image's features replace its tokens' embeddings. Those for deeper layers are added."""
        if self.dims.images is None or after_layers > self.dims.images.deep_layers:
            return x
        first, adds = after_layers * g.width_of(x), int(after_layers > 0)
        return self.apply(ImageInput, f"images.{after_layers}", x, first=first, adds=adds)

    def append(self, operation: Operation) -> None:
        self._graph.append(operation)

    def activate(self, kind: str, x: ir.Value) -> ir.Value:
        op, attributes = _EVERY_ACTIVATION[kind]
        return self._map(op, x, **attributes)

    def add(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self._map("Add", a, b)

    def multiply(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self._map("Mul", a, b)

    def scale(self, x: ir.Value, factor: float) -> ir.Value:
        return self._map("trtstack.Scale", x, factor=factor)

    def scale_by_position(self, x: ir.Value, beta: float, period: int, offset: int = 0) -> ir.Value:
        """x * (1 + beta * ln(1 + (position + offset) // period))"""
        settings = {"position_beta": beta, "position_period": period, "position_offset": offset}
        return self._map("trtstack.PositionScale", x, self.positions, name=None, **settings)

    def soft_cap(self, x: ir.Value, cap: float) -> ir.Value:
        """cap * tanh(x / cap)"""
        return self._map("trtstack.SoftCap", x, cap=cap)

    def halves(self, x: ir.Value) -> Sequence[ir.Value]:
        return self.parts(x, 2)

    def parts(self, x: ir.Value, count: int) -> Sequence[ir.Value]:
        return self._split(x, dict.fromkeys(map(str, range(count)), g.width_of(x) // count))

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
        vectors: Mapping[str, ir.Value] | None = None,
        **settings: Any,
    ) -> ir.Value:
        """Each row's best few gated MLPs, by the softmax of `scores` or, in `groups`, a sigmoid.

        `vectors` and `settings` are further fields of the operation Experts.
        """
        count, wide = self.dims.num_experts, (self.dims.expert_size, g.width_of(x))
        weights = [
            self._declare(f"{name}.experts.{expert}.{part}_proj.weight", shape)
            for expert in range(1 if self._is_hollow else count)
            for part, shape in (("gate", wide), ("up", wide), ("down", wide[::-1]))
            if part != "gate" or not settings.get("is_ungated")
        ]
        op, attributes = _EVERY_ACTIVATION[activation]
        rule: dict[str, Any] = {"top_k": self.dims.top_k, "normalize": int(normalize)}
        vectors = dict(vectors or {})
        if groups:
            if "selection_bias" not in vectors:
                bias = self._declare(f"{name}.gate.e_score_correction_bias", (count,))
                vectors["selection_bias"] = bias
            rule["num_groups"], rule["top_groups"] = groups
        rule |= {"num_experts": count, "activation": op, **attributes, **settings}
        if self._is_hollow:
            rule["copies"] = count
        rule["vectors"] = " ".join(vectors)
        weights += vectors.values()
        return self._map("trtstack.Mixture", x, scores, *weights, name=f"{name}.experts", **rule)

    # ONNX's own RotaryEmbedding and Attention take padded batches, not packed tokens.

    def rotate(self, x: ir.Value, rope: Rope, head_size: int = 0) -> ir.Value:
        """Only the first two dimensions for each frequency turn; the rest of a head passes."""
        key = rope, bool(self.dims.images and self.dims.images.rope_sections)
        if key not in self._rotations:
            name = f"rope_{len(self._rotations)}"
            self._rotations[key] = self._rotation(name, rope, head_size or self.dims.head_size)
        frequencies, attributes = self._rotations[key]
        return self._map("trtstack.Rotary", x, self.positions, *frequencies, **attributes)

    def attention(
        self,
        name: str,
        q: ir.Value,
        *kv: ir.Value,
        window: int | None = None,
        scale: float | None = None,
        cap: float | None = None,
        sinks: ir.Value | None = None,
        is_chunked: bool = False,
        is_global: bool = False,
        kv_of: int | None = None,
        cache: int | None = None,
    ) -> ir.Value:
        """`scale` and then `cap` apply to the scores. A window that no sequence fills is none.

        It takes K and V, or reads those of an earlier attention: `kv_of` counts them from 0.
        With `cache`, it writes its own among those of that earlier one.
        """
        optional: dict[str, Any] = {} if cap is None else {"soft_cap": cap}
        if window is not None and window < self.dims.max_positions:
            optional |= {"window": window, "chunked": int(is_chunked)}
        if images := self.dims.images:
            optional["lookahead"] = images.lookahead if window else images.global_lookahead
        if "heads" in self._unsplit:
            optional["is_whole"] = 1
        if kv_of is None:
            k, v = kv
            layer = len(self._caches) if cache is None else cache
            self._caches.append(self._map("trtstack.CacheWrite", k, v, self.positions, layer=layer))
        kv_heads, head_size = self.dims.kv_shape(is_global=is_global)
        return self._map(
            "trtstack.Attend",
            q,
            self._caches[-1 if kv_of is None else kv_of],
            self.positions,
            *([] if sinks is None else [sinks]),
            name=name,
            num_heads=self.dims.num_heads,
            num_kv_heads=kv_heads,
            head_size=head_size,
            scale=scale or head_size**-0.5,
            is_global=int(is_global),
            shares_kv=int(kv_of is not None),
            **optional,
        )

    def wanted(self, x: ir.Value, name: str = "wanted") -> ir.Value:
        """The rows of those tokens that want logits."""
        return self._emit("Gather", name, [x, self._output_rows], g.OUTPUTS, g.width_of(x))

    def logits(self, x: ir.Value) -> ir.Value:
        """The head, for only those tokens that want it."""
        weight = self._tied_table or self._declare(HEAD, (self.dims.vocab_size, g.width_of(x)))
        self.parts_for_heads.lm_head = declare_split(weight, by_outputs("vocabulary"))
        return self.product_with("lm_head", self.wanted(x), weight)

    def _rotation(
        self, name: str, rope: Rope, head_size: int
    ) -> tuple[list[ir.Value], dict[str, Any]]:
        found = rope.frequencies(head_size)
        if found.notice:
            self.notify(found.notice)
        vectors = [from_array(f"{name}.inverse_frequencies", found.usual)]
        attributes: dict[str, Any] = {"head_size": head_size, "rope_magnitude": found.magnitude}
        if self.dims.images and self.dims.images.rope_sections:
            attributes["rope_axes"] = self.dims.images.rope_axes(len(found.usual))
        attributes["interleaved"] = int(rope.interleaved)
        if found.long is not None and self.dims.max_short_length:
            vectors.append(from_array(f"{name}.long_inverse_frequencies", found.long))
            attributes["max_short_length"] = self.dims.max_short_length
        return [g.add_parameter(self._graph, vector) for vector in vectors], attributes

    def _split(self, x: ir.Value, widths: dict[str, int]) -> Sequence[ir.Value]:
        parts = [g.activation(f"{x.name}.{part}", g.rows_of(x), n) for part, n in widths.items()]
        self._graph.append(g.make_node("trtstack.Split", f"{x.name}.split", [x], parts))
        return parts

    def _norm_scale(self, name: str, width: int, offset: float | None) -> ir.Value:
        if offset is None:
            return self.filled(f"{name}.ones", width, 1)
        return self.constant(shifted(self._tensors.declare(f"{name}.weight", (width,)), offset))

    def _declare(self, name: str, dims: Sequence[int], **storage: Any) -> ir.Value:
        declared = self._graph.initializers.get(name)
        return declared or self._add(self._tensors.declare(name, dims, **storage))

    def _add(self, parameter: Parameter) -> ir.Value:
        return g.add_parameter(self._graph, parameter)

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
