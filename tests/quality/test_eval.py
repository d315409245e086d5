import json
import subprocess
import sys

import pytest
import torch

from accuracy.comparison import engine_logits, load_reference, reference_logits
from robustness.stored import flip_a_bit
from support.checkpoints import edit_tensors
from trtstack.engine import Engine
from trtstack.quality import evaluate
from trtstack.text import Tokenizer


def test_the_figures_are_those_of_torch_against_transformers(model, engine_for, text_file):
    engine, text = engine_for(model, qformat="int4"), text_file(0)
    bos, *tokens = Tokenizer(model).encode(text.read_text().strip())
    windows = [[bos, *tokens[start : start + 99]] for start in (0, 99)]
    reference = load_reference(model)
    q, p = (
        torch.cat([torch.tensor(logits(source, w))[50:-1] for w in windows]).double()
        for logits, source in ((engine_logits, engine), (reference_logits, reference))
    )
    following = torch.tensor([token for window in windows for token in window[51:]])
    kl = torch.distributions.kl_divergence(
        *(torch.distributions.Categorical(logits=logits) for logits in (p, q))
    )
    loss = torch.nn.functional.cross_entropy

    found = evaluate(engine, text, windows=2, length=100)
    assert (found.scored_tokens, found.windows, found.text) == (98, 2, text.name)
    assert found.mean_kl == pytest.approx(kl.mean().item(), rel=1e-3) and found.mean_kl > 1e-3
    assert found.p99_kl == pytest.approx(kl.quantile(0.99).item(), rel=1e-3)
    assert found.perplexity == pytest.approx(loss(q, following).exp().item(), rel=1e-4)
    assert found.reference_perplexity == pytest.approx(loss(p, following).exp().item(), rel=1e-4)
    assert found.top1_agreement == (p.argmax(1) == q.argmax(1)).double().mean().item()


def test_a_build_stores_what_eval_finds_and_inspect_shows_it(model, trtstack, tmp_path):
    engine = tmp_path / "engine"
    flags = ("--target", "cpu", "--qformat", "int4_wo", "--eval")
    assert trtstack("build", model, "-o", engine, *flags)[:2] == (0, f"{engine}\n")
    stored = json.loads(trtstack("inspect", engine, "--json")[1])["evaluation"]
    assert stored == json.loads(trtstack("eval", engine, "--json")[1])
    assert stored["text"] is None and stored["scored_tokens"] == 6 * 63
    for command in ("inspect", "eval"):
        assert f"mean {stored['mean_kl']:.4g}" in trtstack(command, engine)[1]
    assert list(tmp_path.iterdir()) == [engine]


def test_calibration_and_eval_need_neither_torch_nor_a_tokenizer(tiny_gpt2, tmp_path):
    program = (
        "import sys; sys.modules['torch'] = sys.modules['transformers'] = None;"
        "from trtstack.cli import main; main()"
    )
    flags = "--target cpu --qformat int8_sq --calib-size 1 --max-seq-len 32 --eval"
    command = [sys.executable, "-c", program, "build", tiny_gpt2, "-o", tmp_path, *flags.split()]
    said = subprocess.run(command, capture_output=True, check=True, text=True).stderr
    assert "Calibrating on the CPU" in said and "Running the reference on the CPU" in said
    assert 0 < Engine.open(tmp_path).config["evaluation"]["mean_kl"] < 0.01


def test_eval_refuses_what_it_cannot_compare(
    model, tiny_gpt2, engine_for, copy_of, text_file, trtstack, tmp_path
):
    engine, moved = engine_for(model, qformat="int4"), copy_of(model)
    orphan = engine_for(moved)
    moved.rename(tmp_path / "elsewhere")
    for arguments, message in [
        ((engine, "--reference", engine), "is itself quantized"),
        ((engine, "--reference", tiny_gpt2), "the reference is another model"),
        ((engine, "--length", 129), "8 to 128 tokens"),
        ((engine, "--text", tmp_path / "none"), "does not exist"),
        ((engine_for(tiny_gpt2), "--text", text_file(0)), "has no tokenizer.json"),
        ((engine_for(model, random_weights=True),), "has random weights"),
        ((orphan,), "is no longer there"),
    ]:
        status, out, err = trtstack("eval", *arguments)
        assert (status, out) == (1, "") and message in err.splitlines()[-1]
    assert trtstack("eval", orphan, "--reference", engine_for(model))[0] == 0


def test_eval_notices_that_the_checkpoint_has_changed(model, engine_for, copy_of, trtstack):
    def change(tensors):
        tensors["model.norm.weight"] *= 2

    engine, few = engine_for(checkpoint := copy_of(model)), ("--windows", 1, "--length", 8)
    (checkpoint / "model.safetensors").touch()
    status, _, err = trtstack("eval", engine, *few)
    assert status == 0 and "another" not in err
    edit_tensors(checkpoint, change)
    status, out, err = trtstack("eval", engine, *few)
    assert (status, out) == (1, "") and "the reference is another" in err
    for reference, is_another in ((model, False), (engine_for(model), False), (checkpoint, True)):
        status, _, err = trtstack("eval", engine, "--reference", reference, *few)
        assert status == 0 and ("the reference is another" in err) == is_another


def test_eval_of_a_damaged_engine_fails_before_any_work(model, engine_for, copy_of, trtstack):
    flip_a_bit((engine := copy_of(engine_for(model))) / "rank0.engine")
    status, _, err = trtstack("eval", engine)
    assert status == 1 and err.count("\n") == 1 and "rank0.engine" in err
