"""Rewrites a command line of TensorRT-LLM's or vLLM's as ours, before click reads it."""

import re
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from trtstack.cli import config_file
from trtstack.compat.engine_options import ENGINE_OPTIONS, settle_formats, unused_by_format
from trtstack.compat.request_options import SAMPLING_OPTIONS
from trtstack.compat.rules import (
    Rule,
    Settings,
    Table,
    Translation,
    is_neutral,
    no_effect,
    refused,
    same_as,
    switch_for,
)
from trtstack.support.progress import show_notice

_SHORT = {"-m": "model", "-w": "workspace", "-tp": "tp", "-pp": "pp", "-q": "quantization"}
_SHORT |= {"-sq": "smoothquant", "-kv": "int8_kv_cache"}
_BENCH_MODES = ("throughput", "latency", "build", "prepare-dataset")
# A command that lacks these gives the same results without them.
_DISPENSABLE = (
    "tokens_per_block",
    "gather_context_logits",
    "gather_generation_logits",
    "moe_tp_size",
    "moe_ep_size",
    "max_beam_width",
)
_OPERANDS = ("model", "model_path", "engine_dir", "input_text", "workspace")  # not flags of ours
_TAKE_SEVERAL = ("lora_dir", "lora_target_modules", "lora_task_uids")
_IN_PYTHON = "use ModelRunnerCpp or LLM, in Python"

_RUN: Table = {
    **{name: rule for name, rule in SAMPLING_OPTIONS.items() if not rule.ours},
    **refused("presence_penalty frequency_penalty stop_words bad_words end_id", _IN_PYTHON),
    **refused("input_file output_csv output_npy output_logits_npy", _IN_PYTHON),
    **refused("num_return_sequences", _IN_PYTHON, 1),
    **refused("no_add_special_tokens", _IN_PYTHON, is_switch=True),
    **refused("run_profiling", "use `trtstack bench`", is_switch=True),
    "engine_dir": same_as("engine_dir"),
    **{name: same_as(name) for name in ("lora_dir", "lora_task_uids")},
    "input_text": Rule(lambda text: {"input_text": text, "raw": True}),
    "top_p": Rule(lambda share: {} if is_neutral(share, [0]) else {"top_p": share}, ours="top_p"),
    **no_effect("streaming use_py_session no_prompt_template", is_switch=True),
    **no_effect("streaming_interval max_input_length"),
}
_BENCH_BUILD: Table = {
    **{name: same_as(name) for name in ("model", "model_path", "workspace")},
    **no_effect("dataset"),  # which would size the engine: its limits can be raised when it runs
    "no_weights_loading": Rule(lambda value: switch_for(random_weights=True).read(value)),
    "trust_remote_code": Rule(lambda _: None),  # here, it takes a value
}
_BENCH_RUN: Table = {
    **{name: same_as(name) for name in ("model", "model_path", "engine_dir", "concurrency")},
    **no_effect("streaming no_skip_tokenizer_init", is_switch=True),
    **refused("eos_id", "--no-ignore-eos stops at the model's own", -1),
    **refused("iteration_log output_json request_json", "use --report_json, or --profile"),
    **refused("duration", "bound the run with --num_requests"),
    **refused("sampler_options", "a benchmark decodes greedily"),
}
_TRITON: Table = {
    "triton_max_batch_size": same_as("max_batch_size"),
    "decoupled_mode": Rule(lambda value: {"decoupled": not is_neutral(value, [False])}),
    "enable_kv_cache_reuse": Rule(lambda value: {"kv_reuse": not is_neutral(value, [False])}),
    **no_effect("triton_backend max_queue_delay_microseconds"),
}
_TABLES: dict[str, Table] = {
    "build": {},
    "run": _RUN,
    "serve": {},
    "dynamo": {},
    "triton": _TRITON,
    "bench": {"num_requests": same_as("requests")},
}


def table_for(command: str) -> Table:
    return {**ENGINE_OPTIONS, **_TABLES[command]} if command in _TABLES else {}


