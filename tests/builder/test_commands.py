"""`trtstack build`, `inspect` and `doctor`."""

import json
import subprocess
import sys

import pytest

from support.checkpoints import edit_json
from trtstack.engine import Engine
from trtstack_machine import gpu

H100 = gpu.Gpu("NVIDIA H100", 90, 80 << 30)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """machine(*gpus, backend=...) stands in for the driver, and places the back end or not."""

    def pretend(*gpus, backend=False, driver=None):
        monkeypatch.setattr(gpu, "probe_gpus", lambda: gpu.Probe(gpus, driver_version=driver))
        monkeypatch.setenv("TRTSTACK_BACKEND_PATH", str(tmp_path))
        if backend:
            (tmp_path / gpu.BACKEND_LIBRARY).touch()

    return pretend


def imported_by(*arguments):
    script = (
        "import atexit, sys, trtstack.cli\n"
        "atexit.register(lambda: print(*sys.modules))\n"
        "trtstack.cli.main()"
    )
    output = subprocess.check_output([sys.executable, "-c", script, *arguments], text=True)
    return set(output.splitlines()[-1].split())


def test_build_takes_tensorrt_llm_spellings(trtstack, tiny_llama, tmp_path):
    engine = tmp_path / "[bold]engine"
    flags = "--target cuda --max_batch_size 5 --kv_cache_dtype fp8 --tp_size 1 --qformat fp8"
    status, out, err = trtstack(
        "build", "--model_dir", tiny_llama, "--output_dir", engine, *flags.split()
    )
    assert (status, out) == (0, f"{engine}\n")
    assert "Packing weights" in err and "note: the checkpoint has no tokenizer.json" in err
    config = Engine.open(engine).config
    assert config["build_config"]["max_batch_size"] == 5
    assert list(config["pretrained_config"]["quantization"].values()) == ["fp8", "fp8"]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--target rocm", "--target rocm is not supported"),
        ("--tp_size 0", "--tp-size must be a whole number from 1 to 64"),
        ("--calib-size 0", "--calib-size must be at least 1"),
        ("--quantize_lm_head", "--quantize_lm_head is not supported"),
        ("--pp_size 2", "--pp_size 2 is not supported"),
        ("--model_dir other", "give the model once"),
        ("--lora_ckpt_source nemo", "--lora_ckpt_source nemo is not supported"),
    ],
)
def test_build_refuses_on_one_line(flags, named, trtstack, tiny_llama, tmp_path):
    status, out, err = trtstack("build", tiny_llama, "-o", tmp_path / "engine", *flags.split())
    assert status != 0 and out == "" and named in err and err.count("\n") == 1


@pytest.mark.parametrize(
    ("gpus", "said"),
    [
        ((), "Target: cpu (no NVIDIA GPU is visible)"),
        ((gpu.Gpu("Tesla T4", 75, 16 << 30),), "Target: cpu (Tesla T4 is sm_75, older than sm_80)"),
        ((H100,), "Target: cuda (found NVIDIA H100)"),
    ],
)
def test_auto_says_what_it_chose(gpus, said, machine, trtstack, tiny_llama, tmp_path):
    machine(*gpus, backend=True)
    assert said in trtstack("build", tiny_llama, "-o", tmp_path / "engine")[2]
    assert Engine.open(tmp_path / "engine").target == said.split()[1]


@pytest.mark.parametrize(
    ("driver", "first"),
    [
        (13000, "is not installed: run `pip"),
        (12040, "12.4, so update the driver to release 580 or newer, or install the CUDA 12.8"),
        (11080, "11.8, so update the driver to release 580 or newer; then run `pip"),
    ],
)
def test_a_gpu_without_the_back_end_fails_with_the_fix(
    driver, first, machine, trtstack, tiny_llama, tmp_path
):
    machine(H100, driver=driver)
    status, _, err = trtstack("build", tiny_llama, "-o", tmp_path / "engine")
    assert status == 1 and "TRTSTACK_CUDA=ON" in err and "--target cpu" in err and first in err
    status, out, _ = trtstack("doctor")
    assert status == 1 and H100.name in out and "TRTSTACK_CUDA=ON" in out and first in out


