"""Runs one prompt through transformers and through an engine."""

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from api.executor_helpers import complete, open_executor
from trtstack.executor import OutputConfig


def load_reference(model):
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()


def reference_logits(reference, ids):
    """[tokens, vocabulary]"""
    with torch.no_grad():
        return reference(torch.tensor([ids])).logits[0].numpy()


def context_logits(executor, ids):
    wanted = OutputConfig(return_context_logits=True)
    return complete(executor, ids, 1, output_config=wanted).context_logits


def engine_logits(engine, ids):
    with open_executor(engine) as executor:
        return context_logits(executor, ids)


def row_errors(actual, expected):
    """Each token's error, as a share of its logits' norm."""
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


def random_ids(count, vocab_size=300):
    return np.random.default_rng(count).integers(vocab_size, size=count).tolist()
