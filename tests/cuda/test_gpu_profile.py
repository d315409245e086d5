"""`trtstack bench --profile` on cuda engines. The emulator's times are the host's."""

import json

import pytest

from accuracy.cuda_reference import LIMITS
from support.traces import read_tracks

NARROW = {"hidden_size": 64, "intermediate_size": 192, "head_dim": 64, "num_hidden_layers": 1}
LOAD = ("--requests", 2, "--concurrency", 2, "--input-len", 5, "--output-len", 4, "--warmup", 1)


@pytest.fixture
def check_profile(trtstack, tiny_checkpoint, engine_for, tmp_path):
    def check(ranks):
        engine = engine_for(tiny_checkpoint("llama", **NARROW), **LIMITS, tp_size=ranks)
        flags = ("--profile", tmp_path / "trace.json", "-o", tmp_path / "result.json")
        status, text, error = trtstack("bench", engine, *LOAD, *flags, "--no-kv-reuse")
        assert status == 0, error
        assert "off while profiling" in text
        profile = json.loads((tmp_path / "result.json").read_text())["profile"]
        assert sum(phase["tokens"] for phase in profile["phases"].values()) == 2 * (5 + 3)
        assert all(rate > 0 for ceilings in profile["ceilings"] for rate in ceilings.values())
        tracks = read_tracks(tmp_path / "trace.json")
        assert [len(steps) for steps in tracks.values()] == [profile["steps"]] * ranks
        for _, parts in tracks["rank 0"]:
            assert {"qkv", "attention", "head", "sampling"} < {part["cat"] for part in parts}
        return profile["ceilings"]

    return check


def test_every_step_is_timed(card, check_profile):
    check_profile(1)


@pytest.mark.slow
def test_on_several_cards(ranks, check_profile):
    check_profile(ranks)


@pytest.mark.slow
@pytest.mark.parametrize(("sm", "fp8_gain"), [(80, 1), (89, 2), (100, 1), (120, 2)])
def test_on_a_card_without_warpgroups(sm, fp8_gain, emulate, check_profile):
    """test_machine_code.py shows on which cards the products have FP8 instructions."""
    emulate(sm=sm)
    [ceilings] = check_profile(1)
    assert ceilings["eight_bit_operations"] == fp8_gain * ceilings["float_operations"]
