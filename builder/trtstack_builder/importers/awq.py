"""AWQ's GEMM layout, as AutoAWQ and auto-round write it."""

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.importers import coverage, packed
from trtstack_builder.importers.scheme import Scheme, read_group_size
from trtstack_builder.importers.stored_layer import StoredLayer
from trtstack_builder.quantize.weight import QuantizedWeight

_NIBBLE_OF_OUTPUT = [0, 4, 1, 5, 2, 6, 3, 7]


def read_scheme(config: Config) -> Scheme:
    config.refuse_unless(bits=4, w_bit=4)
    config.lowered("version").choice("version", ["gemm"], "gemm")
    config = config.with_defaults(group_size=config.get("q_group_size"))  # AutoAWQ's own file's
    group_size, covers = read_group_size(config), coverage.of_gptq_or_awq(config)
    is_symmetric = config.flag("sym", False) or not config.flag("zero_point", True)
    varies = coverage.has_overrides(config)

    def read(layer: StoredLayer) -> QuantizedWeight:
        groups = layer.groups(layer.group_size_of("scales") if varies else group_size)
        scales = layer.floats("scales", (groups, layer.rows)).T
        values, zeros = _codes(layer, "qweight", layer.columns), _codes(layer, "qzeros", groups)
        weight = packed.weight_of(values, scales, zeros, 4)
        if is_symmetric:
            packed.check_symmetric(weight, layer, "qzeros")
        return weight

    tensors = ("qweight", "qzeros", "scales")
    return Scheme(
        "awq",
        "int4_awq",
        tensors,
        read,
        covers,
        group_size=group_size,
        has_zero_points=not is_symmetric,
    )


def _codes(layer: StoredLayer, tensor: str, count: int) -> packed.Codes:
    words = layer.array(tensor, ["I32"], (count, packed.words_for(layer.rows, 4)))
    ordered = packed.unpack(words, 4).reshape(count, -1, 8)[..., _NIBBLE_OF_OUTPUT]
    return ordered.reshape(count, -1)[:, : layer.rows].T
