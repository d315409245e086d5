"""The real models that tests use, and tiny random ones that transformers itself saves."""

import json
from pathlib import Path

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"

# Sizes that the cuda target takes too.
TINY_CONFIGS = {
    "llama": {
        "vocab_size": 300,
        "hidden_size": 256,
        "intermediate_size": 352,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "tie_word_embeddings": True,
    },
    "gpt2": {"vocab_size": 300, "n_embd": 128, "n_layer": 2, "n_head": 2, "n_positions": 1024},
}


def save_tiny_checkpoint(folder, family, *, dtype="float32", max_shard_size="1GB", **overrides):
    """Saves a model with no tokenizer and no EOS id. `overrides` change its config."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    fields = TINY_CONFIGS[family] | {"bos_token_id": None, "eos_token_id": None} | overrides
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **fields))
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        # transformers' own start has flat attention, zero biases and unit norms, which hide faults.
        for name, parameter in model.named_parameters():
            is_norm_scale = parameter.dim() == 1 and name.endswith("weight")
            deviation = 0.2 if parameter.dim() == 1 else 1.5 * model.config.hidden_size**-0.5
            parameter.normal_(1.0 if is_norm_scale else 0.0, deviation, generator=generator)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=max_shard_size)
    return Path(folder)


def edit_json(path, *, remove=(), **fields):
    content = json.loads(path.read_text()) | fields
    path.write_text(json.dumps({key: content[key] for key in content if key not in remove}))


def edit_tensors(checkpoint, change):
    """Has `change` alter the dict of an unsharded checkpoint's arrays, and saves the result."""
    import ml_dtypes  # noqa: F401  # teaches safetensors bfloat16
    from safetensors.numpy import load_file, save_file

    path = checkpoint / "model.safetensors"
    tensors = {name: array.copy() for name, array in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, metadata={"format": "pt"})
