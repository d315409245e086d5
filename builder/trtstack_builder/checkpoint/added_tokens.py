"""The special and added tokens that the files beside a tokenizer's vocabulary list."""

import re
from typing import Any

from tokenizers import AddedToken, Tokenizer, processors

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.checkpoint.small_files import SmallFiles
from trtstack_builder.errors import Notify

_LISTED = "added_tokens_decoder"  # settings that have it outrank the two older files
_EXTRA, _ADDITIONAL = "extra_special_tokens", "additional_special_tokens"  # its older name
_NAMED = tuple(f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def with_special_tokens_map(settings: Config, files: SmallFiles) -> Config:
    if _LISTED in settings.fields:
        return settings
    older = files.json("special_tokens_map.json")
    _special_tokens(older)  # so that a fault is named with its own file
    own = {_ADDITIONAL: tokens} if (tokens := settings.get(_ADDITIONAL)) else {}
    return Config(settings.fields | older.fields | own, file=settings.file)


def id_of(tokenizer: Tokenizer, settings: Config, name: str) -> int | None:
    value = settings.get(name)
    return tokenizer.token_to_id(_token(value, settings, name).content) if value else None


def add_listed_tokens(
    tokenizer: Tokenizer, settings: Config, files: SmallFiles, notify: Notify
) -> bool:
    """Returns whether there were any that the tokenizer lacked, or had with other flags."""
    known, special = tokenizer.get_added_tokens_decoder(), _special_tokens(settings)
    special_texts = {token.content for token in special}
    if _LISTED in settings.fields:
        listed = _listed_tokens(settings.section(_LISTED))
    else:
        listed = _older_tokens(files.json("added_tokens.json"), special_texts) | known
    new = [
        token for index, token in sorted(listed.items()) if repr(token) != repr(known.get(index))
    ]
    for token in new:
        token.special |= token.content in special_texts
    texts = {token.content for token in (*known.values(), *new)}
    new += [token for token in special if token.content not in texts]
    tokenizer.add_tokens(new)
    for index, token in sorted(listed.items()):
        if (given := tokenizer.token_to_id(token.content)) != index:
            notify(
                f"{token.content!r} is listed as token {index}, but is {given}, as in transformers"
            )
            break
    return bool(new)


def add_ends_to_prompts(tokenizer: Tokenizer, settings: Config) -> None:
    """For a converted tokenizer. A tokenizer.json says this itself, and outranks the settings."""
    ends = {
        end: index
        for end in ("bos", "eos")
        if settings.flag(f"add_{end}_token", False)
        and (index := id_of(tokenizer, settings, f"{end}_token")) is not None
    }
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[part for part in ("bos", "$A", "eos") if part in ends or part == "$A"],
        special_tokens=[
            {"id": end, "ids": [index], "tokens": [tokenizer.id_to_token(index)]}
            for end, index in ends.items()
        ],
    )


def _special_tokens(settings: Config) -> list[AddedToken]:
    """In the order in which transformers gives them ids."""
    named = [(name, settings.get(name)) for name in _NAMED]
    named += [
        (name, value)
        for name, value in settings.fields.items()
        if re.fullmatch(r"(?!add_).*_token", name)
        and name not in _NAMED
        and isinstance(value, str | dict)
    ]
    for name in (_EXTRA, _ADDITIONAL):
        values = settings.get(name, [])
        if not isinstance(values, list | dict):
            raise settings.error(name, "must be a list of tokens")
        named += [(name, v) for v in (values.values() if isinstance(values, dict) else values)]
        if values and isinstance(values, list):  # the first list hides the second
            break
    return [_token(value, settings, name, special=True) for name, value in named if value]


def _listed_tokens(section: Config) -> dict[int, AddedToken]:
    for index in section.fields:
        if not index.isdecimal() or len(index) > 10:
            raise section.error(index, "must be listed under its id")
    return {int(index): _token(value, section, index) for index, value in section.fields.items()}


def _older_tokens(file: Config, special: set[str]) -> dict[int, AddedToken]:
    return {
        file.size(text, least=0): _token(text, file, text, special=text in special)
        for text in file.fields
    }


def _token(value: Any, file: Config, name: str, **given: bool) -> AddedToken:
    """`value` is a token's text, or an object of that and its flags."""
    fields = value if isinstance(value, dict) else {"content": value}
    flags = {flag: fields[flag] for flag in _FLAGS if fields.get(flag) is not None} | given
    if fields.get("content"):
        try:
            return AddedToken(fields["content"], **flags)
        except (TypeError, UnicodeError):
            pass
    raise file.error(name, "is not a token")
