"""The least that each part of a step must read, write and compute, from one rank's plan."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtstack.bench.profile.steps import Counts, Steps
from trtstack_machine.plan_sizes import ELEMENT_BYTES, kv_layer_bytes, weight_bytes

Json = dict[str, Any]
Amounts = NDArray[Any]  # for each step

_KINDS = {
    "norm": "norms",
    "all_reduce": "all-reduce",
    "select_rows": "select rows",
    "merge_streams": "streams",
    "update_streams": "streams",
    "pick_experts": "router",
    "clamped_gate": "gate/up",
}
_ATTENTIONS = ("attention", "latent_attention")


@dataclass(frozen=True)
class Work:
    name: str
    kind: str
    bytes: Amounts
    operations: Amounts  # of matrix products; a multiply-add is two
    is_eight_bit: bool = False
    pace: int = 1  # as a multiple of that ceiling: a lane holds two int16 in place of one float


def work_of(plan: Json, steps: Steps) -> list[Work]:
    """One for each part of a step, in the order of `Steps.times`."""
    head = plan.get("draft_head")
    if head is not None:  # its passes are timed as one part
        plan = plan | {"operations": plan["operations"][: head["first_operation"]]}
    counter, nothing = _Counter(plan, steps), np.zeros(len(steps))
    ranks, row_bytes = plan.get("world_size", 1), 4 * plan["vocab_size"]
    # CPU ranks share the rows to sample and one copy of the logits. Each GPU has its own.
    share = 1 / ranks if plan["target"] == "cpu" else 1
    gathered = steps.outputs * row_bytes * (1 / ranks + share) if ranks > 1 else nothing
    return [
        Work("step inputs", "step inputs", nothing, nothing),
        *map(counter.work_of, plan["operations"]),
        Work("gather logits", "gather logits" if ranks > 1 else "sampling", gathered, nothing),
        Work("sampling", "sampling", steps.samples * row_bytes * share, nothing),
        *([Work("draft head", "draft head", nothing, nothing)] if head else []),
    ]


class _Counter:
    def __init__(self, plan: Json, steps: Steps) -> None:
        self._plan = plan
        self._steps = steps
        self._positions_seen = functools.cache(steps.positions_seen)
        self._scores = functools.cache(steps.scores)
        operations = plan["operations"]
        self._qkv = {op.get("qkv", op.get("queries")) for op in operations}
        for op in reversed(operations):  # Q, K and V may each have a product of their own
            if op["output"] in self._qkv and op["op"] != "linear":
                self._qkv.update(part.get("input") for part in op.get("pieces", [op]))
        # All that reads the input of a latent attention serves it, or its indexer.
        rows = {op["rows"]["input"] for op in operations if op["op"] == "latent_attention"}
        inputs = {op["input"] for op in operations if op["output"] in rows}
        self._qkv.update(op["output"] for op in operations if op.get("input") in inputs)
        self._served = {
            op[field]: _KINDS.get(op["op"], "router")
            for op in operations
            for field in ("router_logits", "logits", "gate", "up")
            if field in op and op["op"] != "gate"
        }
        # A recurrent layer's inputs, and the gates of its output and of attention's.
        for op in (op for op in operations if op["op"] in ("convolution", "scan", "gate")):
            made = (op.get(field) for field in ("input", "rates", "gate"))
            self._served |= dict.fromkeys(made, "gate/up" if op.get("is_scalar") else "qkv")
        self._attended = {op["output"] for op in operations if op["op"] in _ATTENTIONS}
        gates = (op for op in operations if op["op"] == "gate" and not op.get("is_scalar"))
        self._attended.update(op["output"] for op in gates)
        for op in operations:  # the last layer drops the rows that need no logits before its o
            if op["op"] in ("select_rows", "grouped_linear") and op["input"] in self._attended:
                self._attended.add(op["output"])

    def work_of(self, op: Json) -> Work:
        name, rows = op["name"], self._rows(op["output"])
        words = (word for field, word in op.items() if field != "name" and isinstance(word, str))
        moved = rows * sum(self._row_bytes(word) for word in words if word in self._plan["values"])
        match op["op"]:
            case "linear" | "grouped_linear":
                size, products, is_eight_bit = self._matrices(op["weight"])
                moved = moved + (rows > 0) * size
                return Work(name, self._kind_of_linear(op), moved, rows * products, is_eight_bit)
            case "attention":
                cache_bytes, operations = self._attention(op)
                pace = 2 if self._plan["kv_groups"][op["kv_group"]]["dtype"] == "int16" else 1
                return Work(name, "attention", moved + cache_bytes, operations, pace=pace)
            case "latent_attention":
                cache_bytes, operations = self._latent_attention(op)
                return Work(name, "attention", moved + cache_bytes, operations)
            case "convolution":  # each sequence reads and writes its float32 state
                state = (len(op["taps"]) - 1) * self._width(op["input"])
                moved = moved + 8 * state * self._steps.sequences
            case "scan":
                state = op["key_size"] * self._width(op["output"])
                operations = rows * state * (7 if op["rule"] == "gated_delta" else 5)
                return Work(name, "scan", moved + 8 * state * self._steps.sequences, operations)
            case "indexer":
                cache_bytes, operations = self._indexer(op)
                return Work(name, "indexer", moved + cache_bytes, operations)
            case "experts":
                # Routing is not recorded: these are the means for an even one.
                names = (matrix for expert in op["experts"] for matrix in expert.values())
                size, products, is_eight_bit = self._matrices(*names)
                chance = op["top_k"] / op["num_experts"]
                moved = moved + size * (1 - (1 - chance) ** rows)
                return Work(name, "experts", moved, rows * chance * products, is_eight_bit)
            case "columns":  # it reads about as much as it writes
                moved = 2 * moved
            case "embedding":
                for table in filter(None, (op["table"], op.get("position_table"))):
                    size = self._matrices(table)[0]
                    moved = moved + rows * size / self._plan["weights"][table]["rows"]
        return Work(name, _KINDS.get(op["op"]) or op["op"], moved, 0 * rows)

    def _kind_of_linear(self, op: Json) -> str:
        """By its place in the graph, since each family has its own names."""
        if "offset" not in self._plan["values"][op["output"]]:
            return "head"
        if op["output"] in self._qkv:
            return "qkv"
        if op["output"] in self._served:
            return self._served[op["output"]]
        if op["input"] in self._attended:
            return "o"
        return "down" if op.get("activation", "identity") == "identity" else "gate/up"

    def _attention(self, op: Json) -> tuple[Counts, Counts]:
        group = self._plan["kv_groups"][op["kv_group"]]
        window = group.get("window")
        operations = self._scores(window) * 4 * op["num_heads"] * group["head_size"]
        return self._positions_seen(window) * kv_layer_bytes(group), operations

    def _latent_attention(self, op: Json) -> Counts:
        caches = [op[name] for name in ("rows", "compressed") if name in op]
        limits = [None] * (len(caches) - 1) + [self._width(op.get("selection"))]
        widths = self._width(op["queries"]) + self._width(op["output"])
        parts = [self._latent(*each, widths) for each in zip(caches, limits, strict=True)]
        return np.asarray(np.sum(parts, axis=0))

    def _indexer(self, op: Json) -> Counts:
        """Only a token that sees more rows than it may pick scores them."""
        keys, width, top_k = op["keys"], self._width(op["queries"]), self._width(op["output"])
        every, picked, one_more = (self._latent(keys, n, width) for n in (None, top_k, top_k + 1))
        return np.asarray(every - picked + top_k * (one_more - picked))

    def _latent(self, rows: Json, most: int | None, columns: int) -> Counts:
        """[2, step]: a cache's bytes, and the operations for `columns` of a token with each row."""
        group = self._plan["kv_groups"][rows["cache"]["kv_group"]]
        seen = most or group.get("window"), group["period"]
        row_bytes = group["head_size"] * ELEMENT_BYTES[group["dtype"]]
        return np.array(
            [self._positions_seen(*seen) * row_bytes, self._scores(*seen) * 2 * columns]
        )

    def _width(self, value: str | None) -> int:
        return 0 if value is None else int(self._plan["values"][value]["width"])

    def _matrices(self, *names: str) -> tuple[int, int, bool]:
        """Their bytes, their operations on one row, and whether both factors have 8 bits."""
        weights = [self._plan["weights"][name] for name in names]
        return (
            sum(map(weight_bytes, weights)),
            sum(2 * w["rows"] * w["columns"] for w in weights),
            any(w.get("activations", "unquantized") != "unquantized" for w in weights),
        )

    def _rows(self, value: str) -> Counts:
        is_tokens = self._plan["values"][value]["rows"] == "tokens"
        return self._steps.tokens if is_tokens else self._steps.outputs

    def _row_bytes(self, name: str) -> int:
        value = self._plan["values"][name]
        return int(value["width"]) * ELEMENT_BYTES[value["dtype"]]
