"""A checkpoint's own layer for multi-token prediction. Of several, the first makes every guess."""

import dataclasses

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.checkpoint.tensors import Naming
from trtstack_builder.errors import BuildError
from trtstack_builder.graph.splits import WHOLE
from trtstack_builder.heads.head import EMBEDDING, PREFIX, Head, joined
from trtstack_builder.models.decoder import Decoder
from trtstack_builder.models.family import Family
from trtstack_builder.models.glm4_moe import mtp_layers
from trtstack_builder.models.network import Network

# By model_type. These store it as one more layer, and those under a name of its own.
_AFTER_THE_LAST = (
    *("deepseek_v3", "deepseek_v32", "kimi_k2"),
    *("glm4_moe", "glm4_moe_lite", "glm_moe_dsa"),
)
_APART = ("qwen3_next", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")


@dataclasses.dataclass(frozen=True)
class Mtp:
    decoder: Decoder
    # In the checkpoint: of its two inputs' norms, its projection, its layer and its last norm.
    names: tuple[str, ...]
    stored: str  # matches its tensors, but not their copies of the embedding and the head

    @classmethod
    def of(cls, family: Family, config: Config) -> "Mtp":
        if family.describe is None or family.model_type not in (*_AFTER_THE_LAST, *_APART):
            raise BuildError(
                f"--mtp is for DeepSeek V3, GLM, Qwen3-Next and Qwen3.5, not {family.architecture}"
            )
        decoder = family.describe(config)
        if family.model_type in _APART:
            decoder.config.size("mtp_num_hidden_layers", 1)
            names = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "layers.0", "norm")
            stored = r"^(model\.)?mtp\.(fc|pre_fc_norm_\w+|norm|layers\.0)\.(?!.*inv_freq)"
            return cls(decoder, tuple(f"mtp.{name}" for name in names), stored)
        if not (layers := mtp_layers(decoder.config)):
            raise BuildError("--mtp: config.json says that the checkpoint has no MTP layer")
        names = (".enorm", ".hnorm", ".eh_proj", "", ".shared_head.norm")
        stored = rf"\blayers\.{layers[0]}\.(?!embed_tokens|shared_head\.head|.*inv_freq)"
        return cls(decoder, tuple(f"model.layers.{layers[0]}{name}" for name in names), stored)

    def naming(self, usual: Naming) -> Naming:
        renames = (*usual.renames, (r"^model\.mtp\.", "mtp."))
        return dataclasses.replace(usual, wanted=self.stored, renames=renames)

    def append_to(self, model: Network) -> Head:
        net = model.for_head(model.dims)
        # The first layer's attention borrows nothing from another's, and the last has the experts.
        layers, parts = self.decoder.layers, net.parts_for_heads
        layer, norm = (
            dataclasses.replace(layers[-1], attention=layers[0].attention),
            layers[-1].norm,
        )
        assert parts.embedding and parts.final_state and parts.lm_head
        of_embedding, of_state, projection, name, last = self.names
        embedded = norm(net, of_embedding, net.embed_with(EMBEDDING, parts.embedding))
        both = [embedded, norm(net, of_state, parts.final_state)]
        x = joined(net, f"{PREFIX}.joined", both)
        x = net.linear(projection, x, net.dims.hidden_size, WHOLE, bias=False)
        state = norm(net, last, net.wanted(layer(net, name, x), f"{PREFIX}.wanted"))
        logits = net.product_with(f"{PREFIX}.lm_head", state, parts.lm_head)
        net.add_outputs(logits, parts.final_state, state)
        return Head("mtp")
