"""`trtstack doctor --self-test`, and the same comparison at an engine's first start."""

import json
import re

import pytest

from accuracy.cuda_reference import LIMITS
from api.executor_helpers import complete, open_executor
from support.checkpoints import SMOLLM2
from trtstack import _executor

NARROW = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 64, "num_hidden_layers": 1}
# A planted fault, and the one kind of operation that it touches.
FAULTS = {"attention_mask": "attention", "product_scale": "matrix product", "sampler": "sampler"}


@pytest.fixture
def new_machine(emulate, monkeypatch, tmp_path):
    """new_machine(backend=..., sm=...) has never started an engine."""

    def choose(backend=None, **settings):
        emulate(**{"sm": 90} | settings)
        monkeypatch.setenv("TRTSTACK_SKIP_SELF_TEST", "0")
        monkeypatch.setenv("TRTSTACK_CACHE", str(tmp_path / "cache"))
        if backend:
            monkeypatch.setenv("TRTSTACK_BACKEND_PATH", str(backend))

    return choose


@pytest.fixture
def narrow(tiny_checkpoint, engine_for):
    return lambda **options: engine_for(tiny_checkpoint("llama", **NARROW), **LIMITS, **options)


@pytest.fixture
def checked_at_start(capfd):
    """checked_at_start(engine) -> how many operations were checked before it served."""

    def start(engine):
        capfd.readouterr()
        with open_executor(engine) as executor:
            assert len(complete(executor, [1, 2], 1).output_token_ids[0]) == 3
        return sum(map(int, re.findall(r"checking (\d+) operations", capfd.readouterr().err)))

    return start


def test_an_operation_is_checked_once_for_each_kind_of_card(new_machine, narrow, checked_at_start):
    int8, with_fp8_cache = narrow(qformat="int8"), narrow(qformat="int8", kv_cache_dtype="fp8")
    new_machine()
    everything = checked_at_start(int8)
    assert everything >= 8
    assert checked_at_start(int8) == 0
    assert checked_at_start(with_fp8_cache) == 1
    new_machine(sm=89)
    assert checked_at_start(int8) == everything


@pytest.mark.parametrize(
    "fault", ["attention_mask", pytest.param("product_scale", marks=pytest.mark.slow), "sampler"]
)
def test_a_first_start_refuses_wrong_numbers(
    fault, new_machine, narrow, faulty_backend, checked_at_start
):
    engine = narrow(qformat="int4")
    new_machine()
    assert checked_at_start(engine) > 0  # which must not vouch for another library
    new_machine(faulty_backend(fault))
    for _ in range(2):
        with pytest.raises(RuntimeError, match=f"wrong numbers on Emulated .* In '{FAULTS[fault]}"):
            open_executor(engine)


def test_the_ranks_sum_is_checked(new_machine, narrow, checked_at_start, tmp_path):
    new_machine(devices=2)
    assert checked_at_start(narrow(tp_size=2)) > 0
    [record] = (tmp_path / "cache" / "self-test").iterdir()
    assert "all-reduce: 2 ranks" in record.read_text()


def test_a_cache_that_cannot_be_written_stops_nothing(new_machine, narrow, tmp_path, capfd):
    new_machine()
    (tmp_path / "cache").write_text("a file")
    open_executor(narrow()).shutdown()
    assert capfd.readouterr().err.count("TRTSTACK_CACHE chooses another") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    ["gpt2", "qwen3_moe", "glm4_moe", "gemma2", "gemma3_text", "phi3", "olmo3", "ministral3"],
)
def test_no_sound_engine_is_refused(
    family, new_machine, tiny_checkpoint, engine_for, checked_at_start
):
    new_machine()
    options = {"qformat": "fp8", "kv_cache_dtype": "fp8", "dtype": "bfloat16"}
    assert checked_at_start(engine_for(tiny_checkpoint(family), **LIMITS, **options)) > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", ["deepseek_v32", "deepseek_v4", "mistral4", "qwen3_next", "nemotron_h", "lfm2"]
)
def test_no_sound_latent_or_hybrid_engine_is_refused(
    family, new_machine, tiny_checkpoint, engine_for, checked_at_start
):
    new_machine()
    assert checked_at_start(engine_for(tiny_checkpoint(family), **LIMITS, dtype="bfloat16")) > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4", "gemma4_clipped"])
def test_no_sound_vision_tower_is_refused(
    name, new_machine, seeing_checkpoint, engine_for, checked_at_start
):
    seeing, blind = (
        engine_for(seeing_checkpoint(name), **LIMITS, max_image_tokens=most) for most in (16, 0)
    )
    new_machine()
    assert checked_at_start(blind) > 0
    assert checked_at_start(seeing) > 0


@pytest.mark.slow
def test_a_real_models_shapes_are_not_refused(new_machine, engine_for, checked_at_start):
    new_machine()
    assert checked_at_start(engine_for(SMOLLM2, **LIMITS, qformat="fp8", dtype="float16")) > 0


def test_doctor_explains_a_machine_with_no_card(new_machine, trtstack):
    new_machine(devices=0)
    status, _, error = trtstack("doctor", "--self-test")
    assert status == 1
    assert error.count("\n") == 1 and "no GPU can be used" in error


def test_doctor_names_the_operation_in_which_the_card_faults(new_machine, trtstack):
    new_machine(fault_at=10)
    status, text, _ = trtstack("doctor", "--self-test")
    assert status == 1
    assert re.search(r"^ok .*sampler", text, re.MULTILINE)
    assert re.search(r"^FAILED .*\n\n.*\n .*TRTSTACK_EMULATOR_FAULT_AT", text, re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize("machine", [{"sm": 80}, {"sm": 90, "devices": 2}, {"sm": 120}], ids=str)
def test_doctor_passes_a_sound_card(machine, new_machine, trtstack):
    new_machine(**machine)
    status, text, _ = trtstack("doctor", "--self-test")
    count = len(_executor.SelfTest())
    assert status == 0 and f"{count} of {count} passed" in text, text
    assert "candidate dense/" in text and "unfit" not in text
    assert ("all-reduce" in text) == ("devices" in machine)


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_doctor_names_a_planted_fault(fault, new_machine, faulty_backend, trtstack):
    new_machine(faulty_backend(fault))
    status, text, _ = trtstack("doctor", "--self-test", "--json")
    failed = [o["name"] for o in json.loads(text)["operations"] if o["fault"]]
    assert status == 1
    assert {name.split("; into a ")[-1].partition(":")[0] for name in failed} == {FAULTS[fault]}
