"""Copies an engine, with other limits if they are given. Nothing is compiled again."""

import json
import shutil
from pathlib import Path
from typing import Any

from trtstack_builder.engine import directory
from trtstack_builder.engine.config import write_config
from trtstack_builder.errors import BuildError, Notify
from trtstack_builder.options import BuildOptions, flag_of
from trtstack_builder.pipeline.build import as_build_errors

# The options that only config.json holds, except on the tensorrt target.
LIMITS = ("max_seq_len", "max_batch_size", "max_num_tokens", "tokens_per_block")
STORED = (*LIMITS, "gather_context_logits", "gather_generation_logits")


def copy_engine(
    engine: Path, output_dir: str | Path, stored: dict[str, Any], notify: Notify
) -> Path:
    """`engine` has been verified. On any failure, `output_dir` stays as it was."""
    BuildOptions(**stored)  # checks the values
    destination = Path(output_dir).expanduser().resolve()
    with as_build_errors(engine, output_dir):
        config = json.loads((engine / directory.CONFIG_NAME).read_bytes())
        changed = _with_settings(config, stored)
        if destination.exists() and destination.samefile(engine):
            if changed["build_config"] != config["build_config"]:
                raise BuildError(f"{destination} is the engine to copy: choose another folder")
            return destination
        files = [engine / name for name in config["files"] if (engine / name).is_file()]
        directory.check_destination(destination)
        directory.check_free_space(destination, sum(file.stat().st_size for file in files))
        with directory.staged(destination, [engine, *files], notify, durable=True) as staging:
            for file in files:
                shutil.copyfile(file, staging / file.name)
            write_config(staging, changed)
    return destination


def _with_settings(config: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    old, positions = config["build_config"], config["pretrained_config"]["max_position_embeddings"]
    new = old | stored
    if "max_num_tokens" not in stored:
        new["max_num_tokens"] = max(old["max_num_tokens"], stored.get("max_batch_size", 0))
    if new["max_seq_len"] > positions:
        raise BuildError(
            f"--max-seq-len {new['max_seq_len']} exceeds the model's {positions} positions"
        )
    if config["target"] == "tensorrt" and (moved := [n for n in LIMITS if new[n] != old[n]]):
        raise BuildError(
            f"a tensorrt engine is compiled for its {flag_of(moved[0])}: "
            f"build it again from {config['source']['model']}"
        )
    given = {name: was or name in stored for name, was in config.get("given_limits", {}).items()}
    source = {"readable_by": "all", **config["source"]}  # its modes are the original's anyway
    changes = {"build_config": new, "source": source} | ({"given_limits": given} if given else {})
    return config | changes
