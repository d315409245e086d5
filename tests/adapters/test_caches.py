"""The adapters' two caches, the keys of their KV blocks, and same request, same bits."""

import os
import shutil
import threading
from datetime import timedelta

import numpy as np
import pytest

import trtstack.executor as trtllm
from accuracy.comparison import random_ids
from adapters.running import PROMPT, request_for, run_together
from api.executor_helpers import final_results, open_executor
from support.adapters import ALL, STACKS
from trtstack.adapters import AdapterReader
from trtstack_builder import BuildOptions, build_engine

SLOW = pytest.mark.slow
SMALL = {"target_modules": ["v_proj"]}


@pytest.fixture(scope="module")
def engine(engine_for, tiny_llama):
    return engine_for(tiny_llama, qformat="int4")


@pytest.fixture(scope="module")
def adapters(adapter_for, tiny_llama):
    kinds = [ALL, ALL | {"r": 20, "use_dora": True}, SMALL]
    return [adapter_for(tiny_llama, **kind) for kind in kinds]


def same_bits(results, expected):
    for result, other in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result.generation_logits, other.generation_logits)


def size_of(executor, adapter):
    run_together(executor, [adapter])
    return executor.get_latest_iteration_stats()[-1].peft_cache_stats.host_bytes


def check_neighbours_change_nothing(engine, adapters, prompt=PROMPT, **crowded):
    alone = []
    with open_executor(engine, kv_cache_config=trtllm.KvCacheConfig(False)) as executor:
        for adapter in (None, *adapters):  # the first runs before there is any adapter
            alone += run_together(executor, [adapter], prompt, context=False)
    order = [1, 0, len(adapters), 1, *range(len(alone))]
    with open_executor(engine, **crowded) as executor:
        mixed = [(None, *adapters)[index] for index in order]
        same_bits(run_together(executor, mixed, prompt, context=False), [alone[i] for i in order])
    assert len({result.generation_logits.tobytes() for result in alone}) == len(alone)


def test_a_requests_bits_depend_on_no_neighbour_chunk_or_thread(engine, adapters):
    check_neighbours_change_nothing(engine, adapters, max_num_tokens=29, num_threads=3)


@SLOW
def test_nor_on_preemption_or_speculation(engine, adapters):
    check_neighbours_change_nothing(
        engine,
        adapters,
        PROMPT[:6] * 5 + [1],
        kv_cache_config=trtllm.KvCacheConfig(max_tokens=128),
        speculative_config=trtllm.SpeculativeConfig(draft_engine=engine, adaptive=False),
    )


@SLOW
@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text", "qwen3_next"])
def test_nor_among_experts(family, tiny_checkpoint, engine_for, adapter_for):
    checkpoint = tiny_checkpoint(family)
    adapters = [adapter_for(checkpoint, target_modules=["o_proj"], r=r, **STACKS) for r in (2, 17)]
    engine = engine_for(checkpoint, qformat="int8")
    check_neighbours_change_nothing(engine, adapters, max_num_tokens=29, num_threads=3)


def test_kv_blocks_are_keyed_by_an_adapters_contents(engine, adapters, tmp_path):
    folder = shutil.copytree(adapters[0], tmp_path / "adapter")
    on_disk = trtllm.KvCacheConfig(disk_cache_path=tmp_path / "kv")

    def run(executor, adapter):
        request = request_for(adapter, random_ids(70), context=False)
        request.kv_transfer = trtllm.KvTransfer.RECEIVE
        return final_results(executor, executor.enqueue_request(request))[0]

    with open_executor(engine, kv_cache_config=on_disk) as executor:
        first = [run(executor, each) for each in (None, adapters[0], folder)]
        shutil.copytree(adapters[1], folder, dirs_exist_ok=True)
        first.append(run(executor, folder))
    assert [result.num_cached_tokens for result in first] == [0, 0, 64, 0]
    with open_executor(engine, kv_cache_config=on_disk) as executor:
        again = [run(executor, each) for each in (adapters[2], adapters[0], adapters[1])]
    assert [result.num_cached_tokens for result in again] == [0, 64, 64]
    same_bits(again[1:], first[2:])


