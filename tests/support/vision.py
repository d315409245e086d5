"""Tiny checkpoints that see, with transformers' own processors as the reference."""

import base64
import functools
import io
from unittest import mock

import numpy as np
from PIL import Image

from support.checkpoints import TINY_CONFIGS, edit_tensors, save_tiny_checkpoint
from support.hybrid_configs import HYBRID_CONFIGS

_TILES = [f"<row_{y}_col_{x}>" for y in (1, 2, 3) for x in (1, 2, 3)]
_SPECIAL = ["<image>", "<boi>", "<eoi>", "<turn>", "<fake_token_around_image>", "<global-img>"]
_SPECIAL += ["<end_of_utterance>", "<pad>", *_TILES]
IMAGE, BEGIN, END = 257, 258, 259  # after the bytes and one merge
_TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}\n{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for part in m.content %}{% if part.type == 'image' %}PLACEHOLDER"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}\n{% endfor %}<turn>assistant\n"
)
# Heads of 24 and an MLP of 40, since SigLIP's 72 and 4304 are no multiples of 32 either.
_TOWER = {"hidden_size": 96, "intermediate_size": 40, "patch_size": 4}
_SIGLIP = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 4}
_QWEN = _TOWER | {"depth": 3, "num_heads": 4, "num_position_embeddings": 36, "out_hidden_size": 128}
_GEMMA4 = _SIGLIP | {"num_key_value_heads": 4, "head_dim": 24, "position_embedding_size": 300}
_MARKS = {"image_token_id": IMAGE, "boi_token_id": BEGIN, "eoi_token_id": END}
_ROPE = {"rope_type": "default", "rope_theta": 300.0, "mrope_interleaved": True}
_HYBRID = HYBRID_CONFIGS["qwen3_5"]["text_config"]
_AREA = {"patch_size": 4, "size": {"shortest_edge": 4 * 64, "longest_edge": 80 * 64}}
_BUDGET = {"patch_size": 4, "max_soft_tokens": 70}

# The model_type, its config, the name of its processors, and their settings.
MODELS = {
    "idefics3": (
        "idefics3",
        {"text_config": TINY_CONFIGS["qwen3"] | {"model_type": "llama"}, "image_token_id": IMAGE}
        | {"vision_config": _SIGLIP | {"image_size": 24}, "scale_factor": 2, "pad_token_id": None},
        "Idefics3",
        {"size": {"longest_edge": 72}, "max_image_size": {"longest_edge": 24}},
    ),
    "qwen3_vl": (
        "qwen3_vl",
        {
            "text_config": TINY_CONFIGS["qwen3"]
            | {"num_hidden_layers": 3, "rope_parameters": _ROPE | {"mrope_section": [14, 10, 8]}},
            "vision_config": _QWEN | {"deepstack_visual_indexes": [0, 1]},
            "image_token_id": IMAGE,
        },
        "Qwen3VL",
        _AREA,
    ),
    "qwen3_5": (
        "qwen3_5",
        {
            "text_config": _HYBRID,
            "vision_config": _QWEN | {"out_hidden_size": _HYBRID["hidden_size"]},
            "image_token_id": IMAGE,
        },
        "Qwen3VL",
        _AREA,
    ),
    "qwen3_vl_moe": (
        "qwen3_vl_moe",
        {
            "text_config": TINY_CONFIGS["qwen3"]
            | {"num_hidden_layers": 3, "rope_parameters": _ROPE | {"mrope_section": [14, 10, 8]}}
            | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96},
            "vision_config": _QWEN | {"deepstack_visual_indexes": [0, 1]},
            "image_token_id": IMAGE,
        },
        "Qwen3VL",
        _AREA,
    ),
    "qwen3_5_moe": (
        "qwen3_5_moe",
        {
            "text_config": HYBRID_CONFIGS["qwen3_5_moe"]["text_config"]
            | {"rope_parameters": _HYBRID["rope_parameters"]},
            "vision_config": _QWEN | {"out_hidden_size": _HYBRID["hidden_size"]},
            "image_token_id": IMAGE,
        },
        "Qwen3VL",
        _AREA,
    ),
    "gemma3": (
        "gemma3",
        {"vision_config": _SIGLIP | {"image_size": 56}, "mm_tokens_per_image": 49}
        | {name.replace("_id", "_index"): token for name, token in _MARKS.items()},
        "Gemma3",
        {"size": {"height": 56, "width": 56}},
    ),
    "gemma4": (  # as the 26B model
        "gemma4",
        {
            "text_config": TINY_CONFIGS["gemma4"]["text_config"]
            | {"use_bidirectional_attention": "vision"},
            "vision_config": _GEMMA4 | {"standardize": True},
            **_MARKS,
        },
        "Gemma4",
        _BUDGET,
    ),
    "gemma4_clipped": (  # as E2B
        "gemma4",
        {
            "text_config": TINY_CONFIGS["gemma4_text"],
            "vision_config": _GEMMA4 | {"use_clipped_linears": True},
            **_MARKS,
        },
        "Gemma4",
        _BUDGET,
    ),
}


def _tokenizer(placeholder):
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    letters = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    vocabulary = {letter: index for index, letter in enumerate(letters)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("Ċ", "Ċ")]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(_SPECIAL)
    named = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
    named |= dict.fromkeys(["audio_token", "boa_token", "eoa_token"], "<end_of_utterance>")
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        extra_special_tokens=named,
        pad_token="<pad>",
        chat_template=_TEMPLATE.replace("PLACEHOLDER", placeholder),
    )


