import json
import re
import shutil

import numpy as np
import pytest
import torch

from accuracy.comparison import engine_logits, load_reference, random_ids, row_errors
from support.calibration import calibrated
from support.checkpoints import edit_json
from trtstack.engine import Engine
from trtstack.quality import QualityOptions, build_engine, evaluate
from trtstack.quality.running import CALIBRATION, EVALUATION, sample_windows
from trtstack.text import Tokenizer
from trtstack_builder import BuildError, BuildOptions
from trtstack_builder.pipeline import build as builder
from trtstack_builder.pipeline.build import Tuning
from trtstack_builder.quantize.calibration import Calibration
from trtstack_builder.quantize.compensation import Compensation
from trtstack_builder.quantize.formats import LUT4_TABLE, MatrixFormat, block_format
from trtstack_builder.quantize.rounding import round_rows
from trtstack_builder.quantize.weight import QuantizedWeight

WINDOWS = [random_ids(64), random_ids(65)[:64]]


def correlated_inputs(random):
    return random.normal(size=(999, 20)) @ random.normal(size=(20, 160)) + random.normal(
        size=(999, 160)
    )


def rounded(rows, moments, fmt, samples=np.inf):
    """With compensation, or with no `moments` to nearest."""
    if moments is None:
        codes = round_rows(rows, fmt)
    else:
        codes = Compensation(moments.astype(np.float32), fmt, samples).round(rows)
    return QuantizedWeight(fmt.element, *codes, table=fmt.table)


