"""The real runner and plugins on the CUDA emulator, behind a stand-in for TensorRT's library."""

import functools
import itertools
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import trtstack.executor as trtllm
from accuracy.comparison import engine_logits, error_of_crossing, random_ids
from accuracy.wide_ranges import with_fault
from api.executor_helpers import complete, final_results, open_executor
from api.invariance import CHECKS, Workload, check_batched, check_chunked, check_preempted
from tensorrt_target.evaluator import Session
from tensorrt_target.reference import (
    CASES,
    FLOAT16_BOUND,
    bound_for,
    error_of_engine,
    error_of_logits,
    expected_logits,
    sm_of,
)
from tensorrt_target.stand_in.serialize import ACTIVATION, StandIn, for_stand_in
from trtstack_machine.cache import cache_folder
from trtstack_machine.gpu import probe_gpus
from trtstack_machine.tensorrt_install import FULL, RTX

NARROW = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "head_dim": 64}


@pytest.fixture(scope="module")
def library_for(emulated_library, tmp_path_factory):
    """A library reads the emulator's settings once, so each machine needs a copy of its own."""
    return functools.cache(
        lambda *settings: shutil.copy(emulated_library, tmp_path_factory.mktemp("sm"))
    )


@pytest.fixture(scope="module")
def tensorrt(library_for):
    return StandIn.of(Path(library_for("asked for its headers")))


@pytest.fixture
def rtx(tensorrt):
    if tensorrt.flavour != RTX:
        pytest.skip("needs TensorRT-RTX's headers in TensorRT_ROOT")


@pytest.fixture
def emulate(library_for, monkeypatch, tmp_path):
    monkeypatch.setenv("TRTSTACK_CACHE", str(tmp_path / "cache"))

    def choose(sm=89, devices=1):
        library = library_for(sm, devices)
        monkeypatch.setenv("TRTSTACK_BACKEND_PATH", str(Path(library).parent))
        monkeypatch.setenv("TRTSTACK_TENSORRT_LIBRARY", library)
        monkeypatch.setenv("TRTSTACK_EMULATOR_SM", str(sm))
        monkeypatch.setenv("TRTSTACK_EMULATOR_DEVICES", str(devices))

    return choose


@pytest.fixture
def stand_in(tensorrt, tiny_engine, tmp_path):
    """stand_in(engine or None for the tiny Llama, ...) takes for_stand_in's other arguments."""
    folders = (tmp_path / f"engine {number}" for number in itertools.count())
    return lambda engine=None, **changes: for_stand_in(
        tensorrt, engine or tiny_engine("llama"), next(folders), **changes
    )


@pytest.mark.parametrize(("family", "options"), CASES)
def test_logits_match_transformers(
    family, options, emulate, stand_in, tiny_engine, tiny_checkpoint
):
    emulate(sm=(sm := sm_of(options)), devices=options.get("tp_size", 1))
    engine = stand_in(tiny_engine(family, **options))
    # More tokens than a step has outputs, so the prompt takes two.
    error = error_of_engine(engine, tiny_checkpoint(family), options, sm, random_ids(70))
    assert error < bound_for(options, sm)


@pytest.mark.parametrize(
    "qformat", ["int4", *(pytest.param(name, marks=pytest.mark.slow) for name in ("int8", "fp8"))]
)
def test_quantized_experts_match_the_graph(
    qformat, emulate, stand_in, tiny_engine, tiny_checkpoint
):
    emulate(sm=80)
    engine, ids = tiny_engine("mixtral", qformat=qformat, gpu_arch="sm_80"), random_ids(20)
    expected = Session(engine).logits([ids], range(len(ids)))
    actual = engine_logits(stand_in(engine), ids)
    assert error_of_logits(tiny_checkpoint("mixtral"), actual, expected) < FLOAT16_BOUND


@pytest.fixture(scope="module")
def narrow_engine(emulated_library, tiny_checkpoint, build_tiny):
    return build_tiny(tiny_checkpoint("llama", **NARROW), max_batch_size=16, max_num_tokens=512)


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__.removeprefix("check_"))
def test_batching_reuse_and_preemption_change_no_bit(check, emulate, stand_in, narrow_engine):
    """The stand-in's layers are batch-invariant, so any change is the runner's or a plugin's."""
    emulate(sm=90)
    check(Workload(stand_in(narrow_engine, sm=90), prompt_lengths=(1, 30, 61), max_tokens=6))


@pytest.mark.slow
@pytest.mark.parametrize("check", [check_batched, check_chunked, check_preempted])
@pytest.mark.parametrize(("family", "tp_size"), [("qwen2", 1), ("mixtral", 2)])
def test_windows_experts_and_ranks_change_no_bit(
    family, tp_size, check, emulate, stand_in, tiny_engine
):
    emulate(devices=tp_size)
    engine = stand_in(tiny_engine(family, tp_size=tp_size))
    check(Workload(engine, prompt_lengths=(1, 30, 93), max_tokens=6))


