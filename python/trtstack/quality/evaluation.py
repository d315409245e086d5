"""Measures an engine against its unquantized model, on text that it was not tuned on."""

import dataclasses
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from trtstack.engine import Engine
from trtstack.quality.corpus.windows import SHORTEST_WINDOW, Fingerprint, Window, read_windows
from trtstack.quality.distance import Distance, measure
from trtstack.quality.origin import check_origin
from trtstack.quality.reference import Reference, check_same_model, open_reference
from trtstack.quality.running import EVALUATION, check_it_runs, place_of, sample_windows
from trtstack.text.tokenizer import Tokenizer
from trtstack_builder.errors import Progress

WINDOWS, LENGTH = 6, 512
NO_TOKENIZER = "the model has no tokenizer.json to read a text file with: leave the file out"


@dataclass(frozen=True)
class Evaluation(Distance):
    reference: str
    text: str | None  # the file's name; None for the model's own samples
    windows: int
    length: int


def evaluate(
    engine_dir: str | Path,
    text: str | Path | None = None,
    reference: str | Path | None = None,
    *,
    windows: int = WINDOWS,
    length: int | None = None,
    progress: Progress | None = None,
) -> Evaluation:
    """`reference` is a model or an unquantized engine; by default, the engine's own source."""
    engine, progress = Engine.open(engine_dir), progress or (lambda *_: None)
    length = length or min(LENGTH, engine.max_seq_len)
    if windows < 1 or not SHORTEST_WINDOW <= length <= engine.max_seq_len:
        raise ValueError(
            f"cannot score {windows} windows of {length} tokens: there must be at least one, of "
            f"{SHORTEST_WINDOW} to {engine.max_seq_len} tokens"
        )
    scored = None
    if text is not None:  # read first, so that a bad file fails at once
        tuned_on = Fingerprint.from_json(engine.config.get("tuned_on"))
        scored = read_windows(Path(text), tokenizer_of(engine), windows, length, tuned_on)
    model, revision = _source_of(engine) if reference is None else (reference, None)
    check_it_runs(engine, length)  # before the reference takes hours, or is even downloaded
    with tempfile.TemporaryDirectory(prefix="trtstack-reference-") as folder:
        positions = engine.config["pretrained_config"]["max_position_embeddings"]
        lends = reference is None and "tokenizer.json" in engine.files  # its source may have none
        tokenizer = str(engine.path) if lends else None
        standard = open_reference(model, revision, positions, Path(folder), progress, tokenizer)
        check_same_model(engine.config["pretrained_config"], standard)
        check_origin(engine, Path(model).expanduser(), is_named=reference is not None)
        if scored is None:
            with standard.writer() as writer:
                scored = sample_windows(writer, EVALUATION, windows, length, progress)
        return compare(engine, standard, scored, text, progress)


def compare(
    engine: Engine,
    reference: Reference,
    windows: list[Window],
    text: str | Path | None,
    progress: Progress,
) -> Evaluation:
    report = partial(progress, f"Scoring on {place_of(engine)}")
    distance = measure(engine, windows, reference.scored_logits(windows), report)
    return Evaluation(
        **dataclasses.asdict(distance),
        reference=reference.name,
        text=None if text is None else Path(text).name,
        windows=len(windows),
        length=len(windows[0]),
    )


def tokenizer_of(engine: Engine) -> Tokenizer:
    if "tokenizer.json" not in engine.config["files"]:
        raise ValueError(NO_TOKENIZER)
    return Tokenizer(engine.path)


def _source_of(engine: Engine) -> tuple[str, str | None]:
    source = engine.config["source"]
    if source.get("random_weights"):
        raise ValueError("the engine has random weights, so there is no model to compare it with")
    if Path(source["model"]).is_absolute() and not Path(source["model"]).exists():
        raise ValueError(
            f"the engine was built from {source['model']}, which is no longer there: "
            "name the unquantized model with --reference"
        )
    return source["model"], source.get("revision")