def test_doctor_names_a_back_end_that_does_not_load(machine, trtstack):
    machine(H100, backend=True)
    status, out, _ = trtstack("doctor")
    assert status == 1 and "libtrtstack_cuda.so does not load" in out


def test_doctor_reports_this_machine(trtstack):
    report = json.loads(trtstack("doctor", "--json")[1])
    assert report["targets"]["cpu"] == {"can_run": True, "missing": []}
    assert report["cpu"]["threads"] >= 1
    assert f"{report['cpu']['kernels']} kernels" in trtstack("doctor")[1]


def test_inspect(trtstack, tiny_llama, engine_for):
    engine = engine_for(tiny_llama, qformat="int4")
    status, out, _ = trtstack("inspect", engine)
    assert status == 0
    for fact in ("LlamaForCausalLM: 2 layers", "max_seq_len 1024", "int4 704 x 256 + gated silu"):
        assert fact in out
    report = json.loads(trtstack("inspect", engine, "--json")[1])
    assert [(f["element"], f["matrices"]) for f in report["formats"]] == [("int4", 8), ("int8", 1)]
    assert report["sizes"]["kv_bytes_per_token"] == 2 * 2 * 2 * (64 + 1) * 2  # and a scale
    assert report["sizes"]["engine_bytes"] == (engine / "rank0.engine").stat().st_size


def test_inspect_lists_a_step_once(trtstack, tiny_checkpoint, engine_for):
    out = trtstack("inspect", engine_for(tiny_checkpoint("cohere2")), "--plan")[1]
    additions = [line for line in out.splitlines() if "elementwise" in line]
    assert {line.count("+ addend") for line in additions} == {1}


def rewrite(name, change):
    return lambda engine: (engine / name).write_bytes(change((engine / name).read_bytes()))


def set_config(**fields):
    return lambda engine: edit_json(engine / "config.json", **fields)


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda engine: (engine / "rank0.engine").unlink(), "rank0.engine is missing"),
        (lambda engine: (engine / "config.json").unlink(), "has no config.json"),
        (rewrite("rank0.engine", lambda data: data[:-9]), "bytes instead of"),
        (rewrite("rank0.engine", lambda data: b"X" + data[1:]), "bad header"),
        (rewrite("rank0.engine", lambda data: data[:-1] + b"X"), "not a JSON object"),
        (rewrite("rank0.engine", lambda data: data.replace(b'"values"', b'"valves"')), "values"),
        (rewrite("config.json", lambda data: data[:50]), "config.json is damaged"),
        (set_config(format_version=3), "format version 3"),
        (set_config(eos_token_ids=["2"]), "eos_token_ids"),
        (set_config(remove=["build_config"]), "build_config"),
        (set_config(remove=["format"]), "TensorRT-LLM engine"),
    ],
)
def test_inspect_refuses_a_damaged_engine(damage, named, trtstack, tiny_llama, engine_for, copy_of):
    damage(engine := copy_of(engine_for(tiny_llama)))
    status, out, err = trtstack("inspect", engine)
    assert (status, out) == (1, "") and named in err and err.count("\n") == 1


def test_each_command_imports_only_what_it_needs(tiny_llama, tmp_path):
    built = imported_by("build", tiny_llama, "-o", tmp_path / "engine", "--target", "cpu")
    assert "onnx_ir" in built and not built & {"torch", "transformers"}
    heavy = {"trtstack_builder", "onnx", "onnx_ir", "torch", "transformers"}
    assert not imported_by("inspect", tmp_path / "engine") & heavy
    assert not imported_by("doctor", "--help") & heavy