@functools.cache
def processor_of(name):
    import transformers

    _, _, kind, settings = MODELS[name]
    tokenizer = _tokenizer({"Gemma3": "<boi>", "Qwen3VL": "<boi><image><eoi>"}.get(kind, "<image>"))
    images = getattr(transformers, f"{kind.replace('3VL', '2VL')}ImageProcessorPil")(**settings)
    others = {
        "Idefics3": {"image_seq_len": 9},
        "Gemma3": {"image_seq_length": 49},
        "Gemma4": {"feature_extractor": None, "video_processor": None},
    }.get(kind, {})
    whole = getattr(transformers, f"{kind}Processor")
    with mock.patch.object(whole, "check_argument_for_proper_class"):  # video needs torchvision
        return whole(
            image_processor=images,
            tokenizer=tokenizer,
            chat_template=tokenizer.chat_template,
            **others,
        )


def _vary_buffers(tensors):
    random = np.random.default_rng(0)
    for name, tensor in tensors.items():
        if name.endswith(("_min", "_max")) and "k_proj" not in name:  # whose bounds stay infinite
            tensor[...] = random.uniform(1, 2) * (1 if name.endswith("max") else -1)
        if name.endswith(("std_bias", "std_scale")):
            tensor[...] = random.uniform(0.5, 2, tensor.shape)


def save_seeing_checkpoint(folder, name):
    family, config, _, _ = MODELS[name]
    save_tiny_checkpoint(folder, family, **config)
    edit_tensors(folder, _vary_buffers)
    processor_of(name).tokenizer.save_pretrained(folder)
    processor_of(name).image_processor.save_pretrained(folder)
    return folder


def picture(width, height, seed=0):
    """Smooth enough that scaling leaves something of it."""
    spots = np.random.default_rng(seed).integers(0, 256, (5, 7, 3), np.uint8)
    return Image.fromarray(spots).resize((width, height), Image.Resampling.BILINEAR)


def data_url(image, form="PNG", **options):
    image.save(file := io.BytesIO(), form, **options)
    return f"data:image/{form.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"


def question(*parts):
    """A user's message of texts and Pillow images."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image", "image": part}
        for part in parts
    ]
    return {"role": "user", "content": content}


def conversation():
    """Two images of different shapes, in two turns."""
    return [
        question("Look at this one, and then at the next:\n", picture(75, 41), "What is it?"),
        {"role": "assistant", "content": "Spots."},
        question(picture(30, 52, seed=1), "And this?"),
    ]


def reference_logits(checkpoint, processor, messages, generated=(), **image_options):
    """The prompt's ids, and the logits of those and of the `generated` ones."""
    import torch
    from transformers import AutoModelForImageTextToText

    parts = [part for m in messages if isinstance(m["content"], list) for part in m["content"]]
    images = [part["image"] for part in parts if part["type"] == "image"]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(
        images=[images], text=[text], add_special_tokens=False, return_tensors="pt", **image_options
    )
    ids, more = inputs["input_ids"][0].tolist(), torch.tensor([list(generated)], dtype=torch.long)
    inputs.pop("attention_mask")
    for key in {"input_ids", "token_type_ids", "mm_token_type_ids"}.intersection(inputs):
        inputs[key] = torch.cat([inputs[key], more * (key == "input_ids")], dim=1)
    model = AutoModelForImageTextToText.from_pretrained(checkpoint, dtype=torch.float32)
    with torch.no_grad():
        return ids, model(**inputs).logits[0].numpy()


def answer(llm, messages, max_tokens=4, **options):
    """The prompt's ids, the generated ones, and the logits of all but the last of them."""
    from trtstack import SamplingParams

    settings = {"return_context_logits": True, "return_generation_logits": True} | options
    params = SamplingParams(
        temperature=0, max_tokens=max_tokens, ignore_eos=True, bad_token_ids=[IMAGE], **settings
    )
    [result] = llm.chat(messages, params)
    [output] = result.outputs
    logits = np.concatenate([result.context_logits, output.generation_logits[1:]])
    return list(result.prompt_token_ids), list(output.token_ids), logits


def check_against_transformers(checkpoint, name, engine, bound, **options):
    """`bound` is of the logits' root mean square error, over their deviation."""
    from trtstack import LLM

    with LLM(engine, **options) as llm:
        ids, generated, logits = answer(llm, conversation())
    processor = processor_of(name)
    expected_ids, expected = reference_logits(checkpoint, processor, conversation(), generated[:-1])
    assert ids == expected_ids
    assert np.sqrt(np.mean((logits - expected) ** 2)) / expected.std() < bound


def check_same_bits(engine, **options):
    """Alone; then cut into chunks, batched with others, reused, and preempted."""
    from trtstack import LLM, SamplingParams

    params = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True, logprobs=2)
    chats = [
        conversation(),
        [question("Only text, which is long enough to fill a block.")],
        conversation()[:1],
        [
            question(
                "Look at this one, and then at the next:\n", picture(75, 41, seed=2), "What is it?"
            )
        ],
    ]

    def bits(results):
        return [(each.outputs[0].token_ids, each.outputs[0].cumulative_logprob) for each in results]

    with LLM(engine, enable_prefix_caching=False, **options) as llm:
        alone = [llm.chat(chat, params)[0] for chat in chats]
    assert bits(alone[2:3]) != bits(alone[3:])
    room = len(alone[0].prompt_token_ids) + 110
    tight = {"max_num_tokens": 75, "kv_cache_config": {"max_tokens": room}}
    with LLM(engine, **tight, **options) as llm:
        assert bits(llm.chat(chats, params)) == bits(alone)
        llm.chat(chats[0], params)
        again = llm.chat(chats, params)
    assert bits(again) == bits(alone)
    assert again[0].num_cached_tokens > 0
