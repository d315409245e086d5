"""Command lines of the kinds in TensorRT-LLM's READMEs, under our command's name."""

import json
import re
import shlex
from pathlib import Path

import pytest

from api.scripted_model import PROMPT
from support.server import Server
from trtstack.engine import Engine


@pytest.fixture
def shell(trtstack, model):
    def run(line, status=0):
        result = trtstack(*shlex.split(line.replace("MODEL", str(model))))
        assert result[0] == status, result[2]
        return result[1:]

    return run


def notices(err):
    return re.findall(r"no effect here: (.*)", err)


def formats(folder):
    model = Engine.open(folder).config["pretrained_config"]
    return model["dtype"], *model["quantization"].values(), model["mapping"]["tp_size"]


def test_trtllm_build(shell):
    idle = "--gemm_plugin float16 --max_input_len 924 --workers 2 --log_level error --fast_build"
    neutral = "--lora_plugin disable --pp_size 1 --max_multimodal_len 0"
    _, err = shell(
        f"build --checkpoint_dir MODEL --max_batch_size 8 --max_beam_width 4 {idle} {neutral}"
    )
    assert notices(err) == [idle.replace(" --", ", --") + ", --max-beam-width"]
    shell("build MODEL -o plain --max-batch-size 8")
    assert Engine.open("engine_outputs").config == Engine.open("plain").config


@pytest.mark.parametrize(
    ("first_step", "expected"),
    [
        ("--dtype float16 --tp_size 2 --calib_size 32", ("float16", None, None, 2)),
        (
            "--dtype bfloat16 --qformat int8_wo --kv_cache_dtype int8 --awq_block_size 128",
            ("bfloat16", "int8", "int8", 1),
        ),
        (
            "--dtype float32 --weight_only_precision int4 --use_weight_only --per_group",
            ("float32", "int4", None, 1),
        ),
        (  # Gemma's script
            "--ckpt-type hf --dtype bfloat16 --world-size 2 --use-weight-only-with-precision int8",
            ("bfloat16", "int8", None, 2),
        ),
        ("--dtype float16 --use_fp8 --fp8_kv_cache", ("float16", "fp8", "fp8", 1)),
        pytest.param(
            "--dtype float16 --qformat int4_awq --calib_size 2 --batch_size 2 --device cuda "
            "--calib_dataset cnn_dailymail --calib_max_seq_length 32",
            ("float16", "int4_awq", None, 1),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_both_steps_can_be_our_build(shell, first_step, expected):
    shell(f"build --model_dir MODEL --output_dir checkpoint {first_step}")
    shell(
        "build --checkpoint_dir checkpoint --output_dir out/engine --gemm_plugin auto "
        "--max_seq_len 300 --max_batch_size 512 --tokens_per_block 64 --gather_all_token_logits"
    )
    assert formats("out/engine") == expected
    assert Engine.open("out/engine").config["build_config"] == {
        **{"max_seq_len": 300, "max_batch_size": 512, "max_num_tokens": 512},
        **{"tokens_per_block": 64, "gather_context_logits": True, "gather_generation_logits": True},
    }
    run = "run --engine_dir {} --tokenizer_dir MODEL --input_text 'a cat' --max_output_len=5 "
    run += "--num_beams 1 --top_p 0 --threads 2"
    assert shell(run.format("out/engine"))[0] == shell(run.format("checkpoint"))[0] != ""


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-o copy --qformat int8", "already an engine, so qformat cannot apply"),
        ("-o copy --max_seq_len 5000", "exceeds the model's 4096 positions"),
        ("-o copy --tokens_per_block 7", "--tokens-per-block 7 is not supported"),
        ("-o engine --max_seq_len 50", "is the engine to copy"),
    ],
)
def test_a_second_step_refuses_what_a_copy_cannot_do(shell, flags, message):
    shell("build MODEL -o engine")
    assert message in shell(f"build engine {flags}", status=1)[1]
    assert not Path("copy").exists()


@pytest.mark.parametrize(
    ("line", "named"),
    [
        (
            "build MODEL -o e --lora_dir a b --lora_ckpt_source nemo --workers 2",
            ["--lora_ckpt_source"],
        ),
        ("build MODEL -o e --speculative_decoding_mode medusa", ["--speculative_decoding_mode"]),
        ("build MODEL -o e --ckpt-type jax --n_layer 2", ["--ckpt-type", "--n_layer"]),
        ("serve MODEL --pp_size 2 --config absent.yml", ["--pp_size", "--config"]),
        ("bench -m MODEL throughput --beam_width 2 --eos_id 2", ["--beam_width", "--eos_id"]),
    ],
)
def test_one_error_names_every_refused_flag(shell, line, named):
    _, err = shell(line, status=2)
    assert err.count("\n") == 1 and re.findall(r"(\S+) \S+ is not supported: \S", err) == named


@pytest.mark.parametrize("flags", ["int4", "int4_gptq --use_weight_only"])
def test_a_precision_that_quantizes_nothing_is_noticed(shell, flags):
    _, err = shell(f"build --model_dir MODEL --output-model-dir o --weight_only_precision {flags}")
    assert notices(err) == ["--weight-only-precision"] and formats("o")[1] is None


def test_an_attached_output_folder_is_not_replaced_by_the_default(shell):
    shell("build --model_dir MODEL -omine")
    assert Path("mine").is_dir() and not Path("exported_model").exists()


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("run MODEL hello --load_format dummy", "give that to `trtstack build`"),
        ("run --engine_dir MODEL --input_text one two", "takes one prompt"),
        ("bench -m MODEL prepare-dataset token-norm-dist", "--input-len"),
        ("""serve MODEL --speculative-config '{"method": "eagle"}'""", "speculate with n-grams"),
        ("""serve MODEL --config '{"max_attention_window": [[]]}'""", "max_attention_window"),
    ],
)
def test_a_refusal_says_what_to_do(shell, line, advice):
    assert advice in shell(line, status=2)[1]


