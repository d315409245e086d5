"""`llm.tokenizer`: ours, with the methods of transformers' that programs call on it."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trtstack.conversation.template import plain_data, render
from trtstack.engine import TEXT_FILES, Engine
from trtstack.text import Tokenizer

_ROLES = ("bos", "eos", "pad", "unk")
_UNSUPPORTED = ("return_tensors", "return_dict", "continue_final_message", "padding", "truncation")


class LlmTokenizer(Tokenizer):
    """Also has `eos_token`, `eos_token_id` and the like. It takes tensors, and returns lists."""

    def __getattr__(self, name: str) -> Any:
        role, _, rest = name.partition("_")
        if role not in _ROLES or rest not in ("token", "token_id"):
            raise AttributeError(f"{name} needs transformers: open the engine with AutoTokenizer")
        text = self.named_tokens.get(f"{role}_token")
        return text if text is None or rest == "token" else self.backend.token_to_id(text)

    def __call__(self, text: str | Sequence[str], add_special_tokens: bool = True) -> "_Encoding":
        texts = [text] if isinstance(text, str) else text
        ids = [self.encode(each, add_special_tokens=add_special_tokens) for each in texts]
        fields = {"input_ids": ids, "attention_mask": [[1] * len(each) for each in ids]}
        return _Encoding({k: v[0] for k, v in fields.items()} if isinstance(text, str) else fields)

    def __bool__(self) -> bool:
        return True  # counting the vocabulary takes milliseconds

    def __len__(self) -> int:
        return self.backend.get_vocab_size()

    @property
    def vocab_size(self) -> int:
        return self.backend.get_vocab_size(with_added_tokens=False)

    @property
    def tokenizer(self) -> "LlmTokenizer":
        """TensorRT-LLM keeps transformers' tokenizer here."""
        return self

    @property
    def chat_template(self) -> str | None:
        return self.chat_templates.get("default")

    def get_vocab(self) -> dict[str, int]:
        return dict(self.backend.get_vocab())

    def decode(self, token_ids: Any, skip_special_tokens: bool = False) -> str:
        if not isinstance(token_ids, list):
            token_ids = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
            token_ids = [token_ids] if isinstance(token_ids, int) else token_ids
        if skip_special_tokens:
            token_ids = [token for token in token_ids if token not in self.special_ids]
        return super().decode(token_ids)

    def batch_decode(self, sequences: Any, skip_special_tokens: bool = False) -> list[str]:
        return [self.decode(token_ids, skip_special_tokens) for token_ids in sequences]

    def convert_tokens_to_ids(self, tokens: str | Sequence[str]) -> Any:
        find = self.backend.token_to_id
        return find(tokens) if isinstance(tokens, str) else list(map(find, tokens))

    def convert_ids_to_tokens(self, ids: int | Sequence[int]) -> Any:
        find = self.backend.id_to_token
        return find(ids) if isinstance(ids, int) else list(map(find, ids))

    def apply_chat_template(
        self,
        conversation: Sequence[Any],
        tools: Sequence[Any] | None = None,
        *,
        tokenize: bool = True,
        add_generation_prompt: bool = False,
        chat_template: str | None = None,
        **variables: Any,
    ) -> Any:
        """As in transformers, a message can hold control tokens. `LLM.chat_prompt` is safer."""
        if used := [name for name in _UNSUPPORTED if variables.pop(name, None)]:
            raise ValueError(f"{used[0]} needs transformers: open the engine with AutoTokenizer")
        name = chat_template or (
            "tool_use" if tools and "tool_use" in self.chat_templates else "default"
        )
        if not (source := self.chat_templates.get(name, chat_template)):
            raise ValueError("this model has no chat template: give one, or use a plain prompt")
        context = {"tools": tools, "documents": None, **self.named_tokens, **variables}
        context["add_generation_prompt"] = add_generation_prompt

        def apply(messages: Any) -> str | list[int]:
            text = render(source, plain_data({**context, "messages": messages}))
            return self.encode(text, add_special_tokens=False) if tokenize else text

        several = conversation and isinstance(conversation[0], list | tuple)
        return list(map(apply, conversation)) if several else apply(conversation)


class _Encoding(dict[str, Any]):
    @property
    def input_ids(self) -> Any:
        return self["input_ids"]


def open_tokenizer(engine: Engine, given: Any = None) -> LlmTokenizer | None:
    """`given` is a folder, a hub name or one of transformers' tokenizers.

    Where it is the engine's own, that one is used, since the build has settled its quirks.
    """
    own = LlmTokenizer(engine) if "tokenizer.json" in engine.files else None
    if given is None or (own and given == engine.config["source"]["model"]):
        return own
    other = _read(getattr(given, "tokenizer", given))
    if own and (own.get_vocab(), own.chat_templates) == (other.get_vocab(), other.chat_templates):
        return own
    if other.vocab_size > engine.vocab_size:
        raise ValueError(
            f"the tokenizer is another model's: it has {other.vocab_size} tokens, "
            f"not {engine.vocab_size}"
        )
    return other


def _read(given: Any) -> LlmTokenizer:
    if isinstance(given, LlmTokenizer):
        return given
    if hasattr(given, "save_pretrained"):
        with tempfile.TemporaryDirectory() as folder:
            given.save_pretrained(folder)
            return LlmTokenizer(Path(folder))
    if not (place := Path(given).expanduser()).exists():
        from huggingface_hub import snapshot_download

        place = Path(snapshot_download(os.fspath(given), allow_patterns=list(TEXT_FILES)))
    return LlmTokenizer(place)
