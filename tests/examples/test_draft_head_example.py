import subprocess
import sys
from pathlib import Path

import pytest

from heads.checks import ALWAYS
from support.checkpoints import SMOLLM2
from trtstack import LLM, SamplingParams

EXAMPLE = Path(__file__).parents[2] / "examples" / "draft_head"
QUESTION = "Describe the Moon."


@pytest.mark.slow
def test_a_head_learns_the_answers_that_it_is_trained_on(engine_for, tmp_path):
    """So the trainer and the engine agree on what its weights mean."""
    engine, states, head = engine_for(SMOLLM2, qformat="int8"), tmp_path / "s", tmp_path / "head"
    (questions := tmp_path / "questions").write_text(f"{QUESTION}\n" * 12)
    for command in (
        [EXAMPLE / "collect.py", engine, states, "--questions", questions, "--max-tokens=24"],
        [EXAMPLE / "train.py", SMOLLM2, states, head, "--depths=1,1,1,1,2,2,2,2"],
    ):
        subprocess.run([sys.executable, *command], check=True)

    def answer(folder, **options):
        with LLM(folder, **options) as llm:
            params = SamplingParams(temperature=0, max_tokens=24)
            [result] = llm.chat([[{"role": "user", "content": QUESTION}]], params)
            llm.executor.shutdown()
            return result.outputs[0].text, llm.executor.get_latest_iteration_stats()[-1]

    text, stats = answer(
        engine_for(SMOLLM2, qformat="int8", draft_head=head), speculative_config=ALWAYS
    )
    assert text == answer(engine)[0]
    assert stats.spec_decoding_stats.num_accepted_tokens >= 5
