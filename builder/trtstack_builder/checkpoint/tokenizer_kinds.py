"""The tokenizer classes of transformers that bring rules of their own to a checkpoint's files."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from tokenizers import Tokenizer, decoders, pre_tokenizers

from trtstack_builder.checkpoint.config import Config


@dataclass(frozen=True, eq=False)
class Kind:
    tokens: Mapping[str, str]  # the special ones, where the settings do not name them


_END = "<|endoftext|>"
PLAIN = Kind({})
LLAMA = Kind({"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"})
GEMMA = Kind({f"{name}_token": f"<{name}>" for name in ("unk", "bos", "eos", "pad", "mask")})
GPT2 = Kind({"unk_token": _END, "bos_token": _END, "eos_token": _END})
QWEN2 = Kind({"unk_token": _END, "eos_token": _END, "pad_token": _END})

_BY_CLASS = {
    "LlamaTokenizer": LLAMA,
    "GemmaTokenizer": GEMMA,
    "GPT2Tokenizer": GPT2,
    "Qwen2Tokenizer": QWEN2,
}
# By model_type: where no class is named, and whichever is named.
_USUAL = {"gpt2": GPT2, "qwen3": QWEN2, "qwen3_moe": QWEN2}
_USUAL |= dict.fromkeys(["gemma2", "gemma3", "gemma3_text"], GEMMA)
_FIXED = {"qwen2": QWEN2}
_FIXED |= dict.fromkeys(["glm4_moe", "granite", "granitemoe", "olmo3", "phi3"], PLAIN)
_FIXED |= dict.fromkeys(["ministral3", "mistral", "mistral3", "mixtral"], PLAIN)


def kind_of(config: Config, settings: Config) -> Kind:
    model_type = str(config.get("model_type"))
    named = settings.get("tokenizer_class") or config.get("tokenizer_class")
    if model_type in _FIXED:
        return _FIXED[model_type]
    if named is None:
        return _USUAL.get(model_type, PLAIN)
    return _BY_CLASS.get(str(named).removesuffix("Fast"), PLAIN)


def set_leading_space(tokenizer: Tokenizer, kind: Kind, settings: Config) -> bool:
    """Some classes take this rule from the settings. Returns whether the tokenizer changed."""
    # A byte-level vocabulary may come under Llama's class.
    if kind is LLAMA and getattr(tokenizer.model, "byte_fallback", False):
        set_sentencepiece_spaces(tokenizer, settings, True)
        return True
    if kind not in (GPT2, QWEN2) or settings.get("add_prefix_space") is None:
        return False
    wanted, whole = settings.flag("add_prefix_space", False), tokenizer.pre_tokenizer
    last = whole
    if isinstance(whole, pre_tokenizers.Sequence):
        last = whole[len(json.loads(whole.__getstate__())["pretokenizers"]) - 1]
    if not isinstance(last, pre_tokenizers.ByteLevel) or last.add_prefix_space == wanted:
        return False
    last.add_prefix_space = wanted
    return True


def set_sentencepiece_spaces(tokenizer: Tokenizer, settings: Config, usually_leads: bool) -> None:
    leads = settings.flag("add_prefix_space", usually_leads)
    scheme = "never" if not leads else "always" if settings.flag("legacy", False) else "first"
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace("▁", prepend_scheme=scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)] if leads else steps)
