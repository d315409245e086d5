"""Writes the first inputs of fuzz_engine, from engines that the builder makes: make_seeds.py DIR"""

import json
import struct
import sys
import tempfile
from pathlib import Path
from unittest import mock

from trtstack.engine import Engine, rank_file
from trtstack_builder import BuildOptions, build_engine, passes

IMPORTED = Path(__file__).parents[1] / "importers" / "fixtures"
DECODER = {
    "vocab_size": 37,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 64,
}
ODD = DECODER | {"hidden_size": 14, "intermediate_size": 9, "head_dim": 6, "num_key_value_heads": 1}
GPT2 = {"vocab_size": 37, "n_embd": 18, "n_layer": 1, "n_head": 2, "n_positions": 64}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
WINDOWED = {"num_hidden_layers": 2, "sliding_window": 5, "query_pre_attn_scalar": 16}
SIGMOID = {"n_routed_experts": 4, "n_group": 2, "first_k_dense_replace": 0}
MODELS = [
    ("LlamaForCausalLM", ODD, {"dtype": "float32"}),
    ("LlamaForCausalLM", ODD, {"qformat": "int8", "kv_cache_dtype": "int8"}),
    ("LlamaForCausalLM", DECODER, {"qformat": "int4", "tp_size": 2}),
    ("GPT2LMHeadModel", GPT2, {"qformat": "fp8", "kv_cache_dtype": "fp8"}),
    ("Gemma2ForCausalLM", ODD | WINDOWED, {"dtype": "bfloat16"}),
    ("Qwen3MoeForCausalLM", DECODER | EXPERTS, {"qformat": "int4"}),
    ("Qwen3MoeForCausalLM", DECODER | EXPERTS, {"dtype": "float16", "tp_size": 2}),
    ("Glm4MoeForCausalLM", DECODER | EXPERTS | SIGMOID, {"dtype": "float16"}),
    ("Olmo3ForCausalLM", DECODER, {"dtype": "float16", "tp_size": 2}),
    ("Ministral3ForCausalLM", ODD, {"dtype": "float16"}),
]


def describe(folder, number):
    """In the form that engine_fuzzer.cpp reads."""
    engine, ranks = Engine.open(folder), []
    for rank in range(engine.world_size):
        [data_size] = struct.unpack_from("<Q", (folder / rank_file(rank)).read_bytes(), 24)
        plan = engine.read_plan(rank)
        permutes = any("permutation" in weight for weight in plan["weights"].values())
        fill = 0 if permutes else 3 * number + 2  # zeros, or noise
        sound = {"header_errors": [0] * 5, "missing_bytes": 0}
        ranks.append({"plan": plan, "data_size": data_size, "fill": fill, **sound})
    config = {key: engine.config[key] for key in ("format", "format_version", "build_config")}
    model = engine.config["pretrained_config"]
    config["pretrained_config"] = {k: model[k] for k in ("mapping", "max_position_embeddings")}
    return {"config": config, "ranks": ranks, "kernels": number}


def as_tensorrt(seed):
    [rank] = seed["ranks"]
    sizes = ("sm", "num_heads", "max_batch_size", "max_num_tokens", "max_seq_len", "max_kv_blocks")
    built = dict.fromkeys(sizes, 8) | dict.fromkeys(("flavour", "version", "rebuild_command"), "x")
    built |= {"dtype": "float16", "serialized": {"dtype": "uint8", "offset": 0, "size": 256}}
    plan = {key: rank["plan"][key] for key in ("vocab_size", "arena_bytes_per_row", "kv_groups")}
    plan |= {"target": "tensorrt", "logits_width": 48, "tensorrt": built}
    return seed | {"ranks": [rank | {"plan": plan}]}


def make_seeds(scratch):
    seeds = []

    def add(checkpoint, **options):
        built = build_engine(checkpoint, scratch / "engine", BuildOptions(**options))
        seeds.append(describe(built.path, len(seeds)))

    (checkpoint := scratch / "checkpoint").mkdir()
    for architecture, config, options in MODELS:
        text = json.dumps(config | {"architectures": [architecture]})
        (checkpoint / "config.json").write_text(text)
        add(checkpoint, random_weights=True, tokens_per_block=16, **options)
    for name in ("gptqmodel_act_order", "modelopt_int4_awq", "compressed_w4a16_asymmetric"):
        add(IMPORTED / name)
    with mock.patch.object(passes, "FUSIONS", ()):
        for family in ("cohere2", "gemma2", "qwen3"):
            (checkpoint / "config.json").write_text(json.dumps(ODD | {"model_type": family}))
            add(checkpoint, random_weights=True, tokens_per_block=16)
    return [*seeds, as_tensorrt(seeds[0])]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for number, seed in enumerate(make_seeds(Path(scratch))):
            Path(sys.argv[1], f"seed-{number}").write_text(json.dumps(seed, separators=(",", ":")))
