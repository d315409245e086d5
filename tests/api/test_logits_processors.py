"""Logits processors, as TensorRT-LLM's executor, LLM and ModelRunnerCpp take them."""

import dataclasses
import gc
import subprocess
import sys
import weakref

import pytest
import torch

import trtstack.executor as trtllm
from api.beams import run_all, search
from api.executor_helpers import open_executor
from api.scripted_model import PROMPT
from trtstack import LLM, RequestError, SamplingParams, StructuredOutputsParams, llmapi
from trtstack.runtime import ModelRunnerCpp

IDS = [3, 1, 4, 1, 5]


class Only(llmapi.LogitsProcessor):
    def __init__(self, *allowed):
        self.allowed, self.calls = list(allowed), []

    def __call__(self, req_id, logits, token_ids, stream_ptr, client_id):
        self.calls.append((req_id, tuple(logits.shape), token_ids, client_id))
        mask = torch.full_like(logits, -torch.inf)
        mask[:, :, self.allowed] = 0
        logits += mask


def each(processor):
    def batched(ids, logits, tokens, stream, clients):
        for id, row, beams, client in zip(ids, logits, tokens, clients, strict=True):
            processor(id, row, beams, stream, client)

    return batched


def test_the_executors_forms(random_engine):
    named, batched, own = Only(7), Only(8, 9), Only(10)
    config = trtllm.LogitsPostProcessorConfig({"seven": named}, each(batched))
    requests = [
        search(IDS, 3, 1, logits_post_processor_name="seven", client_id=5),
        search(IDS, 2, 2, logits_post_processor_name=trtllm.Request.BATCHED_POST_PROCESSOR_NAME),
        search(IDS, 2, 1, logits_post_processor=own),
    ]
    with open_executor(random_engine, logits_post_processor_config=config) as executor:
        sevens, searched, tens = run_all(executor, requests)
    assert (sevens.output_token_ids, tens.output_token_ids) == ([[7] * 3], [[10] * 2])
    assert named.calls == [(1, (1, 1, 300), [IDS + [7] * count], 5) for count in range(3)]
    assert [shape for _, shape, *_ in batched.calls] == [(1, 1, 300), (1, 2, 300)]
    assert sorted(batched.calls[1][2]) == [[*IDS, 8], [*IDS, 9]]
    assert {token for beam in searched.output_token_ids for token in beam} <= {8, 9}


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0, "repetition_penalty": 1.5},
        {"temperature": 1.3, "n": 3, "frequency_penalty": 0.5},
        {"top_k": 20, "top_p": 0.7, "no_repeat_ngram_size": 2},
        {"top_p": 0.9, "min_p": 0.05, "logit_bias": {4: 3.0}},
        {"use_beam_search": True, "n": 3},
    ],
)
def test_a_processor_that_changes_nothing_changes_no_bit(random_llm, fields):
    plain = SamplingParams(max_tokens=40, seed=3, logprobs=2, prompt_logprobs=1, **fields)
    idle = dataclasses.replace(plain, logits_processor=lambda _id, logits, *_: logits[:])
    without, processed = random_llm.generate([IDS] * 2, [plain, idle])
    assert processed.outputs == without.outputs


def test_a_processor_comes_before_the_grammar(llm):
    def favour_z(_id, logits, *_):
        logits[..., llm.tokenizer.encode("z", add_special_tokens=False)] += 1000

    guide = StructuredOutputsParams(regex="[a-c]{2}[a-z]")
    params = SamplingParams(temperature=0, structured_outputs=guide, logits_processor=favour_z)
    assert llm.generate(PROMPT, params).outputs[0].text == "abz"


def test_the_forms_of_llm_and_of_the_runner(random_engine):
    options = {"logits_processor_map": {"seven": Only(7)}, "num_threads": 1}
    params = [
        llmapi.SamplingParams(max_tokens=2, **fields)
        for fields in (
            {"logits_post_processor_name": "seven"},
            {"apply_batched_logits_processor": True},
            {"logits_processor": [Only(1, 9), Only(9, 2)]},
        )
    ]
    with llmapi.LLM(random_engine, batched_logits_processor=each(Only(8)), **options) as llm:
        results = llm.generate([IDS] * 3, params)
    assert [result.outputs[0].token_ids for result in results] == [[7, 7], [8, 8], [9, 9]]
    runner = ModelRunnerCpp.from_dir(random_engine, **options)
    output_ids = runner.generate([IDS] * 2, logits_processor_names=[None, "seven"])
    assert output_ids[0, 0, len(IDS)] != output_ids[1, 0, len(IDS)] == 7


def test_one_that_fails_takes_only_its_own_request(random_llm):
    def interrupt(*_):
        raise KeyboardInterrupt("\udcff")

    async def too_late(*_):
        pass

    failures = {
        "cannot be async": too_late,
        "returned new logits": lambda _id, logits, *_: logits / 2,
        "ZeroDivisionError: division by zero": lambda *_: 1 / 0,
        "KeyboardInterrupt": interrupt,
        "takes 1 positional argument": lambda _: None,
        "NaN": lambda _id, logits, *_: logits.fill_(torch.nan),
        "the logits processor, .* allow no token": Only(),
        "cannot wait": lambda *_: random_llm.generate(IDS),
    }
    params = SamplingParams(max_tokens=200, seed=1)
    expected = random_llm.generate(IDS, params).outputs
    neighbour = random_llm.generate_async(IDS, params, streaming=False)
    for cause, processor in failures.items():
        with pytest.raises(RequestError, match=cause):
            random_llm.generate(IDS, SamplingParams(logits_processor=processor))
    assert neighbour.result().outputs == expected


def test_nor_may_a_batched_one_return_new_logits(random_engine):
    options = {"batched_logits_processor": lambda _ids, rows, *_: [row / 2 for row in rows]}
    with LLM(random_engine, **options) as llm, pytest.raises(RequestError, match="in place"):
        llm.generate(IDS, SamplingParams(apply_batched_logits_processor=True))


def test_what_is_no_processor_is_refused(random_engine, random_llm):
    with pytest.raises(ValueError, match="logits_processor must be a callable"):
        SamplingParams(logits_processor="mine")
    with pytest.raises(ValueError, match="must be callable"):
        LLM(random_engine, batched_logits_processor=3)
    with pytest.raises(RequestError, match="batched logits processor"):
        random_llm.generate(IDS, SamplingParams(apply_batched_logits_processor=True))


def test_a_processor_is_let_go_with_its_request(random_engine):
    with LLM(random_engine, num_threads=1) as llm:
        reference = weakref.ref(processor := Only(7))
        llm.generate(IDS, SamplingParams(logits_processor=processor))
        del processor
    gc.collect()
    assert reference() is None


def test_without_pytorch_and_still_running_at_exit(random_engine):
    program = f"""
import sys
sys.modules["torch"] = None
from trtstack import LLM, SamplingParams

def seven(_id, logits, *_):
    assert type(logits).__name__ == "ndarray"
    logits[0, 0, 7] = 1000

llm = LLM({str(random_engine)!r}, batched_logits_processor=print, num_threads=1)
stream = llm.stream([1], SamplingParams(max_tokens=None, logits_processor=seven))
print(next(stream).outputs[0].token_ids)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"[7]\n", b"")