def rewrite(
    name: str, words: list[str], find: Callable[[str], click.Command]
) -> tuple[str, list[str]]:
    """Returns the command to run, and its words. Prints one notice of what has no effect."""
    if name not in _TABLES:
        return name, words
    mode = _bench_mode(words) if name == "bench" else None
    if mode == "prepare-dataset":
        raise click.UsageError(f"{mode} is not supported: bench with --input-len and --output-len")
    if mode is not None:
        words = words.copy()
        words.remove(mode)
        name = "build" if mode == "build" else name
    table = {**table_for(name), **(_BENCH_BUILD if mode == "build" else _BENCH_RUN if mode else {})}
    options = _options_of(find(name))
    line = _Line(words, options, table)
    if "config" in options:
        line.read_config(options, table)

    translation = Translation(table, line.spell)
    try:
        files_last = sorted(line.foreign.items(), key=lambda flag: table[flag[0]].has_parts)
        settings = translation.read(dict(files_last))  # so that they win, as in TensorRT-LLM
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    translation.without_effect += map(_flag, settle_formats(settings))
    operands = {key: settings.pop(key) for key in _OPERANDS if key in settings}
    if mode == "build":
        _as_bench_build(operands, settings, line)
    elif mode is not None:
        _as_bench_run(mode, operands, settings, line)
    elif name == "build":
        translation.without_effect += _as_build(settings, line)
    elif name == "serve":
        _as_serve(line)
    elif name == "run":
        _choose_adapter(settings)
        if line.operands and operands.keys() >= {"engine_dir", "input_text"}:
            raise click.UsageError(f"--input_text takes one prompt: for several, {_IN_PYTHON}")
        line.operands += [operands[key] for key in ("engine_dir", "input_text") if key in operands]
    for key in (settings.keys() - options.keys()) & set(_DISPENSABLE):
        del settings[key]
        translation.without_effect.append(_flag(key))
    if unknown := [key for key in settings if key not in options]:
        advice = f"see `trtstack {name} --help`"
        if _options_of(find("build")).keys() >= set(unknown):
            advice = "give that to `trtstack build`, and use its engine"
        raise click.UsageError(
            f"`trtstack {name}` has no option for {', '.join(unknown)}: {advice}"
        )
    if translation.notice:
        show_notice(translation.notice)
    added = [word for key, value in settings.items() for word in _words(options[key], key, value)]
    kept = [word for _, words in line.own for word in words]
    return name, [*kept, *added, *(["--", *line.operands] if line.operands else [])]


class _Line:
    """A command line, as flags of ours, foreign flags and operands."""

    def __init__(self, words: Sequence[str], options: dict[str, click.Option], table: Table):
        self.own: list[tuple[str, list[str]]] = []  # names, and the words as typed
        self.values: Settings = {}  # of those
        self.foreign: Settings = {}
        self.operands: list[str] = []
        self._typed: dict[str, str] = {}
        rest = deque(words)
        while rest:
            if (word := rest.popleft()) == "--":
                self.operands += rest
                rest.clear()
            elif word.startswith("-") and word != "-":
                self._read_flag(word, rest, options, table)
            else:
                self.operands.append(word)

    def _read_flag(
        self, word: str, rest: deque[str], options: dict[str, click.Option], table: Table
    ) -> None:
        flag, equals, attached = word.partition("=")
        name = _SHORT.get(flag) or _name(flag)
        option, rule = options.get(name), table.get(name)
        if rule is None or (option is not None and rule.ours != name and name != "config"):
            takes_value = option is not None and not option.is_flag and not equals
            self.values[name] = _value(flag, rest) if takes_value else attached
            self.own.append((name, [word, self.values[name]] if takes_value else [word]))
            while name == "lora_modules" and rest and re.match(r"{|[^-].*=", rest[0]):
                self.own.append((name, [flag, rest.popleft()]))
            return
        value = attached if equals else True if rule.is_switch else _value(flag, rest)
        while rule.ours == "max_attention_window" and rest and rest[0].isdecimal():
            value = f"{value} {rest.popleft()}"
        several = [value]
        while name in _TAKE_SEVERAL and rest and not re.match(r"-\D", rest[0]):
            several.append(rest.popleft())
        self.foreign[name] = several if name in _TAKE_SEVERAL else value
        self._typed[name] = flag if value is True else f"{flag} {value}"

    def read_config(self, options: dict[str, click.Option], table: Table) -> None:
        """Takes flags of ours out of the file, and leaves the rest to be translated."""
        try:
            entries = table["config"].read(self.foreign["config"]) or {}
        except (KeyError, ValueError):  # there is none, or else the translation says what is wrong
            return
        typed = {options.get(name) for name, _ in self.own}
        typed |= {options.get(table[name].ours or "") for name in self.foreign}
        rest = self.foreign["config"] = {}
        for key, value in entries.items():
            option, rule = options.get(name := _name(key)), table.get(name)
            if name == "config":
                raise click.UsageError("a --config file cannot name another")
            meant = option or options.get(rule.ours or "" if rule else "")
            if value is None or (meant is not None and meant in typed):
                continue
            if name in config_file.OPERAND_KEYS:
                self.operands = self.operands or config_file.texts_of(name, value, several=True)
            elif option is not None and (rule is None or rule.ours != name):
                self.own.append((name, config_file.words_for(option, name, value)))
            else:
                rest[name] = value

    def spell(self, name: str, _: object) -> str:
        return self._typed[name]


