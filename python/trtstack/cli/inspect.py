"""`trtstack inspect`."""

import json
import os
from collections.abc import Iterator
from typing import Any

import click

from trtstack import _executor
from trtstack.cli.plan_listing import ATTENTIONS, plan_lines
from trtstack.cli.tables import aligned, evaluation_rows
from trtstack.engine import Engine
from trtstack.engine.hashes import verify_hashes
from trtstack_machine.plan_sizes import WEIGHT_EXTRAS, kv_bytes_per_token, weight_bytes

Json = dict[str, Any]


@click.command("inspect")
@click.argument("engine_dir", metavar="ENGINE")
@click.option("--plan", "whole_plan", is_flag=True, help="List every layer's operations.")
@click.option("--rank", type=int, default=0, metavar="N", help="The rank to list.  [default: 0]")
@click.option("--verify", is_flag=True, help="Hash even the files that are known to be unchanged.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with the whole plan.")
def command(engine_dir: str, whole_plan: bool, rank: int, verify: bool, as_json: bool) -> None:
    """Show an engine's model, limits, formats, sizes and operations."""
    engine = Engine.open(engine_dir)
    plan = engine.read_plan(rank)
    plans = [plan if r == rank else engine.read_plan(r) for r in range(engine.world_size)]
    try:
        report: Json = engine.config | {"formats": _formats(plans), "sizes": _sizes(engine, plans)}
        report |= {"verified": engine.files} if verify else {}
        report["fp8_tensor_cores"] = _fp8_tensor_cores(plan)
        report["ranks"] = list(map(_share, plans, engine.rank_bytes))
        steps = _tensorrt_lines(plan) if "tensorrt" in plan else plan_lines(plan, whole_plan)
        lines = [*_summary(engine, report, plan), *_rank_lines(report["ranks"]), *steps]
    except (LookupError, TypeError, AttributeError) as error:
        raise engine.damaged(f"a field is missing or has the wrong type ({error})") from None
    verify_hashes(engine, reread=verify)
    for notice in _executor.engine_notices(os.fsencode(engine.path)):
        click.echo(b"note: " + notice, err=True)
    click.echo(json.dumps(report | {"plan": plan}, indent=2) if as_json else "\n".join(lines))


def _formats(plans: list[Json]) -> list[Json]:
    """The weights of all ranks, totalled by how they are stored."""
    totals: dict[tuple[Any, ...], Json] = {}
    for weight in (weight for plan in plans for weight in plan["weights"].values()):
        grouped = weight["group_size"] != weight["columns"]
        kind = {
            "element": weight["element"],
            "group_size": weight["group_size"] if grouped else None,
            "activations": weight["activations"],
            "extras": tuple(name for name in WEIGHT_EXTRAS if name in weight),
            "layout": weight["layout"],
        }
        empty = kind | {"matrices": 0, "parameters": 0, "bytes": 0}
        total = totals.setdefault(tuple(kind.values()), empty)
        total["matrices"] += 1
        total["parameters"] += weight["rows"] * weight["columns"]
        total["bytes"] += weight_bytes(weight)
    return sorted(totals.values(), key=lambda total: -total["bytes"])


def _sizes(engine: Engine, plans: list[Json]) -> Json:
    max_num_tokens = engine.config["build_config"]["max_num_tokens"]
    state_bytes = sum(plan.get("state_bytes", 0) for plan in plans)
    return {
        "engine_bytes": sum(file["size"] for file in engine.config["files"].values()),
        "arena_bytes": sum(plan["arena_bytes_per_row"] for plan in plans) * max_num_tokens,
        "kv_bytes_per_token": sum(map(kv_bytes_per_token, plans)),
        **({"state_bytes": state_bytes} if state_bytes else {}),
    }


def _share(plan: Json, engine_bytes: int) -> Json:
    """What one rank holds."""
    attentions = (op for op in plan.get("operations", ()) if op["op"] in ATTENTIONS)
    return {
        "num_heads": (plan.get("tensorrt") or next(attentions))["num_heads"],
        "num_kv_heads": next((group["num_kv_heads"] for group in plan["kv_groups"]), 0),
        "first_logit": plan.get("first_logit", 0),
        "num_logits": plan.get("num_logits", plan["vocab_size"]),
        "engine_bytes": engine_bytes,
        "kv_bytes_per_token": kv_bytes_per_token(plan),
    }


def _rank_lines(shares: list[Json]) -> Iterator[str]:
    if len(shares) == 1:
        return
    rows = [
        (
            str(rank),
            "{num_heads} ({num_kv_heads} KV)".format_map(share),
            f"{share['first_logit']} to {share['first_logit'] + share['num_logits'] - 1}",
            _megabytes(share["engine_bytes"]),
            f"{share['kv_bytes_per_token']:,}",
        )
        for rank, share in enumerate(shares)
    ]
    yield from ("", *aligned([("Rank", "Heads", "Tokens", "Size", "KV bytes a token"), *rows]))