def test_a_value_is_not_taken_for_a_flag(shell):
    _, err = shell("run MODEL --max-tokens 1 --raw --stop --workers -- --pp_size=2")
    assert notices(err) == []


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("compile", "trtstack --help"),
        ("build", "trtstack build --help"),
        ("run engine --beams 2", "trtstack run --help"),
    ],
)
def test_an_unknown_or_missing_word_points_to_the_help(shell, words, advice):
    assert shell(words, status=2)[1].endswith(f"See `{advice}`.\n")


def test_trtllm_bench(shell):
    rows = [{"task_id": n, "logits": [5 + n] * 9, "output_tokens": 3} for n in range(6)]
    Path("n=6").write_text("\n".join(map(json.dumps, rows)))
    named = "bench --model org/name --model_path MODEL"
    shell(f"{named} --workspace . build --dataset n=6 -q W8A16 -tp 1 --max_seq_len 64")
    assert formats("org/name/tp_1_pp_1")[1] == "int8"

    def measured(words):
        shell(f"{named} {words} --dataset n=6 --threads 1 --report_json report.json")
        report = json.loads(Path("report.json").read_text())
        return report["settings"]["concurrency"], report["settings"]["requests"]

    engine = "--engine_dir org/name/tp_1_pp_1"
    assert measured(f"throughput {engine} --streaming --backend tensorrt") == (6, 6)
    assert measured(f"throughput {engine} --num_requests 4 --concurrency -1 --tp 1") == (4, 4)
    assert measured("latency --num_requests 100 --kv_cache_free_gpu_mem_fraction 0.01") == (1, 6)


def test_an_unknown_key_of_a_file_is_refused(shell):
    Path("extra.yml").write_text("kv_cache_config:\n  enable_telepathy: true\n")
    assert "enable_telepathy" in shell("serve MODEL --extra_llm_api_options extra.yml", 2)[1]


def test_trtllm_serve(scripted_engine, scripted_checkpoint, tmp_path):
    (extra := tmp_path / "extra.yml").write_text(
        "max_seq_len: 200\nprint_iter_log: true\nkv_cache_config:\n  enable_block_reuse: false\n"
        "  dtype: auto\ncuda_graph_config:\n  enable_padding: true\n"
    )
    flags = (
        f"--tokenizer {scripted_checkpoint} --backend tensorrt --max_seq_len 100 --tp_size 1 "
        "--pp_size 1 --ep_size 1 --trust_remote_code --reasoning_parser deepseek-r1 "
        f"--tool_parser qwen3 --extra_llm_api_options {extra}"
    )
    with Server(scripted_engine, *flags.split()) as server:
        assert server.http.get("/v1/models").json()["data"][0]["max_model_len"] == 200
        neutral = {"length_penalty": 1.0, "early_stopping": False, "use_beam_search": False}
        neutral |= {"n": 2, "best_of": 2, "no_repeat_ngram_size": 0}
        for _ in range(2):
            body = {"prompt": PROMPT * 12, "max_tokens": 3, "temperature": 0, **neutral}
            reply = server.http.post("/v1/completions", json=body).json()
        assert reply["choices"][0]["text"] == "abc"
        assert reply["usage"]["prompt_tokens"] > 32
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        assert server.http.get("/version").json()["version"]
