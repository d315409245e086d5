"""compressed-tensors, as llmcompressor writes it: W4A16, W8A8 and FP8."""

from functools import partial

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.importers import coverage, int4
from trtstack_builder.importers.scheme import Scheme, read_group_size
from trtstack_builder.importers.stored_layer import StoredLayer
from trtstack_builder.quantize.weight import ActivationFormat, ElementType, QuantizedWeight

_METHOD = "compressed-tensors"
_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_INT4_TENSORS = (
    "weight_packed",
    "weight_scale",
    "weight_shape",
    "weight_zero_point",
    "weight_g_idx",
)
# By the type of number, and whether its scale is found at run time.
_ACTIVATIONS: dict[tuple[str, bool], ActivationFormat] = {
    ("int", False): "int8_static",
    ("int", True): "int8_blocks",
    ("float", False): "float8_static",
    ("float", True): "float8_rows",
}


def read_scheme(config: Config) -> Scheme:
    packed = config.choice("format", _FORMATS, "") == "pack-quantized"
    for name in ("sparsity_config", "transform_config"):
        if config.get(name):
            raise config.error(name, "is not supported")
    group = _only_group(config)
    group.refuse_unless(output_activations=None)
    weights = group.section("weights")
    kv_scales = ("k_scale", "v_scale") if has_fp8_cache(config) else None
    covers = coverage.of_compressed_tensors(config)
    if packed:
        group.refuse_unless(input_activations=None)
        weights.refuse_unless(num_bits=4, type="int")
        grouped = weights.choice("strategy", ("group", "channel"), "group") == "group"
        size = read_group_size(weights) if grouped else None
        read = partial(_read_int4, group_size=size)
        is_permuted = size and weights.get("actorder") in (True, "group", "dynamic")
        transform = "act-order" if is_permuted else None
        return Scheme(_METHOD, "int4", _INT4_TENSORS, read, covers, kv_scales, size, transform)
    weights.refuse_unless(num_bits=8, symmetric=True)
    weights.choice("strategy", ("channel", "tensor"), "tensor")
    kind = weights.choice("type", ("int", "float"), "int")
    element: ElementType = "int8" if kind == "int" else "float8_e4m3"
    read = partial(_read_8bit, element=element, activations=_activations(group, kind))
    tensors = ("weight_scale", "weight", "input_scale")
    return Scheme(_METHOD, "int8" if kind == "int" else "fp8", tensors, read, covers, kv_scales)


def has_fp8_cache(config: Config) -> bool:
    cache = config.section("kv_cache_scheme")
    cache.refuse_unless(num_bits=8, type="float", strategy="tensor", dynamic=False, symmetric=True)
    return bool(cache.fields)


def _only_group(config: Config) -> Config:
    """Groups of layers may differ in nothing but which layers they name."""
    groups = config.section("config_groups")
    sections = [groups.section(name) for name in groups.fields]
    settings = [section.fields | {"targets": None} for section in sections]
    if not settings or any(setting != settings[0] for setting in settings):
        raise config.error("config_groups", "is not supported: it must hold exactly one scheme")
    return sections[0]


def _activations(group: Config, kind: str) -> ActivationFormat:
    inputs = group.section("input_activations")
    if not inputs.fields:
        return "unquantized"
    inputs.refuse_unless(num_bits=8, type=kind, symmetric=True)
    inputs.choice("strategy", ("token", "tensor"), "tensor")
    return _ACTIVATIONS[kind, inputs.flag("dynamic", False)]


def _read_8bit(
    layer: StoredLayer, element: ElementType, activations: ActivationFormat
) -> QuantizedWeight:
    shape = (layer.rows, layer.columns)
    return QuantizedWeight(
        element,
        layer.array("weight", ["I8"], shape) if element == "int8" else layer.e4m3("weight"),
        layer.row_scales("weight_scale"),
        activations=activations,
        activation_scale=layer.scale("input_scale") if activations.endswith("static") else None,
    )


def _read_int4(layer: StoredLayer, group_size: int | None) -> QuantizedWeight:
    rows, columns, groups = layer.rows, layer.columns, layer.groups(group_size)
    words = layer.array("weight_packed", ["I32"], (rows, int4.words_for(columns)))
    zero_points = None
    if layer.has("weight_zero_point"):
        zeros = layer.array("weight_zero_point", ["I32"], (int4.words_for(rows), groups))
        zero_points = int4.unpack(zeros.T)[:, :rows].T
    scales = layer.floats("weight_scale", (rows, groups))
    weight = int4.weight_of(int4.unpack(words)[:, :columns], scales, zero_points)
    return int4.in_group_order(weight, layer, "weight_g_idx")
