"""Checkpoints that are stored as a config and a list of tensors, whose names seed their numbers."""

import json
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

FIXTURES = Path(__file__).parent / "fixtures"


def seeded(name, shape):
    noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    if len(shape) > 1:
        return (1.2 * shape[-1] ** -0.5 * noise).astype(np.float32)
    return (name.endswith("weight") + 0.2 * noise).astype(np.float32)


def tensor_of(name, entry):
    """An entry is a shape, or has the `values`, or the `shape` of a copy of the tensor `like`."""
    if isinstance(entry, list):
        return seeded(name, entry)
    return np.array(entry["values"]) if "values" in entry else seeded(entry["like"], entry["shape"])


def write_checkpoint(folder, described):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(described["config"]))
    tensors = {name: tensor_of(name, entry) for name, entry in described["tensors"].items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def read_fixture(name):
    return json.loads((FIXTURES / f"{name}.json").read_text())
