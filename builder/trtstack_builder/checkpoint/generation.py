"""How a model's publisher asks for it to be sampled."""

from collections.abc import Callable

from trtstack_builder.checkpoint.config import FLOAT32_MAX, Config
from trtstack_builder.errors import Notify
from trtstack_builder.options import INT32_MAX

_RANGES: dict[str, tuple[str, Callable[[float], bool]]] = {
    "temperature": ("a number of at least 0", lambda value: 0 <= value < FLOAT32_MAX),
    "top_k": ("a whole number", lambda value: -1 <= value <= INT32_MAX and value % 1 == 0),
    "top_p": ("a number above 0 and up to 1", lambda value: 0 < value <= 1),
    "min_p": ("a number from 0 to 1", lambda value: 0 <= value <= 1),
    "repetition_penalty": ("a positive number", lambda value: 0 < value < FLOAT32_MAX),
}


def sampling_defaults(generation: Config, notify: Notify) -> dict[str, float | int]:
    """The fields that vLLM takes. As there, `do_sample` has no say."""
    defaults: dict[str, float | int] = {}
    for name, (wanted, is_allowed) in _RANGES.items():
        value = generation.get(name)
        if type(value) in (int, float) and is_allowed(value):
            defaults[name] = max(int(value), 0) if name == "top_k" else float(value)
        elif value is not None:
            notify(str(generation.error(name, f"is not {wanted}, and is left out")))
    return defaults
