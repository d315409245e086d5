"""`trtstack serve`."""

import itertools
import json
import os
import re
from pathlib import Path
from typing import Any

import click

from trtstack.cli.config_file import config_option
from trtstack.cli.options import (
    INPUT_FILE,
    Size,
    count,
    drain_timeout_option,
    option,
    step_timeout_option,
)
from trtstack.cli.runtime_options import RuntimeOptions, model_options, runtime_options
from trtstack.conversation import CONVENTIONS, REASONING_TAGS
from trtstack.conversation.template import check_template
from trtstack.frontend.engines import open_engines
from trtstack.serve.settings import Settings
from trtstack.support.extras import require_extra
from trtstack.support.text_files import read_text

_KEY_VARIABLE = "TRTSTACK_API_KEY"
_BLANKS = " \t\r\ufeff"
_LLM_OPTIONS = ("tool_call_parser", "reasoning_parser", "trust_special_tokens", "generation_config")


@click.command()
@click.argument("models", metavar="ENGINE_OR_MODEL...", nargs=-1, required=True)
@option("--host", "The address to listen on.", default="127.0.0.1", show_default=True)
@count("--port", "0 takes any free port.  [default: 8000]", least=0, most=65535, default=8000)
@option(
    "--served-model-name",
    "The name that requests give as `model`. Repeat it for several engines, or for several names "
    "of one.  [default: ENGINE_OR_MODEL as typed]",
    metavar="NAME",
    multiple=True,
)
@option(
    "--api-key",
    "Require this key. Repeat it for several; each has its own prefix cache.  "
    f"[default: the lines of ${_KEY_VARIABLE}]",
    metavar="KEY",
    multiple=True,
)
@option(
    "--api-key-file",
    "Keys, one a line, which `ps` does not show as it does --api-key.",
    type=INPUT_FILE,
    multiple=True,
)
@option(
    "--max-body-size",
    "Larger requests get 413.  [default: 8MiB, or 32MiB with a vision tower]",
    type=Size(),
)
@count(
    "--max-queue-size",
    "Sequences accepted beyond a full batch; more get 429.  [default: 1024]",
    least=0,
)
@option(
    "--response-store-size",
    "Memory for the responses that /v1/responses stores; 0 stores none.  [default: 128MiB]",
    type=Size(),
)
@drain_timeout_option
@option("--chat-template", "A Jinja file to use in place of the model's template.", type=INPUT_FILE)
@option(
    "--tool-call-parser",
    "How the model writes tool calls.  [default: auto, from the template]",
    type=click.Choice(["auto", *CONVENTIONS]),
    default="auto",
)
@option(
    "--reasoning-parser",
    "How the model marks its reasoning.  [default: auto, from the template]",
    type=click.Choice(["auto", *REASONING_TAGS, "none"]),
    default="auto",
)
@option(
    "--trust-special-tokens",
    "Encode special tokens in messages as tokens, so that a client can write turns of its own.",
    is_flag=True,
)
@option(
    "--generation-config",
    "Sampling for requests that set none: auto is the model's own, vllm is temperature 1 with "
    "no top-k or top-p.  [default: auto]",
    type=click.Choice(["auto", "vllm"]),
    default="auto",
)
@option(
    "--lora-modules",
    "LoRA adapters of the first engine, which requests give as `model`. It takes several.",
    metavar="NAME=DIR",
    multiple=True,
)
@option(
    "--allowed-lora-dir",
    "Let clients load adapters from within this folder, and unload any.",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    metavar="DIR",
)
@step_timeout_option
@option("--access-log", "Log each request's id, status, times and numbers of tokens.", is_flag=True)
@option("--log-prompts", "Log each request with its prompts, which are private.", is_flag=True)
@option("--log-format", "[default: text]", type=click.Choice(["text", "json"]))
@option("--otlp-traces-endpoint", "Send traces to this OTLP/HTTP collector.", metavar="URL")
@config_option
@model_options
@runtime_options
def command(
    models: tuple[str, ...], host: str, port: int, runtime: RuntimeOptions, **given: Any
) -> None:
    """Serve the OpenAI and Anthropic APIs, and print the address when it is ready.

    A model (a hub name or a checkpoint folder) is built into the cache folder on first use.
    With several, a request's `model` chooses. Options that describe one model, such as
    --max-seq-len, are for the first.
    """
    require_extra("serve", "the server", "fastapi", "prometheus_client", "pydantic", "uvicorn")
    from trtstack.serve.listener import bind, serve

    _check_collector(given["otlp_traces_endpoint"])
    keywords = {key: given.pop(key) for key in _LLM_OPTIONS} | given.pop("model_keywords")
    keywords["chat_template"] = (path := given.pop("chat_template")) and _read_template(path)
    names = _names(given.pop("served_model_name"), models)
    keys = _api_keys(given.pop("api_key"), given.pop("api_key_file"))
    given["lora_modules"] = _adapter_paths(given["lora_modules"])
    chosen = {key: value for key, value in given.items() if value is not None}
    settings = Settings(api_keys=keys, **chosen)
    with bind(host, port) as listener, open_engines(models, keywords, runtime) as llms:
        named = dict(zip(names, itertools.cycle(llms)))
        serve(
            named,
            settings,
            listener,
            lambda url: click.echo(f"Serving {', '.join(named)} at {url}"),
        )


