"""Whole cuda engines on several cards."""

import functools
import json
import subprocess
import sys

import numpy as np
import pytest

import trtstack.executor as trtllm
from accuracy.comparison import random_ids, reference_logits
from accuracy.cuda_reference import LIMITS, rounded_reference
from api import invariance
from api.executor_helpers import complete, final_results, open_executor
from support.checkpoints import edit_json

PROMPT = random_ids(45)
NARROW = {"hidden_size": 64, "intermediate_size": 192, "head_dim": 64, "num_hidden_layers": 1}
QUICK_CHECKS = (
    invariance.check_batched,
    invariance.check_partial_blocks_from_the_cache,
)


@pytest.fixture
def narrow_on(tiny_checkpoint, engine_for):
    return lambda ranks: engine_for(tiny_checkpoint("llama", **NARROW), **LIMITS, tp_size=ranks)


@functools.cache
def workload_for(engine):
    return invariance.Workload(engine, prompt_lengths=(1, 30, 61), max_tokens=6)


@pytest.mark.parametrize(
    ("family", "qformat"),
    [
        ("llama", "int4"),
        ("gemma2", "full_prec"),
        pytest.param("mixtral", "full_prec", marks=pytest.mark.slow),
        pytest.param("qwen3", "int8", marks=pytest.mark.slow),
    ],
)
def test_logits_match_transformers(family, qformat, ranks, tiny_checkpoint, engine_for):
    checkpoint = tiny_checkpoint(family)
    outputs = trtllm.OutputConfig(return_context_logits=True, return_generation_logits=True)
    engine = engine_for(checkpoint, **LIMITS, qformat=qformat, dtype="float16", tp_size=ranks)
    with open_executor(engine) as executor:
        result = complete(executor, PROMPT, 4, output_config=outputs)
    ids, decoded = result.output_token_ids[0], result.generation_logits[0]
    assert ids[len(PROMPT) :] == decoded.argmax(axis=1).tolist()
    actual = np.concatenate([result.context_logits, decoded[1:]])
    expected = reference_logits(rounded_reference(checkpoint, 90, qformat), ids[:-1])
    assert np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 1e-2


@pytest.mark.parametrize(
    "check",
    [
        c if c in QUICK_CHECKS else pytest.param(c, marks=pytest.mark.slow)
        for c in invariance.CHECKS
    ],
    ids=lambda check: check.__name__.removeprefix("check_"),
)
def test_same_bits(check, ranks, narrow_on):
    check(workload_for(narrow_on(ranks)))


def test_every_rank_grows_its_staging_buffer_together(ranks, tiny_checkpoint, engine_for):
    vocab_size = 8192
    checkpoint = tiny_checkpoint("llama", **NARROW, vocab_size=vocab_size)
    tokens = range(100, vocab_size, 1200)
    biased = [
        trtllm.Request([1], 2, embedding_bias=np.where(np.arange(vocab_size) == token, 1, -100))
        for token in tokens
    ]
    with open_executor(engine_for(checkpoint, **LIMITS, tp_size=ranks)) as executor:
        complete(executor, [1], 1)
        before = executor.get_latest_iteration_stats()[-1].pinned_mem_usage
        forced = [final_results(executor, id)[0] for id in executor.enqueue_requests(biased)]
        assert executor.get_latest_iteration_stats()[-1].pinned_mem_usage > before
    assert [result.output_token_ids[0][1:] for result in forced] == [[t] * 2 for t in tokens]


@pytest.mark.parametrize("kernel", [1, 5, 40])
def test_a_card_that_faults_ends_the_requests(kernel, emulate, narrow_on):
    """The other cards are left waiting in a collective: in the prefill, or in a decode graph."""
    emulate(devices=3, memory_mb=256, fault_at=kernel)
    with open_executor(narrow_on(3)) as executor:
        for _ in range(2):  # the second request comes after the failure
            [response] = executor.await_responses(
                executor.enqueue_request(trtllm.Request([1, 2], 9))
            )
            assert response.has_error()
            assert "rank 2: " in response.error_msg and "FAULT_AT" in response.error_msg


# In a process of its own, which can leave without closing the executor: that waits for the card.
REPORT_TWO_ERRORS = """
import os, sys
import trtstack.executor as trtllm
executor = trtllm.Executor(sys.argv[1], trtllm.ModelType.DECODER_ONLY, trtllm.ExecutorConfig())
for _ in range(2):
    [response] = executor.await_responses(executor.enqueue_request(trtllm.Request([1, 2], 9)))
    print(response.error_msg, flush=True)
os._exit(0)
"""


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [5, 40])
def test_a_card_that_hangs_ends_the_requests(kernel, emulate, narrow_on, monkeypatch):
    emulate(devices=3, memory_mb=256, hang_at=kernel)
    monkeypatch.setenv("TRTSTACK_STEP_TIMEOUT", "2")
    command = [sys.executable, "-c", REPORT_TWO_ERRORS, narrow_on(3)]
    errors = subprocess.check_output(command, text=True).splitlines()
    assert ["a step did not end within 2 s" in error for error in errors] == [True, True], errors


@pytest.mark.parametrize("seconds", ["0", "5s"])
def test_a_bad_step_timeout_is_refused(seconds, emulate, narrow_on, monkeypatch):
    emulate(devices=3)
    monkeypatch.setenv("TRTSTACK_STEP_TIMEOUT", seconds)
    with pytest.raises(ValueError, match=f"TRTSTACK_STEP_TIMEOUT must be .* not '{seconds}'"):
        open_executor(narrow_on(3))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "action"),
    [("lazy_kernels", "loading a kernel"), ("lazy_graphs", "uploading a graph")],
)
def test_a_first_use_behind_a_collective_is_caught(
    fault, action, faulty_backend, narrow_on, monkeypatch
):
    monkeypatch.setenv("TRTSTACK_BACKEND_PATH", str(faulty_backend(fault)))
    monkeypatch.setenv("TRTSTACK_EMULATOR_DEVICES", "3")
    with open_executor(narrow_on(3)) as executor:
        [response] = executor.await_responses(executor.enqueue_request(trtllm.Request([1, 2], 9)))
    assert f"{action} while a collective is pending" in response.error_msg


@pytest.mark.parametrize(
    ("machine", "cause"),
    [
        ({"devices": 2}, "needs 3 GPUs, one for each rank, and 2 are visible"),
        ({"devices": 3, "memory_mb": 33}, r"rank \d: .*the GPU has .* free of 33\.0 MiB"),
    ],
)
def test_a_machine_that_is_too_small_is_explained(machine, cause, emulate, narrow_on):
    emulate(**machine)
    with pytest.raises(RuntimeError, match=cause):
        open_executor(narrow_on(3))


def test_rank_files_that_were_swapped_are_refused(narrow_on, copy_of):
    engine = copy_of(narrow_on(3))
    config = json.loads((engine / "config.json").read_text())
    files, (first, second) = config["files"], ("rank1.engine", "rank2.engine")
    files[first], files[second] = files[second], files[first]
    edit_json(engine / "config.json", files=files)
    for old, new in ((first, "spare"), (second, first), ("spare", second)):
        (engine / old).rename(engine / new)
    with pytest.raises(RuntimeError, match=r"rank1\.engine: it holds rank 2 of 3, not rank 1"):
        open_executor(engine)
