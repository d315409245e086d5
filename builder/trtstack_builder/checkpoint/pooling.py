"""How a checkpoint embeds or scores texts. Its files are read as sentence-transformers does."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trtstack_builder.checkpoint.config import Config, read_json_value
from trtstack_builder.checkpoint.small_files import SmallFiles
from trtstack_builder.checkpoint.source import Source
from trtstack_builder.errors import BuildError
from trtstack_builder.options import INT32_MAX

ENCODER_TYPES = ("bert", "roberta", "xlm-roberta")
CLASSIFIER = "ForSequenceClassification"

_MODULES, _SETTINGS = "modules.json", "config_sentence_transformers.json"
_TRANSFORMER_FILES = ("sentence_bert_config.json", "sentence_xlm-roberta_config.json")
_CHAINS = {
    ("Transformer", "Pooling"): "embed",
    ("Transformer", "Pooling", "Normalize"): "embed",
    ("Transformer",): "score",
    ("Transformer", "LogitScore"): "score",
}
_OLD_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS = {"Identity": "identity", "Sigmoid": "sigmoid"}


@dataclass(frozen=True)
class Pooling:
    task: str  # "embed" or "score"
    mode: str  # "cls", "mean", "max" or "lasttoken"
    normalize: bool = False
    activation: str = "identity"  # of a score
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    include_prompt: bool = True  # in the mean or the maximum
    lower_case: bool = False
    dimensions: int | None = None  # that an embedding is cut to, unless a request says
    chat: dict[str, Any] | None = None  # the chat template's variables, if texts go through it

    # Only the build needs these.
    max_length: int | None = None
    answers: tuple[int, ...] = ()  # a score is the first one's logit, less that of any second
    sources: tuple[Path, ...] = ()

    def stored(self) -> dict[str, Any]:
        """For the engine's config.json."""
        fields = dataclasses.asdict(self)
        return {k: v for k, v in fields.items() if k not in ("max_length", "answers", "sources")}


def architecture_of(config: Config) -> str:
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and len(names) == 1 else ""


def read_pooling(source: Source, task: str) -> Pooling | None:
    """None for a model that generates. `task` is the user's choice, or "auto"."""
    config, files = source.config, SmallFiles(source.folder_with(_MODULES))
    is_encoder = config.get("model_type") in ENCODER_TYPES
    is_classifier = architecture_of(config).endswith(CLASSIFIER)
    if task == "generate" and not (is_encoder or is_classifier):
        return None
    if is_encoder:  # or an offline build would guess at what the hub's cache merely lacks
        files.folder.insist_on(_MODULES)
    modules = _read_modules(files)
    own = "score" if is_classifier else "embed" if is_encoder else None
    if modules:
        own = _CHAINS[tuple(modules)]
    if task != "auto" and own not in (None, task):
        raise BuildError(f"--task {task} is not possible: the checkpoint is made to {own}")
    if own is None and task == "auto":
        return None

    task = own or task
    settings = files.json(_SETTINGS) if modules else Config({})
    settings.choice("model_type", ("SentenceTransformer", "CrossEncoder"), "CrossEncoder")
    named = (files.json(name) for name in _TRANSFORMER_FILES if modules)
    transformer = next((each for each in named if each.fields), Config({}))
    if task == "embed":
        pooling = _embedder(modules, settings, is_encoder)
    else:
        pooling = _scorer(modules, settings, config, is_encoder)
    prompts, default = _prompts(settings)
    max_length = transformer.optional_size("max_seq_length") or _tokenizer_length(source)
    return dataclasses.replace(
        pooling,
        prompts=prompts,
        default_prompt_name=default,
        lower_case=transformer.flag("do_lower_case", False),
        chat=_chat_variables(transformer),
        max_length=max_length,
        sources=tuple(files.read),
    )


