"""What an 8-bit KV cache would do to one attention, from the sizes of its Q, K and V."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Doubles = NDArray[np.float64]

_FP8_LARGEST, _FP8_LEAST_NORMAL, _FP8_LEAST = 448, 2**-6, 2**-9
_FP8_RELATIVE_NOISE = 0.0265  # the RMS of E4M3's rounding, over a binade


@dataclass(frozen=True)
class Channels:
    """Of Q, K or V, over tokens, as attention takes them. Each array is [heads, head size]."""

    square: Doubles  # its mean
    variance: Doubles
    peak: Doubles

    def fp8_scale(self) -> float:
        """A power of two at which nothing saturates."""
        return float(np.exp2(np.ceil(np.log2(self.peak.max() / _FP8_LARGEST or 1))))

    def suits_fp8_scale(self, scale: float) -> bool:
        """Whether 2.5 deviations stay in range, and usual values keep all their bits."""
        reach = np.sqrt((self.square + (2.5**2 - 1) * self.variance).max())
        usual = np.sqrt(np.median(self.square))
        largest_scale = max(usual / 4 / _FP8_LEAST_NORMAL, self.fp8_scale())
        return bool(reach / _FP8_LARGEST <= scale <= largest_scale)

    def rounding_variance(self, fp8_scale: float | None) -> Doubles:
        """With no scale it is int8's, whose step follows each head's largest channel."""
        if fp8_scale is not None:
            noise = _FP8_RELATIVE_NOISE**2 * self.square + (fp8_scale * _FP8_LEAST) ** 2 / 12
        else:  # the largest of many alike is about 2.5 deviations
            largest = np.maximum(self.square.max(axis=1), 2.5**2 * self.variance.mean(axis=1))
            noise = largest[:, None] / 127**2 / 12
        return np.asarray(np.minimum(noise, self.square))


@dataclass(frozen=True)
class AttentionInputs:
    queries: Channels
    keys: Channels
    values: Channels

    def score_noise(self, score_scale: float, fp8_scale: float | None) -> float:
        """The RMS error of a score, which is the relative error of a token's weight."""
        noise = self.keys.rounding_variance(fp8_scale)
        queries = self.queries.square.reshape(len(noise), -1, noise.shape[1])
        return float(score_scale * np.sqrt((queries * noise[:, None]).sum(axis=2).mean()))

    def value_noise(self, gains: Doubles, fp8_scale: float | None) -> float:
        """The error of a value, against the part that tells tokens apart.

        `gains` are the squared norms of the output projection's columns, summed by KV head.
        """
        noise = (gains * self.values.rounding_variance(fp8_scale)).sum()
        return float(noise and np.sqrt(noise / (gains * self.values.variance).sum()))
