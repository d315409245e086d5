"""What a config tells is refused from the config: these folders have no weights."""

import json
import re

import pytest

from importers.reference import FIXTURES
from trtstack_builder import BuildError, BuildOptions, build_engine

MIXTRAL = {"model_type": "mixtral", "architectures": None, "num_local_experts": 3}
ODD_WIDTH = {"intermediate_size": 160}
NO_WEIGHTS = "has neither model.safetensors"  # every check of the config has passed
IN_EXPERTS = "is not supported in experts"
ACT_ORDER = {
    "config_groups": {
        "group_0": {"targets": ["Linear"], "weights": {"group_size": 32, "actorder": "group"}}
    }
}


@pytest.mark.parametrize(
    ("name", "model", "scheme", "target", "cause"),
    [
        ("gptqmodel_act_order", MIXTRAL, {}, "cuda", f"act-order {IN_EXPERTS}"),
        ("gptqmodel_act_order", MIXTRAL, {"dynamic": {r"-:.*\.gate$": {}}}, "cuda", IN_EXPERTS),
        ("gptqmodel_act_order", MIXTRAL, {}, "cpu", NO_WEIGHTS),
        ("gptqmodel_act_order", {}, {}, "cuda", NO_WEIGHTS),
        ("gptqmodel_act_order", MIXTRAL, {"static_groups": True}, "cuda", NO_WEIGHTS),
        ("gptqmodel_act_order", MIXTRAL, {"group_size": -1}, "cuda", NO_WEIGHTS),
        ("gptqmodel_act_order", MIXTRAL, {"dynamic": {r"-:.*\.w\d": {}}}, "cuda", NO_WEIGHTS),
        ("compressed_w4a16", MIXTRAL, ACT_ORDER, "cuda", f"act-order {IN_EXPERTS}"),
        (
            "compressed_w4a16",
            MIXTRAL,
            ACT_ORDER | {"ignore": ["lm_head", "re:.*block_sparse_moe.*"]},
            "cuda",
            NO_WEIGHTS,
        ),
        ("modelopt_int4_awq", MIXTRAL, {}, "cuda", f"pre_quant_scale {IN_EXPERTS}"),
        ("modelopt_int8_sq", MIXTRAL, {}, "cuda", f"pre_quant_scale {IN_EXPERTS}"),
        ("modelopt_int4_awq", MIXTRAL, {"ignore": ["*.experts.*"]}, "cuda", NO_WEIGHTS),
        ("modelopt_fp8", MIXTRAL, {}, "cuda", NO_WEIGHTS),
        ("auto_round_awq", ODD_WIDTH, {}, "cpu", "groups of 64 do not divide the 160 inputs"),
        ("auto_round_awq", ODD_WIDTH, {"modules_to_not_convert": ["down"]}, "cpu", NO_WEIGHTS),
        ("auto_round_gptq", {"tie_word_embeddings": False}, {"lm_head": True}, "cpu", NO_WEIGHTS),
        ("compressed_w8a8", {}, {"ignore": ["lm_head", "re:.*k_proj"]}, "cpu", NO_WEIGHTS),
        ("modelopt_fp8", MIXTRAL, {"ignore": ["*.experts.1.w2"]}, "cpu", NO_WEIGHTS),
    ],
)
def test_quantized_checkpoints(name, model, scheme, target, cause, tmp_path):
    config = json.loads((FIXTURES / name / "config.json").read_text()) | model
    config["quantization_config"] |= scheme
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(BuildError, match=re.escape(cause)):
        build_engine(tmp_path, tmp_path / "engine", BuildOptions(target=target))
