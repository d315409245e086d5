"""Published checkpoints, whose weights have outliers that random ones lack, on real text.

A simulation is transformers in float32 with the format's roundings. Its distance from the model
is what the format costs. The engine's distance from it is what the kernels add, and may be little
more than the simulation moves when its own activations are rounded to 16 bits.
"""

import functools

import pytest
import torch
from transformers.pytorch_utils import Conv1D

from accuracy.comparison import load_reference, mean_kl, prefill_and_decode_logits, reference_logits
from accuracy.cuda_reference import LIMITS, rounded_reference
from accuracy.stored_weights import reference_with_weights_of
from support.real_models import (
    FORMATS,
    MODELS,
    cut_model,
    model_at_hand,
    save_cut_checkpoint,
    whole_model,
)
from trtstack.quality import QualityOptions, build_engine
from trtstack_builder import BuildOptions
from trtstack_machine.gpu import probe_gpus

# In mean KL from the model, with room for the noise of so short a text.
MOST_COST = {
    "float16": 1e-4,
    "bfloat16": 1e-2,
    "fp8": 0.2,
    "int8": 0.05,
    "int4": 1,
    "int4_awq": 1,
}
CALIBRATION = QualityOptions(calib_size=32, calib_max_seq_length=128)
EMULATED_TOKENS = 30


def spread(difference):
    """Of [tokens, vocabulary] logits. A shift of a whole row changes no probability."""
    return float(difference.std(axis=1).mean())


def round_to_16_bits(reference, dtype):
    """Its matrices, and what each product, norm and layer gives."""

    def rounded(tensor):
        return tensor.to(getattr(torch, dtype)).float()

    for module in reference.base_model.modules():
        if isinstance(module, torch.nn.Linear | Conv1D | torch.nn.Embedding):
            module.weight.data = rounded(module.weight.data)
        elif not type(module).__name__.endswith(("Norm", "Block", "DecoderLayer")):
            continue
        module.register_forward_hook(lambda module, inputs, output: rounded(output))
    return reference


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    @functools.cache
    def build(checkpoint, **options):
        folder = tmp_path_factory.mktemp("calibrated")
        return build_engine(checkpoint, folder, BuildOptions(**options), CALIBRATION).path

    return build


@pytest.fixture
def check(engine_for, calibrated):
    def run(checkpoint, prompt, name, sm, ranks=1, steps=2):
        options = FORMATS[name]
        build = calibrated if name == "int4_awq" else engine_for
        engine = build(checkpoint, **LIMITS, **options, tp_size=ranks)
        actual, ids = prefill_and_decode_logits(engine, prompt, steps)
        if name == "int4_awq":
            on_one_rank = build(checkpoint, **LIMITS, **options, tp_size=1)
            simulation = reference_with_weights_of(on_one_rank, checkpoint)
        else:
            simulation = rounded_reference(checkpoint, sm, **options)
        exact = reference_logits(load_reference(checkpoint), ids)
        simulated = reference_logits(simulation, ids)
        in_16_bits = reference_logits(round_to_16_bits(simulation, options["dtype"]), ids)
        cost, simulated_cost = mean_kl(exact, actual), mean_kl(exact, simulated)
        error, rounding = spread(actual - simulated), spread(in_16_bits - simulated)
        print(
            f"\n{checkpoint}, {name}, {ranks} ranks: KL {cost:.2g}, simulated {simulated_cost:.2g};"
            f" logits {error:.2g} from the simulation's, which 16 bits move by {rounding:.2g}"
        )
        assert error < 2 * rounding
        assert cost < MOST_COST[name]

    return run


def test_a_short_text(emulate, check):
    emulate(sm=90)
    model = whole_model("smollm2")
    check(model.checkpoint, model.ids[:7], "int8", sm=90, steps=1)


@pytest.fixture(params=MODELS)
def text(request):
    """A checkpoint and a prompt, each as large as this machine can take."""
    if request.node.get_closest_marker("gpu"):
        model = model_at_hand(request.param)
        return model.checkpoint, model.ids
    model = whole_model(request.param)
    return model.checkpoint, model.ids[:EMULATED_TOKENS]


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_on_one_card(name, card, text, check):
    check(*text, name, card)


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_on_two_cards(name, ranks, text, check):
    check(*text, name, sm=probe_gpus().usable_gpu.sm if ranks == 2 else 90, ranks=2)


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_calibration_lowers_the_cost_of_int4(model, calibrated):
    whole = whole_model(model)
    engine = calibrated(whole.checkpoint, **LIMITS, **FORMATS["int4_awq"], tp_size=1)
    exact, plain, tuned = (
        reference_logits(reference, whole.ids)
        for reference in (
            load_reference(whole.checkpoint),
            rounded_reference(whole.checkpoint, 90, "int4"),
            reference_with_weights_of(engine, whole.checkpoint),
        )
    )
    assert mean_kl(exact, tuned) < 0.9 * mean_kl(exact, plain)


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_a_cut_checkpoint_stands_in(model, emulate, check, tmp_path):
    emulate(sm=90)
    save_cut_checkpoint(model, tmp_path)
    check(tmp_path, cut_model(tmp_path).ids[:EMULATED_TOKENS], "float16", sm=90)
