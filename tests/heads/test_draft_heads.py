"""Draft heads on the cpu target, judged by their producers' own code: see make_fixtures.py."""

import shutil

import numpy as np
import pytest

from api import invariance
from api.executor_helpers import open_executor
from heads import checks
from heads.seeded import FIXTURES, read_fixture, write_checkpoint
from support.checkpoints import edit_json, edit_tensors
from support.plans import read_plan
from trtstack import LLM, SamplingParams
from trtstack.executor.runtime_options import RuntimeOptions
from trtstack.executor.tracing import trace
from trtstack_builder import BuildError, BuildOptions, build_engine

NAMES = sorted(path.stem for path in FIXTURES.glob("*.json"))
KINDS = ["speculators_eagle3", "speculators_dflash", "mtp_deepseek_v32", "mtp_qwen3_5"]


@pytest.mark.parametrize("name", NAMES)
def test_logits_are_the_producers(name, head_engine):
    checks.check_logits(name, head_engine(name), 2e-4)


@pytest.mark.parametrize("name", [*KINDS, "speculators_eagle31", "modelopt_dflash"])
def test_two_ranks(name, head_engine):
    checks.check_logits(name, engine := head_engine(name, tp_size=2), 2e-4, depths=[3])
    checks.check_same_bits(engine, head_engine(name, with_head=False, tp_size=2))


@pytest.mark.parametrize("name", KINDS)
def test_speculation_changes_no_bit(name, head_engine):
    checks.check_same_bits(head_engine(name), head_engine(name, with_head=False))
    checks.check_guesses_follow_from_the_text(head_engine(name))


@pytest.mark.parametrize("name", ["speculators_eagle3", "modelopt_dflash"])
@pytest.mark.parametrize("options", [{"qformat": "int4"}, {"kv_cache_dtype": "int8"}])
def test_quantized(name, options, head_engine):
    plain = head_engine(name, with_head=False, **options)
    checks.check_same_bits(head_engine(name, **options), plain)


@pytest.mark.parametrize("name", KINDS)
def test_reuse_preemption_and_forks(name, head_engine):
    class Drafting(invariance.Workload):
        def open(self, **config):
            return super().open(**config, speculative_config=checks.ALWAYS)

    workload = Drafting(head_engine(name), prompt_lengths=(1, 30, 70))
    workload.expected = invariance.Workload(
        head_engine(name, with_head=False), (1, 30, 70)
    ).expected
    invariance.check_whole_blocks_from_the_cache(workload)
    invariance.check_generated_tokens_as_prompt(workload)
    invariance.check_preempted(workload)
    invariance.check_sequences_of_one_request(workload)


@pytest.mark.parametrize("name", ["modelopt_eagle3", "mtp_glm4_moe"])
def test_adapters(name, head_folders, head_engine, tmp_path):
    plain = head_engine(name, with_head=False)
    checks.check_adapters(head_engine(name), plain, head_folders(name)[0], tmp_path)


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4"])
def test_images(name, seeing_checkpoint, engine_for, tmp_path):
    checks.check_images(seeing_checkpoint(name), engine_for, tmp_path)


def test_cached_blocks_serve_the_head_too(head_engine):
    engine, request = head_engine(KINDS[0]), checks.request_for(checks.prompt_of(70), 30)
    with open_executor(engine, speculative_config=checks.ALWAYS) as executor:
        [cold], [warm] = (invariance.run(executor, [request]) for _ in range(2))
    assert warm.num_cached_tokens == 64
    drafts = [each.request_perf_metrics.speculative_decoding for each in (cold, warm)]
    assert drafts[0] == drafts[1] and drafts[0].total_accepted_draft_tokens > 0


def test_it_speculates_unless_told_not_to_and_looks_up_what_the_head_cannot_guess(head_engine):
    engine = head_engine(KINDS[0])
    forced = checks.request_for([1, 2], 200)
    forced.logit_bias = {30: 50}
    assert checks.run_all(engine, [forced], None)[1][:, 1].sum() > 0
    assert not checks.run_all(engine, [forced], checks.NEVER)[1].any()
    forced.logit_bias = {1: 50}  # which the head's vocabulary lacks
    assert checks.run_all(engine, [forced], None)[1][:, 1].sum() > 0
    assert checks.run_all(engine, [forced], checks.ALWAYS)[1][:, 1].sum() == 0  # the head alone


def test_a_sequence_reaches_max_seq_len(head_engine):
    for name in KINDS[:2]:
        request, config = checks.request_for(checks.prompt_of(20), 12), {"max_seq_len": 32}
        [[drafted], _], [[plain], _] = (
            checks.run_all(head_engine(name), [request], each, **config)
            for each in (checks.ALWAYS, checks.NEVER)
        )
        assert invariance.bits(drafted) == invariance.bits(plain)


def test_a_copy_of_the_models_matrix_is_not_stored_again(head_engine):
    for name in ("speculators_eagle3", "modelopt_eagle3", "mtp_glm4_moe"):
        weights = read_plan(head_engine(name))["weights"]
        assert sum("embed_tokens" in each for each in weights) == 1
        assert sum("lm_head" in each for each in weights) == 1 + (name == "speculators_eagle3")


