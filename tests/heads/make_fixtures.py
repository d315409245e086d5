"""Has each producer save a tiny draft head, and records what its own code makes of a prompt.

    PYTHONPATH=tests python tests/heads/make_fixtures.py [NAME ...]

It needs speculators==0.9.0 and nvidia-modelopt==0.49.0. A fixture has the producer's config and
list of tensors (see seeded.py), a prompt, the greedy tokens that the model and then the head put
after it, and the head's logits for each of its own.
"""

import json
import re
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from heads.seeded import FIXTURES, seeded, write_checkpoint
from support.checkpoints import TINY_CONFIGS
from support.hybrid_configs import HYBRID_CONFIGS
from support.latent_configs import LATENT_CONFIGS

VOCABULARY, DEPTH, PROMPT_LENGTH = 128, 3, 31  # so that the guesses enter another block
LAYER = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "head_dim": 64}
LAYER |= {"num_key_value_heads": 2, "vocab_size": VOCABULARY, "max_position_embeddings": 512}
OTHER_SHAPE = {"intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 1}
GUESSED = np.flatnonzero(np.arange(VOCABULARY) % 3 != 1)[5:]  # a smaller vocabulary
D2T = torch.tensor(GUESSED - np.arange(len(GUESSED)))


def describe(folder, copies=()):
    """`copies` maps a tensor to the model's that it repeats."""
    config = json.loads(re.sub(r'"/[^"]*"', '"model"', (folder / "config.json").read_text()))
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if not tensor.is_floating_point():
            tensors[name] = {"values": tensor.tolist()}
        elif name in copies:
            tensors[name] = {"like": copies[name], "shape": list(tensor.shape)}
        else:
            tensors[name] = list(tensor.shape)
    return {"config": config, "tensors": tensors}


def describe_model(folder, family, fields):
    fields = fields | {"vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": None}
    AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **fields)).save_pretrained(folder)
    return describe(folder)


def load_model(folder, described):
    return AutoModelForCausalLM.from_pretrained(write_checkpoint(folder, described)).eval()


def seed(module, skipped=()):
    for name, parameter in module.named_parameters():
        if not name.startswith(("verifier_", *skipped)):
            parameter.data = torch.tensor(seeded(name, parameter.shape))


def whole(logits):
    if logits.shape[-1] == VOCABULARY:
        return logits
    return torch.full((VOCABULARY,), -1e4).index_copy(0, torch.tensor(GUESSED), logits)


def outputs_of(module):
    seen = []
    module.register_forward_hook(lambda module, inputs, output: seen.append(output[0]))
    return seen


def of_speculators(folder, kind, layer, settings, taps=None):
    from speculators import SpeculatorsConfig, VerifierConfig
    from speculators.models import dflash, eagle3
    from speculators.proposals.greedy import GreedyTokenProposalConfig

    described = describe_model(folder / "model", "llama", LAYER | {"num_hidden_layers": 7})
    model = load_model(folder / "model", described)
    layer = AutoConfig.for_model(**LAYER | {"num_hidden_layers": 1} | layer)
    layer._attn_implementation = "eager"
    common = SpeculatorsConfig(
        algorithm=kind,
        proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=DEPTH)],
        default_proposal_method="greedy",
        verifier=VerifierConfig.from_pretrained(str(folder / "model")),
    )
    made = eagle3.Eagle3DraftModel if kind == "eagle3" else dflash.DFlashDraftModel
    head = made(
        made.config_class(transformer_layer_config=layer, speculators_config=common, **settings)
    )
    if settings["draft_vocab_size"] < VOCABULARY:
        head.load_vocab_mappings(torch.isin(torch.arange(VOCABULARY), torch.tensor(GUESSED)), D2T)
    head.load_verifier_weights()
    seed(head, ["embed_tokens"])
    head.eval().save_pretrained(folder / "head")
    seen = outputs_of(head.lm_head)

    def guess(prompt):
        output = model(prompt[None], output_hidden_states=True)
        states = torch.cat([output.hidden_states[i] for i in taps or (2, 3, 4)], -1)
        tokens, logits, last = [int(output.logits[0, -1].argmax())], [], len(prompt) - 1
        padded = torch.nn.functional.pad(states, (0, 0, 0, 8))
        documents = torch.zeros(padded.shape[:2], dtype=torch.long)
        for depth in range(DEPTH):
            ids = torch.tensor([*prompt, *tokens, *[0] * 9])[None]
            seen.clear()
            if kind == "eagle3":
                head(padded, ids[:, 1 : len(prompt) + 9], documents, ttt_steps=DEPTH)
                logits.append(whole(seen[depth][last]))
            else:
                anchors = (torch.arange(padded.shape[1]) == last + 1)[None]
                ids, finals = ids[:, : len(prompt) + 8], padded[..., :64]
                head._backbone_forward(padded, ids, anchors, finals, documents, max_anchors=1)
                logits.append(whole(seen[0][1 + depth]))
            tokens.append(int(logits[-1].argmax()))
        return tokens, logits

    copies = {"embed_tokens.weight": "model.embed_tokens.weight"}
    return {"model": described, "head": describe(folder / "head", copies)}, guess


