"""Runs prompts with adapters, and compares them with PEFT."""

import numpy as np

import trtstack.executor as trtllm
from accuracy.comparison import random_ids
from api.executor_helpers import final_results
from support.adapters import peft_logits

PROMPT = random_ids(41)


def request_for(adapter, prompt=PROMPT, max_tokens=4, *, context=True):
    """`adapter` is a folder, a LoraConfig or None."""
    if adapter is not None and not isinstance(adapter, trtllm.LoraConfig):
        adapter = trtllm.LoraConfig(0, path=adapter)
    output = trtllm.OutputConfig(return_context_logits=context, return_generation_logits=True)
    return trtllm.Request(prompt, max_tokens, output_config=output, lora_config=adapter)


def run_together(executor, adapters, *arguments, **settings):
    ids = executor.enqueue_requests(request_for(each, *arguments, **settings) for each in adapters)
    return [final_results(executor, request_id)[0] for request_id in ids]


def logits_of(result):
    """Of each token that was fed in, or with no context logits of each that was drawn from."""
    generated = result.generation_logits[0]
    if result.context_logits is None:
        return generated
    return np.concatenate([result.context_logits, generated[1:]])


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def distance_from_peft(result, checkpoint, adapter):
    """The largest difference in any log-probability."""
    ours = logits_of(result)
    theirs = peft_logits(checkpoint, adapter, result.output_token_ids[0][:-1])[-len(ours) :]
    return np.abs(log_softmax(ours) - log_softmax(theirs)).max()


def relative_error(result, checkpoint, adapter):
    ours = logits_of(result)
    theirs = peft_logits(checkpoint, adapter, result.output_token_ids[0][:-1])[-len(ours) :]
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
