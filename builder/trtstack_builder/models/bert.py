"""BERT, RoBERTa and XLM-RoBERTa: encoders whose norms follow the residual sums."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from trtstack_builder import graph as g
from trtstack_builder.checkpoint.config import Config
from trtstack_builder.checkpoint.pooling import CLASSIFIER
from trtstack_builder.checkpoint.tensors import Naming
from trtstack_builder.errors import BuildError
from trtstack_builder.graph.parameter import Floats, Parameter
from trtstack_builder.graph.splits import WHOLE, by_outputs, declare_split
from trtstack_builder.models.family import Family, quotient
from trtstack_builder.models.network import ACTIVATIONS, Dimensions, Network
from trtstack_builder.models.pooling import pool
from trtstack_builder.models.windows import MAX_LAYERS
from trtstack_builder.operations import Embedding
from trtstack_builder.operations.encoder_attention import (
    HEAD_MULTIPLE,
    MAX_HEAD_SIZE,
    EncoderAttention,
)

_BUFFERS = r"embeddings\.(position|token_type)_ids$|^cls\."
_RENAMES = ((r"LayerNorm\.gamma$", "LayerNorm.weight"), (r"LayerNorm\.beta$", "LayerNorm.bias"))


@dataclass(frozen=True)
class _Encoder:
    prefix: str
    head: tuple[str, str]  # a cross-encoder's two layers
    counts_after_padding: bool  # whether the first position is the one after the padding's id

    def first_position(self, config: Config) -> int:
        return config.size("pad_token_id", 1, least=0) + 1 if self.counts_after_padding else 0

    def dimensions(self, config: Config, max_seq_len: int | None) -> Dimensions:
        hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
        head_size = quotient("hidden_size", hidden, "num_attention_heads", heads)
        if head_size % HEAD_MULTIPLE or head_size > MAX_HEAD_SIZE:
            raise BuildError(
                f"the model's head size is {head_size}, but an encoder's must be a multiple of "
                f"{HEAD_MULTIPLE}, up to {MAX_HEAD_SIZE}"
            )
        first = self.first_position(config)
        return Dimensions(
            vocab_size=config.size("vocab_size"),
            hidden_size=hidden,
            intermediate_size=config.size("intermediate_size"),
            num_layers=config.size("num_hidden_layers", most=MAX_LAYERS),
            num_heads=heads,
            num_kv_heads=heads,
            head_size=head_size,
            max_positions=config.size("max_position_embeddings", 512, least=first + 1) - first,
            is_encoder=True,
        )

    def embedding(self, net: Network, config: Config) -> ir.Value:
        return net.logits(self.hidden_states(net, config, takes_pairs=False))

    def score(self, net: Network, config: Config) -> ir.Value:
        x = net.wanted(self.hidden_states(net, config, takes_pairs=True))
        x = net.linear(self.head[0], x, net.dims.hidden_size, WHOLE, bias=True)
        return pool(net, net.linear(self.head[1], net.soft_cap(x, 1.0), 1, WHOLE, bias=True))

    def hidden_states(self, net: Network, config: Config, *, takes_pairs: bool) -> ir.Value:
        config.refuse_unless(
            position_embedding_type="absolute", is_decoder=False, add_cross_attention=False
        )
        dims, hidden = net.dims, net.dims.hidden_size
        epsilon = config.positive("layer_norm_eps", 1e-12)
        activation = config.choice("hidden_act", ACTIVATIONS, "gelu")

        def attention(name: str, x: ir.Value) -> ir.Value:
            layers = {f"{name}.{part}": hidden for part in ("query", "key", "value")}
            qkv = net.linear_part(f"{name}.qkv", x, layers, np.arange(3 * hidden), WHOLE, bias=True)
            settings = {"num_heads": dims.num_heads, "scale": dims.head_size**-0.5}
            return net.apply(EncoderAttention, name, qkv, width=hidden, **settings)

        def output(name: str, x: ir.Value, y: ir.Value) -> ir.Value:
            y = net.linear(f"{name}.dense", y, hidden, WHOLE, bias=True)
            return net.layer_norm(f"{name}.LayerNorm", net.add(x, y), epsilon)

        x = self.embed_tokens(net, config, takes_pairs)
        x = net.layer_norm(f"{self.prefix}embeddings.LayerNorm", x, epsilon)
        for layer in range(dims.num_layers):
            name = f"{self.prefix}encoder.layer.{layer}"
            x = output(f"{name}.attention.output", x, attention(f"{name}.attention.self", x))
            y = net.linear(
                f"{name}.intermediate.dense", x, dims.intermediate_size, WHOLE, bias=True
            )
            x = output(f"{name}.output", x, net.activate(activation, y))
        return x

    def embed_tokens(self, net: Network, config: Config, takes_pairs: bool) -> ir.Value:
        """The first token type is folded into the positions, and the second is a difference."""
        dims, name, first = net.dims, f"{self.prefix}embeddings", self.first_position(config)

        def table(kind: str, rows: int) -> Parameter:
            return net.stored(f"{name}.{kind}_embeddings.weight", (rows, dims.hidden_size))

        words = net.constant(table("word", dims.vocab_size))
        places = table("position", first + dims.max_positions)
        types = table("token_type", config.size("type_vocab_size", 2))

        def read_places(start: int, stop: int) -> Floats:
            return places.read_rows(first + start, first + stop) + types.read_rows(0, 1)

        def read_second(start: int, stop: int) -> Floats:
            return np.diff(types.read_rows(0, 2), axis=0)[0, start:stop]

        shifted = Parameter(str(places.name), (dims.max_positions, dims.hidden_size), read_places)
        second = Parameter(str(types.name), (dims.hidden_size,), read_second)
        result = g.activation(name, g.TOKENS, dims.hidden_size)
        embedding = Embedding(
            name,
            [result],
            table=declare_split(words, by_outputs("vocabulary")),
            input_ids=net.input_ids,
            position_table=net.constant(shifted),
            positions=net.positions,
            second_text_bias=net.constant(second) if takes_pairs and types.rows > 1 else None,
        )
        net.append(embedding)
        return result

    def families(self, name: str, model_type: str) -> tuple[Family, Family]:
        naming = Naming(self.prefix, _BUFFERS, _RENAMES)
        no_pooler = replace(naming, buffers=rf"{_BUFFERS}|\bpooler\.")
        no_head = replace(naming, buffers=rf"{no_pooler.buffers}|^classifier\.")
        scorers = naming if "pooler" in self.head[0] else no_pooler
        return (
            Family(f"{name}Model", model_type, no_head, self.dimensions, self.embedding),
            Family(name + CLASSIFIER, model_type, scorers, self.dimensions, self.score),
        )


_BERT = _Encoder("bert.", ("bert.pooler.dense", "classifier"), False)
_ROBERTA = _Encoder("roberta.", ("classifier.dense", "classifier.out_proj"), True)

BERT, BERT_SCORER = _BERT.families("Bert", "bert")
ROBERTA, ROBERTA_SCORER = _ROBERTA.families("Roberta", "roberta")
XLM_ROBERTA, XLM_ROBERTA_SCORER = _ROBERTA.families("XLMRoberta", "xlm-roberta")
