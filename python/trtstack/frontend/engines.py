"""Opens several engines in one process."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from trtstack.executor.runtime_options import RuntimeOptions
from trtstack.llm import LLM

# Any other option describes one model, and is for the first engine alone.
_KEYWORDS_OF_ALL = ("target", "qformat", "dtype", "generation_config", "trust_special_tokens")
_RUNTIME_OF_ALL = ("threads", "scheduler_policy", "kv_reuse", "kv_cache_fraction")


@contextlib.contextmanager
def open_engines(
    models: Sequence[str], keywords: Mapping[str, Any], runtime: RuntimeOptions
) -> Iterator[list[LLM]]:
    """`models` are engines, or models to build. `keywords` are those of `LLM`."""
    of_all = (
        {name: keywords[name] for name in _KEYWORDS_OF_ALL if name in keywords},
        RuntimeOptions(**{name: getattr(runtime, name) for name in _RUNTIME_OF_ALL}),
    )
    options = [(keywords, runtime), *[of_all] * (len(models) - 1)]
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(LLM(model, **own, **running.llm_keywords()))
            for model, (own, running) in zip(models, options, strict=True)
        ]
