"""The batch, pools and context that an engine gets on a card, with no options."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from api.executor_helpers import complete, open_executor
from support.checkpoints import edit_json
from trtstack.executor import KvCacheConfig
from trtstack.planning.cards import Card
from trtstack.planning.fit import Planner
from trtstack_builder import BuildOptions
from trtstack_builder.checkpoint.source import locate
from trtstack_builder.pipeline import hollow
from trtstack_machine.gpu import BACKEND_LIBRARY

ROOT = Path(__file__).parents[2]
MIB, GIB = 2**20, 2**30
SLOW = pytest.mark.slow

LLAMA_8B = json.loads((ROOT / "benchmarks/cuda/llama-3.1-8b.json").read_text())
GEMMA_4B = json.loads((ROOT / "tests/builder/published/gemma-3-4b-it.json").read_text())
SHAPE = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
MODELS = {
    "Llama-3.1-8B": LLAMA_8B,
    "Llama-3.3-70B": LLAMA_8B | dict(zip(SHAPE, (8192, 28672, 80, 64), strict=True)),
    "Gemma 3 27B": GEMMA_4B
    | {
        "text_config": GEMMA_4B["text_config"]
        | dict(zip(SHAPE, (5376, 21504, 62, 32), strict=True))
        | {"num_key_value_heads": 16, "head_dim": 128, "query_pre_attn_scalar": 168}
    },
}
FORMATS = {
    "bfloat16": {},
    "`fp8`": {"qformat": "fp8", "kv_cache_dtype": "fp8"},
    "`int4`": {"qformat": "int4"},
}
CARDS = {
    "24 GB": {"sm": 89, "memory_mb": 22 * 1024, "devices": 1},
    "80 GB": {"sm": 90, "memory_mb": 78 * 1024, "devices": 1},
    "2 x 80 GB": {"sm": 90, "memory_mb": 78 * 1024, "devices": 2},
}


@pytest.fixture
def sizes_of(build_folder):
    """sizes_of(engine) -> what the runtime's arithmetic gives, on the card that `emulate` chose."""
    program = build_folder / "tests/cuda/sizing/size_engine"

    def compute(engine):
        backend = Path(os.environ["TRTSTACK_BACKEND_PATH"]) / BACKEND_LIBRARY
        return json.loads(subprocess.check_output([program, backend, engine]))

    return compute


def write_hollow_engine(config, folder, **options):
    (folder / "config.json").write_text(json.dumps(config))
    (engine := folder / "engine").mkdir()
    hollow.write_hollow_engine(locate(folder, None), BuildOptions("cuda", **options), engine)
    return engine


@pytest.mark.parametrize(
    ("model", "sm", "options"),
    [
        ("Qwen3-8B", 89, {"qformat": "fp8"}),
        ("gpt-oss-20b", 90, {}),
        pytest.param("Phi-4-mini-instruct", 80, {"qformat": "int4", "tp_size": 2}, marks=SLOW),
        pytest.param("Qwen3-30B-A3B", 90, {"qformat": "fp8_block"}, marks=SLOW),
        pytest.param("latent/GLM-4.7-Flash", 89, {"qformat": "int4"}, marks=SLOW),
        pytest.param("hybrid/Qwen3.5-35B-A3B", 90, {"qformat": "fp8"}, marks=SLOW),
    ],
)
def test_a_plan_counts_the_buffers_that_the_back_end_does(model, sm, options, emulate, sizes_of):
    emulate(sm=sm, memory_mb=40 * 1024, devices=options.get("tp_size", 1))
    with Planner(locate(ROOT / f"tests/builder/published/{model}.json", None)) as planner:
        fit = planner.fit(BuildOptions("cuda", **options), Card("card", sm, 40 * GIB))
        sizes = sizes_of(fit.layout.engine.path)
    assert fit.pools.buffer_bytes == pytest.approx(sizes["step_bytes"], rel=0.005)
    assert fit.pools.kv_tokens == pytest.approx(sizes["pool_tokens"][0], rel=0.005)
    assert fit.pools.max_batch_size == sizes["max_batch_size"]


def documented_rows():
    page = (ROOT / "docs/tuning.md").read_text()
    table = re.search(r"^\| Model \| Format \| Card .*\n.*\n((?:\|.*\n)+)", page, re.M)[1]
    rows = [line.strip("| ").split(" | ") for line in table.splitlines()]
    return {tuple(row[:3]): row[3:] for row in rows}


@pytest.mark.parametrize(("model", "qformat", "cards"), documented_rows())
def test_real_models_get_the_documented_sizes(model, qformat, cards, emulate, sizes_of, tmp_path):
    emulate(**CARDS[cards])
    options = FORMATS[qformat] | {"tp_size": CARDS[cards]["devices"]}
    sizes = sizes_of(write_hollow_engine(MODELS[model], tmp_path, **options))
    assert documented_rows()[model, qformat, cards] == [
        f"{sizes['weight_bytes'] / GIB:.1f}",
        f"{sizes['step_bytes'] / GIB:.1f}",
        f"{sizes['max_batch_size']:,}",
        f"{sizes['max_num_tokens']:,}",
        ", windowed ".join(f"{tokens:,}" for tokens in sizes["pool_tokens"]),
        f"{sizes['max_seq_len']:,}",
    ]