def _fp8_tensor_cores(plan: Json) -> str:
    in_fp8 = [w for w in plan["weights"].values() if w["activations"].startswith("float8")]
    if "tensorrt" in plan:
        native = any(weight["layout"].startswith("onnx") for weight in in_fp8)
        return "where TensorRT chooses them" if native else "no"
    return "on sm_89 and later; older GPUs take 16-bit activations" if in_fp8 else "no"


def _format_line(engine: Engine, model: Json) -> str:
    method = model["quantization"].get("quant_method")
    origin = f" (the checkpoint's own, from {method})" if method else ""
    return f"{engine.qformat}{origin}, dtype {model['dtype']}"


def _summary(engine: Engine, report: Json, plan: Json) -> Iterator[str]:
    model, source, sizes = report["pretrained_config"], report["source"], report["sizes"]
    origin = source["model"] + (f" at {source['revision']}" if source.get("revision") else "")
    shape = (
        "{architecture}: {num_hidden_layers} layers of width {hidden_size}, {num_attention_heads} "
        "heads ({num_key_value_heads} KV) of size {head_size}, vocabulary {vocab_size}"
    )
    arena = f"{_megabytes(sizes['arena_bytes'])} at max_num_tokens"
    state = sizes.get("state_bytes")
    kv_types = ", ".join(dict.fromkeys(group["dtype"] for group in plan["kv_groups"]))
    if any(group.get("kind") == "latent" for group in plan["kv_groups"][:1]):
        kv_types = f"latent, {kv_types}"
    windows = "".join(
        "; {num_layers} layers keep a window of {window}".format_map(group)
        for group in plan["kv_groups"]
        if "window" in group
    )
    kv = f"{kv_types}, {sizes['kv_bytes_per_token']:,} bytes a token{windows}"
    yield from aligned(
        [
            ("Model", origin + (", with random weights" if source.get("random_weights") else "")),
            ("Shape", shape.format_map(model)),
            *([("Task", engine.task)] if engine.task != "generate" else []),
            ("Target", f"{engine.target}, built by trtstack {report['version']}"),
            ("Format", _format_line(engine, model)),
            ("FP8 tensor cores", report["fp8_tensor_cores"]),
            (
                "Limits",
                ", ".join(f"{key} {value}" for key, value in report["build_config"].items()),
            ),
            ("Files", f"{_megabytes(sizes['engine_bytes'])}: {', '.join(report['files'])}"),
            ("KV cache", kv if kv_types else "none"),
            *([("Recurrent state", f"{state:,} bytes a sequence")] if state else []),
            *_image_rows(plan),
            *_draft_head_rows(engine),
            ("Arena", "TensorRT's own" if "tensorrt" in plan else arena),
            ("EOS ids", ", ".join(map(str, engine.eos_token_ids)) or "none"),
            *_quality_rows(report),
        ]
    )
    yield ""
    heading = ("Weights", "Group", "Activations", "Matrices", "Parameters", "Size", "Layout")
    yield from aligned([heading, *map(_format_row, report["formats"])])


def _image_rows(plan: Json) -> Iterator[tuple[str, str]]:
    if vision := plan.get("programs", {}).get("vision"):
        tower = vision["tower"]
        most, side = tower["max_tokens"], tower["patch_size"] * tower["merge_size"]
        yield "Images", f"up to {most} tokens in an image or tile, each {side} pixels a side"


def _draft_head_rows(engine: Engine) -> Iterator[tuple[str, str]]:
    if head := engine.config.get("draft_head"):
        yield "Draft head", f"{head.get('kind')}, from {head.get('source') or 'the checkpoint'}"


def _quality_rows(report: Json) -> Iterator[tuple[str, str]]:
    if "calibration" in report:
        yield "Calibrated", "on " + (report["calibration"]["text"] or "the model's own samples")
    if "evaluation" in report:
        yield from evaluation_rows(report["evaluation"])
    if report.get("edited"):
        yield "Edited", ", ".join(report["edited"])
    if "verified" in report:
        yield "Verified", f"the hashes of {len(report['verified'])} files"


def _format_row(total: Json) -> tuple[str, ...]:
    return (
        " + ".join([total["element"], *total["extras"]]),
        str(total["group_size"] or "-"),
        total["activations"],
        str(total["matrices"]),
        f"{total['parameters']:,}",
        _megabytes(total["bytes"]),
        total["layout"],
    )


def _tensorrt_lines(plan: Json) -> Iterator[str]:
    built = plan["tensorrt"]
    yield from ("", "Compiled by {flavour} {version} for sm_{sm}".format_map(built))
    yield from (f"To rebuild: {built['rebuild_command']} -o DIR", "")
    profiles = built["profiles"]
    rows = [
        (dimension, *(", ".join(map(str, ranges[dimension])) for ranges in profiles.values()))
        for dimension in profiles["prefill"]
    ]
    yield from aligned([("Least, tuned for, most", *profiles), *rows])


def _megabytes(count: int) -> str:
    return f"{count / 1e6:,.1f} MB"
