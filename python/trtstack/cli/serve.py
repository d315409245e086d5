"""`trtstack serve`."""

import os
from pathlib import Path
from typing import Any

import click

from trtstack.cli.runtime_options import (
    RuntimeOptions,
    Size,
    model_options,
    option,
    runtime_options,
)
from trtstack.cli.tensorrt_llm_flags import SERVE_FLAGS, tensorrt_llm_flags
from trtstack.extras import require_extra
from trtstack.llm import LLM
from trtstack.serve.settings import Settings
from trtstack.serve.tool_conventions import CONVENTIONS

_KEY_VARIABLE = "TRTSTACK_API_KEY"


@click.command()
@click.argument("engine_or_model")
@option("--host", "The address to listen on.", default="127.0.0.1", show_default=True)
@option(
    "--port",
    "0 takes any free port.  [default: 8000]",
    type=click.IntRange(0, 65535),
    metavar="N",
    default=8000,
)
@option(
    "--served-model-name",
    "The name that requests give as `model`.  [default: ENGINE_OR_MODEL as typed]",
    metavar="NAME",
)
@option(
    "--api-key", "Require this bearer token.", metavar="KEY", envvar=_KEY_VARIABLE, show_envvar=True
)
@option("--max-body-size", "Larger requests get 413.  [default: 8MiB]", type=Size())
@option(
    "--max-queue-size",
    "Sequences accepted beyond a full batch; more get 429.  [default: 1024]",
    type=click.IntRange(0),
    metavar="N",
)
@option(
    "--drain-timeout",
    "Seconds that requests get to finish after SIGTERM.  [default: 30]",
    type=click.IntRange(0, 86400),
    metavar="N",
)
@option(
    "--chat-template",
    "A Jinja file to use in place of the model's template.",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
)
@option(
    "--tool-call-parser",
    "How the model writes tool calls.  [default: auto, from the template]",
    "--tool_parser",
    type=click.Choice(["auto", *CONVENTIONS]),
)
@option(
    "--reasoning-parser",
    "think separates <think> text from the answer.  [default: auto, from the template]",
    type=click.Choice(["auto", "think", "none"]),
)
@option("--access-log", "Print each request's path and status.", is_flag=True)
@model_options
@runtime_options
@tensorrt_llm_flags(SERVE_FLAGS)
def command(
    engine_or_model: str,
    host: str,
    port: int,
    served_model_name: str | None,
    chat_template: Path | None,
    model_keywords: dict[str, Any],
    runtime: RuntimeOptions,
    **options: Any,
) -> None:
    """Serve the OpenAI API, and print its address when it is ready.

    A model (a hub name or a checkpoint folder) is built into the cache folder on first use.
    """
    require_extra("serve", "the server", "fastapi", "prometheus_client", "pydantic", "uvicorn")
    from trtstack.serve.server import bind, serve

    # An unset shell variable must not leave the server open.
    if not options["api_key"] and "" in (options["api_key"], os.environ.get(_KEY_VARIABLE)):
        raise click.UsageError(f"the API key is empty: check --api-key and {_KEY_VARIABLE}")
    name = served_model_name or engine_or_model
    settings = Settings(
        model_name=name,
        chat_template=_read_template(chat_template) if chat_template else None,
        **{key: value for key, value in options.items() if value is not None},
    )
    with (
        bind(host, port) as listener,
        LLM(engine_or_model, **model_keywords, **runtime.llm_keywords()) as llm,
    ):
        serve(llm, settings, listener, lambda url: click.echo(f"Serving {name} at {url}"))


def _read_template(path: Path) -> str:
    from trtstack.text.chat_template import check_template

    try:
        source = path.read_text("utf-8-sig")
        check_template(source)
    except ValueError as error:
        raise ValueError(f"{path} is not a chat template: {error}") from None
    return source
