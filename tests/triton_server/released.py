"""A repository as 0.1.0 wrote it, for Triton's Python backend, with fewer optional tensors."""

import shutil

_TEXT = """
input { name: "text_input" data_type: TYPE_STRING dims: [1] }
input { name: "max_tokens" data_type: TYPE_INT32 dims: [1] }
input { name: "end_id" data_type: TYPE_INT32 dims: [1] optional: true }
input { name: "stream" data_type: TYPE_BOOL dims: [1] optional: true }
input { name: "num_return_sequences" data_type: TYPE_INT32 dims: [1] optional: true }
output { name: "text_output" data_type: TYPE_STRING dims: [-1] }
"""
_TOKENS = """
input { name: "input_ids" data_type: TYPE_INT32 dims: [-1] optional: true }
input { name: "input_lengths" data_type: TYPE_INT32 dims: [1] }
input { name: "request_output_len" data_type: TYPE_INT32 dims: [1] }
input { name: "streaming" data_type: TYPE_BOOL dims: [1] optional: true }
output { name: "output_ids" data_type: TYPE_INT32 dims: [-1, -1] }
"""
_REST = """
output { name: "sequence_index" data_type: TYPE_INT32 dims: [1] }
max_batch_size: 8
model_transaction_policy { decoupled: true }
"""
_HOST = """
input { name: "unused" data_type: TYPE_BOOL dims: [1] }
output { name: "nothing" data_type: TYPE_BOOL dims: [1] }
"""


def write_released_repository(engine, repository):
    def write(name, module, lines, **parameters):
        (repository / name / "1").mkdir(parents=True)
        (repository / name / "1" / "model.py").write_text(
            f"from trtstack.triton.{module} import TritonPythonModel  # noqa: F401\n"
        )
        lines += "instance_group [ { count: 1 kind: KIND_CPU } ]\n"
        for key, text in parameters.items():
            lines += f'parameters {{ key: "{key}" value {{ string_value: "{text}" }} }}\n'
        config = f'# Written by `trtstack triton`.\nbackend: "python"{lines}'
        (repository / name / "config.pbtxt").write_text(config)

    write("trtstack_executor", "host", _HOST, engine_dir="engine", threads=1, kv_reuse="true")
    write("ensemble", "front", _TEXT + _REST, interface="ensemble")
    write("tensorrt_llm", "front", _TOKENS + _REST, interface="tensorrt_llm")
    shutil.copytree(engine, repository / "trtstack_executor" / "1" / "engine")