def test_llm_builds_with_a_head_and_rebuilds_when_that_changes(head_folders, tmp_path, monkeypatch):
    monkeypatch.setenv("TRTSTACK_CACHE", str(tmp_path / "cache"))
    model, options = head_folders(KINDS[0])
    head = shutil.copytree(options["draft_head"], tmp_path / "head")
    config = {"method": "eagle3", "model": head, "num_speculative_tokens": 2}

    def engine_hash():
        with LLM(model, target="cpu", speculative_config=config) as llm:
            assert llm.generate([[1, 2]], SamplingParams(max_tokens=4))[0].outputs[0].token_ids
            assert llm.engine.config["draft_head"]["kind"] == "eagle3"
            return llm.engine.config["files"]["rank0.engine"]["sha256"]

    before = engine_hash()
    edit_tensors(head, lambda tensors: tensors["fc.weight"].fill(0.1))
    assert engine_hash() != before


def test_an_engine_without_a_head_refuses_to_use_one(head_engine):
    with pytest.raises(ValueError, match="the engine has no draft head"):
        LLM(
            head_engine(KINDS[0], with_head=False), **RuntimeOptions(max_draft_len=3).llm_keywords()
        )


def test_traced_states_are_transformers(head_folders, head_engine):
    import torch
    from transformers import AutoModelForCausalLM

    prompts = [checks.prompt_of(9), checks.prompt_of(2)]
    traces = list(trace(head_engine(KINDS[0], with_head=False), prompts, [2, 5], 4, 0.7))
    model = AutoModelForCausalLM.from_pretrained(head_folders(KINDS[0])[0])
    for prompt, one in zip(prompts, traces, strict=True):
        assert one.tokens[:-4] == prompt
        with torch.no_grad():
            states = model(torch.tensor([one.tokens[:-1]]), output_hidden_states=True).hidden_states
        np.testing.assert_allclose(
            one.layer_inputs, np.hstack([states[2][0], states[5][0]]), atol=1e-3
        )
        np.testing.assert_allclose(one.final_states, states[-1][0, -4:], atol=1e-3)


def _layer(**fields):
    return lambda head: head["config"]["transformer_layer_config"].update(fields)


def _config(**fields):
    return lambda head: head["config"].update(fields)


def _tensor(name, entry):
    return lambda head: head["tensors"].update({name: entry})


def _verifier(head):
    head["config"]["speculators_config"]["verifier"]["architectures"] = ["Qwen3ForCausalLM"]


@pytest.mark.parametrize(
    ("name", "change", "error"),
    [
        (KINDS[0], _layer(hidden_size=128), "hidden_size = 128 is for another target"),
        (KINDS[0], _verifier, "is another target than LlamaForCausalLM"),
        (KINDS[0], _tensor("embed_tokens.weight", [128, 64]), "made for another target"),
        (KINDS[0], _layer(vocab_size=130), "vocab_size = 130 is another vocabulary"),
        (KINDS[0], _config(eagle_aux_hidden_state_layer_ids=[2, 4, 5]), "of 8 layers, and this"),
        (KINDS[0], _config(eagle_aux_hidden_state_layer_ids=[1, 2, 9]), "model has 7 layers"),
        (KINDS[0], _config(speculators_model_type="peagle"), "peagle.* is not supported"),
        (KINDS[0], _tensor("d2t", {"values": [100] * 80}), "does not map to distinct tokens"),
        (KINDS[0], lambda head: head["tensors"].pop("d2t"), "needs a d2t of 80"),
        (KINDS[0], _tensor("extra.weight", [4]), "unexpected tensors: extra.weight"),
        (KINDS[0], _config(fc_norm=True), "missing weights: draft.fc_norm.0.weight"),
        ("modelopt_eagle3", _config(eagle_config={"parallel_draft_step": 3}), "parallel_draft"),
        ("modelopt_eagle3", _config(draft_vocab_size=None), "is not an EAGLE-3 or DFlash head"),
        ("modelopt_dflash", _config(num_target_layers=36), "is not the model's 7 layers"),
        ("modelopt_dflash", _config(dflash_config={"projector_type": "x"}), "projector_type"),
        (KINDS[1], _config(mask_token_id=128), "mask_token_id is not among"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(name, change, error, head_folders, tmp_path):
    change(head := read_fixture(name)["head"])
    options = BuildOptions(draft_head=write_checkpoint(tmp_path / "head", head))
    with pytest.raises(BuildError, match=error):
        build_engine(head_folders(name)[0], tmp_path / "engine", options)
    assert not (tmp_path / "engine").exists()


def test_other_refusals(head_folders, tmp_path):
    llama, eagle = head_folders(KINDS[0])
    without = shutil.copytree(head_folders("mtp_glm4_moe")[0], tmp_path / "glm")
    edit_json(without / "config.json", num_nextn_predict_layers=0, num_mtp_layers=0)
    for model, options, error in (
        (llama, {"mtp": True}, "--mtp is for DeepSeek"),
        (llama, eagle | {"mtp": True}, "not both"),
        (llama, eagle | {"target": "tensorrt"}, "use --target cuda"),
        (without, {"mtp": True}, "has no MTP layer"),
    ):
        with pytest.raises(BuildError, match=error):
            build_engine(model, tmp_path / "engine", BuildOptions(**options))
