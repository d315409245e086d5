"""The KV cache's events tell exactly what a later request can reuse."""

import asyncio
import random

import pytest

from api.executor_helpers import open_executor
from support.adapters import save_adapter
from trtstack import LLM, LoRARequest, SamplingParams
from trtstack.executor import KvCacheConfig, Request, kv_cache

BLOCK = 16


@pytest.fixture(scope="module")
def engine(engine_for, tiny_llama):
    return engine_for(tiny_llama, tokens_per_block=BLOCK)


def with_events(engine, size=10_000, **config):
    config = KvCacheConfig(event_buffer_max_size=size, **config)
    return open_executor(engine, kv_cache_config=config)


def run(executor, prompt, max_tokens=1, **fields):
    [response] = executor.await_responses(
        executor.enqueue_request(Request(prompt, max_tokens, **fields))
    )
    return response.result


class Router:
    """Knows the cache only by its events."""

    def __init__(self, executor):
        self.manager = executor.get_kv_cache_event_manager()
        self.blocks = {}  # hash -> its parent's, the salt and the tokens
        self.ids, self.removed = [], 0

    def follow(self):
        for event in self.manager.get_latest_events(0):
            self.ids.append(event.event_id)
            if isinstance(event.data, kv_cache.KVCacheStoredData):
                parent = event.data.parent_hash
                for block in event.data.blocks:
                    assert block.block_hash not in self.blocks
                    tokens = [token.token_id for token in block.tokens]
                    self.blocks[block.block_hash] = (parent, block.cache_salt, tokens)
                    parent = block.block_hash
            elif isinstance(event.data, kv_cache.KVCacheRemovedData):
                for block_hash in event.data.block_hashes:
                    del self.blocks[block_hash]
                    self.removed += 1

    def cached_tokens(self, prompt, salt):
        parent, count = None, 0
        while count + BLOCK < len(prompt):
            wanted = (parent, salt, prompt[count : count + BLOCK])
            parent = next((h for h, block in self.blocks.items() if block == wanted), None)
            if parent is None:
                break
            count += BLOCK
        return count


def test_a_router_predicts_every_hit(engine):
    draw = random.Random(0)
    stems = [[draw.randrange(3, 200) for _ in range(70)] for _ in range(3)]
    with with_events(engine, max_tokens=12 * BLOCK) as executor:
        router, hits = Router(executor), 0
        for _ in range(150):
            prompt = draw.choice(stems)[: draw.randrange(70)] + [draw.randrange(3, 6)] * 20
            salt = draw.choice([None, None, "tenant"])
            expected = router.cached_tokens(prompt, salt)
            result = run(executor, prompt, draw.randrange(1, 20), cache_salt=salt or "")
            assert result.num_cached_tokens == expected
            hits += expected > 0
            router.follow()
    assert hits > 30 and router.removed > 30
    assert router.ids == list(range(len(router.ids)))


def test_a_full_buffer_drops_the_oldest_and_a_wait_ends_with_the_executor(engine):
    with with_events(engine, size=2) as executor:
        for token in range(3, 8):
            run(executor, [token] * 20)
        manager = executor.get_kv_cache_event_manager()
        assert [event.event_id for event in manager.get_latest_events()] == [4, 5]
        assert manager.get_latest_events(timeout_ms=1) == []
    assert manager.get_latest_events() == []


def test_each_window_has_its_own(engine_for, tiny_checkpoint):
    engine = engine_for(tiny_checkpoint("gemma2"), tokens_per_block=BLOCK)
    with with_events(engine) as executor:
        run(executor, list(range(3, 40)))
        events = executor.get_kv_cache_event_manager().get_latest_events()
    full, windowed = (event.window_size for event in events[:2])
    assert full == executor.limits.max_seq_len > windowed
    assert [(e.window_size, len(e.data.blocks)) for e in events[2:]] == [(full, 2), (windowed, 2)]


def test_they_are_off_by_default(engine):
    with LLM(engine, num_threads=1) as llm:
        assert llm.executor.get_kv_cache_event_manager() is None
        with pytest.raises(ValueError, match="event_buffer_max_size"):
            llm.get_kv_cache_events()
    with pytest.raises(ValueError, match="event_buffer_max_size must be at least 0"):
        with_events(engine, size=-1)


def test_an_llm_gives_tensorrt_llms_dicts(engine):
    async def collect():
        return [event async for event in llm.get_kv_cache_events_async(0.01)]

    config = {"event_buffer_max_size": 16, "max_tokens": 128}
    with LLM(engine, num_threads=1, kv_cache_config=config) as llm:
        [created] = llm.get_kv_cache_events()
        llm.generate([{"prompt_token_ids": [7] * 17}], SamplingParams(max_tokens=1))
        [stored] = asyncio.run(collect())
    assert created["data"] == {"type": "created", "num_blocks_per_cache_level": [8, 0]}
    assert (stored["event_id"], stored["data"]["type"]) == (1, "stored")
    [block] = stored["data"]["blocks"]
    assert block["tokens"] == [{"type": "unique_token", "token_id": 7, "token_extra_id": 0}] * BLOCK
    assert (stored["data"]["parent_hash"], block["cache_level"], block["priority"]) == (None, 0, 35)


@pytest.mark.slow
def test_blocks_of_an_adapter_are_told_apart(engine, tiny_llama, tmp_path):
    folders = [save_adapter(tmp_path / str(seed), tiny_llama, seed=seed) for seed in (1, 2)]
    adapters = [None, *(LoRARequest(f.name, int(f.name), str(f)) for f in folders)]
    with LLM(engine, num_threads=1, event_buffer_max_size=16) as llm:
        for adapter in adapters * 2:
            llm.generate(
                [[7] * 17], SamplingParams(max_tokens=1), lora_request=adapter, cache_salt="a"
            )
        blocks = [b for event in llm.get_kv_cache_events()[1:] for b in event["data"]["blocks"]]
    assert [block["cache_salt"] for block in blocks] == ["a"] * 3 and blocks[0]["lora_id"] is None
    assert all(len({block[name] for block in blocks}) == 3 for name in ("block_hash", "lora_id"))
