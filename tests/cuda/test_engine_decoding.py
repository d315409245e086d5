"""Steps that grammars and speculation make: masked samples, and short slices with many outputs."""

import re

import pytest

import trtstack.executor as trtllm
from accuracy.comparison import random_ids
from accuracy.cuda_reference import LIMITS
from api.executor_helpers import open_executor
from api.invariance import run
from api.text_fixtures import sentencepiece_tokenizer

PATTERN = "[a-f]{3}-?[x-z]{2}"
END_ID = 2
SHAPE = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "head_dim": 64}


@pytest.fixture
def engine(tiny_checkpoint, engine_for):
    return engine_for(tiny_checkpoint("llama", **SHAPE, vocab_size=320), **LIMITS)


def request_for(prompt, max_tokens, seed, **fields):
    return trtllm.Request(
        prompt,
        max_tokens,
        sampling_config=trtllm.SamplingConfig(seed=seed, top_k=0),
        output_config=trtllm.OutputConfig(exclude_input_from_output=True, top_log_probs=3),
        **fields,
    )


def bits(result):
    return result.output_token_ids, result.top_log_probs


def drafting(engine, length):
    return trtllm.SpeculativeConfig(draft_engine=engine, max_draft_len=length, adaptive=False)


def accepted_drafts(executor):
    executor.shutdown()
    return executor.get_latest_iteration_stats()[-1].spec_decoding_stats.num_accepted_tokens


def test_guided_requests_match_their_pattern_in_any_batch(card, engine):
    tokenizer = sentencepiece_tokenizer()
    grammars = trtllm.GuidedDecodingConfig(
        tokenizer_str=tokenizer.to_str(), stop_token_ids=[END_ID]
    )
    guide = trtllm.GuidedDecodingParams(trtllm.GuidedDecodingParams.GuideType.REGEX, PATTERN)
    guided = [request_for([5, 6], 9, seed, guided_decoding_params=guide) for seed in (1, 2)]
    requests = [request_for([5, 6], 5, seed=1), *guided]  # three rows: a graph with padding

    with open_executor(engine, guided_decoding_config=grammars) as executor:
        alone = [run(executor, [request])[0] for request in requests]
        assert list(map(bits, run(executor, requests))) == list(map(bits, alone))
    texts = [tokenizer.decode(result.output_token_ids[0]) for result in alone]
    assert [bool(re.fullmatch(PATTERN, text)) for text in texts] == [False, True, True]

    config = {"guided_decoding_config": grammars, "speculative_config": drafting(engine, 3)}
    with open_executor(engine, **config) as executor:
        assert list(map(bits, run(executor, requests))) == list(map(bits, alone))
        assert accepted_drafts(executor) > 0


def test_drafts_on_a_context_of_several_segments_change_no_bit(card, engine):
    """The long one's slices go to the decode kernel, and the short one's to the prefill kernel."""
    requests = [request_for(random_ids(length), 11, seed=length) for length in (257, 4)]
    with open_executor(engine) as executor:
        expected = list(map(bits, run(executor, requests)))
    with open_executor(engine, speculative_config=drafting(engine, 8)) as executor:
        assert list(map(bits, run(executor, requests))) == expected
        assert accepted_drafts(executor) >= 16
