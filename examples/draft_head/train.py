"""Trains an EAGLE-3 head on what collect.py saved, and writes it in speculators' layout.

python examples/draft_head/train.py MODEL states.safetensors HEAD_DIR
"""

import argparse
import json
import random
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.models.llama import modeling_llama as llama

BATCH_SIZE = 3  # answers
LEARNING_RATE = 1.5e-3


class Head(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        width, self.head_size = config.hidden_size, config.head_dim
        self.fc = nn.Linear(3 * width, width, bias=False)
        self.layers = nn.ModuleList([layer := llama.LlamaDecoderLayer(config, 0)])
        layer.hidden_norm = llama.LlamaRMSNorm(width, config.rms_norm_eps)
        self.norm = llama.LlamaRMSNorm(width, config.rms_norm_eps)
        self.rope, attention = llama.LlamaRotaryEmbedding(config), layer.self_attn
        for name in ("q_proj", "k_proj", "v_proj"):
            rows = getattr(attention, name).out_features
            setattr(attention, name, nn.Linear(2 * width, rows, bias=False))
        with torch.no_grad():
            # The newest token gets in only by attention, so some heads start by looking at it.
            keys = attention.k_proj.weight.mul_(2).view(-1, self.head_size, 2 * width)
            attention.q_proj.weight.view(len(keys), -1, *keys.shape[1:])[:, 0] = keys
            self.norm.weight.fill_(0.5)

    def forward(self, inputs: Tensor, embedded: Tensor, first: int, depth: int) -> list[Tensor]:
        """For each depth d, what rows `first` and on make of the token d + 1 after their own."""
        layer, x, outputs = self.layers[0], self.fc(inputs), []
        attention, keys, values = layer.self_attn, [], []
        cos, sin = self.rope(x, torch.arange(len(embedded))[None])
        for d in range(depth):
            start = first + d if d else 0
            span, skip = slice(start, start + len(x)), 0 if d else first
            x = layer.hidden_norm(x)
            both = torch.cat([embedded[span], x], dim=1)
            q, k, v = (
                project(both).view(len(x), -1, self.head_size).transpose(0, 1)[None]
                for project in (attention.q_proj, attention.k_proj, attention.v_proj)
            )
            q, k = llama.apply_rotary_pos_emb(q, k, cos[:, span], sin[:, span])
            keys.append(k)
            values.append(v)
            # A row sees the model's own states up to its start, and then its own chain of guesses.
            x, q = x[skip:], q[:, :, skip:]
            seen = torch.ones(len(x), len(inputs), dtype=torch.bool).tril(first)
            mask = torch.cat([seen, *[torch.eye(len(x), dtype=torch.bool)] * d], dim=1)
            y = F.scaled_dot_product_attention(
                q, torch.cat(keys, 2), torch.cat(values, 2), mask, enable_gqa=True
            )
            x = x + attention.o_proj(y[0].transpose(0, 1).flatten(1))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
            outputs.append(self.norm(x))
        return outputs


def whitener(rows: Tensor) -> Tensor:
    """`rows @ whitener(rows)` has nearly uncorrelated columns, from which Adam learns sooner."""
    scale = rows.square().mean(0).rsqrt()
    energies, axes = torch.linalg.eigh((rows * scale).T @ (rows * scale) / len(rows))
    return scale[:, None] * (axes * (energies + 0.2).rsqrt()) @ axes.T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the checkpoint of the engine that collect.py ran")
    parser.add_argument("states")
    parser.add_argument("output", type=Path)
    parser.add_argument("--depths", default="1,1,2,3", help="how far ahead each epoch guesses")
    parser.add_argument("--vocabulary", type=int, default=8192, help="tokens that it can guess")
    args = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)

    target = AutoModelForCausalLM.from_pretrained(args.model).requires_grad_(False)
    shared = "vocab_size hidden_size intermediate_size num_attention_heads num_key_value_heads "
    shared += "head_dim max_position_embeddings rms_norm_eps rope_parameters"
    settings = {n: getattr(target.config, n) for n in shared.split() if hasattr(target.config, n)}
    config = LlamaConfig(**settings, num_hidden_layers=1)
    data = load_file(args.states)
    depths = [int(depth) for depth in args.depths.split(",")]
    answers = [
        [data.pop(f"{kind}.{i}") for kind in ("tokens", "inputs", "finals")]
        for i in range(len(data) // 3)
    ]
    answers = [answer for answer in answers if len(answer[2]) > 2 * max(depths)]

    # Training sees whitened embeddings and states. The whitening is folded into the weights after.
    table = target.get_input_embeddings().weight.float()
    table = F.rms_norm(table, table.shape[1:], eps=config.rms_norm_eps)
    tokens, inputs, finals = (
        torch.cat([part[-128:][1:] for part in parts])
        for parts in zip(*random.sample(answers, min(len(answers), 200)), strict=True)
    )
    of_table, of_inputs, of_finals = (whitener(x.float()) for x in (table[tokens], inputs, finals))
    table = table @ of_table
    lm_head = target.get_output_embeddings().weight.float() @ of_finals.inverse().T
    for answer in answers:
        answer[1:] = (answer[1].float() @ of_inputs).bfloat16(), answer[2].float() @ of_finals
    generated = torch.cat([tokens[-len(finals) :] for tokens, _, finals in answers])
    counts = generated.bincount(minlength=len(table))
    vocabulary = counts.argsort(descending=True, stable=True)[: args.vocabulary]

    head = Head(config)
    optimizer = torch.optim.AdamW(
        head.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=True
    )
    step, steps = 0, len(depths) * (len(answers) // BATCH_SIZE)
    for depth in depths:
        random.shuffle(answers)
        hits, rows = torch.zeros(depth), 0
        for batch in zip(*[iter(answers)] * BATCH_SIZE, strict=False):
            for tokens, inputs, finals in batch:
                # Row i has the states of token i and the embedding of token i + 1.
                first, count = len(inputs) - len(finals), len(finals) - depth
                guesses = head(inputs[: first + count].float(), table[tokens[1:]], first, depth)
                # A sample of the vocabulary stands for all of it.
                rare = vocabulary[torch.randint(len(vocabulary), (512,))]
                words = lm_head[torch.cat([vocabulary[:1280], rare, tokens]).unique()]
                wanted, loss = (finals @ words.T).mul(1.5).softmax(1), torch.zeros(())
                for d, guess in enumerate(guesses):
                    logits, own = guess @ words.T, slice(d + 1, d + 1 + count)
                    loss = loss + F.cross_entropy(logits * 1.5, wanted[own], reduction="sum")
                    loss = loss - 3 * F.cosine_similarity(guess, finals[own]).sum()
                    hits[d] += (logits.argmax(1) == wanted[own].argmax(1)).sum()
                loss.backward()
                rows += count
            step += 1
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(step / 30, 1 - step / steps)
            nn.utils.clip_grad_norm_(head.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
        print(f"step {step} of {steps}: right at each depth: {(hits / rows).tolist()}", flush=True)

    weights, vocabulary = head.state_dict(), vocabulary.sort().values
    weights["fc.weight"] = weights["fc.weight"] @ of_inputs.T
    for part in "qkv":
        half = weights[f"layers.0.self_attn.{part}_proj.weight"][:, : config.hidden_size]
        half.copy_(half @ of_table.T)
    weights["lm_head.weight"] = lm_head[vocabulary]
    weights["embed_tokens.weight"] = target.get_input_embeddings().weight.clone()
    weights["d2t"] = vocabulary - torch.arange(len(vocabulary))
    weights["t2d"] = torch.isin(torch.arange(len(table)), vocabulary)
    args.output.mkdir(parents=True, exist_ok=True)
    save_file(weights, args.output / "model.safetensors", {"format": "pt"})
    description = {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "transformer_layer_config": config.to_diff_dict(),
        "draft_vocab_size": len(vocabulary),
        "eagle_aux_hidden_state_layer_ids": data["layers"].tolist(),
        "norm_before_residual": True,
        "speculators_config": {
            "algorithm": "eagle3",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": max(depths)}],
            "default_proposal_method": "greedy",
            "verifier": {"name_or_path": args.model, "architectures": target.config.architectures},
        },
    }
    (args.output / "config.json").write_text(json.dumps(description, indent=2))


if __name__ == "__main__":
    main()
