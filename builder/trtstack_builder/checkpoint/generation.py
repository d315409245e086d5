"""How a model's publisher asks for it to be sampled, and where its answers end."""

from collections.abc import Callable

from tokenizers import Tokenizer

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


def eos_ids(
    generation: Config,
    config: Config,
    tokenizer: Tokenizer | None,
    tokenizer_eos: int | None,
    vocab_size: int,
    notify: Notify,
) -> list[int]:
    """Those of generation_config.json, or else of config.json; and the tokenizer's."""
    ids = _eos_ids(generation)
    stated = _eos_ids(config) or _eos_ids(config.section("text_config"))
    if tokenizer is not None and tokenizer_eos is not None:
        markers = {*tokenizer.get_added_tokens_decoder(), tokenizer_eos}
        tokens = {i: tokenizer.id_to_token(i) for i in (ids or stated) if 0 <= i < vocab_size}
        for index, token in tokens.items():
            if index in markers or token is None:
                continue
            text = tokenizer.decode([index]) or token  # a leading space decodes to nothing
            if ids:
                notify(
                    f"{generation.file} ends answers at {text!r} (id {index}), which is plain text"
                )
            else:  # left over from another tokenizer
                notify(f"config.json's EOS id {index} is the plain text {text!r}, and is left out")
                stated.remove(index)
    ids = [index for index in dict.fromkeys([*(ids or stated), tokenizer_eos]) if index is not None]
    for index in ids:
        if not 0 <= index < vocab_size:
            notify(f"EOS id {index} lies outside the vocabulary of {vocab_size} and is left out")
    return [index for index in ids if 0 <= index < vocab_size]


def _eos_ids(file: Config) -> list[int]:
    value = file.get("eos_token_id", [])
    ids = value if isinstance(value, list) else [value]
    if any(type(index) is not int for index in ids):
        raise file.error("eos_token_id", "must be an integer or a list of them")
    return list(dict.fromkeys(ids))
