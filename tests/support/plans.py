"""Reads what an engine file holds."""

import numpy as np

from trtstack.engine import Engine

DATA_OFFSET = 4096


def read_plan(engine_dir):
    return Engine.open(engine_dir).read_plan()


def read_constant(engine_dir, constant, dtype=np.float32):
    count = constant["size"] // np.dtype(dtype).itemsize
    return np.fromfile(
        engine_dir / "rank0.engine", dtype, count, offset=DATA_OFFSET + constant["offset"]
    )


def operations_of(plan, kind):
    found = [operation for operation in plan["operations"] if operation["op"] == kind]
    assert found, f"the plan has no {kind}"
    return found
