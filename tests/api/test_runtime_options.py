import click
import pytest

from trtstack.cli.options import Size
from trtstack.cli.runtime_options import runtime_options
from trtstack.executor import CapacitySchedulerPolicy, ExecutorConfig


def config_for(*arguments):
    command = click.command()(runtime_options(lambda runtime: runtime))
    return ExecutorConfig(**command.main(arguments, standalone_mode=False).llm_keywords())


@pytest.mark.parametrize(
    ("text", "size"),
    [("4096", 4096), ("7B", 7), ("2kB", 2000), ("2K", 2048), ("1.5 GiB", 3 << 29), ("1tb", 10**12)],
)
def test_sizes(text, size):
    assert Size().convert(text, None, None) == size


@pytest.mark.parametrize("text", ["", "-1", "1X", "GB", "1e9", "9" * 400])
def test_what_is_no_size(text):
    with pytest.raises(click.BadParameter):
        Size().convert(text, None, None)


def test_no_options_are_the_executors_defaults(monkeypatch):
    monkeypatch.delenv("TRTSTACK_KV_STORE", raising=False)
    assert config_for() == ExecutorConfig()


def test_options_reach_the_config(monkeypatch, tmp_path):
    monkeypatch.setenv("TRTSTACK_KV_STORE", "redis://127.0.0.1:1")
    monkeypatch.chdir(tmp_path)
    config = config_for(
        *("--max_batch_size=3", "--max-num-tokens=4", "--max-seq-len=5", "--threads=6"),
        *("--scheduler-policy=max_utilization", "--kv-cache-tokens=7"),
        *("--kv-cache-fraction=0.5", "--no-kv-reuse", "--host-cache-size=1K"),
        *("--disk-cache=kv", "--disk-cache-size=2K", "--shrink-disk-cache", "--kv-store-ttl=8"),
        *("--draft-engine=small", "--max-draft-len=9"),
    )
    kv, speculation = config.kv_cache_config, config.speculative_config
    assert (config.max_batch_size, config.max_num_tokens, config.max_seq_len) == (3, 4, 5)
    assert (config.num_threads, kv.max_tokens, kv.store_ttl_s) == (6, 7, 8)
    assert (kv.free_gpu_memory_fraction, kv.enable_block_reuse) == (0.5, False)
    assert (kv.host_cache_size, kv.disk_cache_size, kv.shrink_disk_cache) == (1024, 2048, True)
    assert (kv.disk_cache_path, kv.store_url) == (str(tmp_path / "kv"), "redis://127.0.0.1:1")
    assert (speculation.draft_engine, speculation.max_draft_len) == (str(tmp_path / "small"), 9)
    policy = config.scheduler_config.capacity_scheduler_policy
    assert policy is CapacitySchedulerPolicy.MAX_UTILIZATION
