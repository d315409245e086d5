"""Beams and logits processors on the cuda target."""

import pytest

from accuracy.cuda_reference import LIMITS
from api.beams import check_beams_keep_their_bits, run_all, search
from api.executor_helpers import open_executor
from cuda.test_hybrid_engines import SMALLEST

SLOW = pytest.mark.slow
SMALL = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64}
SMALL |= {"num_attention_heads": 1, "num_key_value_heads": 1}
MODELS = {
    "mistral": SMALL | {"sliding_window": 20},
    "deepseek_v3": {},
    "nemotron_h": SMALLEST,
}


@SLOW
@pytest.mark.parametrize("family", MODELS)
def test_beams_keep_their_bits(family, card, tiny_checkpoint, engine_for):
    engine = engine_for(tiny_checkpoint(family, **MODELS[family]), **LIMITS, dtype="float16")
    check_beams_keep_their_bits(engine, prompt_length=30, max_tokens=5, width=4)


def test_beams_and_a_processor_equal_the_cpus(card, tiny_checkpoint, engine_for):
    def only_even(_id, logits, *_):
        logits[..., 1::2] = -float("inf")

    checkpoint = tiny_checkpoint("mistral", **MODELS["mistral"])
    requests = [
        search([5, 6, 7], 4, width, logits_post_processor=processor)
        for width, processor in [(3, None), (2, only_even), (1, only_even)]
    ]
    with open_executor(engine_for(checkpoint)) as executor:
        expected = run_all(executor, requests)
    with open_executor(engine_for(checkpoint, **LIMITS, dtype="float16")) as executor:
        for result, on_cpu in zip(run_all(executor, requests), expected, strict=True):
            assert result.output_token_ids == on_cpu.output_token_ids
            assert result.cum_log_probs == pytest.approx(on_cpu.cum_log_probs, abs=0.05)