def _value(flag: str, rest: deque[str]) -> str:
    if not rest:
        raise click.BadOptionUsage(flag, f"{flag} needs a value")
    return rest.popleft()


def _name(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _options_of(command: click.Command) -> dict[str, click.Option]:
    options = [param for param in command.params if isinstance(param, click.Option)]
    return {_name(flag): o for o in options for flag in (*o.opts, *o.secondary_opts)}


def _words(option: click.Option, name: str, value: Any) -> list[str]:
    flag = next(flag for flag in option.opts if _name(flag) == name)
    if not option.is_flag:
        return [f"{flag}={value}"]
    return [flag] if value else option.secondary_opts[:1]


def _as_build(settings: Settings, line: _Line) -> list[str]:
    """trtllm-build's and quantize.py's habits. Returns the flags that it drops."""
    if not line.values.keys() & {"checkpoint_dir", "model_dir"}:
        return []
    unused = unused_by_format(line.values | settings)
    default = "engine_outputs" if "checkpoint_dir" in line.values else "exported_model"
    kept = (flag for flag in line.own if flag[0] not in unused)
    line.own = [("output_dir", ["-o", default]), *kept]  # first, since the last one counts
    for name in unused:
        settings.pop(name, None)
    return list(map(_flag, unused))


def _choose_adapter(settings: Settings) -> None:
    """run.py's uid is an index into its folders, or -1 for none."""
    folders = {str(uid): path for uid, path in enumerate(settings.pop("lora_dir", ()))}
    uid, *more = settings.pop("lora_task_uids", ["-1"])
    if more or uid not in (*folders, "-1"):
        raise click.UsageError("--lora_task_uids takes one index into --lora_dir, or -1")
    settings |= {"lora": folders[uid]} if uid in folders else {}


def _as_serve(line: _Line) -> None:
    match line.operands:
        case ["serve", _]:
            del line.operands[0]
        case ["disaggregated" | "disaggregated_mpi_worker" as mode, *_] if not Path(mode).exists():
            raise click.UsageError(
                f"{mode} is not supported: start prefill and decode servers with one --kv-store, "
                "behind vllm-router"
            )


def _bench_mode(words: list[str]) -> str | None:
    """Ours takes --model only for a URL, so with one of these words the line is trtllm-bench's."""
    names = {word.partition("=")[0] for word in words}
    if any(word.startswith(("http://", "https://")) for word in words):
        return None
    modes = [word for word in words if word in _BENCH_MODES]
    return modes[0] if modes and names & {"--model", "-m", "--engine_dir"} else None


def _as_bench_build(operands: Settings, settings: Settings, line: _Line) -> None:
    if "model" not in operands:
        raise click.UsageError("give the model with --model")
    ranks = (line.values | settings).get("tp_size", 1)
    folder = Path(operands.get("workspace", "/tmp"), operands["model"].lstrip("/"))
    settings["output_dir"] = folder / f"tp_{ranks}_pp_1"
    if settings.get("qformat") == "fp8":
        settings.setdefault("kv_cache_dtype", "fp8")
    line.operands.append(operands.get("model_path") or operands["model"])


def _as_bench_run(mode: str, operands: Settings, settings: Settings, line: _Line) -> None:
    """Every request of the data set is sent: all at once for throughput, or else one by one."""
    from trtstack.bench.trace import Trace

    if (dataset := line.values.get("dataset")) is None:
        raise click.UsageError(f"{mode} needs a --dataset")
    one_by_one = mode == "latency" and "concurrency" not in settings
    try:
        most, users = (int(settings.pop(name, 0)) for name in ("requests", "concurrency"))
    except ValueError:
        raise click.UsageError("--num_requests and --concurrency must be whole numbers") from None
    count = len(Trace(Path(dataset), token_ids=True))
    settings["requests"] = count = min(count, most) if most > 0 else count
    settings["concurrency"] = min(users, count) if users > 0 else 1 if one_by_one else count
    line.operands.append(
        next(operands[k] for k in ("engine_dir", "model_path", "model") if k in operands)
    )
