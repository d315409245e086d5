"""Reads the config of an EAGLE-3 or DFlash head in either producer's spelling, and checks that it
was made for the model."""

import dataclasses
from dataclasses import dataclass

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.engine.engine_file import Json
from trtstack_builder.errors import BuildError
from trtstack_builder.models.family import quotient
from trtstack_builder.models.network import Dimensions

_EAGLE3_ARCHITECTURES = ("LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM", "LlamaForCausalLM")
_MOST_BLOCK_SIZE = 64
# Where the state that a head reads, and the one that it passes on, are normed.
_NORM_FLAGS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")


@dataclass(frozen=True)
class Settings:
    layer: Config  # of its decoder layers
    taps: list[
        int
    ]  # the layers whose inputs it reads; the model's depth stands for the last output
    draft_vocab_size: int
    norms: frozenset[str] = frozenset()  # those of _NORM_FLAGS that are set
    block: Json | None = None  # DFlash's, as in Head

    def dimensions(self, model: Dimensions) -> Dimensions:
        layer = self.layer
        heads = layer.size("num_attention_heads")
        kv_heads = layer.size("num_key_value_heads", heads)
        quotient("num_attention_heads", heads, "num_key_value_heads", kv_heads)
        head_size = layer.size("head_dim", model.hidden_size // heads)
        return dataclasses.replace(
            model,
            intermediate_size=layer.size("intermediate_size"),
            num_heads=heads,
            num_kv_heads=kv_heads,
            head_size=head_size,
            caps_scores=False,
            has_sinks=False,
            global_kv_shape=None,
        )


def read_settings(config: Config, architecture: str, model: Dimensions) -> Settings:
    config.refuse_unless(quantization_config=None)
    if config.get("speculators_model_type") is not None:
        settings = _of_speculators(config, architecture, model.num_layers)
    elif config.get("dflash_config") is not None:
        settings = _of_dflash(config, model.num_layers)
    else:
        settings = _of_eagle3(config, model.num_layers)
    _check_fit(config, settings, model)
    return settings


def _usual_taps(depth: int) -> list[int]:
    return [2, depth // 2, depth - 3]


def _norms(*sections: Config) -> frozenset[str]:
    return frozenset(n for n in _NORM_FLAGS if any(each.flag(n, False) for each in sections))


def _block(size: Config, mask: Config) -> Json:
    return {
        "size": size.size("block_size", least=2, most=_MOST_BLOCK_SIZE),
        "mask_token": mask.size("mask_token_id", least=0),
    }


def _of_speculators(config: Config, architecture: str, depth: int) -> Settings:
    kind = config.choice("speculators_model_type", ("eagle3", "dflash"), "eagle3")
    verifier = config.section("speculators_config").section("verifier")
    named = verifier.get("architectures")
    if named and architecture.partition("For")[0] + "For" not in str(named):
        raise verifier.error("architectures", f"is another target than {architecture}")
    layer = config.section("transformer_layer_config").with_defaults(model_type="qwen3")
    vocabulary = config.size("draft_vocab_size", 32000)
    if kind == "eagle3":
        taps = config.indices("eagle_aux_hidden_state_layer_ids") or _usual_taps(depth)
        return Settings(layer, taps, vocabulary, _norms(config))
    config.refuse_unless(sample_from_anchor=False)
    taps = config.indices("aux_hidden_state_layer_ids") or _usual_taps(depth)
    block = _block(config.with_defaults(block_size=8), config)
    return Settings(layer.with_fields(model_type="qwen3"), taps, vocabulary, block=block)


def _of_eagle3(config: Config, depth: int) -> Settings:
    """ModelOpt's, which counts the layers whose outputs it reads, or the authors' own."""
    named = config.get("architectures")
    if named not in ([each] for each in _EAGLE3_ARCHITECTURES) or not config.get(
        "draft_vocab_size"
    ):
        raise config.error("architectures", "is not an EAGLE-3 or DFlash head that is supported")
    own = config.section("eagle_config")
    own.refuse_unless(
        use_aux_hidden_state=True,
        use_input_layernorm_in_first_layer=True,
        use_last_layernorm=True,
        use_mtp_layernorm=False,
        next_layer_regular=True,
        parallel_draft_step=1,
    )
    taps = sorted(index + 1 for index in own.indices("eagle_aux_hidden_state_layer_ids"))
    vocabulary = config.size("draft_vocab_size")
    return Settings(config, taps or _usual_taps(depth), vocabulary, _norms(config, own))


def _of_dflash(config: Config, depth: int) -> Settings:
    """The authors' layout, which ModelOpt writes too. It counts outputs."""
    own = config.section("dflash_config")
    known = {"mask_token_id", "target_layer_ids", "block_size"}
    neutral = dict.fromkeys(sorted(own.fields.keys() - known)) | {"causal": False, "use_swa": False}
    own.refuse_unless(**neutral)
    if config.size("num_target_layers", depth) != depth:
        raise config.error("num_target_layers", f"is not the model's {depth} layers")
    if not (taps := [index + 1 for index in own.indices("target_layer_ids")]):
        raise own.error("target_layer_ids", "must list layers")
    block = _block(config if config.get("block_size") else own, own)
    return Settings(config, taps, config.size("vocab_size"), block=block)


def _check_fit(config: Config, settings: Settings, model: Dimensions) -> None:
    layer, taps, depth = settings.layer, settings.taps, model.num_layers
    for owner, field in ((layer, "hidden_size"), (config, "target_hidden_size")):
        if owner.size(field, model.hidden_size) != model.hidden_size:
            raise owner.error(field, f"is for another target: the model's is {model.hidden_size}")
    if layer.size("vocab_size") != model.vocab_size:
        raise layer.error("vocab_size", f"is another vocabulary: the model's is {model.vocab_size}")
    if settings.draft_vocab_size > model.vocab_size:
        raise config.error("draft_vocab_size", f"exceeds the model's {model.vocab_size} tokens")
    if settings.block and settings.block["mask_token"] >= model.vocab_size:
        raise BuildError(f"{config.file}: mask_token_id is not among the model's tokens")
    # Only the usual choice of layers tells how many the head's own target had.
    if taps == _usual_taps(theirs := taps[-1] + 3) and theirs != depth:
        raise BuildError(
            f"the draft head was made for a model of {theirs} layers, and this one has {depth}"
        )
    if not 0 <= min(taps) <= max(taps) <= depth:
        raise BuildError(
            f"the draft head reads the inputs of layers {taps}, but the model has {depth} layers"
        )
