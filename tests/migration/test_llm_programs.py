"""What programs for TensorRT-LLM's and vLLM's `LLM` pass to it."""

import importlib
import json
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from api.scripted_model import PROMPT, PROMPT_IDS, SCRIPT, TEXT, token_id
from trtstack import LLM, SamplingParams, TokensPrompt, executor, llmapi
from trtstack.engine import Engine
from trtstack.llmapi import (
    BuildConfig,
    CalibConfig,
    GuidedDecodingParams,
    KvCacheConfig,
    QuantAlgo,
    QuantConfig,
)

# Every field of tensorrt_llm.SamplingParams that is None or False by default, or that is neutral.
UNSET = """best_of beam_search_diversity_rate early_stopping min_tokens end_id pad_id seed
    temperature top_k top_p top_p_decay top_p_min top_p_reset_ids min_p repetition_penalty
    presence_penalty frequency_penalty length_penalty no_repeat_ngram_size stop stop_token_ids bad
    bad_token_ids logits_processor guided_decoding embedding_bias lookahead_config logprobs
    truncate_prompt_tokens prompt_logprobs max_new_tokens random_seed"""
NEUTRAL = dict.fromkeys(UNSET.split()) | {
    "best_of": 1,
    "beam_width": 1,
    "use_beam_search": False,
    "length_penalty": 1.0,
    "early_stopping": True,
    "beam_search_diversity_rate": 0.0,
    "no_repeat_ngram_size": 0,
    "logits_processors": [],
    "apply_batched_logits_processor": False,
    "return_encoder_output": False,
    "spaces_between_special_tokens": True,
}


@pytest.fixture(scope="module")
def llm(scripted_engine):
    with LLM(scripted_engine, num_threads=1) as llm:
        yield llm


def answer(llm, **fields):
    return llm.generate(PROMPT, llmapi.SamplingParams(**{"max_tokens": 64, **fields})).outputs[0]


def test_neutral_values_change_nothing(llm):
    params = SamplingParams(max_tokens=64, **NEUTRAL)
    output = llm.generate(inputs=PROMPT, sampling_params=params, use_tqdm=True, lora_request=None)
    assert output.outputs[0].text == output[0].outputs[0].text == TEXT
    executor.SamplingConfig(length_penalty=1.0, early_stopping=1, no_repeat_ngram_size=0)
    executor.SamplingConfig(beam_search_diversity_rate=0.0, top_p_decay=1.0, top_p_min=1e-6)
    executor.KvCacheConfig(sink_token_length=0, max_attention_window=[])


def test_tensorrt_llms_fields_are_honoured(llm):
    assert answer(llm, max_tokens=None, max_new_tokens=3).text == "abc"
    assert answer(llm, end_id=token_id("d"), pad_id=0).text == "abc"
    assert answer(llm, end_id=-1).length == 64
    assert "c" not in answer(llm, bad_token_ids=[token_id("c")]).text
    assert "hello" not in answer(llm, bad="hello").text
    assert answer(llm, guided_decoding=GuidedDecodingParams(regex="ab(x|yz)")).text[:2] == "ab"
    assert answer(llm, exclude_input_from_output=False).token_ids == PROMPT_IDS + SCRIPT
    assert answer(llm, exclude_input_from_output=False).text == PROMPT + TEXT
    bias = torch.zeros(llm.limits.vocab_size).index_fill(0, torch.tensor(token_id("q")), 100)
    assert answer(llm, embedding_bias=bias, max_tokens=2).text == "qq"
    assert answer(llm, return_perf_metrics=True).request_perf_metrics.timing_metrics.arrival_time
    assert len(answer(llm, return_log_probs=True).logprobs) == len(SCRIPT)
    for fields, ids in (
        ({"add_special_tokens": False}, PROMPT_IDS[1:]),
        ({"truncate_prompt_tokens": 2}, PROMPT_IDS[-2:]),
    ):
        assert llm.generate(PROMPT, SamplingParams(**fields)).prompt_token_ids == ids


def test_foreign_fields_can_be_set_later():
    params = SamplingParams()
    params.max_new_tokens, params.top_p_decay = 5, 1
    assert params.max_tokens == params.max_new_tokens == 5
    with pytest.raises(ValueError, match="top_p_decay is not supported"):
        params.top_p_decay = 0.5


