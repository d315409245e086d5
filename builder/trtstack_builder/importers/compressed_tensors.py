"""compressed-tensors, as llmcompressor writes it: W4A16, W8A16, W8A8, FP8 and FP4."""

from functools import partial

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.importers import blocks, coverage, packed
from trtstack_builder.importers.scheme import Reader, Scheme, read_group_size
from trtstack_builder.importers.stored_layer import StoredLayer
from trtstack_builder.quantize.weight import (
    FP4_GROUP_SIZES,
    ActivationFormat,
    ElementType,
    QuantizedWeight,
)

_METHOD = "compressed-tensors"
_FP4_FORMATS = {"nvfp4-pack-quantized": "nvfp4", "mxfp4-pack-quantized": "mxfp4"}
_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", *_FP4_FORMATS)
_FP4 = ("weight_packed", "weight_scale", "weight_global_scale", "input_global_scale")
_PACKED = ("weight_packed", "weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx")
_ZERO_POINTS = ("weight_zero_point", "input_zero_point")
# By the type of number, and whether its scale is found at run time.
_ACTIVATIONS: dict[tuple[str, bool], ActivationFormat] = {
    ("int", False): "int8_static",
    ("int", True): "int8_blocks",
    ("float", False): "float8_static",
    ("float", True): "float8_rows",
}


def read_scheme(config: Config) -> Scheme | None:
    """None for a model that is only pruned, and stored as any other."""
    config.section("sparsity_config").refuse_unless(format="dense")
    if config.get("transform_config"):
        raise config.error("transform_config", "is not supported")
    if not (config.get("config_groups") or config.get("kv_cache_scheme")):
        return None
    stored_as = config.choice("format", _FORMATS, "")
    group = _only_group(config)
    group.refuse_unless(output_activations=None)
    weights = group.section("weights")
    covers, cache = coverage.of_compressed_tensors(config), has_fp8_cache(config)
    if qformat := _FP4_FORMATS.get(stored_as):
        size: int | None = FP4_GROUP_SIZES[qformat]
        weights.refuse_unless(num_bits=4, type="float", symmetric=True, group_size=size)
        read: Reader = (
            _read_nvfp4 if qformat == "nvfp4" else partial(blocks.read_mxfp4, codes=_FP4[0])
        )
        return Scheme(_METHOD, qformat, _FP4, read, covers, cache, size)
    if stored_as == "pack-quantized":
        group.refuse_unless(input_activations=None)
        weights.refuse_unless(type="int")
        bits = packed.read_bits(weights, "num_bits")
        grouped = weights.choice("strategy", ("group", "channel"), "group") == "group"
        size = read_group_size(weights) if grouped else None
        is_permuted = bool(size) and weights.get("actorder") in (True, "group", "dynamic")
        is_symmetric = weights.flag("symmetric", True)
        read = partial(_read_packed, bits, size, is_symmetric, is_permuted)
        transform = "act-order" if is_permuted else None
        fields = _METHOD, f"int{bits}", _PACKED, read, covers, cache, size, transform
        return Scheme(*fields, has_zero_points=not is_symmetric)
    weights.refuse_unless(num_bits=8, symmetric=True)
    tensors = ("weight_scale", "weight", "input_scale", *_ZERO_POINTS)
    if weights.choice("strategy", ("channel", "tensor", "block"), "tensor") == "block":
        weights.refuse_unless(type="float")
        block = blocks.read_block_size(weights, "block_structure")
        read = partial(_read_blocks, block, bool(group.get("input_activations")))
        return Scheme(_METHOD, "fp8_block", tensors, read, covers, cache)
    kind = weights.choice("type", ("int", "float"), "int")
    element: ElementType = "int8" if kind == "int" else "float8_e4m3"
    read = partial(_read_8bit, element=element, activations=_activations(group, kind))
    return Scheme(_METHOD, "int8" if kind == "int" else "fp8", tensors, read, covers, cache)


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
    for tensor in _ZERO_POINTS:
        layer.check_zero(tensor)
    return layer.eight_bit(element, activations)


def _read_blocks(block: blocks.Block, rounds_inputs: bool, layer: StoredLayer) -> QuantizedWeight:
    layer.check_zero("weight_zero_point")
    weight = blocks.read_fp8(layer, block)
    return weight if rounds_inputs else weight.with_activations("unquantized")


def _read_nvfp4(layer: StoredLayer) -> QuantizedWeight:
    """Its global scales divide."""
    inputs = 1 / layer.scale("input_global_scale") if layer.has("input_global_scale") else None
    return blocks.read_nvfp4(layer, "weight_packed", 1 / layer.scale("weight_global_scale"), inputs)


def _read_packed(
    bits: packed.Bits,
    group_size: int | None,
    is_symmetric: bool,
    is_permuted: bool,
    layer: StoredLayer,
) -> QuantizedWeight:
    rows, columns, groups = layer.rows, layer.columns, layer.groups(group_size)
    words = layer.array("weight_packed", ["I32"], (rows, packed.words_for(columns, bits)))
    zero_points, name = None, "weight_zero_point"
    if layer.has(name) and layer.tensors[name].dtype == "I8":  # older releases leave them unpacked
        zero_points = layer.array(name, ["I8"], (rows, groups))
    elif layer.has(name) or not is_symmetric:
        zeros = layer.array(name, ["I32"], (packed.words_for(rows, bits), groups))
        zero_points = packed.unpack(zeros.T, bits)[:, :rows].T
    scales = layer.floats("weight_scale", (rows, groups))
    weight = packed.weight_of(packed.unpack(words, bits)[:, :columns], scales, zero_points, bits)
    if is_symmetric:
        packed.check_symmetric(weight, layer, name)
    return packed.in_group_order(weight, layer, "weight_g_idx", is_permuted)
