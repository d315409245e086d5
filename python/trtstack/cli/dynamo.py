"""`trtstack dynamo`."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

import click

from trtstack.cli.config_file import config_option
from trtstack.cli.options import count, drain_timeout_option, option, step_timeout_option
from trtstack.cli.runtime_options import RuntimeOptions, model_options, runtime_options
from trtstack.frontend.limits import DEFAULT_QUEUE_SIZE
from trtstack.support.extras import require_extra

_SECONDS_BESIDE_DRAINING = 20  # before Dynamo ends the process by force
_HOST_VARIABLES = (
    *("DYN_TCP_RPC_HOST", "DYN_TCP_RESPONSE_STREAM_HOST"),
    *("DYN_SYSTEM_HOST", "DYN_EVENT_PLANE_HOST"),
)


def _of_dynamo(flag: str, text: str, default: str | None, *choices: str) -> Callable[[Any], Any]:
    """A flag that Dynamo's own workers have, with its variable."""
    variable = "DYN_" + flag.removeprefix("--").removeprefix("dyn-").replace("-", "_").upper()
    kind = {"type": click.Choice(choices)} if choices else {"metavar": "NAME"}
    shown = {"show_default": True, "show_envvar": True}
    return option(flag, text, default=default, envvar=variable, **kind, **shown)


@click.command("dynamo")
@click.argument("model", metavar="ENGINE_OR_MODEL")
@option("--served-model-name", "[default: ENGINE_OR_MODEL as typed]", metavar="NAME")
@option("--host", "Where the front end reaches this worker.  [default: 127.0.0.1]")
@_of_dynamo("--namespace", "The front end's.", "dynamo")
@option("--component", "The name of this group of workers.", default="backend", show_default=True)
@_of_dynamo("--discovery-backend", "The front end's.", "etcd", "etcd", "kubernetes", "file")
@_of_dynamo("--request-plane", "The front end's.", "tcp", "tcp", "nats")
@_of_dynamo("--event-plane", "The front end's.", None, "zmq", "nats")
@_of_dynamo("--dyn-tool-call-parser", "One of Dynamo's parsers.", None)
@_of_dynamo("--dyn-reasoning-parser", "One of Dynamo's parsers.", None)
@count(
    "--max-queue-size",
    "Sequences accepted beyond a full batch.",
    least=0,
    default=DEFAULT_QUEUE_SIZE,
    show_default=True,
)
@drain_timeout_option
@step_timeout_option
@config_option
@model_options
@runtime_options
def command(
    model: str,
    host: str | None,
    model_keywords: dict[str, Any],
    runtime: RuntimeOptions,
    **given: Any,
) -> None:
    """Run an engine as a worker of NVIDIA Dynamo, and publish its KV cache's events."""
    require_extra("dynamo", "a Dynamo worker", "dynamo.common", "prometheus_client", "uvloop")
    for variable in _HOST_VARIABLES:  # Dynamo's own default is every interface
        os.environ[variable] = host or os.environ.get(variable) or "127.0.0.1"
    limit = given["drain_timeout"] + _SECONDS_BESIDE_DRAINING
    os.environ.setdefault("DYN_WORKER_GRACEFUL_SHUTDOWN_TIMEOUT", str(limit))
    from trtstack.dynamo.kv_events import BUFFERED_EVENTS
    from trtstack.dynamo.model_card import write_model_card
    from trtstack.dynamo.worker import Limits, run_worker
    from trtstack.llm import LLM

    limits = Limits(**{field.name: given.pop(field.name) for field in dataclasses.fields(Limits)})
    config = {name.removeprefix("dyn_"): value for name, value in given.items()}
    config["served_model_name"] = config["served_model_name"] or model
    keywords = model_keywords | runtime.llm_keywords()
    with LLM(model, event_buffer_max_size=BUFFERED_EVENTS, **keywords) as llm:
        if llm.pooling:
            raise ValueError(f"{model} embeds or scores: run it with `trtstack serve`")
        config["model_name"] = str(write_model_card(llm.engine))
        run_worker(llm, limits, config)