def test_logits_are_transformers(model):
    params = llmapi.SamplingParams(
        max_tokens=4, end_id=-1, return_context_logits=True, return_generation_logits=True
    )
    with LLM(model, dtype=torch.float32, gather_generation_logits=True, num_threads=1) as llm:
        outputs = llm.generate(PROMPT, params), llm.generate_async(PROMPT, params).result()
    ids = torch.tensor([PROMPT_IDS + outputs[0].outputs[0].token_ids[:-1]])
    expected = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)(ids).logits[0]
    for output in outputs:
        torch.testing.assert_close(output.context_logits, expected[:-3], atol=1e-3, rtol=0)
        logits = output.outputs[0].generation_logits
        torch.testing.assert_close(logits, expected[-4:], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda _: SamplingParams(beam_width_array=[2, 4]), "beam_width_array"),
        (lambda _: SamplingParams(best_of=4), "best_of"),
        (lambda _: SamplingParams(logits_processors=[print]), "logits_processors"),
        (lambda _: GuidedDecodingParams(structural_tag="{}"), "structural_tag"),
        (lambda _: llmapi.LoRARequest("name", 1, "folder", "nemo"), "lora_ckpt_source"),
        (lambda _: llmapi.MedusaDecodingConfig(max_draft_len=3), "MedusaDecodingConfig"),
        (lambda _: LLM("absent", enable_prompt_adapter=True), "enable_prompt_adapter"),
        (lambda _: LLM("absent", pipeline_parallel_size=2), "pipeline_parallel_size"),
    ],
)
def test_what_is_missing_is_refused_by_name(llm, call, name):
    with pytest.raises(ValueError, match=rf"{name} is not supported: \w"):
        call(llm)


def test_a_misspelled_name_is_an_error(llm):
    for call in (
        lambda: LLM("absent", max_model_length=8),
        lambda: LLM("absent", build_config=BuildConfig(max_model_length=8)),
        lambda: llm.generate(PROMPT, max_model_length=8),
        lambda: SamplingParams(max_model_length=8),
    ):
        with pytest.raises(TypeError, match="max_model_length"):
            call()


def test_configs_decide_the_engine_that_is_saved(model, capsys):
    build = BuildConfig(max_input_len=100)
    build.max_batch_size, build.max_seq_len = 3, 200
    build.plugin_config.gemm_plugin, build.plugin_config.tokens_per_block = "auto", 16
    llm = LLM(
        model=model,
        build_config=build,
        quant_config=QuantConfig(QuantAlgo.W8A16, group_size=128),
        kv_cache_config=KvCacheConfig(max_tokens=1024, dtype="int8"),
        guided_decoding_backend="xgrammar",
        cuda_graph_config=llmapi.CudaGraphConfig(batch_sizes=[1, 2]),
        speculative_config=llmapi.NGramDecodingConfig(max_draft_len=2, max_matching_ngram_size=3),
        **{
            "enable_lora": False,
            "pipeline_parallel_size": 1,
            "max_beam_width": 1,
            "lora_config": None,
        },
    )
    [notice] = [line for line in capsys.readouterr().err.splitlines() if "no effect" in line]
    assert all(name in notice for name in ("gemm_plugin", "max_input_len", "cuda_graph_config"))
    expected = answer(llm, end_id=-1)
    llm.save("saved")
    llm.shutdown()

    config = Engine.open("saved").config
    assert config["build_config"].items() >= {"max_seq_len": 200, "tokens_per_block": 16}.items()
    formats = config["pretrained_config"]["quantization"]
    assert formats == {"quant_algo": "int8", "kv_cache_quant_algo": "int8"}
    with LLM("saved", str(model), dtype="auto", tensor_parallel_size=1) as saved:
        assert saved.limits.max_batch_size == 3
        assert answer(saved, end_id=-1) == expected


@pytest.mark.parametrize("kind", ["NGram", "DraftTarget"])
def test_a_decoding_config_turns_speculation_on(scripted_engine, scripted_checkpoint, kind):
    make = getattr(llmapi, f"{kind}DecodingConfig")
    config = make(max_draft_len=3, speculative_model_dir=scripted_checkpoint)
    with LLM(scripted_engine, speculative_config=config, num_threads=1) as llm:
        llm.generate(PROMPT, llmapi.SamplingParams(max_tokens=300, end_id=-1))
        assert llm.get_stats()[-1].spec_decoding_stats.num_accepted_tokens > 0


def test_save_spares_other_files(llm, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ValueError, match="left alone"):
        llm.save(tmp_path)


@pytest.mark.slow
def test_new_calibration_text_gives_a_new_engine(model, tmp_path):
    def weights(text):
        (tmp_path / "text.txt").write_text(text * 40)
        calib = CalibConfig(calib_dataset="text.txt", calib_batches=2, calib_max_seq_length=32)
        with LLM(model, quant_config=QuantConfig(QuantAlgo.W4A16_AWQ), calib_config=calib) as llm:
            assert llm.engine.qformat == "int4_awq"
            return llm.engine.config["files"]["rank0.engine"]["sha256"]

    assert weights("the cat sat ") != weights("hello world ")


