"""What `eval` and calibration take for the source model, on latent and recurrent layers."""

import pytest

from accuracy.comparison import reference_logits, row_errors
from accuracy.test_families import PROMPT, reference_of
from accuracy.test_hybrid_families import KINDS as HYBRID_KINDS
from accuracy.test_latent_families import KINDS as LATENT_KINDS
from support.marks import slow_but
from trtstack.quality import reference
from trtstack.quality.processor import TorchProcessor

FAMILIES = [*LATENT_KINDS, "mistral4", *HYBRID_KINDS]


@pytest.mark.parametrize("through_torch", slow_but([False, True], False))
@pytest.mark.parametrize("family", slow_but(FAMILIES, "deepseek_v4", *HYBRID_KINDS))
def test_the_reference_arithmetic(family, through_torch, tiny_checkpoint, tmp_path, monkeypatch):
    source = tiny_checkpoint(family)
    if through_torch:
        monkeypatch.setattr(reference, "choose_processor", lambda: TorchProcessor("cpu", "torch"))
    standard = reference.open_reference(source, None, 1024, tmp_path, lambda *_: None)
    [logits] = standard.scored_logits([PROMPT])
    expected = reference_logits(reference_of(source), PROMPT[:-1])[len(PROMPT) // 2 :]
    assert row_errors(logits, expected).max() < 1e-4
