"""Makes a tokenizer from the files that came before tokenizer.json."""

from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.checkpoint.small_files import SmallFiles
from trtstack_builder.checkpoint.tokenizer_kinds import (
    GPT2,
    QWEN2,
    Kind,
    set_sentencepiece_spaces,
)
from trtstack_builder.errors import BuildError

_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def convert_vocabulary(files: SmallFiles, settings: Config, kind: Kind) -> Tokenizer | None:
    """None if the folder has no such files."""
    if (path := files.path("tokenizer.model")) is not None:
        return _from_sentencepiece(path, settings)
    if files.folder.has("vocab.json") or files.folder.has("merges.txt"):
        return _from_merges(files, kind)
    return None


def _from_merges(files: SmallFiles, kind: Kind) -> Tokenizer:
    vocabulary, text = files.json("vocab.json").fields, files.text("merges.txt")
    if not vocabulary or text is None:
        raise _unconvertible("vocab.json and merges.txt", "one of them is missing")
    if kind not in (GPT2, QWEN2):  # only the class tells how text is split into words
        raise _unconvertible(
            "vocab.json", "tokenizer_class is neither GPT2Tokenizer nor Qwen2Tokenizer"
        )
    lines = [line for line in text.split("\n") if line.strip() and not line.startswith("#version")]
    try:
        merges = [(left, right) for left, right in map(str.split, lines)]
        if not all(left + right in vocabulary for left, right in merges):
            raise ValueError("a merge gives a token that the vocabulary lacks")
        tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    except Exception as error:  # the library raises nothing narrower
        raise _unconvertible("vocab.json and merges.txt", error) from None
    tokenizer.decoder = decoders.ByteLevel()
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind is GPT2)
    tokenizer.pre_tokenizer = as_bytes
    if kind is QWEN2:
        words = pre_tokenizers.Split(Regex(_QWEN2_WORDS), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _from_sentencepiece(path: Path, settings: Config) -> Tokenizer:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    content = path.read_bytes()
    try:
        model = ModelProto.FromString(content)
    except Exception:  # protobuf's DecodeError
        model = ModelProto()
    trainer, cleaning, types = model.trainer_spec, model.normalizer_spec, ModelProto.SentencePiece
    if not model.pieces or not model.HasField("normalizer_spec"):
        raise _unconvertible(path, "it is damaged, or not SentencePiece's")
    cleans = cleaning.precompiled_charsmap or cleaning.remove_extra_whitespaces
    if trainer.model_type != trainer.BPE or cleans or trainer.treat_whitespace_as_suffix:
        raise _unconvertible(path, "it is not plain BPE over unnormalized text")
    ids = {piece.piece: index for index, piece in enumerate(model.pieces)}
    # SentencePiece joins whichever neighbours give the piece with the highest score.
    ranked = sorted((p for p in model.pieces if p.type == types.NORMAL), key=lambda p: -p.score)
    splits = ((p.piece[:cut], p.piece[cut:]) for p in ranked for cut in range(1, len(p.piece)))
    merges = [(left, right) for left, right in splits if left in ids and right in ids]
    tokenizer = Tokenizer(
        models.BPE(
            ids,
            merges,
            unk_token=trainer.unk_piece,
            fuse_unk=True,
            byte_fallback=trainer.byte_fallback,
        )
    )
    set_sentencepiece_spaces(tokenizer, settings, cleaning.add_dummy_prefix)
    tokenizer.add_tokens(
        [
            AddedToken(piece.piece, normalized=False, special=piece.type != types.USER_DEFINED)
            for piece in model.pieces
            if piece.type in (types.UNKNOWN, types.CONTROL, types.USER_DEFINED)
        ]
    )
    return tokenizer


def _unconvertible(what: str | Path, reason: object) -> BuildError:
    return BuildError(
        f"there is no tokenizer.json, and {what} cannot stand in for it: {reason}. "
        "Name a model that has one with --tokenizer"
    )
