"""Rounding that knows a matrix's inputs: later columns make up for the errors of earlier ones.

This is GPTQ (Frantar et al., 2022). Columns are rounded from the most active to the least, but
their groups and scales are fixed beforehand, so the stored matrix needs no permutation.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtstack_builder.graph.parameter import Floats
from trtstack_builder.quantize.formats import MatrixFormat
from trtstack_builder.quantize.rounding import divide, nearest_codes

_BLOCK_COLUMNS = 64  # between blocks, errors are passed on in one matrix product
_LEAST_DAMPING = 0.1
_DAMPING_SAMPLES = 0.5  # for each column: so many samples earn its correlations half the trust


class Compensation:
    """Made from the inputs' second moments, the mean of x x^T: [columns, columns].

    The fewer distinct `samples` they come from, the less their correlations are trusted. Otherwise
    errors are pushed into whatever directions those few happened to lack.
    """

    def __init__(self, moments: Floats, samples: float = math.inf) -> None:
        energy = np.diag(moments).astype(np.float64)
        self._order = np.argsort(-energy, kind="stable")
        backwards = self._order[::-1]
        damped = moments[np.ix_(backwards, backwards)].astype(np.float64)
        typical = float(np.median(energy) or energy.max() or 1)  # for inputs that were never active
        damping = max(_LEAST_DAMPING, _DAMPING_SAMPLES * len(energy) / samples)
        damped[np.diag_indices_from(damped)] += damping * (energy[backwards] + 0.1 * typical)
        # moments = U U^T with U upper triangular, so errors E cost |E U|^2, column by column.
        upper = np.linalg.cholesky(damped)[::-1, ::-1]
        del damped
        self._feedback = np.empty(upper.shape, np.float32)
        np.divide(upper.T, np.diag(upper)[:, None], out=self._feedback)
        # What an error in each column costs once later columns have made up for it.
        costs = np.square(np.diag(upper))[np.argsort(self._order)]
        self.column_costs: Floats = (costs / costs.mean()).astype(np.float32)

    def round(self, rows: Floats, scales: Floats, fmt: MatrixFormat) -> NDArray[Any]:
        """The codes [rows, columns] for the given scales [rows, groups]."""
        weights = np.ascontiguousarray(rows.T[self._order])  # [columns, rows]
        group_of = self._order // (len(weights) // scales.shape[1])
        scales = np.ascontiguousarray(scales.T)
        errors, codes = np.empty_like(weights), []
        for start in range(0, len(weights), _BLOCK_COLUMNS):
            block = slice(start, start + _BLOCK_COLUMNS)
            aims = weights[block] + self._feedback[block, :start] @ errors[:start]
            for column, aim in enumerate(aims, start):
                aim += self._feedback[column, start:column] @ errors[start:column]
                scale = scales[group_of[column]]
                codes.append(nearest_codes(divide(aim, scale), fmt))
                errors[column] = weights[column] - codes[-1].astype(np.float32) * scale
        return np.stack(codes)[np.argsort(self._order)].T