@pytest.mark.slow
def test_longrope(emulate, stand_in, tiny_engine, tiny_checkpoint):
    emulate()
    engine = stand_in(tiny_engine("phi3"))
    assert error_of_crossing(engine, tiny_checkpoint("phi3")) < FLOAT16_BOUND
    workload = Workload(engine, prompt_lengths=(9, 62, 70), max_tokens=6)
    with workload.open(reuse=True) as executor:
        workload.check(executor)


@pytest.mark.slow
def test_a_layer_with_a_wide_range_keeps_16_bits(
    emulate, stand_in, build_tiny, tiny_checkpoint, tmp_path
):
    emulate()
    checkpoint, options = (
        with_fault("key bias", tiny_checkpoint, tmp_path),
        {"kv_cache_dtype": "fp8"},
    )
    engine, ids = stand_in(build_tiny(checkpoint, **options)), random_ids(40)
    [expected] = expected_logits(checkpoint, {}, 89, [ids])
    assert error_of_logits(checkpoint, engine_logits(engine, ids), expected) < bound_for(
        options, 89
    )


def test_graphs_are_captured_again_when_the_inputs_move(
    emulate, stand_in, tiny_checkpoint, build_tiny
):
    """Dense biases outgrow the staging buffer, while another request is being decoded."""
    emulate()
    vocab_size = 8192
    engine = stand_in(build_tiny(tiny_checkpoint("llama", **NARROW, vocab_size=vocab_size)))
    bias = np.where(np.arange(vocab_size) == 5, 1, -100)
    with open_executor(engine) as executor:
        alone = complete(executor, [1, 2, 3], 6)
        before = executor.get_latest_iteration_stats()[-1].pinned_mem_usage
        biased = [trtllm.Request([1], 3, embedding_bias=bias)] * 7
        ids = executor.enqueue_requests([trtllm.Request([1, 2, 3], 6), *biased])
        tokens = [final_results(executor, id)[0].output_token_ids for id in ids]
        assert executor.get_latest_iteration_stats()[-1].pinned_mem_usage > before
    assert tokens == [alone.output_token_ids] + [[[1, 5, 5, 5]]] * 7


def test_the_pool_is_sized_at_run_time(emulate, stand_in):
    emulate()
    for asked, most, blocks in ((64, 50, 2), (640, 50, 20), (None, 50, 50)):
        config = trtllm.KvCacheConfig(max_tokens=asked)
        with open_executor(stand_in(max_kv_blocks=most), kv_cache_config=config) as executor:
            complete(executor, [1, 2, 3], 2)
            assert executor.get_latest_iteration_stats()[0].kv_cache_stats.max_num_blocks == blocks


@pytest.mark.parametrize("differing", ["flavour", "major", "minor", "sm"])
def test_a_mismatch_is_refused_before_deserializing(
    differing, emulate, stand_in, tensorrt, tiny_llama
):
    """A rebuild alone cannot mend the first two."""
    emulate()
    other, older = RTX if tensorrt.flavour == FULL else FULL, f"{tensorrt.major}.0.5"
    headers = f"but trtstack was compiled against the headers of {tensorrt.headers}. Reinstall"
    recorded, cause = {
        "flavour": ({"flavour": other}, f"for {other} {tensorrt.version}, {headers}"),
        "major": ({"version": "12.8.0"}, f"for {tensorrt.flavour} 12.8.0, {headers}"),
        "minor": ({"version": older}, f"{older}, but {tensorrt.version} is installed. Rebuild"),
        "sm": ({"sm": 120}, "for sm_120, but the GPU is sm_89. Rebuild"),
    }[differing]
    engine = stand_in(change_network=dict.clear, **recorded)
    with pytest.raises(RuntimeError, match=cause) as caught:
        open_executor(engine)
    assert str(caught.value).endswith(
        f"trtstack build {tiny_llama} --target tensorrt --max-batch-size 8 --max-num-tokens 128 "
        f'--keep-onnx -o "{engine}"'
    )


def test_a_real_librarys_version_is_read(
    emulate, stand_in, monkeypatch, tensorrt, tensorrt_libraries
):
    emulate()
    monkeypatch.setenv("TRTSTACK_TENSORRT_LIBRARY", str(tensorrt_libraries["lean"]))
    with pytest.raises(RuntimeError, match=rf"{tensorrt.version}, but 11\.4\.0 is installed"):
        open_executor(stand_in())


def test_a_missing_tensorrt_says_what_to_install(
    emulate, stand_in, tensorrt, monkeypatch, tmp_path
):
    emulate()
    monkeypatch.setenv("TRTSTACK_TENSORRT_LIBRARY", str(tmp_path / "absent.so"))
    advice = f"Install {tensorrt.flavour} {tensorrt.major} with pip"
    with pytest.raises(RuntimeError, match=rf"absent\.so.*{advice}"):
        open_executor(stand_in())


