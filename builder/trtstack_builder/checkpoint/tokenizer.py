"""What travels with a model so that it can serve text: tokenizer, chat template and EOS ids."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from trtstack_builder.checkpoint.config import Config, read_optional_json
from trtstack_builder.checkpoint.generation import sampling_defaults
from trtstack_builder.errors import BuildError, Notify


@dataclass(frozen=True)
class TextAssets:
    files: dict[str, bytes]  # by their names in the engine: UTF-8 with no byte-order mark
    eos_token_ids: list[int]
    sampling_defaults: dict[str, float | int]  # only those that the checkpoint sets


def read_text_assets(folder: Path, config: Config, vocab_size: int, notify: Notify) -> TextAssets:
    texts = {
        name: _read_text(folder / name)
        for name in ("tokenizer.json", "chat_template.jinja")
        if (folder / name).exists()
    }
    settings = _tokenizer_settings(folder)
    if settings:
        texts["tokenizer_config.json"] = json.dumps(settings, indent=2) + "\n"

    generation_config = read_optional_json(folder / "generation_config.json")
    ids = _eos_ids(config.fields, "config.json")
    ids += _eos_ids(generation_config, "generation_config.json")
    if "tokenizer.json" in texts:
        ids += _tokenizer_eos_ids(texts["tokenizer.json"], settings)
        if config.get("model_type") == "llama":
            texts["tokenizer.json"] = _with_llama_spaces(texts["tokenizer.json"], settings)
    else:
        notify("the checkpoint has no tokenizer.json, so the engine serves token ids only")

    ids = list(dict.fromkeys(ids))
    usable = [token for token in ids if 0 <= token < vocab_size]
    for token in sorted(set(ids) - set(usable)):
        notify(f"EOS id {token} lies outside the vocabulary of {vocab_size} and is left out")
    generation = Config(generation_config, file="generation_config.json")
    defaults = sampling_defaults(generation if generation_config else config, notify)
    return TextAssets({name: text.encode() for name, text in texts.items()}, usable, defaults)


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise BuildError(f"{path} is not UTF-8 text: {error}") from None


def _tokenizer_settings(folder: Path) -> dict[str, Any]:
    """tokenizer_config.json, with the special tokens and templates that lie in other files."""
    settings = read_optional_json(folder / "tokenizer_config.json")
    for name, token in read_optional_json(folder / "special_tokens_map.json").items():
        if settings.get(name) is None:
            settings[name] = token
    paths = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if paths:
        if (folder / "chat_template.jinja").exists():
            paths["default"] = folder / "chat_template.jinja"
        settings["chat_template"] = [
            {"name": name, "template": _read_text(path)} for name, path in paths.items()
        ]
    return settings


def _with_llama_spaces(definition: str, settings: dict[str, Any]) -> str:
    """For a LlamaTokenizer, transformers takes the rule for leading spaces from the settings."""
    if settings.get("tokenizer_class") not in ("LlamaTokenizer", "LlamaTokenizerFast"):
        return definition
    fields = json.loads(definition)
    if not fields["model"].get("byte_fallback"):  # a byte-level vocabulary under the wrong class
        return definition
    scheme = "always" if settings.get("legacy") else "first"
    if settings.get("add_prefix_space") is False:
        scheme = "never"
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    return json.dumps(fields | {"normalizer": None, "pre_tokenizer": spaces}, ensure_ascii=False)


def _eos_ids(fields: dict[str, Any], file_name: str) -> list[int]:
    value = fields.get("eos_token_id")
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if any(type(token) is not int for token in ids):
        raise BuildError(
            f"{file_name}: eos_token_id = {json.dumps(value)} must be an integer or a list of them"
        )
    return list(ids)


def _tokenizer_eos_ids(definition: str, settings: dict[str, Any]) -> list[int]:
    try:
        tokenizer = Tokenizer.from_str(definition)
    except Exception as error:  # tokenizers raises nothing narrower
        raise BuildError(f"tokenizer.json cannot be loaded: {error}") from None
    token = settings.get("eos_token")
    text = token.get("content") if isinstance(token, dict) else token
    found = tokenizer.token_to_id(text) if isinstance(text, str) else None
    return [] if found is None else [found]
