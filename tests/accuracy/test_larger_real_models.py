"""Published models of billions of parameters: against transformers, and answering in int4."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from accuracy.comparison import prefill_and_decode_logits, reference_logits, row_errors
from support.checkpoints import GRANITE_MOE, SMOLLM3
from trtstack import LLM, SamplingParams
from trtstack.conversation import ChatFormat
from trtstack.text import Tokenizer
from trtstack_builder import BuildOptions, build_engine

pytestmark = [
    pytest.mark.slow,
    pytest.mark.real_model,
    pytest.mark.timeout(3600),
    pytest.mark.parametrize("model", [GRANITE_MOE, SMOLLM3]),
]


def chat(question):
    return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]


def float32_logits(model, ids):
    """Widens one layer at a time, and drops it once it has run, to halve the memory."""

    def widen(layer, inputs):
        layer.float()

    def drop(layer, inputs, output):
        layer.to("meta")

    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16).eval()
    for part in (reference.model.embed_tokens, reference.model.norm, reference.lm_head):
        part.float()
    for layer in reference.model.layers:
        layer.register_forward_pre_hook(widen)
        layer.register_forward_hook(drop)
    return reference_logits(reference, ids)


def test_its_prompt_and_logits_are_those_of_transformers(model, tmp_path):
    options = BuildOptions(dtype="float32", max_seq_len=256)
    engine = build_engine(model, tmp_path / "engine", options).path
    messages = chat("Why is the sky blue? Naïve answers in 12345 <code>words</code> will do. 🙂")
    prompt = ChatFormat(Tokenizer(engine)).prompt(messages).token_ids
    assert prompt == AutoTokenizer.from_pretrained(model).apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )
    actual, ids = prefill_and_decode_logits(engine, prompt, 3)
    shutil.rmtree(engine)
    assert row_errors(actual, float32_logits(model, ids)).max() < 1e-3


def test_it_answers_in_int4(model, engine_for):
    answers = {
        "What is the capital of France?": "Paris",
        "What is 12 times 12?": "144",
        "Which planet is called the red planet?": "Mars",
    }
    with LLM(engine_for(model, qformat="int4"), max_seq_len=256) as llm:
        results = llm.chat(
            list(map(chat, answers)),
            SamplingParams(temperature=0, max_tokens=80),
            chat_template_kwargs={"enable_thinking": False},
        )
    for result, expected in zip(results, answers.values(), strict=True):
        assert expected in result.outputs[0].text
        assert result.outputs[0].finish_reason == "stop"
