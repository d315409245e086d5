"""`trtstack inspect`."""

import json
from collections.abc import Iterator
from typing import Any

import click

from trtstack.cli.tables import aligned
from trtstack.engine import Engine

Json = dict[str, Any]

_ELEMENT_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "float8_e4m3": 1, "int8": 1}
_WEIGHT_ARRAYS = ("data", "scales", "zero_points", "permutation", "pre_quant_scale")


@click.command("inspect")
@click.argument("engine_dir", metavar="ENGINE")
@click.option("--plan", "whole_plan", is_flag=True, help="List every layer's operations.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with the whole plan.")
def command(engine_dir: str, whole_plan: bool, as_json: bool) -> None:
    """Show an engine's model, limits, formats, sizes and plan."""
    engine = Engine.open(engine_dir)
    plan = engine.read_plan()
    try:
        report = engine.config | {"formats": _formats(plan), "sizes": _sizes(engine, plan)}
        steps = _tensorrt_lines(plan) if "tensorrt" in plan else _plan_lines(plan, whole_plan)
        lines = [*_summary(engine, report, plan), *steps]
    except (LookupError, TypeError, AttributeError) as error:
        raise engine.damaged(f"a field is missing or has the wrong type ({error})") from None
    click.echo(json.dumps(report | {"plan": plan}, indent=2) if as_json else "\n".join(lines))


def _formats(plan: Json) -> list[Json]:
    """The weights, totalled by how they are stored."""
    totals: dict[tuple[Any, ...], Json] = {}
    for weight in plan["weights"].values():
        grouped = weight["group_size"] != weight["columns"]
        kind = {
            "element": weight["element"],
            "group_size": weight["group_size"] if grouped else None,
            "activations": weight["activations"],
            "layout": weight["layout"],
        }
        empty = kind | {"matrices": 0, "parameters": 0, "bytes": 0}
        total = totals.setdefault(tuple(kind.values()), empty)
        total["matrices"] += 1
        total["parameters"] += weight["rows"] * weight["columns"]
        total["bytes"] += sum(weight[name]["size"] for name in _WEIGHT_ARRAYS if name in weight)
    return sorted(totals.values(), key=lambda total: -total["bytes"])


def _sizes(engine: Engine, plan: Json) -> Json:
    max_num_tokens = engine.config["build_config"]["max_num_tokens"]
    return {
        "engine_bytes": sum(file["size"] for file in engine.config["files"].values()),
        "arena_bytes": plan["arena_bytes_per_row"] * max_num_tokens,
        "kv_bytes_per_token": sum(
            2
            * kv["num_layers"]
            * kv["num_kv_heads"]
            * kv["head_size"]
            * _ELEMENT_BYTES[kv["dtype"]]
            for kv in plan["kv_groups"]
        ),
    }


def _summary(engine: Engine, report: Json, plan: Json) -> Iterator[str]:
    model, source, sizes = report["pretrained_config"], report["source"], report["sizes"]
    origin = source["model"] + (f" at {source['revision']}" if source.get("revision") else "")
    shape = (
        "{architecture}: {num_hidden_layers} layers of width {hidden_size}, {num_attention_heads} "
        "heads ({num_key_value_heads} KV) of size {head_size}, vocabulary {vocab_size}"
    )
    arena = f"{_megabytes(sizes['arena_bytes'])} at max_num_tokens"
    kv_types = ", ".join(dict.fromkeys(group["dtype"] for group in plan["kv_groups"]))
    yield from aligned(
        [
            ("Model", origin + (", with random weights" if source.get("random_weights") else "")),
            ("Shape", shape.format_map(model)),
            ("Target", f"{engine.target}, built by trtstack {report['version']}"),
            ("Format", f"{engine.qformat}, dtype {model['dtype']}"),
            (
                "Limits",
                ", ".join(f"{key} {value}" for key, value in report["build_config"].items()),
            ),
            ("Files", f"{_megabytes(sizes['engine_bytes'])}: {', '.join(report['files'])}"),
            ("KV cache", f"{kv_types}, {sizes['kv_bytes_per_token']:,} bytes a token"),
            ("Arena", "TensorRT's own" if "tensorrt" in plan else arena),
            ("EOS ids", ", ".join(map(str, engine.eos_token_ids)) or "none"),
        ]
    )
    yield ""
    heading = ("Weights", "Group", "Activations", "Matrices", "Parameters", "Size", "Layout")
    yield from aligned([heading, *map(_format_row, report["formats"])])


def _format_row(total: Json) -> tuple[str, ...]:
    return (
        total["element"],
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


def _plan_lines(plan: Json, whole: bool) -> Iterator[str]:
    operations = plan["operations"]
    rows = [(op["op"], op["name"], _details(op, plan)) for op in operations]
    lines = list(aligned(rows))
    attentions = [index for index, op in enumerate(operations) if op["op"] == "attention"]
    if not whole and len(attentions) > 2:
        start, stop = attentions[1], attentions[-1]
        lines[start:stop] = [f"... {stop - start} more; --plan lists them"]
    yield from ("", f"Plan ({len(operations)} operations)", *lines)


def _details(op: Json, plan: Json) -> str:
    parts = []
    if name := op.get("weight", op.get("table")):
        parts.append("{element} {rows} x {columns}".format_map(plan["weights"][name]))
    if op["op"] == "attention":
        parts.append(
            f"{op['num_heads']} heads" + (" + rope" if "rope" in op else "") + " + kv write"
        )
    if "kind" in op:
        parts.append(op["kind"])
    parts += [f"+ {field}" for field in ("position_table", "residual", "bias") if field in op]
    if op.get("activation", "identity") != "identity":
        parts.append(f"+ {'gated ' if op['gated'] else ''}{op['activation']}")
    parts.append("-> [{rows}, {width}]".format_map(plan["values"][op["output"]]))
    return " ".join(parts)


def _megabytes(count: int) -> str:
    return f"{count / 1e6:,.1f} MB"
