"""What must hold of an engine with a draft head, on any target."""

import json
import os
import random

import numpy as np

import trtstack.executor as trtllm
from api.executor_helpers import open_executor
from api.invariance import bits, run
from heads.seeded import read_fixture, write_checkpoint
from support.adapters import save_adapter
from trtstack import LLM, SamplingParams, _executor

ALWAYS = trtllm.SpeculativeConfig(max_draft_len=3, adaptive=False)
NEVER = trtllm.SpeculativeConfig(max_draft_len=0)


def write_fixture(name, root):
    """Returns the model's folder, and the options that give it the head."""
    fixture, folder = read_fixture(name), root / name
    model = write_checkpoint(folder / "model", fixture["model"])
    if "head" not in fixture:
        return model, {"mtp": True}
    return model, {"draft_head": str(write_checkpoint(folder / "head", fixture["head"]))}


def guess(name, engine, depth):
    """The tokens that follow the fixture's prompt, and the logits of the head's last guess."""
    tracer = _executor.Tracer(
        os.fsencode(engine), {"kv_cache_config": {"max_tokens": 512}, "max_seq_len": 64}, []
    )
    return tracer.guess(read_fixture(name)["prompt"], depth)


def check_logits(name, engine, tolerance, depths=(1, 2, 3)):
    fixture = read_fixture(name)
    for depth in depths:
        tokens, logits = guess(name, engine, depth)
        np.testing.assert_allclose(logits, fixture["logits"][depth - 1], atol=tolerance)
        assert tokens == fixture["tokens"][: depth + 1]


def prompt_of(length, seed=0):
    return random.Random(seed).choices(range(128), k=length)


def request_for(prompt, max_tokens, **sampling):
    """It draws from three tokens that every head has, so that a random one is often right."""
    return trtllm.Request(
        prompt,
        max_tokens,
        sampling_config=trtllm.SamplingConfig(**sampling),
        output_config=trtllm.OutputConfig(
            exclude_input_from_output=True, top_log_probs=2, return_perf_metrics=True
        ),
        logit_bias=dict.fromkeys((30, 33, 62), 50),
    )


def run_all(engine, requests, speculation, **config):
    """The results, and how many drafts each step verified and accepted."""
    config |= {"speculative_config": speculation, "iter_stats_max_iterations": 10_000}
    with open_executor(engine, **config) as executor:
        results = run(executor, requests)
        executor.shutdown()
        stats = [each.spec_decoding_stats for each in executor.get_latest_iteration_stats()]
    totals = [(0, 0), *((each.num_draft_tokens, each.num_accepted_tokens) for each in stats)]
    return results, np.diff(totals, axis=0)


def check_same_bits(engine, plain, max_tokens=14):
    """`plain` is the engine without a head. Penalties make a step wait for the one before."""
    requests = [
        request_for(prompt_of(27), max_tokens),
        request_for(prompt_of(3), max_tokens, temperature=0.8, seed=5),
        request_for(prompt_of(5), 5, temperature=1.2, seed=6, frequency_penalty=0.3),
    ]
    expected, _ = run_all(plain, requests, None)
    results, steps = run_all(engine, requests, ALWAYS)
    assert list(map(bits, results)) == list(map(bits, expected))
    drafted, accepted = steps.sum(axis=0)
    assert drafted > accepted > 0


def check_adapters(engine, plain, model, folder, max_tokens=14):
    """The adapter also changes the two matrices that the head shares with the model."""
    targets = ["q_proj", "o_proj", "embed_tokens", "lm_head"]
    adapter = save_adapter(folder, model, target_modules=targets)
    requests = [request_for(prompt_of(5), max_tokens, temperature=1.1, seed=3) for _ in range(2)]
    requests[1].lora_config = trtllm.LoraConfig(0, path=adapter)
    (expected, _), (results, _) = run_all(plain, requests, None), run_all(engine, requests, ALWAYS)
    assert list(map(bits, results)) == list(map(bits, expected))
    assert bits(results[0]) != bits(results[1])
    assert all(
        each.request_perf_metrics.speculative_decoding.total_accepted_draft_tokens
        for each in results
    )


def check_images(checkpoint, engine_for, folder, **options):
    """Gives a model of `support.vision` a random EAGLE-3 head."""
    from support.vision import conversation

    model = json.loads((checkpoint / "config.json").read_text())["text_config"]
    head = read_fixture("speculators_eagle3")["head"]["config"]
    head["transformer_layer_config"] |= {key: model[key] for key in ("hidden_size", "vocab_size")}
    head |= {"eagle_aux_hidden_state_layer_ids": [0, 1, 2], "draft_vocab_size": model["vocab_size"]}
    head["speculators_config"]["verifier"] = {}
    (folder / "config.json").write_text(json.dumps(head))
    engine = engine_for(checkpoint, draft_head=str(folder), random_weights=True, **options)
    params = SamplingParams(
        temperature=1, seed=1, max_tokens=20, logprobs=2, logit_bias=dict.fromkeys((30, 33), 50)
    )
    answers = []
    for speculation in (NEVER, ALWAYS):
        with LLM(engine, speculative_config=speculation) as llm:
            [output] = llm.chat(conversation(), params)[0].outputs
            totals = llm.executor.get_latest_iteration_stats()[-1].spec_decoding_stats
        answers.append((output.token_ids, output.cumulative_logprob))
    assert answers[0] == answers[1]
    assert totals.num_draft_tokens > totals.num_accepted_tokens > 0


def accepted_in(engine, request, **config):
    """Its tokens, and the drafts accepted in each step that had all three."""
    [result], steps = run_all(engine, [request], ALWAYS, **config)
    return result.output_token_ids[0], [accepted for drafted, accepted in steps if drafted == 3]


def check_guesses_follow_from_the_text(engine, max_tokens=28):
    """They are the same after rejections, after a prompt in chunks, and when the host waits."""
    prompt = prompt_of(21)
    tokens, accepted = accepted_in(engine, request_for(prompt, max_tokens))
    assert len(set(accepted)) > 1
    # The prompt's step and the next, which makes the first guesses, each give one token.
    done = sum(accepted[:2]) + 2
    resumed = request_for(prompt + tokens[:done], max_tokens - done, presence_penalty=1e-30)
    later_tokens, later = accepted_in(engine, resumed, max_num_tokens=16)
    assert later_tokens == tokens[done:]
    assert later[: len(accepted) - 2] == accepted[2:] != []
