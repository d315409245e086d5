"""What `trtstack triton` writes, and what it leaves alone."""

import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from trtstack.engine import Engine


def parameters_of(model):
    config = text_format.Parse((model / "config.pbtxt").read_text(), model_config_pb2.ModelConfig())
    return {name: value.string_value for name, value in config.parameters.items()}


def test_it_replaces_its_own_models_and_keeps_others(trtstack, scripted_engine, tmp_path):
    (tmp_path / "resnet").mkdir()
    inner = tmp_path / "trtstack_executor" / "1" / "engine"
    assert trtstack("triton", scripted_engine, "-o", tmp_path)[0] == 0
    assert trtstack("triton", inner, "-o", tmp_path, "--max_batch_size", 3)[0] == 0
    assert parameters_of(tmp_path / "trtstack_executor")["max_batch_size"] == "3"
    assert len(list(tmp_path.iterdir())) == 5

    status, _, error = trtstack("triton", inner, "-o", tmp_path, "--no-copy-engine")
    assert status == 1 and "would replace" in error
    assert Engine.open(inner).config == Engine.open(scripted_engine).config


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
    ],
)
def test_refusals_write_nothing(flags, cause, trtstack, scripted_engine, tmp_path):
    status, _, error = trtstack("triton", scripted_engine, "-o", tmp_path / "models", *flags)
    assert status == 1 and cause in error and "secret" not in error
    assert not (tmp_path / "models").exists()


def test_a_path_that_triton_cannot_load_is_pointed_out(trtstack, scripted_engine, tmp_path):
    status, command, notice = trtstack("triton", scripted_engine, "-o", tmp_path / "my models")
    assert status == 0 and "no spaces" in notice and "my models" not in command