def test_kv_events_tell_adapters_apart(engine, adapters):
    cache = trtllm.KvCacheConfig(event_buffer_max_size=64)
    with open_executor(engine, kv_cache_config=cache) as executor:
        run_together(executor, [None, *adapters[:2]])
        executor.shutdown()
        events = executor.get_kv_cache_event_manager().get_latest_events(0)
    ids = [event.data.blocks[0].lora_id for event in events if hasattr(event.data, "blocks")]
    assert len(set(ids)) == 3 and None in ids


@SLOW
def test_beams_take_their_requests_adapter(engine_for, tiny_llama, adapters):
    beams = trtllm.SamplingConfig(3, num_return_sequences=3)
    found = []
    for model, adapter in [
        (tiny_llama, trtllm.LoraConfig(0, path=adapters[0])),
        (adapters[0], None),
    ]:
        with open_executor(engine_for(model)) as executor:
            request = trtllm.Request(PROMPT, 6, sampling_config=beams, lora_config=adapter)
            found.append(final_results(executor, executor.enqueue_request(request))[0])
    assert found[0].output_token_ids == found[1].output_token_ids
    assert len(set(map(tuple, found[0].output_token_ids))) == 3


@pytest.mark.parametrize("count", [12, pytest.param(1000, marks=SLOW)])
def test_many_adapters_keep_to_the_bounds(count, engine, adapter_for, tiny_llama, tmp_path):
    distinct = [adapter_for(tiny_llama, **SMALL, seed=seed) for seed in range(2)]
    with open_executor(engine) as executor:
        size, expected = size_of(executor, distinct[0]), run_together(executor, distinct, [1, 2])
    folders = [
        shutil.copytree(distinct[i % 2], tmp_path / str(i), copy_function=os.link)
        for i in range(count)
    ]
    bounds = trtllm.PeftCacheConfig(host_cache_size=5 * size, device_cache_size=3 * size)
    with open_executor(
        engine, peft_cache_config=bounds, iter_stats_max_iterations=9999
    ) as executor:
        same_bits(run_together(executor, folders, [1, 2]), expected * (count // 2))
        same_bits(run_together(executor, folders[-4:-3], [1, 2]), expected[:1])
        stats = [step.peft_cache_stats for step in executor.get_latest_iteration_stats()]
    assert max(each.host_bytes for each in stats) == 5 * size
    assert max(each.device_bytes for each in stats) == 3 * size
    assert (stats[-1].num_loads, stats[-1].num_uploads) == (count, count + 1)


@pytest.mark.parametrize("cache", ["host", "device"])
def test_one_that_is_larger_than_a_cache_fails_alone(cache, engine, adapters):
    bounds = trtllm.PeftCacheConfig(**{f"{cache}_cache_size": 40_000})
    with open_executor(engine, peft_cache_config=bounds) as executor:
        large, small = executor.enqueue_requests(map(request_for, adapters[1:]))
        [response] = executor.await_responses(large)
        assert f"{cache}_cache_size" in response.error_msg and "40000" in response.error_msg
        assert response.error_kind is trtllm.ErrorKind.REFUSED
        assert final_results(executor, small)


def test_a_slow_load_holds_up_nobody_else(engine, adapters, monkeypatch):
    may_load, load = threading.Event(), AdapterReader.load
    monkeypatch.setattr(
        AdapterReader, "load", lambda *arguments: may_load.wait(60) and load(*arguments)
    )
    with open_executor(engine) as executor:
        may_load.set()
        run_together(executor, adapters[:1])
        may_load.clear()
        waiting, cancelled = executor.enqueue_requests(map(request_for, adapters[1:]))
        run_together(executor, [None, adapters[0]])
        executor.cancel_request(cancelled)
        assert final_results(executor, cancelled)[0].finish_reasons[0].name == "CANCELLED"
        assert executor.await_responses(waiting, timedelta()) == []
        may_load.set()
        assert len(final_results(executor, waiting)[0].output_token_ids[0]) == len(PROMPT) + 4


@SLOW
def test_a_rebuild_changes_nothing_for_an_open_engine(engine, adapters, tiny_gpt2, copy_of):
    with open_executor(engine) as executor:
        expected = run_together(executor, adapters)
    with open_executor(own := copy_of(engine)) as executor:
        build_engine(tiny_gpt2, own, BuildOptions(target="cpu"))
        same_bits(run_together(executor, adapters), expected)
