"""Makes and times the int8 models of ONNX Runtime and OpenVINO for embedding_vs_peers.py.

`make FOLDER MODEL ONNX LENGTH` writes them. `time FOLDER THREADS` then reads one JSON job a line.
"""

import functools
import json
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import openvino
from tokenizers import Tokenizer

INPUTS = ("input_ids", "attention_mask", "token_type_ids")
Batch = dict[str, Any]


def batch_of(tokenizer: Tokenizer, texts: list[str]) -> Batch:
    encodings = tokenizer.encode_batch_fast(texts)
    fields = zip(INPUTS, ("ids", "attention_mask", "type_ids"), strict=True)
    return {name: np.array([getattr(each, own) for each in encodings]) for name, own in fields}


def open_tokenizer(folder: Path) -> Tokenizer:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(json.loads((folder / "length.json").read_text()))
    return tokenizer


def make(folder: Path, name: str, exported: str, texts: list[str], length: int) -> None:
    import nncf
    import torch
    import transformers
    from huggingface_hub import hf_hub_download
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    class Hidden(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = transformers.AutoModel.from_pretrained(name)

        def forward(self, input_ids: Any, attention_mask: Any, token_type_ids: Any) -> Any:
            mask = (1.0 - attention_mask.unsqueeze(1).unsqueeze(2).float()) * -10000.0
            x = self.model.embeddings(input_ids=input_ids, token_type_ids=token_type_ids)
            return self.model.encoder(x, attention_mask=mask).last_hidden_state

    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    (folder / "length.json").write_text(str(length))
    tokenizer = open_tokenizer(folder)
    example = {key: torch.tensor(value) for key, value in batch_of(tokenizer, texts[:2]).items()}

    plain, fused = folder / "float.onnx", folder / "float_fused.onnx"
    shutil.copyfile(hf_hub_download(exported, "onnx/model.onnx"), plain)
    optimized = optimize_model(str(plain), "bert", opt_level=0)
    if not optimized.get_fused_operator_statistics()["Attention"]:
        raise SystemExit(f"ONNX Runtime cannot fuse the attention of {exported}, so it is no peer")
    optimized.save_model_to_file(str(fused))
    options = {"DefaultTensorType": 1}  # float32, for the fused operations' outputs
    for source, target in ((plain, "dynamic.onnx"), (fused, "dynamic_fused.onnx")):
        quantize_dynamic(source, folder / target, per_channel=True, extra_options=options)

    traced = openvino.convert_model(Hidden().eval(), example_input=example)
    samples = nncf.Dataset([batch_of(tokenizer, [text]) for text in texts[:32]])
    kind = nncf.ModelType.TRANSFORMER
    for model, target in ((traced, "static.xml"), (openvino.convert_model(plain), "onnx.xml")):
        static = nncf.quantize(model, samples, model_type=kind, subset_size=32)
        openvino.save_model(static, folder / target, compress_to_fp16=False)
    openvino.save_model(nncf.compress_weights(traced), folder / "dynamic.xml", False)


@functools.cache
def load(path: Path, threads: int) -> Callable[[Batch], Any]:
    if path.suffix == ".xml":
        settings = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
        request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
        return lambda batch: request.infer(batch, share_inputs=True, share_outputs=True)[0]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options)
    return lambda batch: session.run(None, batch)[0]


def embed(run: Callable[[Batch], Any], tokenizer: Tokenizer, texts: list[str], size: int) -> Any:
    """As sentence-transformers does: longest first, and each batch padded to its longest."""
    order, rows = np.argsort([-len(text) for text in texts]), []
    for start in range(0, len(texts), size):
        batch = batch_of(tokenizer, [texts[index] for index in order[start : start + size]])
        rows.append((batch["attention_mask"][:, None].astype(np.float32) @ run(batch))[:, 0])
    sums = np.concatenate(rows)[np.argsort(order)]
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def serve(folder: Path, texts: list[str], threads: int) -> None:
    tokenizer, seen = open_tokenizer(folder), set()
    for line in sys.stdin:
        job = json.loads(line)
        run = load(folder / job["model"], threads)
        if job["model"].endswith(".xml") and line not in seen:  # it compiles for each new shape
            embed(run, tokenizer, texts, job["batch_size"])
        seen.add(line)
        start = time.perf_counter()
        rows = embed(run, tokenizer, texts, job["batch_size"])
        seconds = time.perf_counter() - start
        np.save(folder / "embeddings.npy", rows)
        print(f"seconds: {seconds}", flush=True)


if __name__ == "__main__":
    command, place, *rest = sys.argv[1:]
    given = json.loads(Path(place, "texts.json").read_text())
    if command == "make":
        make(Path(place), rest[0], rest[1], given, int(rest[2]))
    else:
        serve(Path(place), given, int(rest[0]))
