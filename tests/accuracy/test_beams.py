"""Beam search and bans on n-grams, against transformers' generate."""

import itertools

import pytest
import torch
from transformers import AutoConfig

from accuracy.comparison import random_ids
from api.beams import check_beams_keep_their_bits, run_all, search
from api.executor_helpers import open_executor
from support.checkpoints import SMOLLM2, auto_class
from trtstack import LLM, SamplingParams

SLOW = pytest.mark.slow
PROMPT = random_ids(27)
EARLY_STOPPING = [False, True, "never"]
# Windowed, latent, and three kinds of recurrent state.
FAMILIES = ["gemma3_text", "deepseek_v3", "qwen3_next"]
FAMILIES += [pytest.param(name, marks=SLOW) for name in ("deepseek_v4", "nemotron_h", "lfm2")]


def load(checkpoint):
    config = AutoConfig.from_pretrained(checkpoint)
    return auto_class(config).from_pretrained(checkpoint, dtype=torch.float32)


def generate(model, prompt, end_ids, **options):
    """Each sequence's new tokens, up to its end id, and the beams' scores."""
    ids = torch.tensor([prompt])
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        eos_token_id=end_ids or None,
        pad_token_id=1,
        return_dict_in_generate=True,
        output_scores=True,
        **options,
    )
    sequences = []
    for row in output.sequences[:, len(prompt) :].tolist():
        ends = [place + 1 for place, token in enumerate(row) if token in end_ids]
        sequences.append(row[: min(ends, default=len(row))])
    return sequences, getattr(output, "sequences_scores", None)


def compare(model, executor, width, end_ids, max_tokens=16, use_cache=True, **options):
    """Returns the beams. `options` are under transformers' names."""
    options = {"length_penalty": 0.0, "early_stopping": True} | options
    expected, scores = generate(
        model,
        PROMPT,
        end_ids,
        num_beams=width,
        num_return_sequences=width,
        max_new_tokens=max_tokens,
        use_cache=use_cache,
        **options,
    )
    options["early_stopping"] = EARLY_STOPPING.index(options["early_stopping"])
    options["min_tokens"] = options.pop("min_new_tokens", 0) + 1
    fields = {"end_ids": end_ids, "bad_words": options.pop("bad_words_ids", None)}
    [result] = run_all(executor, [search(PROMPT, max_tokens, width, options, **fields)])
    assert [
        beam.output_token_ids[0] + [beam.end_token] * (beam.end_token is not None)
        for beam in result.beams
    ] == expected
    assert [beam.beam_score for beam in result.beams] == pytest.approx(scores.tolist(), rel=1e-4)
    return str(expected)


def test_length_penalty_and_early_stopping(tiny_llama, engine_for):
    model, seen = load(tiny_llama), {}
    with open_executor(engine_for(tiny_llama)) as executor:
        for penalty, early in itertools.product([-1.0, 0.0, 1.0, 2.0], EARLY_STOPPING):
            options = {"length_penalty": penalty, "early_stopping": early}
            seen[penalty, early] = compare(model, executor, 4, list(range(2, 300, 7)), **options)
    assert len({seen[2.0, early] for early in EARLY_STOPPING}) > 1
    assert seen[0.0, "never"] != seen[2.0, "never"]


@pytest.mark.parametrize(
    ("width", "options"),
    [
        (2, {}),
        (70, {}),  # more than the runner lists of the likeliest tokens
        (3, {"min_new_tokens": 5}),
        (3, {"repetition_penalty": 0.6}),
        (3, {"repetition_penalty": 0.3, "no_repeat_ngram_size": 2, "min_new_tokens": 15}),
        (3, {"bad_words_ids": [[token] for token in range(3, 300, 7)]}),
    ],
)
def test_rules_on_tokens(width, options, tiny_llama, engine_for):
    with open_executor(engine_for(tiny_llama), max_batch_size=70) as executor:
        compare(load(tiny_llama), executor, width, list(range(2, 300, 14)), **options)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_no_repeat_ngram_size_without_beams(size, tiny_llama, engine_for):
    options = {"repetition_penalty": 0.2, "no_repeat_ngram_size": size}  # which favours repeats
    [expected], _ = generate(load(tiny_llama), PROMPT, [], max_new_tokens=40, **options)
    with open_executor(engine_for(tiny_llama)) as executor:
        free = {"repetition_penalty": 0.2}
        banned, repeating = run_all(executor, [search(PROMPT, 40, 1, o) for o in (options, free)])
    assert banned.output_token_ids == [expected] != repeating.output_token_ids


@pytest.mark.parametrize("family", FAMILIES)
def test_each_kind_of_cache(family, tiny_checkpoint, engine_for):
    engine = engine_for(checkpoint := tiny_checkpoint(family))
    with open_executor(engine) as executor:
        compare(load(checkpoint), executor, 3, [], max_tokens=18, use_cache=False)
    check_beams_keep_their_bits(engine)


@SLOW
def test_a_real_model(engine_for):
    model = load(SMOLLM2)
    options = {"length_penalty": 1.0, "early_stopping": False, "no_repeat_ngram_size": 3}
    params = SamplingParams(n=3, best_of=4, use_beam_search=True, max_tokens=20, **options)
    with LLM(engine_for(SMOLLM2, dtype="float32"), num_threads=1) as llm:
        [result] = llm.chat([{"role": "user", "content": "Name the capital of Peru."}], params)
        end_ids = list(llm.engine.eos_token_ids)
    options |= {"num_beams": 4, "num_return_sequences": 3, "max_new_tokens": 20}
    expected, _ = generate(model, result.prompt_token_ids, end_ids, **options)
    assert [output.token_ids for output in result.outputs] == expected
    assert "Lima" in result.outputs[0].text
