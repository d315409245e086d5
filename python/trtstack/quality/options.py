"""The flags of `trtstack build` that make it run the model."""

import math
from dataclasses import dataclass, field
from pathlib import Path

from trtstack.quality.corpus.windows import SHORTEST_WINDOW
from trtstack_builder import BuildError
from trtstack_builder.options import flag_of

_LEAST = {"calib_size": 1, "calib_max_seq_length": SHORTEST_WINDOW, "calib_batch_size": 1}


@dataclass(frozen=True)
class QualityOptions:
    """Any `calib_` field implies `calibrate`, and any of the last three implies `evaluate`."""

    calibrate: bool = False
    calib_text: str | Path | None = None  # None: text that the model samples
    calib_size: int | None = None  # windows
    calib_max_seq_length: int | None = None  # tokens in each
    calib_batch_size: int | None = None
    evaluate: bool = field(default=False, metadata={"flag": "--eval"})
    eval_text: str | Path | None = None  # None: fresh samples
    reference: str | Path | None = None  # the unquantized model, if the one built is not
    max_kl: float | None = None

    def __post_init__(self) -> None:
        for name, least in _LEAST.items():
            value = getattr(self, name)
            if value is not None and not (type(value) is int and value >= least):
                raise BuildError(f"{flag_of(name)} must be at least {least}, not {value!r}")
        for name in ("calib_text", "eval_text", "reference"):
            if getattr(self, name) == "":  # as a path, it would mean the current folder
                raise BuildError(f"{flag_of(name)} is empty")
        if self.max_kl is not None and not 0 < self.max_kl < math.inf:
            raise BuildError(f"--max-kl must be a positive number, not {self.max_kl}")

    @property
    def asks_for_calibration(self) -> bool:
        return self.calibrate or any(getattr(self, name) for name in ("calib_text", *_LEAST))

    @property
    def asks_for_evaluation(self) -> bool:
        return bool(self.evaluate or self.eval_text or self.reference or self.max_kl)
