"""Made the engines in version-N/, which every later release must open. Never make them again.

To add some, run `PYTHONPATH=tests python tests/compatibility/make_engines.py FOLDER NAME...`.
The soak tests use these engines too.
"""

import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from support.checkpoints import edit_json, save_tiny_checkpoint
from support.retrievers import TEXTS, save_embedder, their_embeddings
from trtstack import LLM, SamplingParams
from trtstack_builder import BuildOptions, build_engine, passes

END = "<|end|>"
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}" + END + "{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
CONVERSATION = [{"role": "user", "content": "Which old engines must still open? Every one, ça va."}]
SHORT_CONVERSATION = [{"role": "user", "content": "And short ones?"}]
SMALL = {
    "vocab_size": 257,
    "eos_token_id": 256,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "tie_word_embeddings": True,
}
EXPERTS = {"hidden_size": 64, "num_experts": 3, "num_experts_per_tok": 2}
# Between them they have every operation, both integer layouts, and two KV groups.
ENGINES = {
    "experts-int4": ("qwen3_moe", EXPERTS | {"moe_intermediate_size": 32}, {"qformat": "int4"}),
    "windows-int8-tp2": ("gemma2", {"hidden_size": 32}, {"qformat": "int8", "tp_size": 2}),
}
# Version 1's has only the long factors. Version 2's has both.
LONGROPE = {
    "hidden_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "original_max_position_embeddings": 64,
    "rope_scaling": {
        "type": "longrope",
        "short_factor": [1 + pair / 6 for pair in range(6)],
        "long_factor": [1 + 2 * pair for pair in range(6)],
    },
}
# Between them they have the operations and fields that version 2 added.
NARROW = {"hidden_size": 32, "layer_types": ["sliding_attention", "full_attention"]}
VERSION_2_ENGINES = {
    "sigmoid-experts-int8": (
        "glm4_moe",
        {"hidden_size": 32, "n_shared_experts": 1},
        {"qformat": "int8"},
    ),
    "whole-norms-tp2": ("olmo3", NARROW, {"tp_size": 2}),
    "position-scale": ("ministral3", {"hidden_size": 32}, {}),
    "delta-net-tp2": (
        "qwen3_next",
        {"hidden_size": 32, "layer_types": ["linear_attention", "full_attention"]}
        | {"linear_key_head_dim": 16, "num_experts": 3, "moe_intermediate_size": 16}
        | {"shared_expert_intermediate_size": 16},
        {"tp_size": 2},
    ),
    "mamba2": (
        "nemotron_h",
        {"hidden_size": 32, "hybrid_override_pattern": "M*E", "ssm_state_size": 16}
        | {"mamba_head_dim": 16, "moe_intermediate_size": 16},
        {},
    ),
    "unfused": ("gemma3_text", NARROW | {"final_logit_softcapping": 8.0}, {}),
}
RECIPES = ENGINES | VERSION_2_ENGINES | {"longrope": ("phi3", LONGROPE, {})}


def save_byte_tokenizer(folder):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([END])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": END}))
    (folder / "chat_template.jinja").write_text(TEMPLATE)


def observe(engine, conversation=CONVERSATION):
    """A conversation's tokens, and the log-probability of each after those before it."""
    with LLM(engine, num_threads=1) as llm:
        [output] = llm.chat(conversation, SamplingParams(max_tokens=1, prompt_logprobs=0))
    tokens = output.prompt_token_ids
    scored = zip(tokens[1:], output.prompt_logprobs[1:], strict=True)
    return {"tokens": tokens, "logprobs": [round(row[token].logprob, 4) for token, row in scored]}


def make_encoder(engine):
    """Its embeddings are sentence-transformers'."""
    sizes = {"num_hidden_layers": 1, "intermediate_size": 128}
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = save_embedder(Path(scratch), "Bert", "mean", **sizes)
        build_engine(checkpoint, engine, BuildOptions(qformat="int8"))
        rows = their_embeddings(checkpoint, TEXTS[:2]).astype(float).round(4)
    source = {"model": "tiny-bert", "revision": None, "random_weights": False}
    edit_json(engine / "config.json", source=source)
    expected = dict(zip(TEXTS[:2], rows.tolist(), strict=True))
    engine.with_suffix(".json").write_text(json.dumps(expected) + "\n")


def main(destination, names):
    for name in names:
        if name == "encoder-int8":
            make_encoder(destination / name)
            continue
        family, config, options = RECIPES[name]
        with tempfile.TemporaryDirectory() as scratch:
            checkpoint = Path(scratch, family)
            save_tiny_checkpoint(checkpoint, family, dtype="float16", **SMALL, **config)
            save_byte_tokenizer(checkpoint)
            options = BuildOptions(tokens_per_block=16, **options)
            with mock.patch.object(passes, "FUSIONS", () if name == "unfused" else passes.FUSIONS):
                engine = build_engine(checkpoint, destination / name, options).path
        source = {"model": f"tiny-{family}", "revision": None, "random_weights": False}
        edit_json(engine / "config.json", source=source)  # in place of a temporary path
        (destination / f"{name}.json").write_text(json.dumps(observe(engine)) + "\n")
        if name == "longrope":
            short = observe(engine, SHORT_CONVERSATION)
            (destination / f"{name}-short.json").write_text(json.dumps(short) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2:])
