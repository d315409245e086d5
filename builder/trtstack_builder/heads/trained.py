"""A head with a checkpoint of its own: EAGLE-3, which guesses one token after another, or DFlash,
which guesses a block."""

import dataclasses

import numpy as np
import onnx_ir as ir

from trtstack_builder import graph as g
from trtstack_builder.checkpoint.raw import RawTensor, raw_tensors
from trtstack_builder.checkpoint.source import Source, locate
from trtstack_builder.checkpoint.tensors import Naming, RandomTensors, StoredTensors, Tensors
from trtstack_builder.errors import BuildError
from trtstack_builder.graph.parameter import Floats, concatenated, from_array
from trtstack_builder.graph.splits import VOCABULARY, WHOLE, Dimension, by_outputs, declare_split
from trtstack_builder.heads.head import EMBEDDING, PREFIX, Head, joined
from trtstack_builder.heads.settings import Settings, read_settings
from trtstack_builder.models.blocks import GatedMlp, Layer, RmsNorm, SelfAttention
from trtstack_builder.models.network import Dimensions, Network
from trtstack_builder.models.rope import shared_rope
from trtstack_builder.models.windows import windows_by_layer
from trtstack_builder.operations import Columns
from trtstack_builder.operations.columns import Piece
from trtstack_builder.operations.spread_logits import SpreadLogits

_ROW_MULTIPLE = 64  # of a smaller vocabulary's matrix, for every target's kernels
_COMPARED_ROWS = 64
# Two models' rows for one token are unrelated, and a fine-tune's stay close to its base's.
_LEAST_LIKENESS = 0.5