def test_an_h100_runs_the_whole_model_benchmarks_requests_at_once(emulate, sizes_of, tmp_path):
    emulate(**CARDS["80 GB"])
    sizes = sizes_of(write_hollow_engine(LLAMA_8B, tmp_path, **FORMATS["`fp8`"]))
    assert (sizes["max_batch_size"], sizes["max_num_tokens"]) == (2048, 8192)
    assert sizes["pool_tokens"][0] > max(
        2048 * (128 + 128), 448 * 2000, 400 * (2048 + 128), 44 * 22_000
    )


def memory_in_use(executor):
    complete(executor, [1, 2, 3], 1)
    return executor.get_latest_iteration_stats()[-1].gpu_mem_usage


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {"qformat": "fp8"}), ("mixtral", {}), ("llama", {"tp_size": 2})],
)
def test_the_arithmetic_is_what_the_card_allocates(
    family, options, emulate, sizes_of, tiny_checkpoint, engine_for
):
    """Two engines differ only in their limits, which are past where attention's workspace stops."""
    ranks = options.get("tp_size", 1)
    emulate(devices=ranks)
    checkpoint = tiny_checkpoint(family, vocab_size=4096, head_dim=64)
    counted, allocated = [], []
    for batch, tokens in ((8192, 16384), (16384, 65536)):
        limits = {"max_batch_size": batch, "max_num_tokens": tokens}
        engine = engine_for(checkpoint, target="cuda", **options, **limits)
        counted.append(ranks * sizes_of(engine)["step_bytes"])
        with open_executor(engine, kv_cache_config=KvCacheConfig(max_tokens=64)) as executor:
            allocated.append(memory_in_use(executor))
    assert allocated[1] - allocated[0] == pytest.approx(counted[1] - counted[0], rel=0.005)


def limits_of(engine, **config):
    with open_executor(engine, **config) as executor:
        return executor.limits.max_batch_size, executor.limits.max_num_tokens


def test_defaults_follow_the_card_and_given_limits_stay(
    emulate, sizes_of, tiny_llama, engine_for, copy_of
):
    emulate(memory_mb=200)
    engine = engine_for(tiny_llama, target="cuda")
    sizes = sizes_of(engine)
    batch, tokens = limits_of(engine)
    assert (batch, tokens) == (sizes["max_batch_size"], sizes["max_num_tokens"])
    assert batch < 2048 and tokens < 8192
    assert limits_of(engine, max_batch_size=2048) == (2048, max(tokens, 2048))
    assert limits_of(engine_for(tiny_llama, target="cuda", max_num_tokens=8192)) == (batch, 8192)

    older = copy_of(engine) / "config.json"
    edit_json(older, remove=["given_limits"])
    assert limits_of(older.parent) == (2048, 8192)


@pytest.fixture
def long_llama(tiny_llama, copy_of):
    edit_json((checkpoint := copy_of(tiny_llama)) / "config.json", max_position_embeddings=2**20)
    return checkpoint


def test_limits_of_the_build_that_cannot_fit_are_refused(emulate, long_llama, engine_for):
    emulate(memory_mb=200)
    with pytest.raises(RuntimeError, match="lower max_num_tokens"):
        open_executor(engine_for(long_llama, target="cuda", max_num_tokens=2**20))
    engine = engine_for(long_llama, target="cuda", max_seq_len=2**20)
    with pytest.raises(ValueError, match="the engine's max_seq_len is 1048576, but the KV cache"):
        open_executor(engine)
    with open_executor(engine, max_seq_len=4096) as executor:
        assert executor.limits.max_seq_len == 4096


def test_a_card_that_shares_memory_leaves_the_system_its_part(
    emulate, tiny_llama, long_llama, engine_for
):
    """Its driver calls a sixteenth of the unused memory free: the rest holds cached files."""
    emulate(memory_mb=200, integrated=1)
    with open_executor(engine_for(tiny_llama, target="cuda")) as executor:
        assert 85 * MIB < memory_in_use(executor) < 110 * MIB
    with open_executor(engine_for(long_llama, target="cuda")) as executor:
        assert 150 * MIB < memory_in_use(executor) < 175 * MIB


def test_a_card_that_shares_memory_refuses_to_take_the_systems_part(
    emulate, tiny_llama, engine_for
):
    emulate(memory_mb=200, integrated=1)
    with pytest.raises(RuntimeError, match=r"25\.0 MiB are left to the system; .* for activations"):
        open_executor(engine_for(tiny_llama, target="cuda"), max_num_tokens=2**20)
