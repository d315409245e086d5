"""Fits an 8-bit KV cache to each Attention: its FP8 scales, or 16 bits where 8 would be wrong."""

from collections import Counter
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from trtstack_builder.errors import Notify
from trtstack_builder.operations import Attention
from trtstack_builder.passes.kv_ranges import estimate_inputs, output_gains
from trtstack_builder.quantize.calibration import Calibration
from trtstack_builder.quantize.kv_noise import AttentionInputs
from trtstack_builder.targets.target import NARROW_KV_CACHES, Precision

Scales = tuple[float, float]  # K's and V's

# Of a score and of a value: about twice what is estimated for a usual layer.
_MOST_NOISE = {"float8_e4m3": (0.125, 0.05), "int8": (0.05, 0.02)}
# Trained queries and keys follow their inputs' loudest directions, which the estimate cannot know.
_MEASURED_OVER_ESTIMATED = 2
_FLOAT16_LARGEST = 65504


def fit_kv_cache(
    graph: ir.Graph,
    precision: Precision,
    stored_scales: Callable[[str], Scales | None],
    calibration: Calibration,
    notify: Notify,
) -> None:
    """`stored_scales` gives the checkpoint's, by an attention's name."""
    if precision.kv_cache not in NARROW_KV_CACHES.values():
        return
    attentions, widened, rescaled = Attention.all_in(graph), [], []
    writers = Counter(node.layer for node in attentions if not node.shares_kv)
    for node in attentions:
        if writers[node.layer] > 1:  # DFlash's, whose keys and values come from two kinds of input
            node.kv_dtype = "bfloat16" if precision.values == "float32" else precision.values
            continue
        if node.shares_kv:
            for setting in ("kv_dtype", "k_scale", "v_scale"):
                if (value := getattr(node.writer, setting)) is not None:
                    setattr(node, setting, value)
            continue
        name, layer = str(node.name), str(node.layer)
        with np.errstate(all="ignore"):  # weights that are not finite are refused when packed
            estimate, scales, stored = estimate_inputs(node), None, None
            if precision.kv_cache == "float8_e4m3":
                stored = stored_scales(name)
                scales = calibration.kv_scales.get(name) or _sound_scales(estimate, stored)
            measured = calibration.attention_inputs.get(name)
            fits = _fits(node, estimate, measured, precision.kv_cache, scales)
        if not fits:
            node.kv_dtype = _wide_type(precision, estimate)
            widened.append(layer)
        elif scales is not None:
            node.k_scale, node.v_scale = scales
            if stored not in (None, scales):
                rescaled.append(layer)
    if widened:
        notify(
            f"{len(widened)} of {len(attentions)} layers keep a 16-bit KV cache, since their keys "
            f"or values do not fit 8 bits: {', '.join(widened)}"
        )
    if rescaled:
        notify(
            "the checkpoint's KV scales would saturate or underflow, and are replaced, in these "
            f"layers: {', '.join(rescaled)}"
        )


def _sound_scales(estimate: AttentionInputs, stored: Scales | None) -> Scales:
    keys, values = (
        scale if scale is not None and channels.suits_fp8_scale(scale) else channels.fp8_scale()
        for channels, scale in zip(
            (estimate.keys, estimate.values), stored or (None, None), strict=True
        )
    )
    return keys, values


def _fits(
    attention: Attention,
    estimate: AttentionInputs,
    measured: AttentionInputs | None,
    dtype: str,
    scales: Scales | None,
) -> bool:
    score_scale, gains = attention.scale, output_gains(attention)
    (k_scale, v_scale), (of_score, of_value) = scales or (None, None), _MOST_NOISE[dtype]
    return all(
        inputs.score_noise(score_scale, k_scale) <= of_score * allowance
        and inputs.value_noise(gains, v_scale) <= of_value * allowance
        for inputs, allowance in ((estimate, 1), (measured, _MEASURED_OVER_ESTIMATED))
        if inputs is not None
    )


def _wide_type(precision: Precision, estimate: AttentionInputs) -> str:
    """A GPU's cache has the activations' type. The CPU's takes the finer one that holds all."""
    if precision.values != "float32":
        return precision.values
    peak = max(estimate.keys.peak.max(), estimate.values.peak.max())
    return "float16" if peak <= _FLOAT16_LARGEST else "bfloat16"
