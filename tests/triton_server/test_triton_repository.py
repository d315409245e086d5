"""What `trtstack triton` writes, and what it leaves alone."""

import re
import shutil

import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from triton_server.released import write_released_repository
from trtstack.engine import Engine


def config_of(model):
    return text_format.Parse((model / "config.pbtxt").read_text(), model_config_pb2.ModelConfig())


def parameters_of(model):
    return {name: value.string_value for name, value in config_of(model).parameters.items()}


def test_it_replaces_its_own_models_and_keeps_others(trtstack, scripted_engine, tmp_path):
    (tmp_path / "resnet").mkdir()
    inner = tmp_path / "trtstack_executor" / "1" / "engine"
    assert trtstack("triton", scripted_engine, "-o", tmp_path)[0] == 0
    assert trtstack("triton", inner, "-o", tmp_path, "--max_batch_size", 3)[0] == 0
    assert parameters_of(tmp_path / "trtstack_executor")["max_batch_size"] == "3"
    assert len(list(tmp_path.iterdir())) == 7

    status, _, error = trtstack("triton", inner, "-o", tmp_path, "--no-copy-engine")
    assert status == 1 and "would replace" in error
    assert Engine.open(inner).config == Engine.open(scripted_engine).config


def test_edits_and_added_files_are_kept_or_refused(trtstack, scripted_engine, tmp_path):
    export = ("triton", scripted_engine, "-o", tmp_path)
    trtstack(*export)
    config, added = tmp_path / "ensemble" / "config.pbtxt", tmp_path / "ensemble" / "1" / "notes"
    config.write_text(edited := config.read_text() + "version_policy { all {} }\n")
    added.write_text("mine")
    status, _, notice = trtstack(*export, "--threads", 2)
    assert status == 0 and "keeps its edits" in notice
    status, _, error = trtstack(*export, "--no-decoupled")
    assert status == 1 and f"{config} was edited" in error
    assert (config.read_text(), added.read_text()) == (edited, "mine")
    assert parameters_of(tmp_path / "trtstack_executor")["threads"] == "2"

    config.write_text(unchecked := re.sub(" Checksum.*", "", edited))
    assert trtstack(*export, "--no-decoupled")[0] == 0 and "decoupled: false" in config.read_text()
    assert [path.read_text() for path in config.parent.glob("config.pbtxt.*")] == [unchecked]

    (inner := tmp_path / "trtstack_executor" / "1" / "engine" / "tokenizer_config.json").unlink()
    inner.write_text("{}")
    status, _, error = trtstack(*export, "--no-decoupled")
    assert status == 1 and f"{inner} was edited" in error and inner.read_text() == "{}"


def test_modes_stay_and_are_no_wider_than_the_engines(
    trtstack, scripted_engine, engine_for, tiny_llama, copy_of, tmp_path
):
    private, models = copy_of(scripted_engine), tmp_path / "models"
    host = models / "trtstack_executor"
    inner = host / "1" / "engine"
    private.chmod(0o700)
    (private / "rank0.engine").chmod(0o600)
    trtstack("triton", private, "-o", models)
    host.chmod(0o750)
    (host / "config.pbtxt").chmod(0o640)
    other = engine_for(tiny_llama)  # which has no tokenizer
    usual = (other / "rank0.engine").stat().st_mode
    assert trtstack("triton", other, "-o", models, "--threads", 2)[0] == 0
    paths = (host, host / "config.pbtxt", inner, inner / "rank0.engine")
    assert [path.stat().st_mode & 0o777 for path in paths] == [0o750, 0o640, 0o700, 0o600]
    assert (other / "rank0.engine").stat().st_mode == usual
    assert Engine.open(inner).config == Engine.open(other).config
    assert not (inner / "tokenizer.json").exists()


def test_a_copy_that_was_shared_stays_shared(trtstack, scripted_engine, copy_of, tmp_path):
    private, inner = copy_of(scripted_engine), tmp_path / "m" / "trtstack_executor" / "1" / "engine"
    private.chmod(0o700)
    trtstack("triton", private, "-o", tmp_path / "m")
    inner.chmod(0o755)
    for path in list(inner.iterdir()):  # as on another disk, where it cannot be a link
        content = path.read_bytes()
        path.unlink()
        path.write_bytes(content)
        path.chmod(0o644)
        (private / path.name).chmod(0o600)
    assert trtstack("triton", private, "-o", tmp_path / "m")[0] == 0
    assert {path.stat().st_mode & 0o777 for path in (inner, *inner.iterdir())} == {0o755, 0o644}


