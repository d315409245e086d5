"""Writes a dense Qwen3.5 with random weights as a float16 GGUF, for llama-quantize and the peers.

It needs llama.cpp's gguf package. The model has no tokenizer.
"""

import json
from pathlib import Path
from typing import Any

import click
import gguf
import numpy as np


def shapes_of_layer(config: dict[str, Any], index: int) -> dict[str, tuple[int, ...]]:
    hidden, wide, head = (config[key] for key in ("hidden_size", "intermediate_size", "head_dim"))
    shapes: dict[str, tuple[int, ...]] = {
        "attn_norm.weight": (hidden,),
        "post_attention_norm.weight": (hidden,),
        "ffn_gate.weight": (wide, hidden),
        "ffn_up.weight": (wide, hidden),
        "ffn_down.weight": (hidden, wide),
    }
    if (index + 1) % config["full_attention_interval"] == 0:
        queries, keys = (head * config[f"num_{kind}_heads"] for kind in ("attention", "key_value"))
        return shapes | {
            "attn_q.weight": (2 * queries, hidden),
            "attn_k.weight": (keys, hidden),
            "attn_v.weight": (keys, hidden),
            "attn_output.weight": (hidden, queries),
            "attn_q_norm.weight": (head,),
            "attn_k_norm.weight": (head,),
        }
    heads, size = config["linear_num_value_heads"], config["linear_value_head_dim"]
    mixed = (2 * config["linear_num_key_heads"] + heads) * size
    return shapes | {
        "attn_qkv.weight": (mixed, hidden),
        "attn_gate.weight": (heads * size, hidden),
        "ssm_conv1d.weight": (mixed, config["linear_conv_kernel_dim"]),
        "ssm_dt.bias": (heads,),
        "ssm_a": (heads,),
        "ssm_beta.weight": (heads, hidden),
        "ssm_alpha.weight": (heads, hidden),
        "ssm_norm.weight": (size,),
        "ssm_out.weight": (hidden, heads * size),
    }


def describe(writer: Any, config: dict[str, Any]) -> None:
    rope = config["rope_parameters"]
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(int(config["head_dim"] * rope["partial_rotary_factor"]))
    writer.add_rope_dimension_sections([*rope["mrope_section"], 0])
    writer.add_full_attention_interval(config["full_attention_interval"])
    writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    writer.add_ssm_state_size(config["linear_key_head_dim"])
    writer.add_ssm_group_count(config["linear_num_key_heads"])
    writer.add_ssm_time_step_rank(config["linear_num_value_heads"])
    writer.add_ssm_inner_size(config["linear_num_value_heads"] * config["linear_value_head_dim"])


@click.command(help=__doc__)
@click.argument("config_json", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("output", type=click.Path(dir_okay=False, path_type=Path))
def main(config_json: Path, output: Path) -> None:
    config = json.loads(config_json.read_text())["text_config"]
    hidden, table = config["hidden_size"], (config["vocab_size"], config["hidden_size"])
    shapes: dict[str, tuple[int, ...]] = {
        "token_embd.weight": table,
        "output_norm.weight": (hidden,),
    }
    if not config.get("tie_word_embeddings"):
        shapes["output.weight"] = table
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"blk.{index}.{name}": s for name, s in shapes_of_layer(config, index).items()}
    describe(writer := gguf.GGUFWriter(output, "qwen35"), config)
    noise = np.random.default_rng(0).standard_normal(1_000_003, np.float32)
    for name, shape in shapes.items():
        if len(shape) == 1:
            writer.add_tensor(name, np.full(shape, -1 if "ssm_a" in name else 1, np.float32))
        else:
            dtype = np.float32 if "conv1d" in name else np.float16
            writer.add_tensor(name, np.resize((noise * shape[1] ** -0.5).astype(dtype), shape))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
