"""What the cuda back end does about the machine, and about unusual steps."""

import numpy as np
import pytest

import trtstack.executor as trtllm
from accuracy.cuda_reference import LIMITS
from api.executor_helpers import complete, final_results, open_executor
from support.checkpoints import edit_json
from trtstack_machine.gpu import find_cuda_backend, probe_gpus


@pytest.fixture
def engine(tiny_llama, engine_for):
    return engine_for(tiny_llama, **LIMITS)


@pytest.mark.parametrize(
    ("machine", "cause"),
    [
        ({"driver": 0}, "no NVIDIA driver was found"),
        ({"driver": 12040}, r"supports CUDA 12\.4 and trtstack was compiled for 13"),
        ({"devices": 0}, "no GPU can be used.*CUDA_VISIBLE_DEVICES"),
        ({"sm": 75}, "the GPU is sm_75 and the kernels need sm_80"),
        ({"memory_mb": 1}, r"1\.0 MiB free of 1\.0 MiB, and .* MiB are needed for the weights"),
    ],
)
def test_an_unusable_machine_is_explained(machine, cause, emulate, engine):
    emulate(**machine)
    with pytest.raises(RuntimeError, match=cause):
        open_executor(engine)


def test_the_real_library_loads_without_a_driver(engine):
    if probe_gpus().gpus:
        pytest.skip("needs a machine with no GPU")
    assert find_cuda_backend() is not None
    with pytest.raises(
        RuntimeError, match=r"this engine is for the cuda target, but no .*--target"
    ):
        open_executor(engine)


def test_a_missing_back_end_says_how_to_install_it(engine, monkeypatch, tmp_path):
    monkeypatch.setenv("TRTSTACK_BACKEND_PATH", str(tmp_path))
    with pytest.raises(RuntimeError, match="TRTSTACK_CUDA=ON"):
        open_executor(engine)


def test_num_threads_is_refused(emulate, engine):
    emulate(sm=90)
    with pytest.raises(ValueError, match="num_threads is for the cpu target"):
        open_executor(engine, num_threads=2)


def test_a_context_that_cannot_fit_is_lowered(emulate, tiny_llama, copy_of, engine_for, capfd):
    edit_json((checkpoint := copy_of(tiny_llama)) / "config.json", max_position_embeddings=131072)
    engine = engine_for(checkpoint, **LIMITS)
    emulate(memory_mb=100)
    with open_executor(engine) as executor:
        limit = executor.limits.max_seq_len
        assert len(complete(executor, [1, 2, 3], 2).output_token_ids[0]) == 5
        used = executor.get_latest_iteration_stats()[-1].gpu_mem_usage
    assert 0 < limit < 131072 and 85 * 2**20 < used <= 100 * 2**20
    assert f"room for {limit} tokens" in capfd.readouterr().err
    with pytest.raises(ValueError, match=f"131072, but the KV cache holds only {limit}"):
        open_executor(engine, max_seq_len=131072)


def test_a_step_larger_than_the_staging_buffer(card, tiny_checkpoint, engine_for):
    """Dense biases make it grow, which moves the addresses that the graphs hold."""
    vocab_size = 8192
    checkpoint = tiny_checkpoint("llama", vocab_size=vocab_size, hidden_size=64, head_dim=64)
    plain = trtllm.Request([1, 2, 3], 6, output_config=trtllm.OutputConfig(return_log_probs=True))
    biased = [
        trtllm.Request([1], 3, embedding_bias=np.where(np.arange(vocab_size) == token, 1, -100))
        for token in range(7)
    ]
    with open_executor(engine_for(checkpoint, **LIMITS)) as executor:
        [alone] = final_results(executor, executor.enqueue_request(plain))
        before = executor.get_latest_iteration_stats()[-1].pinned_mem_usage
        ids = executor.enqueue_requests([plain, *biased])
        beside, *forced = (final_results(executor, id)[0] for id in ids)
        assert executor.get_latest_iteration_stats()[-1].pinned_mem_usage > before
    assert (beside.output_token_ids, beside.log_probs) == (alone.output_token_ids, alone.log_probs)
    assert [result.output_token_ids[0][1:] for result in forced] == [[t] * 3 for t in range(7)]