def _read_modules(files: SmallFiles) -> dict[str, Config]:
    """Each one's settings, by its class, in order."""
    if (path := files.path(_MODULES)) is None:
        return {}
    entries = read_json_value(path)
    if not (isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
        raise BuildError(f"{path} must hold a list of objects")
    names = [str(entry.get("type")) for entry in entries]
    kinds = tuple(
        n.rpartition(".")[2] if n.startswith("sentence_transformers.") else n for n in names
    )
    if kinds not in _CHAINS:
        supported = "; ".join(", ".join(chain) for chain in _CHAINS)
        raise BuildError(
            f"{_MODULES}: the modules {', '.join(kinds)} are not supported (supported: {supported})"
        )
    modules = {"Transformer": Config({})}
    Config(entries[0], "Transformer's ", _MODULES).refuse_unless(path="")
    for kind, entry in zip(kinds[1:], entries[1:], strict=True):
        folder = entry.get("path")
        if not isinstance(folder, str) or not folder.replace("_", "").isalnum():
            raise BuildError(
                f"{_MODULES}: {kind} has the path {folder!r}, which is no plain folder"
            )
        name = f"{folder}/config.json"
        if kind != "Normalize":
            files.folder.insist_on(name)
            if not files.folder.has(name):
                raise BuildError(f"{files.folder.name} is incomplete: it lacks {name}")
        modules[kind] = files.json(name)
    return modules


def _embedder(modules: dict[str, Config], settings: Config, is_encoder: bool) -> Pooling:
    pooling = modules.get(
        "Pooling", Config({"pooling_mode": "mean" if is_encoder else "lasttoken"})
    )
    old = [mode for name, mode in _OLD_MODES.items() if pooling.flag(name, False)]
    mode = pooling.get("pooling_mode", old or "mean")
    pooling = pooling.with_fields(
        pooling_mode=mode[0] if isinstance(mode, list) and len(mode) == 1 else mode
    )
    # A decoder's text may be cut into steps, and only its last token has seen all of it.
    modes = ("cls", "mean", "max", "lasttoken") if is_encoder else ("lasttoken",)
    modules.get("Normalize", Config({})).refuse_unless(module_input_name="sentence_embedding")
    return Pooling(
        "embed",
        pooling.choice("pooling_mode", modes, "mean"),
        normalize="Normalize" in modules,
        include_prompt=pooling.flag("include_prompt", True),
        dimensions=settings.optional_size("truncate_dim"),
    )


def _scorer(
    modules: dict[str, Config], settings: Config, config: Config, is_encoder: bool
) -> Pooling:
    answers: tuple[int, ...] = ()
    if head := modules.get("LogitScore"):
        last = config.size("vocab_size") - 1
        names = ["true_token_id", *(n for n in ["false_token_id"] if head.get(n) is not None)]
        answers = tuple(head.size(name, least=0, most=last) for name in names)
    elif architecture_of(config).endswith(CLASSIFIER):
        labels = len(config.section("id2label").fields) or config.size("num_labels", 2)
        if labels != 1:
            raise BuildError(f"the model has {labels} labels, but a score needs exactly one")
    elif modules:
        raise BuildError(f"{_MODULES} has no head, and the model is no {CLASSIFIER}")
    places = (
        (settings, "activation_fn"),
        (config.section("sentence_transformers"), "activation_fn"),
        (config, "sbert_ce_default_activation_function"),
    )
    file, name = next(((f, n) for f, n in places if f.get(n)), places[0])
    named = str(file.get(name, "torch.nn.Sigmoid"))
    activation = _ACTIVATIONS.get(named.rpartition(".")[2])
    if activation is None or not named.startswith("torch."):
        raise file.error(name, f"is not supported (supported: {', '.join(_ACTIVATIONS)})")
    return Pooling(
        "score", "cls" if is_encoder else "lasttoken", False, activation, answers=answers
    )


def _prompts(settings: Config) -> tuple[dict[str, str], str | None]:
    prompts = {name: text or "" for name, text in settings.section("prompts").fields.items()}
    if not all(isinstance(text, str) for text in prompts.values()):
        raise settings.error("prompts", "must hold text")
    if settings.get("default_prompt_name") is None:
        return prompts, None
    return prompts, settings.choice("default_prompt_name", prompts, "")


def _chat_variables(transformer: Config) -> dict[str, Any] | None:
    transformer.refuse_unless(query_length=None, document_length=None, query_expansion=None)
    for name in ("model", "config", "tokenizer", "processor"):
        transformer.refuse_unless(**{f"{name}_args": {}, f"{name}_kwargs": {}})
    processing = transformer.section("processing_kwargs")
    processing.refuse_unless(common={}, text={})
    modalities = transformer.section("modality_config")
    if modalities.get("message") is None:
        return None
    modalities.section("message").refuse_unless(format="flat")
    variables = processing.section("chat_template")
    variables.refuse_unless(max_length=None, restore_suffix=True, continue_final_message=False)
    return variables.fields


def _tokenizer_length(source: Source) -> int | None:
    """transformers writes a huge number for none."""
    length = (
        SmallFiles(source.tokenizer_files).json("tokenizer_config.json").get("model_max_length")
    )
    return length if type(length) is int and 0 < length <= INT32_MAX else None
