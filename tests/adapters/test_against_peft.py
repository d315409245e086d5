"""Adapters side by side and merged, against PEFT in float32."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import trtstack.executor as trtllm
from adapters.running import PROMPT, distance_from_peft, logits_of, relative_error, run_together
from api.executor_helpers import open_executor
from support.adapters import ALL, STACKS, as_tensors, load_base, peft_logits, save_adapter
from support.checkpoints import TINY_CONFIGS, edit_json, edit_tensors
from support.hybrid_configs import HYBRID_CONFIGS
from support.latent_configs import LATENT_CONFIGS
from trtstack.adapters.record import Record
from trtstack.engine.held_files import HeldFiles
from trtstack.quality import QualityOptions, build_engine
from trtstack_builder import BuildOptions

SLOW = pytest.mark.slow
TOLERANCE = 5e-4  # of a log-probability. Each of these adapters moves one by more than 0.1.
VOCABULARY = ["embed_tokens", "lm_head"]
KINDS = [
    {"target_modules": ["q_proj", "v_proj"], "r": 3},
    ALL | {"r": 16, "use_rslora": True},
    ALL | {"rank_pattern": {"up_proj": 70, r"1\..*k_proj": 1}, "alpha_pattern": {"o_proj": 20}},
    {"target_modules": ["k_proj", "gate_proj", "down_proj", *VOCABULARY], "use_dora": True},
    {"target_modules": VOCABULARY},
]


def settings_for(family, checkpoint):
    """Every matrix that takes an adapter at run time: PEFT wraps modules, and experts' stacks."""
    model = load_base(checkpoint)
    modules = {
        name.rpartition(".")[2]
        for name, module in model.named_modules()
        if type(module).__name__ in ("Linear", "Conv1D")
    }
    modules -= {"kv_b_proj", "o_a_proj", "lm_head"}
    modules -= {"out_proj"} if family == "nemotron_h" else set()  # PEFT refuses it
    stacks = {
        "experts." + name.rpartition(".")[2]
        for name, parameter in model.named_parameters()
        if parameter.dim() == 3 and ".experts." in name
    }
    return {"target_modules": sorted(modules), "target_parameters": sorted(stacks) or None}


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=SLOW), pytest.param(4, marks=SLOW)])
def test_mixed_adapters_in_one_batch(ranks, tiny_checkpoint, engine_for, adapter_for):
    checkpoint = tiny_checkpoint("llama", attention_bias=True, mlp_bias=True)
    adapters = [None, *(adapter_for(checkpoint, **kind) for kind in KINDS)]
    with open_executor(engine_for(checkpoint, tp_size=ranks)) as executor:
        cold = run_together(executor, adapters)
        warm = run_together(executor, adapters, context=False)
    for adapter, first, second in zip(adapters, cold, warm, strict=True):
        assert distance_from_peft(first, checkpoint, adapter) < TOLERANCE
        assert second.num_cached_tokens == 32
        np.testing.assert_array_equal(first.generation_logits, second.generation_logits)
        assert not adapter or np.abs(first.context_logits - cold[0].context_logits).max() > 0.1


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=() if name in ("qwen3_next", "gpt_oss") else SLOW)
        for name in TINY_CONFIGS | HYBRID_CONFIGS | LATENT_CONFIGS
    ],
)
def test_family(family, tiny_checkpoint, engine_for, adapter_for):
    checkpoint = tiny_checkpoint(family)
    adapter = adapter_for(checkpoint, **settings_for(family, checkpoint))
    with open_executor(engine_for(checkpoint, tp_size=2)) as executor:
        plain, adapted = run_together(executor, [None, adapter])
    assert np.abs(adapted.context_logits - plain.context_logits).max() > 0.1
    assert distance_from_peft(adapted, checkpoint, adapter) < 4 * TOLERANCE


@SLOW
@pytest.mark.parametrize("split", [{}, {"tp_size": 2, "moe_tp_size": 2}], ids=str)
def test_experts_and_their_router(split, tiny_checkpoint, engine_for, adapter_for):
    checkpoint = tiny_checkpoint("qwen3_moe")
    kinds = [
        STACKS | {"rank_pattern": {"down_proj": 2}, "alpha_pattern": {"experts.gate_up_proj": 9}},
        {"target_parameters": ["experts.down_proj", "mlp.gate.weight"], "use_rslora": True},
    ]
    adapters = [adapter_for(checkpoint, target_modules=[], **kind) for kind in kinds]
    with open_executor(engine_for(checkpoint, **split)) as executor:
        for adapter, result in zip(adapters, run_together(executor, adapters), strict=True):
            assert distance_from_peft(result, checkpoint, adapter) < TOLERANCE


@SLOW
def test_experts_as_older_releases_saved_them(tiny_checkpoint, engine_for, adapter_for, copy_of):
    """Up to 0.18, A ran over their outputs. Here gate_up is square, so shapes cannot tell."""
    checkpoint = tiny_checkpoint("qwen3_moe")
    older = copy_of(adapter := adapter_for(checkpoint, target_modules=[], **STACKS))
    tensors, count = load_file(adapter / "adapter_model.safetensors"), 6
    for name in [name for name in tensors if "lora_A" in name]:
        a, b = tensors[name], tensors[other := name.replace("lora_A", "lora_B")]
        tensors[name] = b.reshape(len(b), -1, count).T.reshape(len(a), -1).copy()
        tensors[other] = a.reshape(count, -1, a.shape[1]).T.reshape(-1, len(a)).copy()
    save_file(tensors, older / "adapter_model.safetensors")
    edit_json(older / "adapter_config.json", peft_version="0.18.1")
    with open_executor(engine_for(checkpoint)) as executor:
        assert (
            distance_from_peft(run_together(executor, [older])[0], checkpoint, adapter) < TOLERANCE
        )