def of_modelopt(folder, kind, layer):
    import modelopt.torch.speculative as speculative
    from modelopt.torch.export import export_speculative_decoding

    described = describe_model(folder / "model", "llama", LAYER | {"num_hidden_layers": 7})
    model = load_model(folder / "model", described)
    if kind == "eagle":
        from modelopt.torch.speculative.eagle.default_config import default_eagle_config

        layer = default_eagle_config | LAYER | layer | {"torch_dtype": "float32"}
        layer |= {"use_aux_hidden_state": True, "use_last_layernorm": True}
        settings = {"eagle_architecture_config": layer, "eagle_use_torch_compile": False}
        settings["eagle_export_rope_scaling"] = {}  # or the export gets a YaRN that its code lacks
    else:
        settings = {"dflash_architecture_config": LAYER | layer, "dflash_block_size": 5}
        settings |= {"dflash_mask_token_id": 7, "dflash_use_torch_compile": False}
    speculative.convert(model, [(kind, settings)])
    seed(head := getattr(model, f"{kind}_module"))
    if hasattr(head, "d2t"):
        head.d2t.copy_(D2T)
    export_speculative_decoding(model.eval(), export_dir=folder / "head")
    seen = outputs_of(getattr(head, "lm_head", model.lm_head))

    def guess(prompt):
        first, guesses = model.pseudo_speculative_generate(prompt[None], steps=DEPTH)
        rows = [each[-1] for each in seen[-DEPTH:]] if kind == "eagle" else seen[-1][:DEPTH]
        return [int(first), *guesses[0].tolist()], [whole(row) for row in rows]

    return {"model": described, "head": describe(folder / "head")}, guess


def of_transformers(folder, family, fields):
    """The MTP layer is stored under its publisher's names, from which transformers loads it."""
    from transformers.modeling_layers import MtpModel

    is_qwen = family.startswith("qwen")
    described = describe_model(folder, family, fields)
    depth, width = (described["config"][n] for n in ("num_hidden_layers", "hidden_size"))
    own = "mtp.layers.0" if is_qwen else f"model.layers.{depth}"
    for name, entry in list(described["tensors"].items()):
        if name.startswith(last := f"model.layers.{depth - 1}"):
            described["tensors"][name.replace(last, own)] = entry
    if is_qwen:
        names = [f"mtp.{n}" for n in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", "fc")]
    else:
        names = [f"{own}.{n}" for n in ("enorm", "hnorm", "shared_head.norm", "eh_proj")]
        for name in ("embed_tokens", "shared_head.head"):
            described["tensors"][f"{own}.{name}.weight"] = [VOCABULARY, width]
    for name in names:
        described["tensors"][f"{name}.weight"] = (
            [width, 2 * width] if name == names[-1] else [width]
        )
    model = load_model(folder, described)
    model._keys_to_ignore_on_load_unexpected = [re.escape("mtp." if is_qwen else f"{own}.")]
    model.config.num_mtp_layers = 1
    model.config.mtp_layer_types, model.config.mtp_mlp_layer_types = ["full_attention"], ["sparse"]
    model.config.first_k_dense_replace = 0  # to transformers, it is layer 0
    model.set_attn_implementation("eager")  # which always makes a mask, as an indexer needs
    head = MtpModel.from_pretrained(model).eval()

    def guess(prompt):
        output = model(prompt[None], output_hidden_states=True)
        tokens, logits, states = [int(output.logits[0, -1].argmax())], [], output.hidden_states[-1]
        for _ in range(DEPTH):
            ids = torch.tensor([[*prompt[1:], *tokens]])
            last = head.forward_layer(0, states, torch.arange(ids.shape[1])[None], None, ids)[
                :, -1:
            ]
            states = torch.cat([states, last], 1)
            logits.append(head.shared_head(last)[0, 0])
            tokens.append(int(logits[-1].argmax()))
        return tokens, logits

    return {"model": described}, guess


def last_attends(fields):
    return fields | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}


