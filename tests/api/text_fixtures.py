"""Tokenizers of both kinds: byte-level, and SentencePiece with byte fallback."""

import json
from pathlib import Path

import tokenizers
from huggingface_hub import snapshot_download
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

_LETTERS = "abcdefghijklmnopqrstuvwxyz▁.,"
_WORDS = ["▁the", "▁cat", "▁sat", "▁on", "▁mat", "▁hello", "▁world"]


def byte_level_folder(model="HuggingFaceTB/SmolLM2-135M-Instruct"):
    return Path(snapshot_download(model, allow_patterns=["tokenizer*.json"]))


def sentencepiece_tokenizer():
    """Llama 2's pipeline over a small vocabulary."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *_LETTERS]
    merges = [(word[:end], word[end]) for word in _WORDS for end in range(1, len(word))]
    merges = list(dict.fromkeys(merges))
    pieces += [left + right for left, right in merges]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(
        models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True)
    )
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    return tokenizer


def metaspace_tokenizer():
    """As Mistral's: it adds no space before a text that has one, but its decoder drops it."""
    tokenizer = sentencepiece_tokenizer()
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return tokenizer


def gemma_tokenizer():
    """No space is added or dropped, and runs of spaces are added tokens."""
    tokenizer = sentencepiece_tokenizer()
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    tokenizer.add_tokens([tokenizers.AddedToken("▁" * n, normalized=False) for n in (2, 4)])
    return tokenizer


def save_sentencepiece(folder, tokenizer=None, **config):
    folder.mkdir(parents=True, exist_ok=True)
    (tokenizer or sentencepiece_tokenizer()).save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", **config}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