def test_nvidias_tensors_and_then_their_task_alone(tiny_llama, engine_for, adapter_for):
    first, second = (adapter_for(tiny_llama, **ALL, seed=seed) for seed in (0, 1))
    given = [trtllm.LoraConfig(7, *as_tensors(each)) for each in (first, second)]
    order = [given[0], trtllm.LoraConfig(7), given[1], trtllm.LoraConfig(7)]
    with open_executor(engine_for(tiny_llama)) as executor:
        results = run_together(executor, order) + run_together(executor, order[-1:])
    for result, adapter in zip(results, [first] * 2 + [second] * 3, strict=True):
        assert distance_from_peft(result, tiny_llama, adapter) < TOLERANCE


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", KINDS[3]),
        *(
            pytest.param(*case, marks=SLOW)
            for case in [
                ("llama", KINDS[0] | {"modules_to_save": ["lm_head", "input_layernorm"]}),
                ("gpt2", ALL | {"bias": "all", "use_dora": True}),
                ("deepseek_v3", {"target_modules": ["kv_b_proj"]} | STACKS),
            ]
        ),
    ],
)
def test_a_build_merges_one(family, settings, tiny_checkpoint, adapter_for, trtstack, tmp_path):
    adapter = adapter_for(checkpoint := tiny_checkpoint(family), **settings)
    assert trtstack("build", adapter, "-o", tmp_path / "engine", "--target", "cpu")[0] == 0
    with open_executor(tmp_path / "engine") as executor:
        [result] = run_together(executor, [None])
    assert distance_from_peft(result, checkpoint, adapter) < TOLERANCE


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=SLOW)])
def test_scales_that_calibration_folded_in(ranks, tiny_llama, copy_of, tmp_path, adapter_for):
    """SmoothQuant's, since 8 bits leave an error that a missing scale would far exceed."""

    def make_some_inputs_loud(tensors):
        for name in (name for name in tensors if name.endswith("layernorm.weight")):
            tensors[name][::16] *= 4

    edit_tensors(checkpoint := copy_of(tiny_llama), make_some_inputs_loud)
    options = BuildOptions(target="cpu", qformat="int8_sq", tp_size=ranks)
    quality = QualityOptions(calib_size=2, calib_max_seq_length=32)
    engine = build_engine(checkpoint, tmp_path / "engine", options, quality).path
    entry = Record(HeldFiles(engine)).places["model.layers.0.mlp.up_proj.weight"][0].matrix.entry
    assert {"row_factors", "column_factors"} <= entry.keys()
    adapters = [None, adapter_for(checkpoint, **ALL), adapter_for(checkpoint, **ALL, use_dora=True)]
    with open_executor(engine) as executor:
        results = run_together(executor, adapters)
    errors = [
        relative_error(*each) for each in zip(results, [checkpoint] * 3, adapters, strict=True)
    ]
    assert max(errors) < 1.5 * errors[0] < relative_error(results[1], checkpoint, None) / 3


@SLOW
@pytest.mark.parametrize("qformat", ["int8", "int4", "lut4", "fp8", "fp8_block", "nvfp4", "mxfp4"])
def test_any_weight_format(qformat, tiny_checkpoint, engine_for, adapter_for):
    """The change that it makes is PEFT's, as far as the format's own error lets that show."""
    checkpoint = tiny_checkpoint("llama", dtype="bfloat16")
    adapters = [None, adapter_for(checkpoint, **KINDS[3])]
    with open_executor(engine_for(checkpoint, qformat=qformat)) as executor:
        plain, adapted = run_together(executor, adapters, max_tokens=1)
    expected = [peft_logits(checkpoint, adapter, PROMPT) for adapter in adapters]
    rounding = np.linalg.norm(logits_of(plain) - expected[0])
    assert np.linalg.norm(logits_of(adapted) - expected[1]) < 1.3 * rounding
    assert np.linalg.norm(logits_of(plain) - expected[1]) > 1.5 * rounding


@SLOW
@pytest.mark.parametrize("module", ["patch_embed.proj", "attn.qkv"])
def test_a_trained_vision_tower_is_refused(module, tiny_checkpoint, engine_for, tmp_path):
    checkpoint = tiny_checkpoint("qwen3_5_moe")
    adapter = save_adapter(tmp_path / "adapter", checkpoint, target_modules=[module, "q_proj"])
    file = adapter / "adapter_model.safetensors"
    save_file({name: values + 0.1 for name, values in load_file(file).items()}, file)
    with (
        open_executor(engine_for(checkpoint, tp_size=2)) as executor,
        pytest.raises(RuntimeError, match=f"it changes model.visual.*{module}"),
    ):
        run_together(executor, [adapter])
