"""The lora_* inputs."""

import pytest
from tritonclient.utils import InferenceServerException

from support.adapters import ALL, as_tensors, peft_logits, save_adapter
from triton_server.tritonserver import export, running

PROMPT = [5, 6, 7, 8]


@pytest.mark.slow
def test_weights_and_then_their_task_alone(tiny_llama, engine_for, tmp_path):
    adapter = save_adapter(tmp_path / "adapter", tiny_llama, **ALL)
    weights, config = as_tensors(adapter)
    command = export(engine_for(tiny_llama), tmp_path / "models", "--lora-host-cache-size", "1MiB")
    with running(command, tmp_path / "log") as triton:

        def ask(**fields):
            [result, *_] = triton.infer(
                "tensorrt_llm",
                input_ids=PROMPT,
                request_output_len=1,
                return_context_logits=True,
                **fields,
            )
            return result.as_numpy("context_logits")[0]

        with pytest.raises(InferenceServerException, match="LoRA task 3 not found"):
            ask(lora_task_id=3)
        with pytest.raises(InferenceServerException, match="need a lora_task_id"):
            ask(lora_weights=weights, lora_config=config)
        first = ask(lora_task_id=3, lora_weights=weights, lora_config=config)
        assert (ask(lora_task_id=3) == first).all()
        assert first == pytest.approx(peft_logits(tiny_llama, adapter, PROMPT), abs=0.02)
        assert ask() == pytest.approx(peft_logits(tiny_llama, None, PROMPT), abs=1e-3)
