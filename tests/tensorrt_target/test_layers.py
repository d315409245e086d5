"""The layers that TensorRT-RTX makes of the graph copy no KV pool."""

import json
import re
from pathlib import Path

import pytest
from onnx import helper

from trtstack_builder.targets.tensorrt import compiler
from trtstack_builder.targets.tensorrt.onnx_graph import OnnxGraph


@pytest.fixture
def users_of_pools(build_with, tmp_path, monkeypatch):
    """Builds an engine. For each of its layers that touches a pool: (kind, reads, writes)."""
    monkeypatch.setattr(compiler, "_WORKER", "tensorrt_target.listing_worker")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=":")
    monkeypatch.setenv("LAYERS_FILE", str(listing := tmp_path / "layers"))
    layer = r"^Name: .*LayerType: (\w+), Inputs: (.*), Outputs: (.*), TacticName"

    def pools(tensors):
        return re.findall(r"Name: ((?:updated_)?cache\.\d+)[ ,]", tensors)

    def build(library, checkpoint, **options):
        build_with(library, checkpoint, **options)
        layers = re.findall(layer, listing.read_text(), re.MULTILINE)
        users = [(kind, pools(inputs), pools(outputs)) for kind, inputs, outputs in layers]
        return sorted(user for user in users if user[1] or user[2])

    return build


def in_place(layers):
    """In each of the two profiles, one plugin reads the bound input and writes the bound output."""
    plugins = [("custom_layer", [f"cache.{n}"], [f"updated_cache.{n}"]) for n in range(layers)]
    return sorted(2 * plugins)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        pytest.param("gemma2", {"dtype": "float16"}, id="two groups"),
        pytest.param("llama", {"qformat": "fp8", "kv_cache_dtype": "fp8"}, marks=pytest.mark.slow),
        pytest.param("qwen3_moe", {"tp_size": 2}, marks=pytest.mark.slow),
    ],
)
def test_only_attention_touches_a_pool(
    family, options, plugin_library, users_of_pools, tiny_checkpoint
):
    checkpoint = tiny_checkpoint(family)
    layers = json.loads((checkpoint / "config.json").read_text())["num_hidden_layers"]
    assert users_of_pools(plugin_library, checkpoint, **options) == in_place(layers)


@pytest.mark.slow
def test_a_planted_copy_of_a_pool_is_seen(
    contracts_library, users_of_pools, tiny_llama, monkeypatch
):
    save = OnnxGraph.save

    def save_with_copy(graph, path):
        attention = next(node for node in graph._graph.node if node.op_type == "PagedAttention")
        attention.output[1] = "copy"
        graph._graph.node.append(helper.make_node("Abs", ["copy"], ["updated_cache.0"]))
        save(graph, path)

    monkeypatch.setattr(OnnxGraph, "save", save_with_copy)
    users = users_of_pools(contracts_library, tiny_llama)
    assert users != in_place(2) and ("custom_layer", ["cache.0"], []) in users
