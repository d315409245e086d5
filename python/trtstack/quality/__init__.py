"""Whatever runs a model in order to quantize it well, or to say what quantizing has cost.

docs/internals/builder.md describes it. Importing this package imports the builder.
"""

from trtstack.quality.build import build_engine
from trtstack.quality.evaluation import Evaluation, evaluate
from trtstack.quality.options import QualityOptions

__all__ = ["Evaluation", "QualityOptions", "build_engine", "evaluate"]