@pytest.mark.usefixtures("rtx")
def test_rtx_compiles_graphs_at_once_prompts_in_the_background_and_each_only_once(
    emulate, stand_in, capfd, tmp_path
):
    def compilations():
        return re.findall(r"TensorRT: (.*) to compile for (\d+)", capfd.readouterr().err)

    def start_and_answer():
        with open_executor(engine) as executor:
            complete(executor, random_ids(11), 2)
        return compilations()

    emulate()
    engine, graphs = stand_in(), [("waiting", tokens) for tokens in "1248"]
    with open_executor(engine):
        (saved,) = (tmp_path / "cache" / "tensorrt").iterdir()  # before any orderly end
        assert compilations() == graphs and saved.read_text() == "kernels 1 2 4 8"
    assert start_and_answer() == [("not waiting", "11")]
    assert start_and_answer() == []

    saved.write_text("damaged")
    assert start_and_answer() == [*graphs, ("not waiting", "11")]
    assert start_and_answer() == []


@pytest.mark.usefixtures("rtx")
@pytest.mark.parametrize("variables", [{}, {"XDG_CACHE_HOME": "~/x"}, {"TRTSTACK_CACHE": "~/y"}])
def test_rtx_kernels_go_to_the_cache_folder(variables, emulate, stand_in, monkeypatch, tmp_path):
    emulate()
    engine = stand_in()
    cleared = {"HOME": str(tmp_path), "XDG_CACHE_HOME": "", "TRTSTACK_CACHE": ""}
    for name, value in (cleared | variables).items():
        monkeypatch.setenv(name, value)
    with open_executor(engine):
        assert len(list(cache_folder().glob("tensorrt/kernels-*"))) == 1


@pytest.mark.usefixtures("rtx")
def test_rtx_runs_with_a_cache_folder_that_cannot_be_written(emulate, stand_in, tmp_path):
    emulate()
    (tmp_path / "cache").touch()
    with open_executor(stand_in()) as executor:
        assert len(complete(executor, [1, 2, 3], 2).output_token_ids[0]) == 5


@pytest.mark.usefixtures("rtx")
def test_an_rtx_engine_that_no_graph_can_hold_says_to_rebuild_it(emulate, stand_in):
    emulate()
    engine = stand_in(change_network=lambda network: network.update(allocates_as_it_runs=True))
    with pytest.raises(RuntimeError, match=r"in a CUDA graph\. Rebuild it here: trtstack build"):
        open_executor(engine)


def test_cuda_is_checked_first(shells_library, tiny_engine, monkeypatch):
    if probe_gpus().gpus:
        pytest.skip("needs a machine with no GPU")
    monkeypatch.setenv("TRTSTACK_BACKEND_PATH", str(shells_library.parent))
    with pytest.raises(RuntimeError, match="for the tensorrt target, but no NVIDIA driver"):
        open_executor(tiny_engine("llama"))


@pytest.mark.parametrize("limit", ["max_batch_size", "max_num_tokens"])
def test_limits_can_only_be_lowered(limit, emulate, stand_in):
    emulate()
    engine = stand_in()
    with open_executor(engine, **{limit: 3}) as executor:
        assert len(complete(executor, random_ids(9), 2).output_token_ids[0]) == 9 + 2
    with pytest.raises(ValueError, match=f"Rebuild it with `--{limit} 200`"):
        open_executor(engine, **{limit: 200})


def rename_an_input(network):
    network["values"]["position_ids"] = network["values"].pop("positions")


def add_an_output(network):
    network["values"]["extra"] = network["values"]["logits"]


def narrow_the_decode_profile(network):
    network["profiles"][1]["tokens"] = [1, 1, 2]


def route_the_cache_through_a_copy(network):
    for profile in network["profiles"]:
        profile["blocks"][2] = 4
    network["values"]["copy"] = network["values"]["updated_cache.0"] | {"kind": ACTIVATION}
    next(node for node in network["nodes"] if node["op"] == "PagedAttention")["outputs"][1] = "copy"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (rename_an_input, "the engine has no tensor positions"),
        (add_an_output, "extra has no address"),
        (narrow_the_decode_profile, "input_ids has 4 rows, outside profile 1"),
        (route_the_cache_through_a_copy, "'cache' and 'updated_cache' must be bound to one"),
    ],
)
def test_an_engine_that_does_not_suit_the_runner_fails_to_open(change, cause, emulate, stand_in):
    emulate()
    with pytest.raises(RuntimeError, match=f"TensorRT failed while .*{cause}"):
        open_executor(stand_in(change_network=change))


def test_a_profile_is_left_to_nsight(emulate, stand_in):
    emulate()
    with pytest.raises(ValueError, match="Nsight"):
        open_executor(stand_in(), profiler=trtllm.Profiler())
