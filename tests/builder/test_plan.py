"""`trtstack plan`, against engines that are built."""

import json
from pathlib import Path

import pytest

from importers.reference import FIXTURES
from trtstack.engine import Engine
from trtstack_machine import gpu

PUBLISHED = Path(__file__).parent / "published"
QWEN_8B = PUBLISHED / "Qwen3-8B.json"
SLOW = pytest.mark.slow
WIDE = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64}
FORMATS = ("full_prec", "fp8", "int8", "int4", "lut4", "mxfp4", "nvfp4", "fp8_block")


@pytest.fixture
def plan(trtstack):
    def run(model, *flags, gpu="h100"):
        status, out, err = trtstack("plan", model, "--gpu", gpu, "--json", *flags)
        assert status == 0, err
        return json.loads(out)

    return run


@pytest.fixture
def check_against_build(plan, engine_for):
    def check(checkpoint, **options):
        found = plan(checkpoint, *(f"--{name}={value}" for name, value in options.items()))
        engine = Engine.open(engine_for(checkpoint, target="cuda", **options))
        plans = [engine.read_plan(rank) for rank in range(engine.world_size)]
        groups = [group for each in plans for group in each["kv_groups"]]
        assert found["weight_bytes"] == pytest.approx(sum(engine.rank_bytes), rel=0.02)
        assert found["kv_bytes_per_token"] == sum(group["bytes_per_token"] for group in groups)
        assert found["state_bytes_per_sequence"] == sum(p.get("state_bytes", 0) for p in plans)
        assert found["fits"] and min(found["ceiling_tokens_per_second"].values()) > 0

    return check


@pytest.mark.parametrize("qformat", FORMATS)
def test_formats(qformat, tiny_checkpoint, check_against_build):
    check_against_build(tiny_checkpoint("llama", **WIDE), qformat=qformat)


@pytest.mark.parametrize(
    ("family", "settings", "options"),
    [
        ("mixtral", WIDE, {"qformat": "int4", "tp_size": 2}),
        ("mixtral", WIDE, {"qformat": "int8", "tp_size": 2, "moe_ep_size": 2}),
        ("deepseek_v3", {}, {"qformat": "fp8"}),
        ("qwen3_next", {}, {"qformat": "int8", "tp_size": 2}),
        pytest.param("llama", WIDE, {"qformat": "int4", "tp_size": 3}, marks=SLOW),
        pytest.param("gemma3_text", WIDE, {"qformat": "nvfp4"}, marks=SLOW),
        pytest.param("deepseek_v4", {}, {"qformat": "mxfp4"}, marks=SLOW),
        pytest.param("nemotron_h", {}, {}, marks=SLOW),
    ],
)
def test_families(family, settings, options, tiny_checkpoint, check_against_build):
    check_against_build(tiny_checkpoint(family, **settings), **options)


@SLOW
@pytest.mark.parametrize(
    "name", sorted({p.name for p in FIXTURES.iterdir()} - {"auto_round_mixed"})
)
def test_quantized_checkpoints(name, check_against_build):
    """The one left out gives some layers bits of their own, which a plan does not follow."""
    check_against_build(FIXTURES / name)


def test_a_real_model_against_arithmetic_by_hand(plan):
    """Qwen3-8B has 8.19 billion parameters, and 36 layers of 8 KV heads of 128."""
    found = plan(QWEN_8B, "--chat-tokens", 8192)
    assert found["weight_bytes"] == pytest.approx(2 * 8.19e9, rel=0.001)
    assert found["kv_bytes_per_token"] == 2 * 36 * 8 * 128 * 2
    left = 78 * 2**30 - found["weight_bytes"] - found["buffer_bytes"]
    assert found["kv_tokens"] == pytest.approx(0.9 * left / 147_456, rel=0.001)
    assert found["chats"] == found["kv_tokens"] // 8192
    read = found["weight_bytes"] - 2 * 151_936 * 4096 + 4096 * 147_456  # all but the embedding
    assert found["ceiling_tokens_per_second"]["one_stream"] == pytest.approx(
        3350e9 / read, rel=0.01
    )


@SLOW
def test_every_expert_counts_though_one_is_laid_out(plan):
    """DeepSeek V3 has 671 billion parameters, nearly all in experts. 128 bytes share a scale."""
    found = plan(PUBLISHED / "latent" / "DeepSeek-V3.json", "--tp-size", 8, gpu="h200")
    assert found["fits"] and found["weight_bytes"] == pytest.approx(671e9 * 132 / 128, rel=0.02)


@pytest.mark.parametrize(
    ("flags", "changes"),
    [
        (["--gpu-memory=12GiB"], ["--qformat fp8", "--tp-size 2"]),
        pytest.param(
            ["--gpu-memory=15.75GiB"], ["--kv-cache-dtype fp8", "--tp-size 2"], marks=SLOW
        ),
        pytest.param(
            ["--gpu-memory=4GiB"], ["--qformat int4 --tp-size 2", "--tp-size 8"], marks=SLOW
        ),
        pytest.param(["--gpu-memory=100MB"], ["--gpu a10"], marks=SLOW),
    ],
)
def test_what_does_not_fit_gets_the_smallest_changes(flags, changes, plan):
    found = plan(QWEN_8B, *flags, gpu="l4")
    assert found["fits"] is False and found["problem"]
    assert [" ".join(change["flags"]) for change in found["changes"]] == changes
    if "--gpu" not in (first := found["changes"][0]["flags"]):
        assert plan(QWEN_8B, *flags, *first, gpu="l4")["fits"]


@SLOW
def test_a_context_that_is_too_long_is_lowered_to_what_fits(plan):
    flags = [QWEN_8B, "--gpu-memory=18GiB", "--max-seq-len"]
    [change] = plan(*flags, 40960)["changes"]
    flag, length = change["flags"]
    assert flag == "--max-seq-len"
    assert [plan(*flags, int(length) + more)["fits"] for more in (0, 32)] == [True, False]


def test_a_build_plans_before_it_asks_for_weights(trtstack, tmp_path, monkeypatch):
    model = tmp_path / "config.json"  # there are no weights beside it
    wide = {"num_hidden_layers": 2, "intermediate_size": 2**21}
    model.write_text(json.dumps(json.loads(QWEN_8B.read_text()) | wide))
    status, _, err = trtstack("build", model, "-o", tmp_path / "engine", "--gpu", "h100")
    assert status == 1 and "does not fit one h100" in err and "With --qformat fp8 it fits" in err

    probe = gpu.Probe((gpu.Gpu("NVIDIA H100 80GB HBM3", 90, 0),))
    monkeypatch.setattr(gpu, "probe_gpus", lambda: probe)
    err = trtstack("build", model, "-o", tmp_path / "engine", "--target", "cuda")[2]
    assert err.index("does not fit one h100") < err.index("Building")


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        (["--gpu", "h1000"], "not a known card (known: a10, "),
        (["--gpu", "l4", "--target", "cpu"], "for --target cuda"),
        (["--gpu", "l4", "--max-size", "5GB"], "--max-size mixes formats"),
        (["--gpu", "l4", "--chat-tokens", "50000"], "exceeds the max_seq_len of 40960"),
    ],
)
def test_refusals(flags, error, trtstack):
    status, out, err = trtstack("plan", QWEN_8B, *flags)
    assert status != 0 and not out and error in err
