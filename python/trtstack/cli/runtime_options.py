"""The options that every command which opens an engine shares."""

import dataclasses
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from trtstack.cli.options import Size, count, option, with_options
from trtstack.executor import CapacitySchedulerPolicy
from trtstack.executor.runtime_options import RuntimeOptions as RuntimeOptions

Command = Callable[..., Any]


def _folder(flag: str, help_text: str) -> Callable[[Any], Any]:
    def absolute(_context: click.Context, _parameter: click.Parameter, path: str | None) -> Any:
        if path == "":
            raise click.BadParameter("it is empty")
        return path and str(Path(path).expanduser().absolute())

    return option(flag, help_text, metavar="DIR", callback=absolute)


_RUNTIME_OPTIONS = [
    count("--max-batch-size", "Sequences in a batch.  [default: fitted to memory]"),
    count(
        "--max-num-tokens",
        "Tokens in a batch; longer prefill is chunked.  [default: fitted to memory]",
    ),
    count("--max-seq-len", "Prompt plus output.  [default: the engine's]"),
    count("--max-beam-width", "The most beams of a request.  [default: a whole batch]"),
    count("--threads", "Threads of a cpu engine.  [default: every core]"),
    option(
        "--scheduler-policy",
        "When a request starts; only max_utilization may preempt it.  [default: max_utilization]",
        type=click.Choice([policy.name.lower() for policy in CapacitySchedulerPolicy]),
    ),
    count("--kv-cache-tokens", "The KV cache's size in tokens."),
    option(
        "--kv-cache-fraction",
        "The share of free memory for the KV cache.  [default: 0.9 on a GPU]",
        type=click.FloatRange(0, 1, min_open=True, max_open=True),
        metavar="X",
    ),
    click.option(
        "--kv-reuse/--no-kv-reuse",
        "kv_reuse",
        default=True,
        help="Prefix caching: reuse the KV cache of earlier prompts.  [default: on]",
    ),
    option(
        "--state-cache-size",
        "Memory for snapshots of a hybrid model's recurrent state, as in 2GiB.",
        type=Size(),
    ),
    option("--host-cache-size", "Offload the KV cache to host memory, as in 4GiB.", type=Size()),
    _folder("--disk-cache", "Offload the KV cache to this folder, which survives restarts."),
    option(
        "--disk-cache-size",
        "Set or raise that folder's size limit.  [default: its last, or 16GiB]",
        type=Size(),
    ),
    option("--shrink-disk-cache", "Let --disk-cache-size lower the limit too.", is_flag=True),
    option(
        "--kv-store",
        "Share the KV cache between workers through a store, such as redis://127.0.0.1:6379.",
        metavar="URL",
        envvar="TRTSTACK_KV_STORE",
        show_envvar=True,
    ),
    count("--kv-store-ttl", "Seconds that the store keeps a block.  [default: 3600]"),
    option("--speculate-ngram", "Speculative decoding by prompt lookup.", is_flag=True),
    _folder("--draft-engine", "Speculative decoding with this smaller engine."),
    count(
        "--max-draft-len", "The most tokens drafted in a step; 0 is none.  [default: 8]", least=0
    ),
    option(
        "--lora-host-cache-size", "Host memory for LoRA adapters.  [default: 1GiB]", type=Size()
    ),
    option(
        "--lora-cache-size",
        "Memory for the adapters in use, on each rank.  [default: from what the KV cache leaves]",
        type=Size(),
    ),
    option(
        "--lora-cache-fraction",
        "The same, as a share of free memory.",
        type=click.FloatRange(0, 1, min_open=True, max_open=True),
        metavar="X",
    ),
    option("--max-attention-window", "TensorRT-LLM's.", type=json.loads, hidden=True),
]

_MODEL_OPTIONS = {
    "qformat": option("--qformat", "For a model: the weight format, as in `trtstack build`."),
    "dtype": option("--dtype", "For a model: the type of what is not quantized."),
    "kv_cache_dtype": option("--kv-cache-dtype", "For a model: the KV cache's type."),
    "tokenizer": option("--tokenizer", "Take the tokenizer from here.", metavar="MODEL"),
    "target": option("--target", "For a model: cpu, cuda or tensorrt."),
    "revision": option("--revision", "For a hub model: a branch, tag or commit."),
    "tensor_parallel_size": count(
        "--tensor-parallel-size", "For a model: GPUs to split it over.", "--tp-size", "--tp_size"
    ),
}


def runtime_options(command: Command) -> Command:
    """Adds the executor's options. The command gets them as `runtime: RuntimeOptions`."""
    names = [field.name for field in dataclasses.fields(RuntimeOptions)]
    return _gather(
        command, dict(zip(names, _RUNTIME_OPTIONS, strict=True)), "runtime", RuntimeOptions
    )


def model_options(command: Command) -> Command:
    """Adds the options of a build on demand. The command gets `model_keywords`, for `LLM`."""
    return _gather(command, _MODEL_OPTIONS, "model_keywords", dict)


def _gather(command: Command, options: dict[str, Any], argument: str, make: Command) -> Command:
    @functools.wraps(command)
    def gathering(*args: Any, **given: Any) -> Any:
        try:
            gathered = make(**{name: given.pop(name) for name in options})
        except ValueError as error:
            raise click.UsageError(str(error)) from None
        return command(*args, **given, **{argument: gathered})

    return with_options(gathering, options.values())
