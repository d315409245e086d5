"""Runs an exported graph on onnx's reference evaluator, with our plugins written in NumPy.

To the graph, a work list and a block of the cache are opaque. Here a work list is four numbers for
each slice: first row, rows, first position and first table entry.
"""

import ml_dtypes
import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from trtstack.engine import Engine

POOL_BLOCKS = 11


def half_type(fields):
    return ml_dtypes.bfloat16 if fields["bfloat16"] else np.float16


class Plugin(OpRun):
    op_domain = "trtstack"


class RopeTable(Plugin):
    def _run(self, positions, frequencies, magnitude, **fields):
        angles = positions[:, None].astype(np.float32) * frequencies
        return (np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * magnitude,)


class Int8Embedding(Plugin):
    def _run(self, tokens, table, scales, **fields):
        return ((table.view(np.int8)[tokens] * scales[tokens, None]).astype(half_type(fields)),)


class WeightOnlyGemm(Plugin):
    def _run(self, x, data, scales, zero_points_=None, *, n, k, group_size, **fields):
        half = half_type(fields)
        if fields["bits"] == 8:
            element = ml_dtypes.float8_e4m3fn if fields["e4m3"] else np.int8
            weight = data.view(element).astype(np.float32) * scales[:, None]
        else:
            groups = unpack_int4(data, n)[:, :k].reshape(n, -1, group_size)
            if fields["zero_points"]:
                groups = groups - unpair(zero_points_.view(half), n)
            weight = (groups * unpair(scales.view(half), n)).reshape(n, k)
        y = x.astype(np.float32) @ weight.T
        return (y if fields["float32_output"] else y.astype(half),)


def unpack_int4(words, n):
    # fragment, tile, row, pair of columns, step, which of the pair, which eight columns
    packed = words.view(np.uint8).reshape(n // 16, -1, 8, 4, 4, 2, 2)
    halves = np.stack([packed & 15, packed >> 4], axis=1).transpose(0, 1, 3, 2, 5, 7, 4, 6)
    return halves.reshape(n, -1).astype(np.float32) - 8


def unpair(paired, n):
    by_row = paired.reshape(n // 16, -1, 8, 2).transpose(0, 3, 2, 1)
    return by_row.reshape(n, -1, 1).astype(np.float32)


class PagedAttention(Plugin):
    def _run(self, qkv, cache, work_list, tables, decodes, prefills, rope=None, **fields):
        heads, kv_heads, size = (fields[f] for f in ("num_heads", "num_kv_heads", "head_size"))
        block = fields["tokens_per_block"]
        q, k, v = np.split(
            qkv.astype(np.float32).reshape(len(qkv), -1, size), [heads, heads + kv_heads], axis=1
        )
        if fields["rope_pairs"]:
            q, k = rotated(q, rope), rotated(k, rope)
        element = ml_dtypes.float8_e4m3fn if fields["fp8_cache"] else half_type(fields)
        scales = np.array([fields["k_scale"], fields["v_scale"]], np.float32)[:, None, None]
        cache = cache.copy()
        slots = cache.view(element).reshape(len(cache) * block, 2, kv_heads, size)
        output = np.empty_like(q)
        for first, count, start, table in work_list.reshape(-1, 4):
            rows, seen = slice(first, first + count), np.arange(start + count)
            places = tables[table + seen // block] * block + seen % block
            slots[places[start:]] = np.stack([k[rows], v[rows]], axis=1) / scales
            cached = np.repeat(slots[places].astype(np.float32) * scales, heads // kv_heads, axis=2)
            scores = np.einsum("qhd,khd->hqk", q[rows], cached[:, 0]) * fields["scale"]
            scores[:, seen > seen[start:, None]] = -np.inf
            weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
            weights /= weights.sum(axis=-1, keepdims=True)
            output[rows] = np.einsum("hqk,khd->qhd", weights, cached[:, 1])
        return output.reshape(len(qkv), -1).astype(qkv.dtype), cache


def rotated(x, table):
    cos, sin = np.split(table[:, None], 2, axis=-1)
    low, high = np.split(x, 2, axis=-1)
    return np.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1)


class Session:
    """Up to two sequences, whose blocks alternate in the pool."""

    def __init__(self, engine):
        self.model = onnx.load(engine / "rank0.onnx")
        self._vocab_size = Engine.open(engine).vocab_size
        plugins = [RopeTable, Int8Embedding, WeightOnlyGemm, PagedAttention]
        self._evaluator = ReferenceEvaluator(self.model, new_ops=plugins)
        self._lengths = [0, 0]
        self._caches = {
            value.name: np.zeros((POOL_BLOCKS, shape.dim[1].dim_value), np.int32)
            for value in self.model.graph.input
            if len((shape := value.type.tensor_type.shape).dim) == 2
        }

    def step(self, chunks, output_rows):
        """Appends a chunk of tokens to each sequence. Returns every value of the graph."""
        slices, positions = [], []
        for sequence, chunk in enumerate(chunks):
            start = self._lengths[sequence]
            slices += [len(positions), len(chunk), start, 5 * sequence]
            positions += range(start, start + len(chunk))
            self._lengths[sequence] += len(chunk)
        feeds = {
            "input_ids": [token for chunk in chunks for token in chunk],
            "positions": positions,
            "output_rows": output_rows,
            "work_list": slices,
            "block_tables": [9, 7, 5, 3, 1, 0, 2, 4, 6, 8],
            "decode_count": [0],
            "prefill_count": [0],
        }
        feeds = {name: np.array(values, np.int32) for name, values in feeds.items()}
        with np.errstate(over="ignore"):  # the evaluator's sigmoid computes both of its branches
            values = self._evaluator.run(None, feeds | self._caches, intermediate=True)
        self._caches = {name: values[f"updated_{name}"] for name in self._caches}
        return values

    def logits(self, chunks, output_rows):
        return self.step(chunks, output_rows)["logits"][:, : self._vocab_size]
