"""Prints the peak memory and the time of uncalibrated builds, as a checkpoint gains layers.

The checkpoint has Llama-3.2-1B's shapes, at 16 layers its 1.24 billion parameters, and random
bfloat16 values. Memory is the process's anonymous resident size, which leaves out mapped files,
read every 5 ms. It needs Linux, and 4 GB of temporary disk.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

VOCABULARY, HIDDEN, INTERMEDIATE, KV_WIDTH = 128256, 2048, 8192, 512
CONFIG = {
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": INTERMEDIATE,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
OUTER_SHAPES = {"embed_tokens": (VOCABULARY, HIDDEN), "norm": (HIDDEN,)}
LAYER_SHAPES = {
    "input_layernorm": (HIDDEN,),
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (KV_WIDTH, HIDDEN),
    "self_attn.v_proj": (KV_WIDTH, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "post_attention_layernorm": (HIDDEN,),
    "mlp.gate_proj": (INTERMEDIATE, HIDDEN),
    "mlp.up_proj": (INTERMEDIATE, HIDDEN),
    "mlp.down_proj": (HIDDEN, INTERMEDIATE),
}


def grow_checkpoint(folder: Path, layers: int) -> int:
    """Writes the shards that are not there yet. Returns the number of parameters."""
    noise = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(ml_dtypes.bfloat16)
    shards = {"model": OUTER_SHAPES} | {f"model.layers.{n}": LAYER_SHAPES for n in range(layers)}
    weight_map, parameters = {}, 0
    for prefix, shapes in shards.items():
        path = folder / f"shard-{prefix}.safetensors"
        named = {f"{prefix}.{name}.weight": shape for name, shape in shapes.items()}
        if not path.exists():
            save_file({name: np.resize(noise, shape) for name, shape in named.items()}, path)
        weight_map |= dict.fromkeys(named, path.name)
        parameters += sum(int(np.prod(shape)) for shape in shapes.values())
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(CONFIG | {"num_hidden_layers": layers}))
    return parameters


def measure_build(model: Path, engine: Path, flags: list[str]) -> tuple[int, float]:
    """Peak bytes, and CPU seconds."""
    command = [sys.executable, "-m", "trtstack", "build", model, "-o", engine, *flags]
    before, peak = os.times(), 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as build:
        while build.poll() is None:
            if found := re.search(
                r"RssAnon:\s+(\d+)", Path(f"/proc/{build.pid}/status").read_text()
            ):
                peak = max(peak, 1024 * int(found[1]))
            time.sleep(0.005)
    if build.returncode:
        raise click.ClickException("the build failed")
    after = os.times()
    return peak, sum(after[2:4]) - sum(before[2:4])  # the children's user and system time


@click.command(help=__doc__)
@click.option("--qformat", default="int4", show_default=True)
@click.option("--target", default="cpu", show_default=True)
def main(qformat: str, target: str) -> None:
    click.echo("| Layers | Parameters, millions | Peak memory, MB | CPU s |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        folder, flags = Path(name), ["--qformat", qformat, "--target", target]
        for layers in (1, 4, 16):
            parameters = grow_checkpoint(folder, layers)
            peak, seconds = measure_build(folder, folder / "engine", flags)
            click.echo(
                f"| {layers} | {parameters / 1e6:,.0f} | {peak / 1e6:,.0f} | {seconds:.1f} |"
            )


if __name__ == "__main__":
    main()
