"""The engine's record leads from each packed matrix back to the checkpoint's."""

from pathlib import Path

import numpy as np
import pytest

from trtstack.adapters.record import Record
from trtstack.engine.held_files import HeldFiles
from trtstack_builder import graph as g
from trtstack_builder.checkpoint.source import locate
from trtstack_builder.importers import find_scheme
from trtstack_builder.importers.tensors import QuantizedTensors
from trtstack_builder.models import find_family
from trtstack_builder.models.network import Network

SLOW = pytest.mark.slow
FIXTURES = Path(__file__).parents[1] / "importers" / "fixtures"
# What each format's rounding leaves, with room to spare. A wrong layout gives over 1.
ERRORS = {"full_prec": 1e-6, "int8": 0.01, "fp8": 0.04, "fp8_block": 0.04}
ERRORS |= dict.fromkeys(["int4", "lut4", "nvfp4", "mxfp4"], 0.14)


def worst_error(engine, read_source):
    record, errors = Record(HeldFiles(engine)), []
    for name, places in record.places.items():
        source = read_source(name)
        covered = np.zeros(source.shape, bool)
        for place in places:
            wanted = source[place.source][:, place.matrix.columns]
            held = place.matrix.source_rows(place.own)
            errors.append(np.linalg.norm(held - wanted) / np.linalg.norm(wanted))
            covered[np.ix_(place.source, np.arange(source.shape[1])[place.matrix.columns])] = True
        assert covered.all(), name
    return max(errors)


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "qformat", [pytest.param(name, marks=() if name == "int4" else SLOW) for name in ERRORS]
)
def test_our_formats(qformat, target, tiny_checkpoint, engine_for):
    from safetensors.torch import load_file

    checkpoint = tiny_checkpoint("cohere2", dtype="bfloat16")  # whose rows are reordered
    tensors = load_file(checkpoint / "model.safetensors")
    tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"])
    engine = engine_for(checkpoint, target=target, qformat=qformat, tp_size=2)
    assert worst_error(engine, lambda name: tensors[name].float().numpy()) < ERRORS[qformat]


@SLOW
@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "name",
    ["gptqmodel_act_order", "compressed_w4a16_asymmetric", "modelopt_nvfp4", "auto_round_awq"],
)
@pytest.mark.parametrize("ranks", [1, 2])
def test_quantized_checkpoints(name, target, ranks, engine_for):
    source, quiet = locate(FIXTURES / name, None), lambda notice: None
    family = find_family(source.config, quiet, ignore_model_code=False)
    tensors = QuantizedTensors(source, family.naming, find_scheme(source), quiet)
    network = Network(family.read_dimensions(source.config, None), tensors)
    matrices = dict(network.finish(family.define(network, source.config)).initializers)
    matrices.setdefault("lm_head.weight", matrices["model.embed_tokens.weight"])
    tensors.open()
    engine = engine_for(FIXTURES / name, target=target, tp_size=ranks)

    def decoded(name):
        parameter = g.parameter_of(matrices[name])
        return parameter.read_rows(0, parameter.rows)

    assert worst_error(engine, decoded) < 0.015
