"""FP8 with a scale for each matrix or row, as AutoFP8, transformers and FBGEMM write it."""

from functools import partial

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.importers import coverage
from trtstack_builder.importers.scheme import Scheme
from trtstack_builder.importers.stored_layer import StoredLayer
from trtstack_builder.quantize.weight import QuantizedWeight

# A matrix is its codes times its scale, under either name.
_WEIGHT_SCALES = ("weight_scale", "weight_scale_inv")
_INPUT_SCALES = ("input_scale", "activation_scale", "act_scale")


def read_scheme(config: Config) -> Scheme:
    config.refuse_unless(weight_block_size=None, fmt="e4m3", expert_dtype="fp8")
    inputs = config.lowered("activation_scheme").choice(
        "activation_scheme", ("dynamic", "static"), "dynamic"
    )
    return Scheme(
        str(config.get("quant_method")),
        "fp8",
        (*_WEIGHT_SCALES, "weight", *_INPUT_SCALES, "input_scale_ub"),
        partial(_read, is_static=inputs == "static"),
        coverage.of_fp8(config),
        has_fp8_cache=config.choice("kv_cache_scheme", ("static", "none"), "none") == "static",
    )


def _read(layer: StoredLayer, is_static: bool) -> QuantizedWeight:
    names = layer.spelling(_WEIGHT_SCALES), layer.spelling(_INPUT_SCALES)
    return layer.eight_bit("float8_e4m3", "float8_static" if is_static else "float8_rows", *names)
