"""A real Llama whose weights spell out a script, so that tests know exactly what it will say.

Its layers add nothing, and its head maps each token to the one that follows it in `PIECES`. Any
other token is followed by the first. Its tokenizer is of the SentencePiece kind.
"""

import json
import shutil
from string import ascii_lowercase

import numpy as np

from api.text_fixtures import save_sentencepiece, sentencepiece_tokenizer
from support.checkpoints import edit_tensors

CONFIG = {
    "vocab_size": 320,  # more than the tokenizer has
    "num_hidden_layers": 1,
    "tie_word_embeddings": False,
    "max_position_embeddings": 65536,  # room for a request that never ends within a test
}
ENDLESS = 60_000
PADDING_ID = 319
END_OF_TURN_ID = 0  # listed only in generation_config.json; the tokenizer's EOS is another
NAN_ID = 318  # the logits that follow it are NaN

PIECES = [*ascii_lowercase, "▁hello", "<0xE8>", "<0x81>", "<0xAA>", "<s>", None, "▁world", "."]
TEXT = ascii_lowercase + " hello聪 world."
token_id = sentencepiece_tokenizer().token_to_id
SCRIPT = [token_id(piece) if piece else PADDING_ID for piece in PIECES] + [END_OF_TURN_ID]
PROMPT = "the cat"
PROMPT_IDS = sentencepiece_tokenizer().encode(PROMPT).ids

CHAT_TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}:{{ m.content }}{% endfor %}"


def save_scripted_checkpoint(
    folder, random_llama, script=SCRIPT, tokenizer=None, chat_template=CHAT_TEMPLATE
):
    """`random_llama` is a checkpoint with `CONFIG`. No token comes twice in `script`."""
    shutil.copytree(random_llama, folder, dirs_exist_ok=True)
    edit_tensors(folder, lambda tensors: _write_script(tensors, script))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [END_OF_TURN_ID]}))
    return save_sentencepiece(folder, tokenizer, chat_template=chat_template)


def _write_script(tensors, script):
    for name, tensor in tensors.items():
        tensor[:] = 1 if "norm" in name else 0
    embedding, head = tensors["model.embed_tokens.weight"], tensors["lm_head.weight"]
    # A token's embedding is the axis of its successor's place in the script.
    places = {token: place + 1 for place, token in enumerate(script[:-1])}
    for token in range(len(embedding)):
        embedding[token, places.get(token, 0)] = 1
    head[script, np.arange(len(script))] = 1
    # Only this token has the last axis, and the feed-forward layer overflows on it.
    embedding[NAN_ID, -1] = 1
    for name in ("gate_proj", "up_proj"):
        tensors[f"model.layers.0.mlp.{name}.weight"][:, -1] = 1e30