SMALLER, ALL = ({"draft_vocab_size": size} for size in (len(GUESSED), VOCABULARY))
LLAMA, QWEN = ({"model_type": name} for name in ("llama", "qwen3"))
MAKERS = {
    "speculators_eagle3": partial(
        of_speculators,
        kind="eagle3",
        layer=LLAMA,
        settings=SMALLER | {"norm_before_residual": True},
    ),
    "speculators_eagle31": partial(
        of_speculators,
        kind="eagle3",
        layer=QWEN | OTHER_SHAPE | {"num_hidden_layers": 2},
        settings=ALL
        | {"fc_norm": True, "norm_output": True, "eagle_aux_hidden_state_layer_ids": [0, 3, 5, 6]},
        taps=(0, 3, 5, 6),
    ),
    "speculators_eagle3_normed": partial(
        of_speculators, kind="eagle3", layer=LLAMA, settings=SMALLER | {"norm_before_fc": True}
    ),
    "speculators_dflash": partial(
        of_speculators,
        kind="dflash",
        layer=QWEN | {"num_hidden_layers": 2},
        settings=SMALLER
        | {"block_size": 4, "mask_token_id": 7, "aux_hidden_state_layer_ids": [1, 5]},
        taps=(1, 5),
    ),
    "modelopt_eagle3": partial(of_modelopt, kind="eagle", layer=ALL),
    "modelopt_eagle3_smaller": partial(of_modelopt, kind="eagle", layer=SMALLER | OTHER_SHAPE),
    "modelopt_dflash": partial(
        of_modelopt, kind="dflash", layer=OTHER_SHAPE | {"num_hidden_layers": 2}
    ),
    "mtp_deepseek_v3": partial(
        of_transformers, family="deepseek_v3", fields=LATENT_CONFIGS["deepseek_v3"]
    ),
    "mtp_deepseek_v32": partial(
        of_transformers, family="deepseek_v32", fields=LATENT_CONFIGS["deepseek_v32"]
    ),
    "mtp_glm4_moe": partial(of_transformers, family="glm4_moe", fields=TINY_CONFIGS["glm4_moe"]),
    "mtp_qwen3_5": partial(
        of_transformers,
        family="qwen3_5_text",
        fields=last_attends(HYBRID_CONFIGS["qwen3_5"]["text_config"]),
    ),
    "mtp_qwen3_5_moe": partial(
        of_transformers,
        family="qwen3_5_moe_text",
        fields=last_attends(HYBRID_CONFIGS["qwen3_5_moe"]["text_config"]),
    ),
}


@torch.no_grad()
def make(name):
    with tempfile.TemporaryDirectory() as folder:
        fixture, guess = MAKERS[name](Path(folder))
        for attempt in range(100):  # until no guess is so close a call that 16 bits could tip it
            prompt = np.random.RandomState(attempt).randint(VOCABULARY, size=PROMPT_LENGTH)
            tokens, logits = guess(torch.tensor(prompt))
            if all(-row.topk(2).values.diff() > 0.1 for row in logits):
                break
    fixture |= {"prompt": prompt.tolist(), "tokens": tokens}
    fixture["logits"] = torch.stack(list(logits)).double().numpy().round(5).tolist()
    (FIXTURES / f"{name}.json").write_text(json.dumps(fixture, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    for wanted in sys.argv[1:] or MAKERS:
        make(wanted)
