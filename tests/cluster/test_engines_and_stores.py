"""Tiers through the executor's API: every kind of engine, the frames, and the options."""

import struct
import subprocess

import pytest

import trtstack.executor as trtllm
from api.executor_helpers import open_executor
from api.invariance import Workload, run
from cluster.prompts import FRAME_BYTES
from cluster.restoring import check_restored, open_with_tiers, tier_stats
from cluster.services import Redis, free_port

ENGINES = {
    "an int8 cache": ("llama", {"qformat": "int8", "kv_cache_dtype": "int8"}),
    "an fp8 cache on two ranks": ("llama", {"kv_cache_dtype": "fp8", "tp_size": 2}),
    "only windows": ("mistral", {}),
    "windowed and full layers on two ranks": ("qwen2", {"tp_size": 2}),
}


def workload_for(engine):
    return Workload(engine, prompt_lengths=(30, 64, 65, 290), max_tokens=6)


@pytest.mark.parametrize("name", ENGINES)
def test_restored_kv_gives_the_same_bits(name, tiny_checkpoint, engine_for, store):
    family, options = ENGINES[name]
    engine = engine_for(tiny_checkpoint(family), target="cpu", **options)
    check_restored(workload_for(engine), store_url=store.url)


def test_engines_that_differ_share_a_folder_and_no_blocks(tiny_llama, engine_for, tmp_path):
    # Their blocks have the same size.
    for qformat in ("int8", "int4"):
        engine = engine_for(tiny_llama, target="cpu", qformat=qformat, kv_cache_dtype="int8")
        check_restored(workload_for(engine), disk_cache_path=tmp_path)


def test_a_crowded_pool_with_small_tiers(engine, tmp_path):
    workload = Workload(engine, prompt_lengths=(60, 90, 120, 150), max_tokens=50)
    policy = trtllm.SchedulerConfig(trtllm.CapacitySchedulerPolicy.MAX_UTILIZATION)
    limit = 20 * FRAME_BYTES
    tiers = trtllm.KvCacheConfig(
        max_tokens=320, host_cache_size=limit // 2, disk_cache_path=tmp_path, disk_cache_size=limit
    )
    with open_executor(engine, kv_cache_config=tiers, scheduler_config=policy) as executor:
        workload.check(executor)
        workload.check(executor)
        executor.shutdown()
        host, disk = executor.get_latest_iteration_stats()[-1].kv_tier_stats
    assert host.hit_blocks + disk.hit_blocks > 0
    assert 0 < host.used_bytes <= limit // 2
    assert disk.written_blocks > 20
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= limit


def test_frames_are_as_documented(engine, store):
    with open_with_tiers(engine, store_url=f"{store.url}/3") as executor:
        run(executor, [trtllm.Request(list(range(70)), 1)])
    store.client.select(3)
    keys = store.client.keys()
    assert len(keys) == 2
    for key in keys:
        frame = store.client.get(key)
        magic, version, size, own_key = struct.unpack_from("<4sIQ32s", frame)
        assert (magic, version, size + 64, len(frame)) == (b"TSKV", 2, FRAME_BYTES, FRAME_BYTES)
        assert key.decode() == f"trtstack:kv:{own_key.hex()}"
        gmac = "openssl mac -binary -cipher AES-128-GCM -macopt hexkey:{} -macopt hexiv:{} GMAC"
        command = gmac.format(own_key[:16].hex(), own_key[16:28].hex()).split()
        assert frame[-16:] == subprocess.check_output(command, input=frame[:-16])
        assert 3000 < store.client.ttl(key) <= 3600


def test_passwords_are_used_and_never_shown(engine, capfd):
    users = ["--requirepass", "s3cr@t", "--user", "kv", "on", ">s3cr%t", "~trtstack:*", "+@all"]
    with Redis(*users) as store:
        address = f"127.0.0.1:{store.port}"
        for login, reused in ((":s3cr%40t", 0), ("kv:s3cr%25t", 64)):
            with open_with_tiers(engine, store_url=f"valkey://{login}@{address}") as executor:
                (result,) = run(executor, [trtllm.Request(list(range(70)), 1)])
                assert result.num_cached_tokens == reused
        for url, complaint in (
            (f"redis://:s3cr3t@{address}", "refuses the user or password"),
            (f"redis://{address}", "Authentication required"),
            (f"redis://:s3cr%40t@{address}/99", "DB index is out of range"),
            (f"mooncake://:s3cr3t@{address}", "is not of the form"),
        ):
            with pytest.raises(ValueError, match=complaint) as refusal:
                open_with_tiers(engine, store_url=url)
            assert "s3cr" not in str(refusal.value)

    with open_with_tiers(engine, store_url=f"redis://:s3cr3t@127.0.0.1:{free_port()}") as executor:
        run(executor, [trtllm.Request(list(range(70)), 1)])
        assert tier_stats(executor).errors > 0
    notices = capfd.readouterr().err
    assert "Connection refused" in notices and "s3cr" not in notices


def test_a_redis_user_needs_only_to_read_and_write(engine):
    rights = {
        "worker": ["~trtstack:*", "+@read", "+@write"],
        "reader": ["~trtstack:*", "+@read"],
        "stranger": ["~other:*", "+@all"],
    }
    users = [word for name in rights for word in ("--user", name, "on", ">s3cret", *rights[name])]
    with Redis(*users) as store:
        login = f":s3cret@127.0.0.1:{store.port}"
        for ending, reused in (("", 0), ("/0", 64), ("\n", 64)):
            with open_with_tiers(engine, store_url=f"redis://worker{login}{ending}") as executor:
                (result,) = run(executor, [trtllm.Request(list(range(70)), 1)])
                assert (result.num_cached_tokens, tier_stats(executor).errors) == (reused, 0)
        assert store.client.acl_log() == []
        for url, lacking in (
            (f"redis://worker{login}/1", "select"),
            (f"redis://reader{login}", "expire"),
            (f"redis://stranger{login}", "key"),
        ):
            with pytest.raises(ValueError, match=f"refuses store_url: NOPERM.*{lacking}"):
                open_with_tiers(engine, store_url=url)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"host_cache_size": 1000}, "host_cache_size is 1000 bytes, but one block of 32 tokens"),
        ({"host_cache_size": 1 << 30, "enable_block_reuse": False}, "need enable_block_reuse"),
        (
            {"host_cache_size": 1 << 50},
            "host_cache_size is .*, but only .* of memory are available",
        ),
        ({"shrink_disk_cache": True}, "shrink_disk_cache needs disk_cache_size"),
        ({"disk_cache_size": 1 << 30}, "disk_cache_size needs disk_cache_path"),
        ({"disk_cache_path": __file__}, "disk_cache_path .* cannot be used: Not a directory"),
        ({"store_ttl_s": 5}, "store_ttl needs store_url"),
        ({"store_url": "127.0.0.1:1"}, "must start with one of mooncake://, redis://, rediss://"),
        ({"store_url": "redis://127.0.0.1:1", "store_ttl_s": 0}, "store_ttl must be from 1"),
        ({"store_url": "mooncake://127.0.0.1:1", "store_ttl_s": 5}, "does not apply to Mooncake"),
        ({"store_url": "mooncake://127.0.0.1:1?size=1"}, "has the option size"),
        ({"store_url": "mooncake://127.0.0.1:1"}, "add the option listen_on_all_interfaces=true"),
        ({"store_url": "mooncake://127.0.0.1:1?listen_on_all_interfaces=no"}, "every network"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(engine, options, complaint):
    with pytest.raises(ValueError, match=complaint):
        open_with_tiers(engine, **options)