def test_vllms_arguments(model):
    def run(seed, reuse):
        with LLM(
            model=str(model),
            max_model_len=128,
            max_num_seqs=2,
            gpu_memory_utilization=0.01,
            tensor_parallel_size=2,
            enable_prefix_caching=reuse,
            seed=seed,
            dtype="float",
            enforce_eager=True,
            trust_remote_code=True,
            num_threads=2,
        ) as llm:
            assert (llm.limits.max_seq_len, llm.limits.max_batch_size) == (128, 2)
            assert llm.engine.world_size == 2
            [first], [second] = (llm.generate([[5] * 70], use_tqdm=False) for _ in range(2))
            assert (second.num_cached_tokens > 0) == reuse
            assert first.outputs != second.outputs
            return first.outputs, second.outputs

    assert run(1, reuse=True) == run(1, reuse=False) != run(2, reuse=True)


def test_the_tokenizer_answers_as_transformers_does(llm, scripted_checkpoint):
    theirs = AutoTokenizer.from_pretrained(scripted_checkpoint)
    chat = [{"role": "user", "content": "hello world"}]
    for ask in (
        lambda t: t.apply_chat_template(chat, tokenize=False, add_generation_prompt=True),
        lambda t: t.apply_chat_template([chat, chat], return_dict=False),
        lambda t: (t.eos_token, t.eos_token_id, t.bos_token_id, t.pad_token_id, len(t)),
        lambda t: (t(PROMPT).input_ids, t([PROMPT], add_special_tokens=False)["input_ids"]),
        lambda t: t.batch_decode(torch.tensor([PROMPT_IDS]), skip_special_tokens=True),
        lambda t: t.convert_ids_to_tokens(t.convert_tokens_to_ids(["a", "</s>"])),
    ):
        assert ask(llm.get_tokenizer()) == ask(theirs)


def test_another_tokenizer_is_used(scripted_engine, scripted_checkpoint):
    theirs = AutoTokenizer.from_pretrained(scripted_checkpoint)
    theirs.chat_template = "{{ 'cat' }}"
    with LLM(scripted_engine, tokenizer=theirs, num_threads=1) as llm:
        assert llm.chat([{"role": "user", "content": "x"}])[0].prompt == "cat"
        assert answer(llm, guided_decoding=GuidedDecodingParams(regex="ab")).text == "ab"
    with LLM(scripted_engine, skip_tokenizer_init=True, num_threads=1) as llm:
        output = llm.generate(PROMPT_IDS, llmapi.SamplingParams(max_tokens=64)).outputs[0]
        assert (output.text, output.token_ids) == ("", SCRIPT)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("_tensorrt_engine", "LLM"),
        ("sampling_params", "GuidedDecodingParams"),
        ("llmapi.llm_args", "KvCacheConfig"),
        ("models.modeling_utils", "QuantConfig"),
        ("bindings.executor", "SchedulerConfig"),
        ("executor", "RequestError"),
        ("builder", "BuildConfig"),
    ],
)
def test_tensorrt_llms_modules(module, name):
    assert getattr(importlib.import_module(f"trtstack.{module}"), name) is getattr(llmapi, name)


def test_a_moved_program_imports_no_heavy_library(scripted_engine):
    program = f"""
import json, sys
import trtstack
from trtstack.llmapi import LLM, BuildConfig
from trtstack.logger import logger
llm = LLM({str(scripted_engine)!r}, build_config=BuildConfig(max_batch_size=2))
text = llm.generate_async("a").result().outputs[0].text
trtstack.runtime.ModelRunnerCpp.from_dir(llm.engine.path, rank=trtstack.mpi_rank()).generate([[1]])
logger.set_level("info")
logger.info("done")
print(json.dumps([text[:3], list(sys.modules.keys() & {{"torch", "transformers", "onnx"}})]))
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.stderr == "done\n"
    assert json.loads(run.stdout) == ["bcd", []]


def test_a_smoothing_strength_alone_quantizes_nothing(model):
    idle = {
        "attention_dp_config": llmapi.AttentionDpConfig(enable_balance=False),
        "max_model_len": -1,
    }
    with LLM(model, quant_config=QuantConfig(smoothquant_val=0.5), **idle) as llm:
        assert llm.engine.qformat == "full_prec"


def test_sampling_params_take_one_name_for_each_setting():
    params = llmapi.SamplingParams(max_new_tokens=5, logprobs=2, return_log_probs=True).clone()
    assert (params.max_tokens, params.logprobs, params.temperature) == (5, 2, None)
    with pytest.raises(TypeError, match="max_new_tokens is another name for max_tokens"):
        SamplingParams(max_tokens=4, max_new_tokens=5)
    with pytest.raises(AttributeError, match="temprature"):
        params.temprature = 0.5


def test_vllms_defaults_can_be_spelled_out(scripted_engine):
    unset = dict.fromkeys(
        ["prompt_token_ids", "priority", "lora_request", "guided_options_request"]
    )
    with LLM(scripted_engine, num_threads=1) as llm:
        params = SamplingParams(max_tokens=3, temperature=0)
        [output] = llm.generate([TokensPrompt(prompt_token_ids=PROMPT_IDS)], params, **unset)
    assert output.outputs[0].text == "abc"
