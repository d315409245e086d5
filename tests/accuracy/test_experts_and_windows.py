"""What mixtures of experts and sliding windows add: formats, layouts, memory and invariance."""

import re

import numpy as np
import pytest
from safetensors.torch import save_file

from accuracy.comparison import (
    engine_logits,
    load_reference,
    random_ids,
    reference_logits,
    round_weights,
    row_errors,
)
from api import invariance
from api.executor_helpers import complete, open_executor
from support.checkpoints import WINDOW, edit_json, edit_tensors
from support.plans import operations_of, read_plan
from trtstack.executor import KvCacheConfig
from trtstack_builder import BuildError, BuildOptions, build_engine
from trtstack_builder.quantize.formats import MatrixFormat

IDS = random_ids(100)


@pytest.mark.parametrize(
    "family", ["mixtral", "qwen3_moe", "granitemoe", "glm4_moe", "gemma3", "mistral3"]
)
def test_transformers_layout_in_memory_builds_the_same_engine(
    family, tiny_checkpoint, copy_of, engine_for
):
    """A layer's experts are then one tensor, and a text model beside vision has another prefix."""
    folder = copy_of(saved := tiny_checkpoint(family))
    tensors = {name: array.clone() for name, array in load_reference(saved).state_dict().items()}
    assert any(
        re.search(r"experts\.gate_up_proj$|^model\.language_model", name) for name in tensors
    )
    save_file(tensors, folder / "model.safetensors")
    first, second = ((engine_for(each) / "rank0.engine").read_bytes() for each in (saved, folder))
    assert first == second


def test_the_mtp_layer_is_left_out_and_no_other(tiny_checkpoint, copy_of, engine_for, tmp_path):
    folder = copy_of(plain := tiny_checkpoint("glm4_moe"))
    extra = {f"model.layers.{index}.eh_proj.weight": np.ones((2, 2)) for index in (3, 4)}
    edit_tensors(folder, lambda tensors: tensors.update(extra))
    with pytest.raises(BuildError, match=r"unexpected tensors: model.layers.4.eh_proj.weight$"):
        build_engine(folder, tmp_path / "engine", BuildOptions())
    edit_json(folder / "config.json", num_nextn_predict_layers=2)
    first, second = ((engine_for(each) / "rank0.engine").read_bytes() for each in (plain, folder))
    assert first == second


def test_the_selection_bias_matters(tiny_checkpoint, copy_of, engine_for):
    unbiased = copy_of(biased := tiny_checkpoint("glm4_moe"))
    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    edit_tensors(unbiased, lambda tensors: tensors[name].fill(0))
    logits = (engine_logits(engine_for(folder), IDS) for folder in (unbiased, biased))
    assert row_errors(*logits).max() > 0.1


def test_a_shared_expert_is_split_and_needs_no_all_reduce_of_its_own(tiny_checkpoint, engine_for):
    plan = read_plan(engine_for(tiny_checkpoint("glm4_moe"), tp_size=2, qformat="int4"))
    widths = [
        plan["weights"][f"model.layers.{name}.down_proj.weight"]["columns"]
        for name in ("0.mlp", "1.mlp.shared_experts", "1.mlp.experts.0")
    ]
    assert widths == [192 // 2, 64 // 2, 32]
    assert len(operations_of(plan, "all_reduce")) == 1 + 2 * 3


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("qformat", "element"), [("fp8", "float8_e4m3"), ("int8", "int8"), ("int4", "int4")]
)
def test_experts_are_quantized_and_the_router_is_not(
    qformat, element, target, tiny_checkpoint, engine_for
):
    plan = read_plan(engine_for(tiny_checkpoint("qwen3_moe"), qformat=qformat, target=target))
    layers = operations_of(plan, "experts")
    names = [name for op in layers for expert in op["experts"] for name in expert.values()]
    assert [plan["weights"][name]["element"] for name in names] == [element] * (2 * 6 * 2)
    router = plan["weights"]["model.layers.0.mlp.gate.weight"]
    assert router["element"] == ("float32" if target == "cpu" else "float16")


@pytest.mark.parametrize("family", ["mixtral", "glm4_moe"])
@pytest.mark.parametrize(("qformat", "bound"), [("fp8", 0.01), ("int8", 0.06), ("int4", 0.06)])
def test_quantized_experts_match_the_rounded_model(
    family, qformat, bound, tiny_checkpoint, engine_for
):
    """Integer matrices, the head too, round their inputs. That reroutes a few tokens."""

    def format_for(columns, is_vocabulary):
        element = "int8" if is_vocabulary else qformat
        return (
            MatrixFormat("float8_e4m3")
            if element == "fp8"
            else MatrixFormat(element, 32, "float16")
        )

    reference = load_reference(checkpoint := tiny_checkpoint(family))
    round_weights(reference, format_for)
    logits = engine_logits(engine_for(checkpoint, qformat=qformat, dtype="float32"), IDS)
    assert np.median(row_errors(logits, reference_logits(reference, IDS))) < bound


def peak_blocks(engine, tokens):
    cache = KvCacheConfig(enable_block_reuse=False)
    with open_executor(engine, kv_cache_config=cache, iter_stats_max_iterations=1000) as executor:
        complete(executor, IDS[:8], tokens - 8)
        executor.shutdown()
        return max(s.kv_cache_stats.used_num_blocks for s in executor.get_latest_iteration_stats())


def test_windowed_layers_release_their_blocks(tiny_checkpoint, engine_for):
    windowed, full = tiny_checkpoint("mistral"), tiny_checkpoint("mistral", sliding_window=None)
    assert peak_blocks(engine_for(full), 640) == 640 // 32
    assert peak_blocks(engine_for(windowed), 640) <= -(-WINDOW // 32) + 2


def test_layers_are_grouped_by_window(tiny_checkpoint, engine_for):
    plan = read_plan(engine_for(tiny_checkpoint("gemma2")))
    groups = [(group["num_layers"], group.get("window")) for group in plan["kv_groups"]]
    assert groups == [(1, None), (2, WINDOW)]
    slots = [(op["kv_group"], op["kv_layer"]) for op in operations_of(plan, "attention")]
    assert slots == [(1, 0), (0, 0), (1, 1)]


@pytest.fixture(scope="module", params=["qwen3_moe", "glm4_moe", "gemma2"])
def workload(request, tiny_checkpoint, engine_for):
    qformat = "int4" if request.param.endswith("moe") else "full_prec"
    engine = engine_for(tiny_checkpoint(request.param), qformat=qformat)
    return invariance.Workload(engine, prompt_lengths=(1, 30, 63, 150))


@pytest.mark.parametrize("check", invariance.CHECKS, ids=lambda check: check.__name__)
def test_same_request_same_bits(check, workload):
    check(workload)
