"""A plan's operations, as `trtstack inspect` lists them."""

from collections.abc import Iterator
from typing import Any

from trtstack.cli.tables import aligned

Json = dict[str, Any]
ATTENTIONS = ("attention", "latent_attention", "encoder_attention")


def plan_lines(plan: Json, whole: bool) -> Iterator[str]:
    operations = plan["operations"]
    rows = [(op["op"], op["name"], " ".join(_details(op, plan))) for op in operations]
    lines = list(aligned(rows))
    attentions = [index for index, op in enumerate(operations) if op["op"] in ATTENTIONS]
    if not whole and len(attentions) > 2:
        start, stop = attentions[1], attentions[-1]
        lines[start:stop] = [f"... {stop - start} more; --plan lists them"]
    owner = f" of rank {plan['rank']}" if plan.get("world_size", 1) > 1 else ""
    yield from ("", f"Plan{owner} ({len(operations)} operations)", *lines)


def _details(op: Json, plan: Json) -> Iterator[str]:
    if isinstance(name := op.get("weight", op.get("table")), str):
        yield _matrix(plan, name)
    if op["op"] == "attention":
        yield from _attention(op, plan["kv_groups"][op["kv_group"]])
    if op["op"] in ("latent_attention", "indexer"):
        yield from _latent(op, plan["kv_groups"])
    if op["op"] == "encoder_attention":
        yield f"{op['num_heads']} heads"
    if op["op"] == "pool":
        yield op.get("rule", "of one token")
    if op["op"] == "scan":
        value_size = plan["values"][op["output"]]["width"] // op["num_heads"]
        yield f"{op['rule']}, {op['num_heads']} heads of {op['key_size']} x {value_size}"
    if op["op"] == "gate" and "norm" in op:
        yield f"+ norm of {op['norm']['size']}"
    if op["op"] == "grouped_linear":
        yield f"in {op['num_groups']} groups"
    if op["op"] == "pick_experts":
        yield f"top {op['top_k']}{' by token id' if 'table' in op else ''}"
    if op["op"] == "experts":
        yield from _experts(op, plan)
    if op["op"] in ("embedding", "experts") and op.get("scale", 1) != 1:
        yield f"* {op['scale']:.4g}"
    if op["op"] == "elementwise":
        steps = ("rotation", "position_scale", "scale", "gains", "factor")
        yield from (f"+ {step.replace('_', ' ')}" for step in steps if step in op)
    if "kind" in op:
        yield op["kind"]
    added = ("position_table", "residual", "bias", "addend")
    yield from (f"+ {field}" for field in added if field in op)
    if op.get("activation", "identity") != "identity":
        yield f"+ {'gated ' if op.get('gated', 'experts' in op) else ''}{op['activation']}"
    if "soft_cap" in op:
        yield f"+ soft cap {op['soft_cap']:g}"
    yield "-> [{rows}, {width}]".format_map(plan["values"][op["output"]])


def _matrix(plan: Json, name: str) -> str:
    return "{element} {rows} x {columns}".format_map(plan["weights"][name])


def _attention(op: Json, group: Json) -> Iterator[str]:
    yield f"{op['num_heads']} heads"
    steps = ("qk_norm", "rope", "position_scale", "sinks")
    yield from (f"+ {step.replace('_', ' ')}" for step in steps if step in op)
    yield "+ shared kv" if op.get("shares_kv") else "+ kv write"
    if "k_scale" in op:
        yield "(scales {k_scale:.3g}, {v_scale:.3g})".format_map(op)
    if "window" in group:
        yield f"+ {'chunks of' if group.get('chunked') else 'window'} {group['window']}"


def _latent(op: Json, groups: list[Json]) -> Iterator[str]:
    if "num_heads" in op:
        yield f"{op['num_heads']} heads"
    for cache in (op[name]["cache"] for name in ("rows", "compressed", "keys") if name in op):
        group = groups[cache["kv_group"]]
        yield f"+ rows of {group['head_size']}"
        if group["period"] > 1:
            yield f"for each {group['period']} tokens"
        if "window" in group:
            yield f"in a window of {group['window']}"
    steps = ("position_scale", "sinks", "selection")
    yield from (f"+ {step.replace('_', ' ')}" for step in steps if step in op)


def _experts(op: Json, plan: Json) -> Iterator[str]:
    first, held = op.get("first_expert", 0), op["experts"]
    yield "top {top_k} of {num_experts},".format_map(op)
    if "sigmoid" in op:
        yield "by sigmoid in {top_groups} of {num_groups} groups,".format_map(op["sigmoid"])
    if len(held) < op["num_experts"]:
        yield f"holding {first} to {first + len(held) - 1},"
    yield f"each {_matrix(plan, held[0]['gate_up'])} and {_matrix(plan, held[0]['down'])}"
    steps = ("weighs_input", "gate_up_bias", "clamp", "down_bias", "expert_scales")
    yield from (f"+ {step.replace('_', ' ')}" for step in steps if step in op)
