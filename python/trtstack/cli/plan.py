"""`trtstack plan`."""

import copy
import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from trtstack.cli import build
from trtstack.cli.options import Size, count, json_option, option
from trtstack.cli.tables import aligned
from trtstack.engine import is_engine
from trtstack.planning.cards import CARDS, Card, card_named, local_card

if TYPE_CHECKING:
    from trtstack.planning.fit import Fit
    from trtstack_builder import BuildOptions

_DECIDED_BY_RUNNING = {"max_kl": "--max-kl", "max_size": "--max-size"}
_WITHOUT_A_SIZE = ("calib", "eval", "reference", "tokenizer")


@click.command("plan")
@click.argument("model")
@option("--gpu", f"One of {', '.join(CARDS)}.  [default: this machine's]", metavar="NAME")
@option("--gpu-memory", "What is free on each card.  [default: 98% of its memory]", type=Size())
@count("--chat-tokens", "A chat's prompt plus output.  [default: 4096]")
@option(
    "--kv-cache-fraction",
    "The KV cache's part of the memory that is left.  [default: 0.9]",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    metavar="X",
)
@json_option
def command(
    model: str,
    gpu: str | None,
    gpu_memory: int | None,
    chat_tokens: int | None,
    kv_cache_fraction: float | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Say whether a model fits a GPU, what its KV cache holds, and how fast it could be.

    It reads only the config of MODEL, and needs no GPU. It takes the flags of `trtstack build`.
    """
    from trtstack.planning.changes import smallest_changes  # slow, and not for `--help`
    from trtstack.planning.fit import Planner
    from trtstack_builder.checkpoint.source import locate

    card = local_card() if gpu is None else card_named(gpu)
    if card is None:
        raise click.UsageError(f"this machine has no usable GPU: give --gpu {'|'.join(CARDS)}")
    if gpu_memory is not None:
        card = dataclasses.replace(card, free_bytes=gpu_memory)
    if is_engine(Path(model).expanduser()):
        raise click.UsageError(f"{model} is an engine: give the model that it was built from")
    options = _build_options(flags)
    with Planner(locate(model, options.revision), chat_tokens, kv_cache_fraction) as planner:
        fit = planner.fit(options, card)
        changes = [] if fit.fits else smallest_changes(planner, options, fit)
    report = _report(fit)
    if as_json:
        listed = [{"flags": change.flags, **_report(change.fit)} for change in changes]
        click.echo(json.dumps(report | {"changes": listed}, indent=2))
        return
    click.echo(f"{model} {fit.summary()}.")
    click.echo("\n".join(aligned(_rows(report))))
    for change in changes:
        click.echo(f"{change}.")
    if not (fit.fits or changes):
        click.echo("No format makes it fit eight cards of any known kind.")


def _takes_builds_flags() -> None:
    """A build's line can be pasted. Those of its flags that change no size stay out of the help."""
    for param in map(copy.copy, build.command.params):
        if isinstance(param, click.Option) and param.name not in ("gpu", "model_dir"):
            others = ("output_dir", "target", "gpu_arch", "keep_onnx", *_DECIDED_BY_RUNNING)
            param.hidden |= str(param.name).startswith((*_WITHOUT_A_SIZE, *others))
            param.required = False
            command.params.append(param)


_takes_builds_flags()


def _build_options(flags: dict[str, Any]) -> "BuildOptions":
    from trtstack_builder import BuildOptions

    if flags["target"] not in ("auto", "cuda"):
        raise click.UsageError(f"a plan is for --target cuda, not {flags['target']}")
    for name, flag in _DECIDED_BY_RUNNING.items():
        if flags[name] is not None:
            raise click.UsageError(
                f"{flag} mixes formats by running the model: plan each --qformat"
            )
    names = {field.name for field in dataclasses.fields(BuildOptions)} & flags.keys()
    return BuildOptions(target="cuda", **{name: flags[name] for name in names - {"target"}})


def _report(fit: "Fit") -> dict[str, Any]:
    from trtstack.bench.profile.ceiling import speed_ceilings
    from trtstack.planning.fit import Pools

    layout, card, pools = fit.layout, fit.card, fit.pools
    rates = _rates(card, layout.prepared.options.fp4_inputs)
    groups = [group for plan in layout.plans for group in plan["kv_groups"]]
    return {
        "fits": fit.fits,
        "problem": fit.problem,
        "gpu": card.name,
        "gpus": len(layout.plans),
        "free_bytes_per_gpu": card.free_bytes,
        "qformat": layout.engine.qformat,
        "weight_bytes": sum(layout.weight_bytes),
        "weight_bytes_per_gpu": max(layout.weight_bytes),
        "kv_bytes_per_token": sum(group["bytes_per_token"] for group in groups),
        "state_bytes_per_sequence": sum(plan.get("state_bytes", 0) for plan in layout.plans),
        "chat_tokens": fit.chat_tokens,
        **{field.name: pools and getattr(pools, field.name) for field in dataclasses.fields(Pools)},
        "ceiling_tokens_per_second": speed_ceilings(
            layout.plans, rates, pools.chats, fit.chat_tokens
        )
        if fit.fits and pools and rates and layout.engine.task == "generate"
        else None,
    }


def _rates(card: Card, has_fp4_inputs: bool) -> dict[str, float] | None:
    """Tensor cores double their rate each time that the bits are halved."""
    if card.bytes_per_second is None or card.operations_per_second is None:
        return None
    narrow = 4 if has_fp4_inputs and card.sm >= 100 else 2 if card.has_fp8 else 1
    return {
        "bytes_read": card.bytes_per_second,
        "float_operations": card.operations_per_second,
        "eight_bit_operations": narrow * card.operations_per_second,
    }


def _rows(report: dict[str, Any]) -> list[tuple[str, str]]:
    from trtstack.planning.fit import gib

    weights, free = gib(report["weight_bytes_per_gpu"]), gib(report["free_bytes_per_gpu"])
    rows = [("Weights", f"{weights} of each card's {free}, as {report['qformat']}")]
    kv = f"{report['kv_bytes_per_token'] / 1024:,.1f} KiB a token"
    if windowed := report["windowed_kv_tokens"]:
        kv += f"; the layers with a sliding window hold {windowed:,} tokens"
    if report["kv_bytes_per_token"]:
        rows.append(("KV cache", kv))
    if state := report["state_bytes_per_sequence"]:
        slots = f", for {report['state_slots']:,} at once" if report["state_slots"] else ""
        rows.append(("State", f"{state / 2**20:,.1f} MiB a sequence{slots}"))
    if report["fits"]:
        limits = ("max_seq_len", "max_batch_size", "max_num_tokens")
        rows.append(("Buffers", gib(report["buffer_bytes"])))
        rows.append(("Limits", ", ".join(f"{name} {report[name]:,}" for name in limits)))
    if ceiling := report["ceiling_tokens_per_second"]:
        text = "{one_stream:,} for one stream, {all_chats:,} for all chats, {prefill:,} in prefill"
        rows.append(("Ceiling", f"tokens/s: {text.format_map(ceiling)}"))
    return rows
