"""Measures the sizes of one attention's Q, K and V on the calibration text."""

import numpy as np

from trtstack.quality.processor import Processor
from trtstack_builder.operations.arithmetic import Array
from trtstack_builder.quantize.kv_noise import AttentionInputs, Channels, Doubles


class KvMeter:
    def __init__(self, processor: Processor) -> None:
        self._processor = processor
        # For each window: the mean, the variance and the peak, each [heads, head size].
        self._windows: dict[str, list[Doubles]] = {"queries": [], "keys": [], "values": []}

    def observe(self, what: str, x: Array) -> None:
        """`x` is [windows, heads, length, head size]."""
        xp, mean = self._processor.xp, x.mean(axis=2, keepdims=True)
        found = mean[:, :, 0], ((x - mean) ** 2).mean(axis=2), xp.amax(xp.abs(x), axis=2)
        arrays = [self._processor.get(array) for array in found]
        self._windows[what].extend(np.stack(arrays, axis=1, dtype=np.float64))

    def result(self) -> AttentionInputs:
        return AttentionInputs(**{what: self._channels(what) for what in self._windows})

    def _channels(self, what: str) -> Channels:
        means, variances, peaks = np.stack(self._windows[what], axis=1)
        variance = variances.mean(axis=0) + means.var(axis=0)
        return Channels(np.square(means.mean(axis=0)) + variance, variance, peaks.max(axis=0))
