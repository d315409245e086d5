"""A Llama of any size with random bfloat16 values, and what a command on it costs. Needs Linux."""

import json
import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import click
import ml_dtypes
import numpy as np
from safetensors.numpy import save_file


@dataclass(frozen=True)
class Sizes:
    vocabulary: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int


def grow_checkpoint(folder: Path, sizes: Sizes, layers: int) -> int:
    """Writes the shards that are not there yet. Returns the number of parameters."""
    hidden, kv_width = sizes.hidden, sizes.hidden // sizes.heads * sizes.kv_heads
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (kv_width, hidden),
        "self_attn.v_proj": (kv_width, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (sizes.intermediate, hidden),
        "mlp.up_proj": (sizes.intermediate, hidden),
        "mlp.down_proj": (hidden, sizes.intermediate),
    }
    shards = {"model": {"embed_tokens": (sizes.vocabulary, hidden), "norm": (hidden,)}}
    shards |= {f"model.layers.{n}": layer for n in range(layers)}
    noise = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(ml_dtypes.bfloat16)
    weight_map, parameters = {}, 0
    for prefix, shapes in shards.items():
        path = folder / f"shard-{prefix}.safetensors"
        named = {f"{prefix}.{name}.weight": shape for name, shape in shapes.items()}
        if not path.exists():
            save_file({name: np.resize(noise, shape) for name, shape in named.items()}, path)
        weight_map |= dict.fromkeys(named, path.name)
        parameters += sum(int(np.prod(shape)) for shape in shapes.values())
    config = {
        "model_type": "llama",
        "vocab_size": sizes.vocabulary,
        "hidden_size": hidden,
        "intermediate_size": sizes.intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.kv_heads,
        "tie_word_embeddings": True,
    }
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(config))
    return parameters


def measure(*arguments: str | Path) -> tuple[int, float]:
    """Of `trtstack ARGUMENTS`: its peak resident bytes, mapped files included, and CPU seconds."""
    before, peak = os.times(), 0
    command = [sys.executable, "-m", "trtstack", *arguments]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as child:
        while child.poll() is None:  # getrusage's peak would count this process's too
            if found := re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{child.pid}/status").read_text()):
                peak = 1024 * int(found[1])
            time.sleep(0.02)
    if child.returncode:
        raise click.ClickException(f"trtstack {arguments[0]} failed")
    after = os.times()
    return peak, sum(after[2:4]) - sum(before[2:4])  # the children's user and system time
