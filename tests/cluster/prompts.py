"""Prompts of known length, and the parts of a reply that the tests compare."""

import random
import shutil

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers

VOCABULARY = [f"w{id}" for id in range(300)]
BLOCK = 32  # tokens
BLOCKS = 6  # whole ones in a prompt
REUSABLE = BLOCKS * BLOCK
FRAME_BYTES = BLOCK * 2 * 2 * 2 * 64 * 4 + 64  # layers, K and V, heads, head size, float32
FIELDS = {"max_tokens": 8, "logprobs": 3}


def worded(checkpoint, parent):
    """A copy with a token for each word, since routers compare prompts as text."""
    folder = shutil.copytree(checkpoint, parent / "model")
    tokenizer = Tokenizer(models.WordLevel({word: id for id, word in enumerate(VOCABULARY)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def prompt(topic, question=0):
    """Prompts on one topic have their whole blocks in common, and differ from the next token on."""
    rest = random.Random(topic).choices(VOCABULARY, k=REUSABLE - 1)
    return " ".join([VOCABULARY[topic], *rest, *[VOCABULARY[question]] * 5])


def answer(reply):
    """Scores are compared as the float32s that they are: the router's JSON parser may round the
    last of a double's 53 bits."""
    (choice,) = reply["choices"]
    scores = choice["logprobs"]
    assert len(set(scores["token_logprobs"])) == FIELDS["max_tokens"]
    top = {(i, word): x for i, row in enumerate(scores["top_logprobs"]) for word, x in row.items()}
    values = [*scores["token_logprobs"], *(top[place] for place in sorted(top))]
    return choice["text"], sorted(top), np.array(values, np.float32).tobytes()


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]
