"""Tells whether a reference is the very checkpoint that an engine was built from."""

from pathlib import Path
from typing import Any

from trtstack.engine import Engine, is_engine
from trtstack.support.progress import show_notice
from trtstack_builder.checkpoint.origin import hashes_of
from trtstack_builder.checkpoint.source import locate

_IDENTIFYING = ("sha256", "revision")  # of a folder, and of a hub model


def check_origin(engine: Engine, reference: Path, *, is_named: bool) -> None:
    """Another is refused, unless the user named it: then the comparison may be meant."""
    source = engine.config["source"]
    is_prequantized = "quant_method" in engine.config["pretrained_config"]["quantization"]
    if is_prequantized or not reference.exists():  # a hub model is fetched at the engine's commit
        return
    if "sha256" not in source and not is_named:
        show_notice(
            f"the engine is too old to tell whether {reference} has changed since it was built"
        )
    if not _differs(source, reference):
        return
    if not is_named:
        raise ValueError(
            f"the reference is another: {reference} has changed since the engine was built from "
            "it. Rebuild the engine, or name the model to compare it with in --reference"
        )
    show_notice(f"the reference is another checkpoint than the engine's: {reference}")


def _differs(source: dict[str, Any], reference: Path) -> bool:
    if is_engine(reference):
        theirs = Engine.open(reference).config["source"]
    else:
        theirs = {"sha256": hashes_of(locate(reference, None))} if "sha256" in source else {}
    return any(source.get(k) and theirs.get(k) and source[k] != theirs[k] for k in _IDENTIFYING)
