"""Turns an engine that has kept its ONNX into one that the stand-in for TensorRT runs."""

import json
import shutil
from dataclasses import dataclass

import numpy as np
from onnx import helper

from support.checkpoints import edit_json
from tensorrt_target.evaluator import POOL_BLOCKS, Session
from trtstack.engine import Engine
from trtstack_builder.engine.engine_file import EngineFile
from trtstack_machine import compiled_backend

INPUT, OUTPUT, CONSTANT, ACTIVATION = range(4)
TYPES = {"float32": 0, "float16": 1, "int32": 3, "float8_e4m3fn": 6, "bfloat16": 7, "int64": 8}
TYPES |= {"bool": 4}
# One evaluation gives every value's type and shape, and these sizes tell the dimensions apart.
DIMENSIONS = {7: "tokens", 14: "twice_tokens", 3: "outputs", POOL_BLOCKS: "blocks"}


@dataclass(frozen=True)
class StandIn:
    """It has the flavour and the major version of the headers that it was compiled against."""

    headers: str
    flavour: str
    major: int

    @classmethod
    def of(cls, library):
        headers = compiled_backend.ask(library, "tensorrt_headers")
        flavour, version = headers.split()
        return cls(headers, flavour, int(version.partition(".")[0]))

    @property
    def version(self):
        return f"{self.major}.99.0"


def for_stand_in(tensorrt, engine, destination, change_network=None, **plan_fields):
    """`change_network` may alter the network's JSON, and `plan_fields` the plan's "tensorrt"."""
    session, files = Session(engine), {}
    destination.mkdir()
    for rank, arrays in enumerate(session.step([[1] * 7], [0, 1, 2])):
        plan = Engine.open(engine).read_plan(rank)
        network, constants = describe(session.ranks[rank].model.graph, arrays)
        network["profiles"] = [dict(profile) for profile in plan["tensorrt"]["profiles"].values()]
        for profile in network["profiles"]:
            profile["twice_tokens"] = [2 * tokens for tokens in profile["tokens"]]
        if change_network is not None:
            change_network(network)
        plan["tensorrt"] |= {"flavour": tensorrt.flavour, "version": tensorrt.version} | plan_fields
        path = destination / f"rank{rank}.engine"
        files[path.name] = write(path, plan, json.dumps(network).encode() + b"\0" + constants)
    edit_json(shutil.copy(engine / "config.json", destination / "config.json"), files=files)
    return destination


def write(path, plan, serialized):
    with path.open("w+b") as file:
        engine_file = EngineFile(file, hold=False)
        plan["tensorrt"]["serialized"] = engine_file.add(np.frombuffer(serialized, np.uint8))
        digest = engine_file.finish(plan)
    return {"size": path.stat().st_size, "sha256": digest}


def describe(graph, arrays):
    """Folds constants, as TensorRT does. `arrays` are the graph's values in one step."""
    constant_names = {tensor.name for tensor in graph.initializer}
    nodes = []
    for node in graph.node:
        if constant_names.issuperset(node.input):
            constant_names.update(node.output)
        else:
            nodes.append(describe_node(node))

    bound = {value.name: (INPUT, value) for value in graph.input}
    bound |= {value.name: (OUTPUT, value) for value in graph.output}
    values, constants = {}, bytearray()
    for name in {name for node in nodes for name in node["inputs"] + node["outputs"]} | set(bound):
        array = np.asarray(arrays[name])
        rows, width = (*array.shape, 1, 1)[:2]
        kind, dimension, offset = ACTIVATION, DIMENSIONS.get(rows), 0
        if name in bound:
            kind, declared = bound[name]
            dimension = declared.type.tensor_type.shape.dim[0].dim_param
        elif name in constant_names:
            kind, dimension, offset = CONSTANT, "", len(constants)
            constants += array.tobytes() + bytes(-array.nbytes % 256)
        shape = {"rank": array.ndim, "dimension": dimension, "rows": rows, "width": width}
        values[name] = {"kind": kind, "type": TYPES[array.dtype.name], "offset": offset} | shape
    return {"values": values, "nodes": nodes}, constants


def describe_node(node):
    attributes = {item.name: helper.get_attribute_value(item) for item in node.attribute}

    def of_type(kind):
        return {name: value for name, value in attributes.items() if isinstance(value, kind)}

    texts = {name: value.decode() for name, value in of_type(bytes).items()}
    return texts | {
        "op": f"Gelu.{texts['approximate']}" if node.op_type == "Gelu" else node.op_type,
        "inputs": list(node.input),
        "outputs": list(node.output),
        "integers": of_type(int),
        "numbers": of_type(float),
    }
