"""Tiny embedders and rerankers with random weights, as sentence-transformers saves them."""

import string

import numpy as np

MINILM, E5 = "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"

MAX_LENGTH = 160
QUERY = "why is the sky blue"
# A token is about a letter. They end on either side of the tiles' edges.
TEXTS = ["Air scatters Blue light", "", "a", "the sea is wide " * 7, "grass is green " * 4]
TOO_LONG = "many words in a row " * 12

_SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 4, "max_position_embeddings": 200}
_PROMPTS = {"query": "ask ", "document": ""}
_RERANKER_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>so{% endif %}"
)


def save_backbone(folder, family, head, **settings):
    """`head` ends the name of transformers' class, as "Model" does."""
    import torch
    import transformers

    tokenizer = _tokenizer(family)
    sizes = _SIZES | {"vocab_size": len(tokenizer) + 3, "num_labels": 1}
    if family == "Qwen3":
        sizes |= {"head_dim": 64, "num_key_value_heads": 2, "pad_token_id": tokenizer.pad_token_id}
    if family.endswith("Roberta"):
        sizes |= {"type_vocab_size": 1, "layer_norm_eps": 1e-5}
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**sizes | settings)
    model = getattr(transformers, family + head)(config)
    for name, parameter in model.named_parameters():  # fresh norms and biases would hide faults
        is_scale = parameter.ndim == 1 and name.endswith("weight")
        parameter.data.normal_(float(is_scale), 0.1)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_embedder(folder, family, mode, *, normalize=True, include_prompt=True, **settings):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    backbone = save_backbone(folder / "backbone", family, "Model", **settings)
    chain = [modules.Transformer(str(backbone), max_seq_length=MAX_LENGTH)]
    chain.append(modules.Pooling(chain[0].get_embedding_dimension(), mode, include_prompt))
    chain += [modules.Normalize()] * normalize
    model = SentenceTransformer(modules=chain, prompts=_PROMPTS, device="cpu")
    model.save(str(folder / "model"), create_model_card=False)
    return folder / "model"


def save_reranker(folder, family, head="ForSequenceClassification", **settings):
    from sentence_transformers import CrossEncoder

    backbone = save_backbone(folder / "backbone", family, head, **settings)
    if head == "ForCausalLM":
        (backbone / "chat_template.jinja").write_text(_RERANKER_TEMPLATE)
    model = CrossEncoder(str(backbone), max_length=MAX_LENGTH, prompts=_PROMPTS, device="cpu")
    if head == "ForCausalLM":
        model[0].processing_kwargs = {"chat_template": {"add_generation_prompt": True}}
    model.save(str(folder / "model"), create_model_card=False)
    return folder / "model"


def their_embeddings(model, texts, **options):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(model), device="cpu").encode(texts, **options)


def their_scores(model, query, documents, **options):
    from sentence_transformers import CrossEncoder

    pairs = [(query, document) for document in documents]
    return CrossEncoder(str(model), device="cpu").predict(pairs, **options)


def embeddings(llm, texts, **options):
    return np.array([out.outputs.embedding for out in llm.embed(texts, **options)], np.float32)


def scores(llm, query, documents, **options):
    return np.array([out.outputs.score for out in llm.score(query, documents, **options)])


def cosines(first, second):
    return (first * second).sum(1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)


def _tokenizer(family):
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    letters = string.ascii_lowercase
    if family == "Bert":
        tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters]
        tokens += [f"##{letter}" for letter in letters]
        return transformers.BertTokenizer({token: index for index, token in enumerate(tokens)})
    if family == "XLMRoberta":
        tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "▁", *string.ascii_letters]
        return transformers.XLMRobertaTokenizer([(token, -1.0) for token in tokens])
    tokens = ["<s>", "<pad>", "</s>", *sorted(ByteLevel.alphabet()), "no", "ye", "yes"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    merges = [("n", "o"), ("y", "e"), ("ye", "s")]
    if family == "Roberta":
        return transformers.RobertaTokenizer(vocabulary, merges)
    tokenizer = transformers.Qwen2Tokenizer(vocabulary, merges, add_eos_token=True)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    return tokenizer