class TrainedHead:
    def __init__(self, name: str, architecture: str, model: Dimensions, *, is_random: bool) -> None:
        """Makes the checks that need no weights."""
        source = locate(name, None)
        config = dataclasses.replace(source.config, file="the draft head's config.json")
        self._source: Source = dataclasses.replace(source, config=config)
        self._settings: Settings = read_settings(config, architecture, model)
        self._is_random = is_random
        self._stored: dict[str, RawTensor] = {}
        self._skipped = [r"^(d2t|t2d|verifier_\w+\.weight)$", r"inv_freq$"]
        if model.latent:
            raise BuildError("--draft-head is not supported with latent attention: try --mtp")
        self._layers = self._read_layers()
        rope = self._layers[0].attention.rope
        dims = self._settings.dimensions(model)
        self.dims = dataclasses.replace(
            dims, rotated_size=rope.rotated_size(dims.head_size) if rope else 0
        )

    def append_to(self, model: Network, *, opens: bool, has_mlp: bool) -> Head:
        """With `opens`, the model's tensors are open, and the head's will be."""
        if len(model.parts_for_heads.layer_inputs) != model.dims.num_layers + 1:
            raise BuildError("--draft-head is not supported for this family of models")
        reads = opens and not self._is_random
        files = self._source.weight_files() if reads else []
        for file in files:
            self._stored |= raw_tensors(file)
        naming = Naming(
            optional_prefix=f"{PREFIX}.",
            buffers="$^",
            renames=((r"^midlayer\.", "layers.0."),),
            unused_tensors=lambda config: self._skipped,
        )
        config, block = self._source.config, self._settings.block
        tensors: Tensors = (
            RandomTensors(config) if self._is_random else StoredTensors(self._source, naming)
        )
        net = model.for_head(self.dims, tensors, self._unsplit(model.dims, has_mlp))
        self._define_dflash(net) if block else self._define_eagle3(net)
        if reads:
            tensors.open()
        paths = (self._source.folder, self._source.config_path, *files)
        return Head("dflash" if block else "eagle3", block, self._source.model, paths)

    def _unsplit(self, model: Dimensions, has_mlp: bool) -> list[Dimension]:
        """Ranks split it as they split the model where the two are alike, and all hold the rest."""
        whole: list[Dimension] = []
        if (model.qkv_widths, model.head_size) != (self.dims.qkv_widths, self.dims.head_size):
            whole += ["heads", "kv_heads"]
        if not has_mlp or model.intermediate_size != self.dims.intermediate_size:
            whole.append("mlp")
        return whole

    def _read_layers(self) -> list[Layer]:
        config = self._settings.layer.with_defaults(max_position_embeddings=2048)
        is_qwen = config.choice("model_type", ("llama", "qwen3"), "llama") == "qwen3"
        norm, bias = RmsNorm(config), config.flag("attention_bias", False)
        rope = shared_rope(config, may_be_partial=True)
        if rope.kind == "longrope":
            raise rope.section.error("rope_type", "is not supported in a draft head")
        windows = windows_by_layer(config, config.optional_size("sliding_window"), lambda _: False)
        if self._settings.block and any(windows):
            raise config.error("layer_types", "is not supported: DFlash needs full attention")
        mlp = GatedMlp(config, config.flag("mlp_bias", False))
        return [
            Layer(norm, SelfAttention(rope, window, bias, bias, norm if is_qwen else None), mlp)
            for window in windows
        ]

    def _define_eagle3(self, net: Network) -> None:
        norms, (first, *others) = self._settings.norms, self._layers
        norm, name = first.norm, f"{PREFIX}.layers.0"
        x = state = self._mixed_taps(net)
        embedded = norm(net, f"{name}.input_layernorm", self._embed(net))
        normed = norm(net, f"{name}.hidden_norm", x)
        both = joined(net, f"{PREFIX}.joined", [embedded, normed])
        y = first.attention(net, f"{name}.self_attn", both)
        x = net.add(normed if "norm_before_residual" in norms else x, y)
        y = norm(net, f"{name}.post_attention_layernorm", x)
        x = net.add(x, first.mlp(net, f"{name}.mlp", y))
        for index, layer in enumerate(others, 1):
            x = layer(net, f"{PREFIX}.layers.{index}", x)
        x = net.wanted(x, f"{PREFIX}.wanted")
        y = norm(net, f"{PREFIX}.norm", x)
        net.add_outputs(self._logits(net, y), state, y if "norm_output" in norms else x)

    def _define_dflash(self, net: Network) -> None:
        norm = self._layers[0].norm
        context = norm(net, f"{PREFIX}.hidden_norm", self._mixed_taps(net))
        layers = []
        for index, layer in enumerate(self._layers):
            cache = _write_context(
                net, f"{PREFIX}.layers.{index}.self_attn", layer.attention, context
            )
            attention = dataclasses.replace(layer.attention, cache=cache)
            layers.append(dataclasses.replace(layer, attention=attention))
        x = self._embed(net)
        for index, layer in enumerate(layers):
            x = layer(net, f"{PREFIX}.layers.{index}", x)
        x = net.wanted(norm(net, f"{PREFIX}.norm", x), f"{PREFIX}.wanted")
        net.add_outputs(self._logits(net, x))

    def _mixed_taps(self, net: Network) -> ir.Value:
        norms, norm = self._settings.norms, self._layers[0].norm
        taps = [net.parts_for_heads.layer_inputs[index] for index in self._settings.taps]
        if "fc_norm" in norms:
            taps = [norm(net, f"{PREFIX}.fc_norm.{i}", tap) for i, tap in enumerate(taps)]
        x = joined(net, f"{PREFIX}.taps", taps)
        if "norm_before_fc" in norms:
            x = norm(net, f"{PREFIX}.input_norm", x)
        return net.linear(f"{PREFIX}.fc", x, net.dims.hidden_size, WHOLE, bias=False)

    def _embed(self, net: Network) -> ir.Value:
        table = self._shared_or_own(net, "embed_tokens.weight", net.parts_for_heads.embedding)
        return net.embed_with(EMBEDDING, table)

    def _logits(self, net: Network, x: ir.Value) -> ir.Value:
        name, count = f"{PREFIX}.lm_head", self._settings.draft_vocab_size
        if count == net.dims.vocab_size:
            whole = self._shared_or_own(net, "lm_head.weight", net.parts_for_heads.lm_head)
            return net.product_with(name, x, whole)
        parts = [net.stored(f"{name}.weight", (count, net.dims.hidden_size))]
        if padding := -count % _ROW_MULTIPLE:
            parts.append(from_array("zeros", np.zeros((padding, net.dims.hidden_size), np.float32)))
        y = net.product_with(name, x, net.constant(concatenated(f"{name}.weight", parts)))
        columns = net.constant(from_array(f"{PREFIX}.columns", self._columns(net.dims.vocab_size)))
        declare_split(columns, by_outputs(*VOCABULARY))
        width = net.dims.vocab_size
        return net.apply(SpreadLogits, f"{PREFIX}.logits", y, width=width, columns=columns)

    def _columns(self, vocab_size: int) -> Floats:
        """d2t holds offsets: a draft token's own id plus that is its id in the model."""
        own = np.arange(self._settings.draft_vocab_size)
        tokens = own
        if self._stored:
            d2t = self._stored.get("d2t")
            if d2t is None or d2t.shape != own.shape or d2t.dtype not in ("I64", "I32"):
                raise BuildError(f"the draft head needs a d2t of {len(own)} whole numbers")
            tokens = own + d2t.read()
        if tokens.min() < 0 or tokens.max() >= vocab_size or len(set(tokens)) < len(own):
            raise BuildError("the draft head's d2t does not map to distinct tokens of the model")
        columns = np.zeros(vocab_size, np.float32)
        columns[tokens] = own + 1
        return columns

    def _shared_or_own(self, net: Network, name: str, models: ir.Value | None) -> ir.Value:
        """Producers leave the model's matrix out, or store a copy of it, or train their own."""
        assert models is not None
        matrix, stored = g.parameter_of(models), self._stored.get(name)
        if stored is None:
            return models
        if stored.shape == matrix.dims and stored.dtype in ("F32", "F16", "BF16"):
            rows = np.linspace(0, matrix.rows - 1, _COMPARED_ROWS).astype(np.intp)
            theirs = np.concatenate([matrix.read_rows(row, row + 1) for row in rows.tolist()])
            own = stored.read(rows, np.float32)
            if np.allclose(own, theirs, rtol=2**-7, atol=1e-6):  # as in 16 bits
                self._skipped.append(f"^{name}$")
                return models
            if name.startswith("embed") and _likeness(own, theirs) < _LEAST_LIKENESS:
                raise BuildError(
                    "the draft head was made for another target: its embeddings are not the model's"
                )
        own_matrix = net.constant(net.stored(f"{PREFIX}.{name}", matrix.dims))
        return declare_split(own_matrix, by_outputs(*VOCABULARY))


