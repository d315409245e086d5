"""Draft heads, and the judging of drafts on the device."""

import pytest

import trtstack.executor as trtllm
from api.invariance import bits
from heads import checks
from heads.seeded import FIXTURES

SLOW = pytest.mark.slow
CUDA = {"target": "cuda", "dtype": "float16", "max_batch_size": 4, "max_num_tokens": 64}
CUDA["max_seq_len"] = 128
EAGLE = "speculators_eagle3"
OTHER_KINDS = ["speculators_dflash", "mtp_deepseek_v32", "mtp_qwen3_5"]


def all_but_one_slow(names):
    return [pytest.param(name, marks=() if name == EAGLE else SLOW) for name in names]


@pytest.mark.parametrize("name", all_but_one_slow(sorted(p.stem for p in FIXTURES.glob("*.json"))))
def test_logits_are_the_producers(name, card, head_engine):
    checks.check_logits(name, head_engine(name, **CUDA), 4e-2, depths=[3])


@pytest.mark.parametrize("name", all_but_one_slow([EAGLE, *OTHER_KINDS]))
def test_speculation_changes_no_bit(name, card, head_engine):
    checks.check_same_bits(head_engine(name, **CUDA), head_engine(name, with_head=False, **CUDA))


@SLOW
@pytest.mark.parametrize("name", [EAGLE, *OTHER_KINDS])
def test_guesses_are_the_same_when_the_host_runs_ahead(name, card, head_engine):
    checks.check_guesses_follow_from_the_text(head_engine(name, **CUDA))


@SLOW
def test_two_ranks(ranks, head_engine):
    checks.check_logits(EAGLE, engine := head_engine(EAGLE, **CUDA, tp_size=2), 4e-2, depths=[3])
    checks.check_same_bits(engine, head_engine(EAGLE, with_head=False, **CUDA, tp_size=2), 9)


@SLOW
def test_adapters(card, head_folders, head_engine, tmp_path):
    engines = (head_engine(EAGLE, with_head=each, **CUDA) for each in (True, False))
    checks.check_adapters(*engines, head_folders(EAGLE)[0], tmp_path)


@SLOW
def test_images(card, seeing_checkpoint, engine_for, tmp_path):
    """Its RoPE has axes, whose positions the device too must correct after rejections."""
    options = CUDA | {"max_num_tokens": 128, "max_seq_len": 512}
    checks.check_images(seeing_checkpoint("qwen3_vl"), engine_for, tmp_path, **options)


@SLOW
def test_fp8(card, head_engine):
    """Its normed state is both the next pass's, and the input of a product in FP8."""
    name, options = "mtp_qwen3_5", CUDA | {"qformat": "fp8", "fp8_head": True}
    checks.check_guesses_follow_from_the_text(head_engine(name, **options))


@SLOW
def test_lookup_drafts_ahead_in_a_long_repetition(card, head_engine):
    engine, request = (
        head_engine("mtp_qwen3_5", with_head=False, **CUDA),
        checks.request_for([30] * 20, 50),
    )
    request.logit_bias = {30: 50}
    config = trtllm.SpeculativeConfig(max_draft_len=2, adaptive=False)
    ([drafted], steps), ([plain], _) = (
        checks.run_all(engine, [request], each) for each in (config, None)
    )
    assert bits(drafted) == bits(plain)
    assert steps[:, 0].sum() == steps[:, 1].sum() > 25
