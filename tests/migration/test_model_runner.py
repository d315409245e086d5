"""`ModelRunnerCpp`, called as TensorRT-LLM's run.py calls it, and judged by transformers."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from api.scripted_model import PROMPT_IDS, SCRIPT
from trtstack.runtime import ModelRunnerCpp, SamplingConfig

PROMPTS = [torch.tensor(ids, dtype=torch.int32) for ids in ([1, 7, 9, 30, 4], [1, 100])]
END_ID, NEW = 319, 6
UNUSED = "encoder_input_ids max_attention_window_size sink_token_length stop_words_list lora_uids"
DEFAULTS = dict.fromkeys(UNUSED.split()) | {
    **{"temperature": 1.0, "top_k": 1, "top_p": 0.0, "min_p": 0.0, "random_seed": 0},
    **{"num_beams": 1, "length_penalty": 1.0, "early_stopping": 1, "no_repeat_ngram_size": None},
    **{"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0},
    **{"max_new_tokens": NEW, "end_id": END_ID, "pad_id": 0, "return_all_generated_tokens": False},
    **dict.fromkeys(["return_dict", "output_sequence_lengths", "output_log_probs"], True),
}


@pytest.fixture(scope="module")
def runner(engine_for, model):
    gathers = {"gather_context_logits": True, "gather_generation_logits": True}
    return ModelRunnerCpp.from_dir(
        engine_dir=engine_for(model, dtype="float32", **gathers),
        **{"rank": 0, "lora_dir": None, "lora_ckpt_source": "hf", "debug_mode": False},
        **{"max_batch_size": 2, "max_input_len": 5, "max_output_len": 8, "max_beam_width": 1},
        **{"gpu_weights_percent": 1, "is_enc_dec": False, "kv_cache_enable_block_reuse": False},
        **{"multi_block_mode": True, "enable_chunked_context": False, "num_threads": 1},
        **{"cross_kv_cache_fraction": None, "max_tokens_in_paged_kv_cache": 256},
        **{"use_variable_beam_width_search": False, "device_ids": [0], "cuda_graph_mode": None},
    )


@pytest.mark.parametrize("streaming", [False, True])
def test_outputs_are_transformers(runner, model, streaming):
    outputs = runner.generate(PROMPTS, streaming=streaming, output_cum_log_probs=True, **DEFAULTS)
    outputs = list(outputs)[-1] if streaming else outputs
    assert outputs["output_ids"].shape == (2, 1, 13) and outputs["output_ids"].dtype == torch.int32
    assert outputs["sequence_lengths"].tolist() == [[5 + NEW], [2 + NEW]]
    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    for row, prompt in enumerate(PROMPTS):
        ids, length = outputs["output_ids"][row, 0].long(), len(prompt)
        assert ids[:length].tolist() == prompt.tolist() and set(ids[length + NEW :].tolist()) == {
            END_ID
        }
        logits = reference(ids[None, : length + NEW - 1]).logits[0]
        best = logits[length - 1 :].log_softmax(-1).max(-1)
        assert ids[length : length + NEW].tolist() == best.indices.tolist()
        for ours, theirs in (
            (outputs["context_logits"][row], logits[:length]),
            (outputs["generation_logits"][row, 0], logits[length - 1 :]),
            (outputs["log_probs"][row, 0], best.values),
            (outputs["cum_log_probs"][row, 0], best.values.sum()),
        ):
            torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)


def test_sampled_sequences_follow_their_seed(runner):
    config = SamplingConfig(end_id=END_ID, pad_id=0, top_k=50, max_new_tokens=NEW, random_seed=3)
    first, again, other = (
        runner.generate(PROMPTS, sampling_config=config, num_return_sequences=2, **seed)
        for seed in ({}, {}, {"random_seed": 9})
    )
    assert first.shape == (2, 2, 13) and not first[0, 0].equal(first[0, 1])
    assert first.equal(again) and not first.equal(other)


def test_each_prompt_may_have_its_own_settings(runner):
    def sample(prompts, **given):
        return runner.generate(prompts, max_new_tokens=NEW, lora_uids=["-1"], **given)

    both = sample(PROMPTS, top_k=[1, 50], random_seed=torch.tensor([3, 4]), temperature=[2.0])
    assert both[0].equal(sample(PROMPTS[:1])[0])
    assert both[1].equal(sample(PROMPTS[1:], top_k=50, random_seed=4, temperature=2.0)[0])
    assert not both[1].equal(sample(PROMPTS[1:])[0])


def test_end_id_and_stop_words_end_their_own_rows(scripted_engine):
    runner = ModelRunnerCpp.from_dir(scripted_engine, num_threads=1)
    outputs = runner.generate(
        [PROMPT_IDS] * 2,
        **DEFAULTS | {"end_id": SCRIPT[4], "stop_words_list": [[SCRIPT[1:3]], []]},
    )
    assert isinstance(outputs["output_ids"], np.ndarray) and "context_logits" not in outputs
    assert (outputs["sequence_lengths"] - len(PROMPT_IDS)).tolist() == [[3], [4]]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"num_beams": 2}, "max_beam_width is 1"),
        ({"lora_uids": ["0"]}, "lora_uids has 0, which is no index"),
        ({"top_k": [1, 2, 3]}, "top_k has 3 values for 2 prompts"),
        ({"max_new_tokens": 9}, "exceed the limit of 13"),
        ({"bad_words_list": [[[1]]]}, "for each prompt"),
        ({"bad_words_list": [[[10**6]], []]}, "prompt 0: .*bad_words"),
    ],
)
def test_refusals(runner, given, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        runner.generate(PROMPTS, **given)
