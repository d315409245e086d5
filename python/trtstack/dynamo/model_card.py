"""An engine's text files, laid out as a checkpoint's, which Dynamo's front end reads."""

import hashlib
import json
import shutil
import tempfile
from pathlib import Path

from trtstack.engine import TEXT_FILES, Engine
from trtstack_machine.cache import open_cache_folder


def write_model_card(engine: Engine) -> Path:
    """The folder is named after what it holds, and stays: the front end may read it at any time."""
    if "tokenizer.json" not in engine.files:
        raise ValueError(f"Dynamo needs a tokenizer, and {engine.path} has none")
    model, ends = engine.config["pretrained_config"], {"eos_token_id": engine.eos_token_ids}
    config = {
        "architectures": [model["architecture"]],
        "model_type": "trtstack",
        **{name: model[name] for name in ("vocab_size", "max_position_embeddings")},
        **ends,
    }
    files = {name: content for name in TEXT_FILES if (content := engine.read_file(name))}
    files |= {"config.json": _json(config), "generation_config.json": _json(ends)}
    digest = hashlib.sha256(b"".join(hashlib.sha256(each).digest() for each in files.values()))
    folder = open_cache_folder("dynamo") / digest.hexdigest()[:16]
    if not folder.is_dir():
        staging = Path(tempfile.mkdtemp(dir=folder.parent))
        try:
            for name, content in files.items():
                (staging / name).write_bytes(content)
            staging.rename(folder)
        except OSError:
            shutil.rmtree(staging)
            if not folder.is_dir():  # or else another worker was first
                raise
    return folder


def _json(fields: object) -> bytes:
    return json.dumps(fields, indent=2).encode()
