"""The packed bytes are what docs/internals/layouts.md says, as in the kernel tests."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from trtstack_builder.quantize.weight import QuantizedWeight
from trtstack_builder.targets.cuda.packing import pack_weight


def int4_weight(rows, columns, group_size):
    random = np.random.default_rng(0)
    groups = (rows, columns // group_size)
    return QuantizedWeight(
        "int4",
        random.integers(-8, 8, (rows, columns), np.int8),
        random.integers(-100, 100, groups).astype(np.float32) / 1024,
        random.integers(-8, 9, groups, np.int8),
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("columns", "group_size"), [(96, 32), (576, 64), (256, 128)])
def test_int4_is_in_fragment_order(dtype, columns, group_size):
    weight = int4_weight(48, columns, group_size)
    packed = pack_weight(weight, dtype)

    n, k = np.indices(weight.values.shape)
    words = packed.data.view("<u4").reshape(3, -(-columns // 64), 32, 4)
    word = words[n // 16, k // 64, n % 8 * 4 + k % 8 // 2, k % 64 // 16]
    nibble = n % 16 // 8 + k % 16 // 8 * 2 + k % 2 * 4
    values = (word >> 4 * nibble & 15).astype(np.float32) - 8
    group = (n // 16, k // group_size, n % 8, n % 16 // 8)
    zero_points = packed.zero_points[group].astype(np.float32)
    decoded = (values - zero_points) * packed.scales[group].astype(np.float32)
    assert np.array_equal(decoded, weight.dequantize())
    assert packed.scales.dtype.name == packed.zero_points.dtype.name == dtype


@pytest.mark.parametrize(
    ("element", "stored"), [("int8", np.int8), ("float8_e4m3", ml_dtypes.float8_e4m3fn)]
)
def test_bytes_stay_row_major(element, stored):
    values = np.asfortranarray(int4_weight(16, 32, 32).values.astype(stored))
    scales = np.arange(16, dtype=np.float32)
    packed = pack_weight(QuantizedWeight(element, values, scales[:, None]), "float16")
    assert packed.data.flags.c_contiguous
    assert packed.data.tobytes() == values.tobytes("C")
    assert packed.scales.tobytes() == scales.tobytes()


GOOD = int4_weight(16, 64, 32)


@pytest.mark.parametrize(
    ("weight", "dtype", "cause"),
    [
        (GOOD, "float32", "not float32"),
        (int4_weight(8, 64, 32), "float16", "multiple of 16 outputs"),
        (int4_weight(16, 48, 16), "float16", "multiple of 32 inputs"),
        (int4_weight(16, 64, 16), "float16", "not 16"),
        (replace(GOOD, values=GOOD.values + 1), "float16", r"\[-8, 7\]"),
        (replace(GOOD, zero_points=GOOD.zero_points + 119), "float16", "zero points must"),
        (replace(GOOD, scales=GOOD.scales / 3), "bfloat16", "not all bfloat16"),
        (replace(GOOD, element="int8"), "float16", "one scale for each output"),
        (replace(GOOD, element="float16"), "float16", "without scales"),
        (replace(GOOD, element="float16"), "bfloat16", "cannot hold float16"),
    ],
)
def test_refusals_name_the_cause(weight, dtype, cause):
    with pytest.raises(ValueError, match=cause):
        pack_weight(weight, dtype)
