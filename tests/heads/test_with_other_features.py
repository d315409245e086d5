"""An engine with a head speculates by default, so every other feature meets it."""

import shutil

import numpy as np
import pytest

import trtstack.executor as trtllm
from heads import checks
from heads.seeded import seeded
from support.checkpoints import edit_tensors
from trtstack import LLM, SamplingParams

KINDS = [
    "speculators_eagle3",
    pytest.param("speculators_dflash", marks=pytest.mark.slow),
    "mtp_qwen3_5",
    pytest.param("mtp_deepseek_v32", marks=pytest.mark.slow),
]


def forbid_33(request_id, logits, token_ids, stream_ptr, client_id):
    logits[:, :, 33] = -float("inf")


def answers_of(llm):
    """Of one batch, in which some sequences get drafts and others must not."""
    usual = {"logit_bias": dict.fromkeys((30, 33, 62), 50), "max_tokens": 20, "logprobs": 1}
    usual |= {"seed": 1}
    cases = [
        (40, {"use_beam_search": True, "n": 3, "seed": None, "logprobs": None}),
        (9, {"logits_processor": forbid_33}),
        (35, {"n": 3}),
        (37, {"prompt_logprobs": 1}),
        (5, {"max_tokens": 1}),
        (5, {"max_tokens": 2}),
        (70, {"max_tokens": None}),
        (95, {"max_tokens": None}),
        (7, {"no_repeat_ngram_size": 4, "max_tokens": 12}),
        (7, {"stop_token_ids": [62], "min_tokens": 6}),
    ]
    prompts = [checks.prompt_of(length, seed) for seed, (length, _) in enumerate(cases)]
    results = llm.generate(prompts, [SamplingParams(**usual | own) for _, own in cases])
    return [
        (each.prompt_logprobs, [(o.token_ids, o.cumulative_logprob) for o in each.outputs])
        for each in results
    ]


@pytest.mark.parametrize("name", KINDS)
def test_requests_of_every_kind_and_a_disk_cache(name, head_engine, tmp_path):
    with LLM(head_engine(name, with_head=False), max_seq_len=96) as llm:
        expected = answers_of(llm)
    cache = trtllm.KvCacheConfig(disk_cache_path=str(tmp_path), max_tokens=512)
    for speculation in (checks.ALWAYS, None, checks.ALWAYS):  # each finds the last one's blocks
        options = {"speculative_config": speculation, "kv_cache_config": cache}
        with LLM(head_engine(name), max_seq_len=96, **options) as llm:
            assert answers_of(llm) == expected
            stats = llm.executor.get_latest_iteration_stats()[-1]
    assert stats.spec_decoding_stats.num_accepted_tokens > 0
    assert stats.kv_cache_stats.reused_blocks >= 8


@pytest.mark.parametrize("name", ["qwen3_5", pytest.param("qwen3_5_moe", marks=pytest.mark.slow)])
def test_mtp_beside_a_vision_tower(name, seeing_checkpoint, engine_for, tmp_path):
    from support.vision import conversation

    folder = shutil.copytree(seeing_checkpoint(name), tmp_path / "model")

    def add_mtp(tensors):
        attending = next(key for key in tensors if "language_model" in key and "q_proj" in key)
        layer = attending.partition("self_attn")[0]
        width = tensors[attending].shape[1]
        for key in [key for key in tensors if key.startswith(layer)]:
            tensors[key.replace(layer, "mtp.layers.0.")] = tensors[key]
        shapes = dict.fromkeys(("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"), (width,))
        for part, shape in (shapes | {"fc": (width, 2 * width)}).items():
            tensors[f"mtp.{part}.weight"] = seeded(part, shape)

    edit_tensors(folder, add_mtp)
    params = SamplingParams(
        temperature=1, seed=1, max_tokens=20, logprobs=2, logit_bias=dict.fromkeys((30, 33), 50)
    )
    answers = []
    for mtp in (False, True):
        with LLM(
            engine_for(folder, mtp=mtp), speculative_config=checks.ALWAYS if mtp else None
        ) as llm:
            [output] = llm.chat(conversation(), params)[0].outputs
            totals = llm.executor.get_latest_iteration_stats()[-1].spec_decoding_stats
        answers.append((output.token_ids, output.cumulative_logprob))
    assert answers[0] == answers[1]
    assert totals.num_draft_tokens > totals.num_accepted_tokens > 0


@pytest.mark.parametrize("name", ["mtp_deepseek_v3", "speculators_eagle3"])
def test_a_checkpoint_in_block_fp8(name, head_folders, engine_for, tmp_path):
    """As DeepSeek publishes it: the MTP layer is quantized, but for its first projection."""
    from safetensors.torch import load_file

    from importers.test_block_formats import is_projection, quantized_by_transformers

    def is_fp8(key):
        return is_projection(key) and "eh_proj" not in key

    model, head = head_folders(name)
    quantized_by_transformers(model, folder := tmp_path / "fp8", is_fp8)
    engine = engine_for(folder, **head)
    checks.check_same_bits(engine, engine_for(folder))

    stored = load_file(folder / "model.safetensors")

    def decode(tensors):
        for key in filter(is_fp8, tensors):
            scales = np.kron(stored[f"{key}_scale_inv"].numpy(), np.ones((128, 128), np.float32))
            rows, columns = stored[key].shape
            tensors[key] = stored[key].float().numpy() * scales[:rows, :columns]

    edit_tensors(decoded := shutil.copytree(model, tmp_path / "decoded"), decode)
    found, wanted = (checks.guess(name, each, 1) for each in (engine, engine_for(decoded, **head)))
    np.testing.assert_allclose(found[1], wanted[1], atol=0.05)