def _likeness(*matrices: Floats) -> float:
    a, b = (x - x.mean(axis=0) for x in matrices)
    return float((a * b).sum() / (np.linalg.norm(a) * np.linalg.norm(b) + 1e-30))


def _write_context(net: Network, name: str, attention: SelfAttention, x: ir.Value) -> int:
    """DFlash's K and V of the model's own tokens. Returns their layer of the cache."""
    assert attention.rope and attention.head_norm
    width, kv_width, _ = net.dims.qkv_widths
    split, bias = by_outputs("kv_heads"), attention.qkv_bias
    k, v = (
        net.linear(
            f"{name}.context_{n}", x, kv_width, split, bias=bias, stored_as=f"{name}.{n}_proj"
        )
        for n in "kv"
    )
    # Nothing attends here, so any queries will do.
    q, layout = (
        g.activation(f"{name}.context_q", g.TOKENS, width),
        net.splittable(by_outputs("heads")).outputs,
    )
    net.append(Columns.of(q, [Piece(k, 0, kv_width, 0)], layout))
    normed = [
        net.head_norm(
            f"{name}.context_{n}_norm", x, attention.head_norm.epsilon, stored_as=f"{name}.{n}_norm"
        )
        for n, x in zip("qk", (q, k), strict=True)
    ]
    net.attention(f"{name}.context", *(net.rotate(x, attention.rope) for x in normed), v)
    return net.num_caches - 1
