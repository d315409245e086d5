"""The unquantized model, as a float32 cpu engine: it writes sample text, and sets the standard."""

import dataclasses
from pathlib import Path

from trtstack.engine import Engine, is_engine
from trtstack_builder import BuildOptions, build_engine
from trtstack_builder.build import outline_build
from trtstack_builder.errors import Progress

_SHAPE = ("architecture", "vocab_size", "hidden_size", "num_hidden_layers")


def open_reference(
    model: str | Path, revision: str | None, positions: int, folder: Path, progress: Progress
) -> Engine:
    """`model` is an engine, or a checkpoint to build in `folder`.

    `positions` is the ceiling of the engine under test, which picks LongRoPE's factors.
    """
    if is_engine(Path(model).expanduser()):
        engine = Engine.open(Path(model).expanduser())
        if any(engine.config["pretrained_config"]["quantization"].values()):
            raise _not_unquantized(model)
        return engine
    options = BuildOptions(dtype="float32", revision=revision)
    if (outline := outline_build(model, folder, options)).is_prequantized:
        raise _not_unquantized(model)
    options = dataclasses.replace(options, max_seq_len=min(positions, outline.dims.max_positions))
    built = build_engine(model, folder, options, renamed(progress, "Building the reference"))
    return Engine.open(built.path)


def check_same_model(engine: Engine, reference: Engine) -> None:
    for name in _SHAPE:
        ours, theirs = (each.config["pretrained_config"].get(name) for each in (engine, reference))
        if ours != theirs:
            raise ValueError(f"the reference is another model: its {name} is {theirs}, not {ours}")


def renamed(progress: Progress, stage: str) -> Progress:
    return lambda _, done, total: progress(stage, done, total)


def _not_unquantized(model: str | Path) -> ValueError:
    return ValueError(f"{model} is itself quantized: name the unquantized model with --reference")
