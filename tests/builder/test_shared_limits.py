"""The builder refuses just what the executor would."""

import re
from pathlib import Path

import pytest

from trtstack_builder import limits

IN_CPP = {
    "MAX_BATCH_SIZE": ("cpp/runtime", "kMaxBatchSize"),
    "MAX_NUM_TOKENS": ("cpp/runtime", "kMaxNumTokens"),
    "MAX_TOKENS_PER_BLOCK": ("cpp/runtime", "kMaxTokensPerBlock"),
    "MAX_EXPERTS": ("cpp/runtime", "kMaxExperts"),
    "MAX_GPU_EXPERTS": ("plugins", "kMaxExperts"),
    "MAX_GPU_EXPERTS_PER_TOKEN": ("plugins", "kMaxExpertsPerRow"),
    "STATE_MULTIPLE": ("cpp/runtime", "kStateMultiple"),
    "CONVOLUTION_TAPS": ("cpp/runtime", "kTaps"),
}


@pytest.mark.parametrize("name", [name for name in vars(limits) if name.isupper()])
def test_a_limit_is_the_executors(name):
    folder, constant = IN_CPP[name]
    files = (Path(__file__).parents[2] / folder).rglob("*")
    source = "".join(path.read_text() for path in files if path.suffix in (".h", ".cpp"))
    [(number, shift)] = set(re.findall(rf"\b{constant} = (\d+)U?(?: << (\d+)U)?;", source))
    assert getattr(limits, name) == int(number) << int(shift or 0)