def test_another_tools_model_is_not_overwritten(trtstack, scripted_engine, tmp_path):
    (tmp_path / "ensemble").mkdir()
    (tmp_path / "ensemble" / "config.pbtxt").write_text("mine")
    status, _, error = trtstack("triton", scripted_engine, "-o", tmp_path)
    assert status == 1 and "left alone" in error
    assert [path.name for path in tmp_path.iterdir()] == ["ensemble"]


def test_text_survives_the_config_and_a_secret_stays_out(
    trtstack, scripted_engine, tmp_path, monkeypatch
):
    monkeypatch.setenv("TRTSTACK_KV_STORE", "redis://:secret@127.0.0.1")
    cache = '/tmp/"} }\n\\ 聪'
    assert trtstack("triton", scripted_engine, "-o", tmp_path, "--disk-cache", cache)[0] == 0
    parameters = parameters_of(tmp_path / "trtstack_executor")
    assert parameters["disk_cache"] == cache and "kv_store" not in parameters


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--kv-store", "redis://:secret@127.0.0.1"], "put the URL in TRTSTACK_KV_STORE"),
        (["--response-per-sequence", "--no-decoupled"], "cannot go with --no-decoupled"),
        (["--name", "../up"], "--name takes letters"),
    ],
)
def test_refusals_write_nothing(flags, cause, trtstack, scripted_engine, tmp_path):
    status, _, error = trtstack("triton", scripted_engine, "-o", tmp_path / "models", *flags)
    assert status == 1 and cause in error and "secret" not in error
    assert not (tmp_path / "models").exists()


@pytest.mark.parametrize("decoupled", [False, True])
def test_the_templates_parameters_are_flags(trtstack, scripted_engine, tmp_path, decoupled):
    flags = ["--decoupled_mode", decoupled, "--triton_max_batch_size", 5]
    flags += ["--enable_kv_cache_reuse", "false", "--kv_cache_free_gpu_mem_fraction", 0.5]
    assert trtstack("triton", scripted_engine, "-o", tmp_path, *flags)[0] == 0
    for model in ("ensemble", "tensorrt_llm"):
        assert config_of(tmp_path / model).model_transaction_policy.decoupled == decoupled
    expected = {"max_batch_size": "5", "kv_reuse": "false", "kv_cache_fraction": "0.5"}
    assert parameters_of(tmp_path / "trtstack_executor").items() >= expected.items()


def test_a_new_version_leaves_the_old_and_is_no_wider(trtstack, scripted_engine, tmp_path):
    export, host = ("triton", scripted_engine, "-o", tmp_path), tmp_path / "trtstack_executor"
    trtstack(*export)
    (host / "1" / "engine").chmod(0o700)
    assert trtstack(*export, "--model-version", 2)[0] == 0
    assert (host / "2" / "engine").stat().st_mode & 0o777 == 0o700
    assert "serves the highest" in trtstack(*export, "--model-version", 1)[2]
    shutil.rmtree(host / "1")
    assert trtstack(*export)[0] == 0 and not (host / "1").exists()


def test_a_released_repository_is_upgraded_unless_its_code_was_edited(
    trtstack, scripted_engine, tmp_path
):
    write_released_repository(scripted_engine, tmp_path)
    code = tmp_path / "ensemble" / "1" / "model.py"
    code.write_text((ours := code.read_text()) + "check_the_caller()\n")
    status, _, error = trtstack("triton", scripted_engine, "-o", tmp_path)
    assert status == 1 and f"{code} was edited" in error and "check_the_caller" in code.read_text()
    code.write_text(ours)
    for _ in range(2):
        assert trtstack("triton", scripted_engine, "-o", tmp_path)[0] == 0
        config = config_of(tmp_path / "tensorrt_llm")
        assert config.backend == "trtstack" and config.model_transaction_policy.decoupled
    assert not code.exists()
