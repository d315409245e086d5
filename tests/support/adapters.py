"""Adapters that PEFT itself makes and saves, and PEFT's answers with them."""

import json
import warnings

import numpy as np
from safetensors.numpy import load_file

from support.checkpoints import auto_class

ALL = {"target_modules": "all-linear"}
STACKS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
_MODULE_IDS = {"q_proj": 1, "k_proj": 2, "v_proj": 3, "o_proj": 4}
_MODULE_IDS |= {"gate_proj": 5, "down_proj": 6, "up_proj": 7}


def load_base(checkpoint):
    import torch
    from transformers import AutoConfig

    model = auto_class(AutoConfig.from_pretrained(checkpoint))
    return model.from_pretrained(checkpoint, dtype=torch.float32, attn_implementation="eager")


def save_adapter(folder, checkpoint, *, seed=0, base=None, **settings):
    """Each of its matrices moves its layer's outputs by about a fifth."""
    import peft
    import torch

    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | settings)
        model = peft.get_peft_model(base or load_base(checkpoint), config)
        for name, parameter in model.named_parameters():
            if "lora_B" in name or "lora_embedding_A" in name:
                is_unreached = "vision" in name or "visual" in name or "projector" in name
                parameter.normal_(0, 0.01 if "embedding" in name else 0.15).mul_(not is_unreached)
            elif parameter.requires_grad and "lora_A" not in name:
                parameter.mul_(torch.empty_like(parameter).uniform_(0.8, 1.2))
        model.save_pretrained(folder)
    return folder


def peft_logits(checkpoint, adapter, token_ids):
    """[tokens, vocabulary], of the adapter as PEFT loads it from its folder."""
    import peft
    import torch

    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = load_base(checkpoint)
        model = peft.PeftModel.from_pretrained(model, adapter) if adapter else model
        return model.eval()(input_ids=torch.tensor([token_ids]), use_cache=False).logits[0].numpy()


def as_tensors(adapter):
    """TensorRT-LLM's weights and config, for a Llama."""
    settings = json.loads((adapter / "adapter_config.json").read_text())
    tensors, rows, config = load_file(adapter / "adapter_model.safetensors"), [], []
    for name in (name for name in tensors if ".lora_A." in name):
        a, b = tensors[name], tensors[name.replace("lora_A", "lora_B")]
        rows.append(np.append(a, b * settings["lora_alpha"] / len(a)))
        config.append([_MODULE_IDS[name.split(".")[-3]], int(name.split(".")[4]), len(a)])
    width = max(map(len, rows))
    return np.stack([np.pad(row, (0, width - len(row))) for row in rows]), np.int32(config)