def _names(given: tuple[str, ...], models: tuple[str, ...]) -> tuple[str, ...]:
    if given and len(models) > 1 and len(given) != len(models):
        raise click.UsageError(
            f"give --served-model-name once for each of the {len(models)} engines, or not at all"
        )
    names = tuple(name or model for name, model in zip(given or models, itertools.cycle(models)))
    if len(models) > 1 and len(set(names)) < len(names):
        raise click.UsageError("two engines have one name: give each its own --served-model-name")
    return names


def _check_collector(url: str | None) -> None:
    if url is None:
        return
    if not re.match(r"https?://[^/]", url):
        raise click.UsageError(
            "--otlp-traces-endpoint must be the http:// or https:// address of a collector's "
            "OTLP/HTTP port, which is usually 4318"
        )
    exporter = "opentelemetry.exporter.otlp.proto.http"
    require_extra("otel", "--otlp-traces-endpoint", "opentelemetry.sdk", exporter)


def _adapter_paths(given: tuple[str, ...]) -> dict[str, str]:
    """vLLM also takes one as JSON."""
    paths: dict[str, str] = {}
    for text in given:
        name, _, path = text.partition("=")
        if text.startswith("{"):
            try:
                name, path = (str(json.loads(text)[key]) for key in ("name", "path"))
            except (ValueError, KeyError):
                path = ""
        if not (name and path) or name in paths:
            raise click.UsageError(f"--lora-modules takes NAME=DIR, each NAME once, not {text}")
        paths[name] = path
    return paths


def _api_keys(given: tuple[str, ...], files: tuple[Path, ...]) -> tuple[str, ...]:
    sources = [("--api-key", text.split("\n")) for text in given]
    for path in files:
        lines = read_text(path).split("\n")
        sources.append(
            (str(path), [line for line in lines if not line.lstrip(_BLANKS).startswith("#")])
        )
    if not sources and _KEY_VARIABLE in os.environ:
        sources.append((_KEY_VARIABLE, os.environ[_KEY_VARIABLE].split("\n")))
    keys: list[str] = []
    for source, lines in sources:
        found = [key for line in lines if (key := line.strip(_BLANKS))]
        if not found:  # an unset shell variable must not leave the server open
            raise click.UsageError(f"the API key is empty: check {source}")
        if not all(key.isprintable() for key in found):
            raise click.UsageError(f"a key of {source} has a character that no client can send")
        keys += found
    return tuple(keys)


def _read_template(path: Path) -> str:
    try:
        source = read_text(path)
        check_template(source)
    except ValueError as error:
        raise ValueError(f"{path} is not a chat template: {error}") from None
    return source