@pytest.mark.parametrize(
    ("fmt", "levels"),
    [
        (MatrixFormat("int4", 32, "float16"), range(-8, 8)),
        (MatrixFormat("int4", 32, "bfloat16", positive_scales=True), range(-8, 8)),
        (block_format("lut4", 160), LUT4_TABLE),
        (MatrixFormat("int8", 32, "float16"), range(-127, 128)),
        (block_format("mxfp4", 160), np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()),
    ],
)
def test_compensation_is_gptq_as_published(fmt, levels):
    """The paper's algorithm, one column at a time with the inverse Hessian, in float64."""
    random = np.random.default_rng(0)
    x, levels = correlated_inputs(random), np.array(levels)
    moments, rows = x.T @ x, random.normal(size=(24, 160)).astype(np.float32)
    rows[0, :] = rows[1, :32] = 0
    ours, energy = rounded(rows, moments, fmt), np.diag(moments)
    assert (ours.scales >= 0).all() or not fmt.positive_scales
    loudest = energy.reshape(-1, 32).max(axis=1).repeat(32)
    order = np.lexsort((-energy, -loudest) if fmt.element in ("int4", "lut4") else (-energy,))
    inverse = np.linalg.inv(moments + np.diag(0.05 * (energy + 6 * np.median(energy))))
    remaining, expected = rows.astype(np.float64), np.empty_like(rows)
    for c in order:
        choices = ours.scales[:, c // 32, None] * levels
        nearest = np.abs(choices - remaining[:, c, None]).argmin(axis=1)
        expected[:, c] = choices[np.arange(len(rows)), nearest]
        remaining -= np.outer((remaining[:, c] - expected[:, c]) / inverse[c, c], inverse[c])
        inverse -= np.outer(inverse[:, c], inverse[c]) / inverse[c, c]

    assert np.isclose(ours.dequantize(), expected, rtol=1e-5).mean() > 0.99
    errors = [(w.dequantize() - rows) @ x.T for w in (ours, rounded(rows, None, fmt))]
    assert np.square(errors[0]).sum() < 0.5 * np.square(errors[1]).sum()


def test_the_table_loses_less_than_even_steps():
    random = np.random.default_rng(0)
    x, rows = correlated_inputs(random), random.normal(size=(200, 160)).astype(np.float32)
    table, even = (
        np.square((rounded(rows, x.T @ x, fmt).dequantize() - rows) @ x.T).sum()
        for fmt in (block_format("lut4", 160), MatrixFormat("int4", 32, "float16"))
    )
    assert table < 0.9 * even


def test_compensation_learns_little_from_the_noise_of_few_samples():
    """Judged on the inputs at large, which are independent here: there is nothing to learn."""
    random = np.random.default_rng(0)
    few, rows = random.normal(size=(32, 256)), random.normal(size=(64, 256)).astype(np.float32)
    fmt = MatrixFormat("int4", 32, "float16")
    plain, ours, trusting = (
        np.square(rounded(rows, moments, fmt, samples).dequantize() - rows).sum()
        for moments, samples in ((None, 0), (few.T @ few, 32), (few.T @ few, np.inf))
    )
    assert ours < 1.2 * plain < trusting


@pytest.mark.parametrize("qformat", ["int4_awq", "int8_sq"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_channel_scales_leave_the_unrounded_model_as_it_was(
    family, qformat, model, tiny_gpt2, engine_for, tmp_path
):
    source = model if family == "llama" else tiny_gpt2
    found = calibrated(source, tmp_path, BuildOptions(qformat=qformat), WINDOWS)
    assert max(map(np.ptp, found.channel_scales.values())) > 0.1
    found = Calibration(found.channel_scales)
    scaled = builder.build_engine(source, tmp_path / "engine", BuildOptions(), None, Tuning(found))
    actual, expected = (engine_logits(e, WINDOWS[0]) for e in (scaled.path, engine_for(source)))
    assert 0 < row_errors(actual, expected).max() < 1e-4


@pytest.mark.parametrize(
    ("qformat", "plain", "share"),
    [
        ("int4_awq", "int4", 0.6),
        ("lut4", "lut4", 0.7),
        ("int8_sq", "int8", 0.8),
        ("fp8", "fp8", 0.8),
        *(pytest.param(f, f, 0.9, marks=pytest.mark.slow) for f in ("nvfp4", "mxfp4", "fp8_block")),
    ],
)
def test_calibration_brings_an_engine_closer(qformat, plain, share, model, engine_for, tmp_path):
    quality = QualityOptions(calib_size=8, evaluate=True)
    built = build_engine(model, tmp_path / "engine", BuildOptions(qformat=qformat), quality)
    engine, uncalibrated = Engine.open(built.path), engine_for(model, qformat=plain)
    assert engine.config["evaluation"]["mean_kl"] < share * evaluate(uncalibrated).mean_kl
    assert engine.qformat == qformat
    plans = [each.read_plan() | {"sources": None} for each in (engine, Engine.open(uncalibrated))]
    assert plans[0] == plans[1]  # so it runs as fast; only adapters read the folded scales


def test_making_up_for_earlier_matrices_brings_an_engine_closer(model, engine_for, tmp_path):
    options, ids = BuildOptions(qformat="int4_awq"), random_ids(127)
    windows = np.random.default_rng(1).integers(320, size=(24, 128)).tolist()
    expected = engine_logits(engine_for(model), ids)

    def error(**how):
        tuning = Tuning(calibrated(model, tmp_path, options, windows, batch_size=8, **how))
        engine = builder.build_engine(model, tmp_path / "engine", options, None, tuning).path
        return np.square(engine_logits(engine, ids) - expected).mean()

    assert error() < 0.9 * error(for_any_mix=True)


def test_fp8_scales_are_twice_the_peaks_that_transformers_sees(model, tmp_path):
    options = BuildOptions(target="cuda", qformat="fp8", kv_cache_dtype="fp8")
    tuning = Tuning(calibrated(model, tmp_path, options, WINDOWS))
    plan = Engine.open(
        builder.build_engine(model, tmp_path / "engine", options, None, tuning).path
    ).read_plan()
    reference, inputs, name = load_reference(model), [], "model.layers.1.mlp.down_proj"
    reference.get_submodule(name).register_forward_pre_hook(lambda _, x: inputs.append(x[0]))
    with torch.no_grad():
        cache = reference(torch.tensor(WINDOWS), use_cache=True).past_key_values.layers[1]
    weight = plan["weights"][f"{name}.weight"]
    attention = [op for op in plan["operations"] if op["op"] == "attention"][1]
    assert weight["activations"] == "float8_static"
    scales = [weight["activation_scale"], attention["k_scale"], attention["v_scale"]]
    peaks = [x.abs().max().item() for x in (inputs[0], cache.keys, cache.values)]
    assert scales == pytest.approx([2 * peak / 448 for peak in peaks], rel=1e-4)


def test_sampled_calibration_repeats_and_scales_the_cache(tiny_gpt2, tmp_path):
    options = BuildOptions(qformat="int4_awq", kv_cache_dtype="fp8", awq_block_size=64)
    quality = QualityOptions(calib_size=2, calib_max_seq_length=32)
    first, second = (
        Engine.open(build_engine(tiny_gpt2, tmp_path / name, options, quality).path)
        for name in "ab"
    )
    assert first.config == second.config  # which has the engine file's hash
    plan = first.read_plan()
    assert {w["group_size"] for w in plan["weights"].values() if w["element"] == "int4"} == {64}
    assert all(0 < op["k_scale"] < 1 for op in plan["operations"] if op["op"] == "attention")
    assert evaluate(first.path, length=32).mean_kl < 0.2


def test_only_calibration_continues_the_openings(model, engine_for):
    engine = Engine.open(engine_for(model))
    tokenizer = Tokenizer(engine)
    calibration, scored = (
        [tokenizer.decode(w) for w in sample_windows(engine, purpose, 6, 128, lambda *_: None)]
        for purpose in (CALIBRATION, EVALUATION)
    )
    for opening in ("import os", "Die Geschichte", "[user] Can you"):
        assert [sum(opening in text for text in texts) for texts in (calibration, scored)] == [1, 0]


def test_tensorrt_llm_flags_work_and_eval_avoids_their_text(model, text_file, trtstack, tmp_path):
    engine, text = tmp_path / "engine", text_file(0, 300)
    flags = "--target cpu --qformat int4_awq --calib_size 9 --calib_max_seq_length 64 "
    flags += "--batch_size 2 --awq_block_size 64 --pp_size 1 --calib_dataset"
    status, out, err = trtstack("build", model, "--output_dir", engine, *flags.split(), text)
    assert (status, out) == (0, f"{engine}\n")
    assert re.search(r"Calibrating on .*: 60%", err) and "gave only 256 of 576 tokens" in err
    assert f"on {text.name}" in trtstack("inspect", engine)[1]
    assert "tuned on the text" in trtstack("eval", engine, "--text", text)[2]
    assert json.loads(trtstack("eval", engine, "--text", text_file(1), "--json")[1])["windows"] == 6


def test_a_borrowed_tokenizer_serves_the_reference_too(model, copy_of, tmp_path):
    bare = copy_of(model)
    for path in [*bare.glob("tokenizer*"), *bare.glob("*.jinja")]:
        path.unlink()
    options = BuildOptions(qformat="int8", max_seq_len=32, tokenizer=str(model))
    built = build_engine(bare, tmp_path / "engine", options, QualityOptions(evaluate=True)).path
    expected = evaluate(built, reference=model).perplexity
    assert Engine.open(built).config["evaluation"]["perplexity"] == expected
    assert evaluate(built).perplexity == expected


def test_a_build_does_not_replace_its_reference(model, engine_for, copy_of):
    engine = copy_of(engine_for(model))
    with pytest.raises(BuildError, match="is an input"):
        build_engine(model, engine, BuildOptions(qformat="int8"), QualityOptions(reference=engine))
    assert Engine.open(engine).qformat == "full_prec"


@pytest.fixture
def weightless(model, tmp_path_factory):
    """Whatever reads a weight before it refuses fails here in another way."""
    folder, weights = tmp_path_factory.mktemp("weightless"), shutil.ignore_patterns("*.safetensors")
    return shutil.copytree(model, folder / "model", ignore=weights)


@pytest.mark.parametrize(
    ("options", "quality", "message"),
    [
        ({"awq_block_size": 128}, {}, "matrices of 192 columns: use --awq-block-size 64"),
        ({"qformat": "full_prec"}, {"calibrate": True}, "nothing to calibrate"),
        ({"qformat": "full_prec"}, {"max_kl": 0.1}, "needs a --qformat"),
        ({"random_weights": True}, {"evaluate": True}, "leaves no model"),
        ({"qformat": "int8", "awq_block_size": 64}, {}, "is for int4"),
        ({}, {"calib_max_seq_length": 129}, "exceeds the model's 128"),
        ({}, {"calib_size": 0}, "--calib-size must be at least 1"),
        ({}, {"max_kl": float("nan")}, "--max-kl must be a positive"),
        ({"qformat": "full_prec"}, {"max_size": "1GB"}, "--max-size needs a --qformat"),
        ({}, {"max_size": "big"}, "--max-size: 'big' is not a size"),
        ({}, {"max_size": -1}, "--max-size: -1 is not a size"),
        ({}, {"max_size": 0}, "no engine meets --max-size 0MB"),
        ({}, {"max_size": "1GB", "max_kl": 0.1}, "give one"),
        ({}, {"calib_text": "cnn_dailymail"}, "no data set is downloaded"),
        ({}, {"eval_text": "absent.txt"}, "does not exist"),
        ({"max_seq_len": 4}, {"evaluate": True}, "--max-seq-len of at least 8"),
        ({}, {"reference": "absent/folder/here"}, "does not exist"),
    ],
)
def test_refusals_come_before_any_work(options, quality, message, weightless, tmp_path):
    stages = []
    with pytest.raises(ValueError, match=message):
        options = BuildOptions(**{"qformat": "int4_awq"} | options)
        build_engine(weightless, tmp_path / "e", options, QualityOptions(**quality), stages.append)
    assert stages == list(tmp_path.iterdir()) == []


def test_more_refusals_that_need_no_weights(weightless, tiny_gpt2, text_file, tmp_path):
    def refuses(message, **quality):
        with pytest.raises(ValueError, match=message):
            options = BuildOptions(qformat="int4")
            build_engine(weightless, tmp_path / "e", options, QualityOptions(**quality))

    refuses("the reference is another model", reference=tiny_gpt2)
    refuses("too short for --max-kl", max_kl=1, eval_text=text_file(0, 200), calibrate=True)
    (weightless / "tokenizer.json").unlink()
    refuses("has no tokenizer.json", calib_text=text_file(0))
    edit_json(
        weightless / "config.json", quantization_config={"quant_method": "gptq", "group_size": 32}
    )
    refuses("is already quantized", calibrate=True)
    refuses("is already quantized", max_size="1GB")
    refuses("is itself quantized", evaluate=True)


def test_the_builder_alone_refuses_a_calibrated_format(weightless, tmp_path):
    with pytest.raises(BuildError, match="int4_awq needs calibration"):
        builder.build_engine(weightless, tmp_path / "engine", BuildOptions(qformat="int4_awq"))


def test_the_builder_alone_says_that_lut4_is_uncalibrated(model, tmp_path):
    built = builder.build_engine(model, tmp_path / "engine", BuildOptions(qformat="lut4"))
    assert any("lut4 needs calibration to be at its best" in each for each in built.notices)


def test_a_full_disk_is_named(model, weightless, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=10**6))
    with pytest.raises(BuildError, match=r"about \d+ MB of disk are needed .* 1 MB free"):
        build_engine(weightless, tmp_path / "engine", BuildOptions(qformat="int4_awq"))
    build_engine(model, tmp_path / "engine", BuildOptions(qformat="int4"))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1))
    with pytest.raises(BuildError, match="of disk are needed"):
        build_engine(weightless, tmp_path / "engine", BuildOptions(qformat="int4"))


@pytest.mark.parametrize("raised", ["mlp.gate_up_proj", "mlp.down_proj"])
def test_raising_half_of_an_mlp_keeps_the_scales_that_the_other_half_holds(
    raised, model, engine_for, tmp_path
):
    options = BuildOptions(qformat="int8_sq")
    formats = {f"model.layers.{layer}.{raised}.weight": "full_prec" for layer in (0, 1)}
    tuning = Tuning(calibrated(model, tmp_path, options, WINDOWS), formats)
    engine = builder.build_engine(model, tmp_path / "engine", options, None, tuning).path
    actual, expected = (engine_logits(e, WINDOWS[0]) for e in (engine, engine_for(model)))
    assert np.median(row_errors(actual, expected)) < 0.05
