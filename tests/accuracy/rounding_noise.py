"""Judges logits under rounding noise that is much larger than a mistake's effect.

Coarse roundings soon part ways between an engine and any reference, but that noise has a known size
and no direction. A product that is a little too large moves the logits in one direction, which
transformers can tell. Along it, the noise of thousands of logits all but cancels.
"""

import re
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import torch
from transformers.pytorch_utils import Conv1D

from accuracy.comparison import reference_logits

# docs/internals/emulator.md gives the spread of each figure.
SCALE_BOUND = 0.015
NOISE_BOUND = 0.1
_NUDGE = 0.01


@dataclass
class Comparison:
    ids: list[int]
    actual: np.ndarray  # [ids, vocabulary]
    expected: np.ndarray
    smooth_model: torch.nn.Module  # has the engine's weights, and rounds no activation

    def error(self):
        assert self.actual.shape == self.expected.shape
        return np.linalg.norm(self.actual - self.expected) / np.linalg.norm(self.expected)

    def noise_ratio(self):
        """How far the engine is from the smooth model, for each unit that the reference is."""
        smooth = reference_logits(self.smooth_model, self.ids)
        return np.linalg.norm(self.actual - smooth) / np.linalg.norm(self.expected - smooth)

    def scale_errors(self):
        """By a product's role: the relative error of its scale that best explains the difference.

        A wrong scale of the cache shows as one of the K or V projection.
        """
        roles = defaultdict(list)
        for name, module in self.smooth_model.named_modules():
            if isinstance(module, torch.nn.Linear | Conv1D):
                roles[re.sub(r".*\.\d+\.", "", name)].append(module)
        difference, errors = (self.actual - self.expected).ravel(), {}
        smooth = reference_logits(self.smooth_model, self.ids)
        for role, modules in roles.items():
            with ExitStack() as hooks:
                for module in modules:
                    hooks.enter_context(module.register_forward_hook(_nudge))
                nudged = reference_logits(self.smooth_model, self.ids)
            direction = (nudged - smooth).ravel() / _NUDGE
            errors[role] = float(difference @ direction / (direction @ direction))
        return errors

    def check_scales(self):
        errors = self.scale_errors()
        assert np.abs(list(errors.values())).max() < SCALE_BOUND, f"a scale is off: {errors}"

    def check_noise(self):
        """For a reference that rounds where the engine does."""
        ratio = self.noise_ratio()
        assert abs(ratio - 1) < NOISE_BOUND, f"the noise is {ratio:.2f} times the reference's"


def _nudge(module, inputs, output):
    return output * (1 + _NUDGE)
