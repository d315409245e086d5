"""Ends any family's graph in an embedding or a score, in place of its logits."""

import re
from dataclasses import replace

import onnx_ir as ir

from trtstack_builder import graph as g
from trtstack_builder.checkpoint.config import Config
from trtstack_builder.checkpoint.pooling import (
    CLASSIFIER,
    ENCODER_TYPES,
    Pooling,
    architecture_of,
)
from trtstack_builder.checkpoint.tensors import Naming, Tensors
from trtstack_builder.errors import BuildError, Notify
from trtstack_builder.graph.parameter import Floats, Parameter
from trtstack_builder.graph.splits import WHOLE
from trtstack_builder.models.network import HEAD, Dimensions, Network
from trtstack_builder.operations.pool import Pool


def family_config(config: Config, pooling: Pooling) -> Config:
    """Names the architecture whose family has the same layers."""
    own = architecture_of(config)
    if config.get("model_type") not in ENCODER_TYPES:
        name = re.sub(f"(Model|{CLASSIFIER})$", "ForCausalLM", own)
    elif pooling.task == "embed":
        name = re.sub(f"(ForMaskedLM|ForPreTraining|{CLASSIFIER})$", "Model", own)
    else:
        name = own
    return config.with_fields(architectures=[name]) if own else config


def without_head(naming: Naming, pooling: Pooling) -> Naming:
    return naming if pooling.answers else replace(naming, buffers=rf"{naming.buffers}|^lm_head\.")


def pool(net: Network, x: ir.Value, rule: str | None = None) -> ir.Value:
    result = g.activation("pooled", g.OUTPUTS, g.width_of(x))
    net.append(Pool("pool", [result], x=x, rule=rule))
    return result


class PoolingNetwork(Network):
    def __init__(
        self, dims: Dimensions, tensors: Tensors, notify: Notify, how: Pooling, **options: bool
    ) -> None:
        super().__init__(dims, tensors, notify, **options)
        self._pooling = how

    def logits(self, x: ir.Value) -> ir.Value:
        if self._pooling.mode in ("mean", "max"):
            return pool(self, x, self._pooling.mode)
        x = self.wanted(x)
        if self._pooling.answers:
            weight = self.constant(self._answer_row(g.width_of(x)))
            x = self._emit("Gemm", "score", [x, weight], g.OUTPUTS, 1, transB=1)
        elif self._pooling.task == "score":
            x = self.linear("score", x, 1, WHOLE, bias=False)
        return pool(self, x)

    def finish(self, logits: ir.Value) -> ir.Graph:
        if not isinstance(logits.producer(), Pool):
            raise BuildError("a model that scales or caps its logits can neither embed nor score")
        self._graph.outputs.append(logits)
        return self._graph

    def _answer_row(self, width: int) -> Parameter:
        """Of the head, only the difference of two rows is needed."""
        tied, shape = self._tied_table, (self.dims.vocab_size, width)
        head = g.parameter_of(tied) if tied else self.stored(HEAD, shape)

        def read_rows(start: int, stop: int) -> Floats:
            first, *others = (head.read_rows(i, i + 1) for i in self._pooling.answers)
            return first - others[0] if others else first

        row = Parameter("score.weight", (1, width), read_rows)
        row.sources = head.sources
        return row
