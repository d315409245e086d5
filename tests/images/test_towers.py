"""Engines with a vision tower, against transformers and its own processors."""

import json
import shutil

import numpy as np
import pytest

from support.checkpoints import edit_json, edit_tensors
from support.marks import slow_but
from support.vision import (
    MODELS,
    answer,
    check_against_transformers,
    check_same_bits,
    conversation,
    data_url,
    picture,
    processor_of,
    question,
    reference_logits,
)
from trtstack import LLM, SamplingParams
from trtstack.executor import Executor, ExecutorConfig, Image, KvCacheConfig, Request
from trtstack_builder import BuildError, BuildOptions, build_engine
from trtstack_builder.checkpoint.source import locate
from trtstack_builder.pipeline.prepare import preview

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE = SamplingParams(temperature=0, max_tokens=1, logprobs=1)


@pytest.mark.parametrize("name", MODELS)
def test_logits(name, seeing_checkpoint, engine_for):
    checkpoint = seeing_checkpoint(name)
    check_against_transformers(checkpoint, name, engine_for(checkpoint), 1e-4, num_threads=1)


def test_experts_as_qwen_publishes_them(seeing_checkpoint, engine_for, tmp_path):
    """Inputs first, where transformers saves the outputs first."""

    def transpose(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            tensors[name] = np.ascontiguousarray(tensors[name].transpose(0, 2, 1))

    checkpoint = seeing_checkpoint("qwen3_vl_moe")
    edit_tensors(folder := shutil.copytree(checkpoint, tmp_path / "model"), transpose)
    check_against_transformers(checkpoint, "qwen3_vl_moe", engine_for(folder), 1e-4, num_threads=1)


@pytest.mark.parametrize("name", slow_but(["qwen3_vl", "gemma3", "gemma4_clipped"], "qwen3_vl"))
def test_two_ranks(name, seeing_checkpoint, engine_for):
    checkpoint = seeing_checkpoint(name)
    check_against_transformers(checkpoint, name, engine_for(checkpoint, tp_size=2), 1e-4)


@pytest.mark.parametrize("name", slow_but(["idefics3", "qwen3_vl", "gemma3"], "gemma3"))
def test_int8(name, seeing_checkpoint, engine_for):
    checkpoint = seeing_checkpoint(name)
    check_against_transformers(checkpoint, name, engine_for(checkpoint, qformat="int8"), 0.1)


@pytest.mark.parametrize("name", slow_but(MODELS, "qwen3_vl", "gemma3"))
def test_same_bits(name, seeing_checkpoint, engine_for):
    check_same_bits(engine_for(seeing_checkpoint(name)), num_threads=1)


@pytest.mark.parametrize("policy", ["FIRST_COME_FIRST_SERVED", "EQUAL_PROGRESS"])
def test_images_that_cannot_be_cut_all_get_through(policy, seeing_checkpoint, engine_for):
    """Each fills nearly a step, beside sequences that decode."""
    engine, params = (
        engine_for(seeing_checkpoint("gemma3")),
        SamplingParams(max_tokens=8, seed=1, n=2),
    )
    chats = [[question("x" * seed, picture(20, 20, seed), "?")] for seed in range(6)]
    scheduling = {"context_chunking_policy": policy}
    with LLM(engine, num_threads=1) as llm:
        expected = [
            [each.token_ids for each in result.outputs] for result in llm.chat(chats, params)
        ]
    with LLM(engine, num_threads=1, max_num_tokens=50, scheduler_config=scheduling) as llm:
        found = [[each.token_ids for each in result.outputs] for result in llm.chat(chats, params)]
    assert found == expected
    refusal = r"49 tokens, which .* one step, but max_num_tokens is 48"
    with LLM(engine, max_num_tokens=48) as llm, pytest.raises(ValueError, match=refusal):
        llm.chat(chats[0])


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "gemma3", "gemma4"])
def test_the_processors_pixels(name, seeing_checkpoint, engine_for):
    """For small, square, large and thin images: the same tokens, and the same bytes in all."""
    processor = processor_of(name)
    with LLM(engine_for(seeing_checkpoint(name)), num_threads=1) as llm:
        for size in [(1, 1), (24, 24), (333, 217), (217, 333), (5, 300), (640, 9), (100, 99)]:
            messages = [question(image := picture(*size))]
            request = llm.prepare(llm.chat_prompt(messages)).request
            text = processor.apply_chat_template(messages, add_generation_prompt=True)
            plain = {"do_rescale": False, "do_normalize": False, "add_special_tokens": False}
            expected = processor(images=[[image]], text=[text], return_tensors="np", **plain)
            assert request.input_token_ids == expected["input_ids"][0].tolist()
            found = np.frombuffer(b"".join(each.pixels for each in request.images), np.uint8)
            frames = 2 if name == "qwen3_vl" else 1
            counts = [
                np.bincount(each.astype(int).ravel(), minlength=256)[1:]
                for each in (found, expected["pixel_values"])
            ]
            assert np.array_equal(frames * counts[0], counts[1])


def test_low_detail_is_one_tile(seeing_checkpoint, engine_for):
    checkpoint, image = seeing_checkpoint("idefics3"), picture(90, 50)
    part = {"type": "image_url", "image_url": {"url": data_url(image), "detail": "low"}}
    with LLM(engine_for(checkpoint), num_threads=1) as llm:
        ids, _, logits = answer(llm, [{"role": "user", "content": [part]}], max_tokens=1)
    messages, processor = [question(image)], processor_of("idefics3")
    expected = reference_logits(checkpoint, processor, messages, do_image_splitting=False)
    assert ids == expected[0]
    np.testing.assert_allclose(logits, expected[1], atol=1e-3)


@pytest.mark.parametrize("on_disk", [False, True])
def test_blocks_are_keyed_by_the_pixels(on_disk, seeing_checkpoint, engine_for, tmp_path):
    """One byte in the image's last token differs, and a block ends after its first token."""
    engine, tokens = engine_for(seeing_checkpoint("qwen3_vl")), list(range(200))
    pixels = picture(64, 64).tobytes()
    cache = KvCacheConfig(disk_cache_path=tmp_path / "kv") if on_disk else KvCacheConfig()

    def reused(executor, pixels, width=64):
        request = Request(tokens, 1, images=[Image(63, width, 64 * 64 // width, pixels)])
        [response] = executor.await_responses(executor.enqueue_request(request))
        return response.result.num_cached_tokens

    config = ExecutorConfig(kv_cache_config=cache, num_threads=1)
    executor = Executor(engine, executor_config=config)
    assert reused(executor, pixels) == 0
    if on_disk:
        executor.shutdown()
        executor = Executor(engine, executor_config=config)
    assert reused(executor, pixels) == 192
    assert reused(executor, pixels[:-1] + bytes([pixels[-1] ^ 1])) == 32
    assert reused(executor, pixels, width=32) == 32
    executor.shutdown()


def test_others_decode_while_an_image_is_encoded(seeing_checkpoint, engine_for):
    """The tower's turns are as long as steps of four tokens, so it needs many."""
    config = ExecutorConfig(max_num_tokens=4, num_threads=1, request_stats_max_iterations=1000)
    with Executor(
        engine_for(seeing_checkpoint("gemma4_clipped")), executor_config=config
    ) as executor:
        image = Image(0, 96, 96, picture(96, 96).tobytes())
        seeing, decoding = executor.enqueue_requests(
            [Request([5] * 64, 1, images=[image]), Request([1], 8)]
        )
        order = []
        while len(order) < 2:
            order += [response.request_id for response in executor.await_responses()]
        steps = [step.request_stats for step in executor.get_latest_request_stats()]
    assert order == [decoding, seeing]
    [last] = [
        step
        for step in steps
        if any(s.id == decoding and s.num_generated_tokens == 8 for s in step)
    ]
    assert [s.context_prefill_position for s in last if s.id == seeing] == [0]


@pytest.mark.parametrize(
    ("image", "fault"),
    [
        (Image(0, 12, 8, bytes(288)), "a side of 12 pixels, but needs a multiple of 8"),
        (Image(0, -8, -8, bytes(192)), "a side of -8 pixels"),
        (Image(0, 8, 8, bytes(191)), "191 bytes of pixels, but its size needs 192"),
        (Image(0, 72, 72, bytes(72 * 72 * 3)), "81 tokens, but the engine takes 80"),
        (Image(99, 16, 8, bytes(384)), "must lie within the prompt"),
        (Image(-1, 8, 8, bytes(192)), "must lie within the prompt"),
    ],
)
def test_the_executor_checks_an_image(image, fault, seeing_checkpoint, engine_for):
    with Executor(engine_for(seeing_checkpoint("qwen3_vl"))) as executor:
        request = Request([1] * 100, 1, images=[image])
        [response] = executor.await_responses(executor.enqueue_request(request))
    assert fault in response.error_msg


def test_beams_that_take_turns(seeing_checkpoint, engine_for):
    engine, chat = engine_for(seeing_checkpoint("qwen3_vl")), [question(picture(40, 30), "Hm?")]
    params = SamplingParams(use_beam_search=True, n=3, max_tokens=30, ignore_eos=True)
    found = []
    for room in 1024, 96:
        cache = {"max_tokens": room, "enable_block_reuse": False}
        with LLM(engine, num_threads=1, kv_cache_config=cache) as llm:
            beams = llm.chat(chat, params)[0].outputs
        found.append([(beam.token_ids, beam.cumulative_logprob) for beam in beams])
    assert found[0] == found[1]


def test_kv_events_have_the_tokens_and_a_hash_of_the_image(seeing_checkpoint, engine_for):
    engine, stored = engine_for(seeing_checkpoint("qwen3_vl")), []
    with LLM(engine, num_threads=1, kv_cache_config={"event_buffer_max_size": 99}) as llm:
        manager = llm.executor.get_kv_cache_event_manager()
        for seed in 0, 1:
            [result] = llm.chat([question(picture(40, 30, seed), "Hm?")], ONE)
            stored.append(manager.get_latest_events(0)[-1].data.blocks[0])
            assert stored[-1].token_ids == result.prompt_token_ids[:32]
    assert stored[0].block_hash != stored[1].block_hash


def test_a_plain_prompt_takes_images_as_in_vllm(seeing_checkpoint, engine_for):
    image, text = picture(40, 30), "<turn>user\n<boi><image><eoi>Hm?<turn>assistant"
    with LLM(engine_for(seeing_checkpoint("qwen3_vl")), num_threads=1) as llm:
        [expected] = llm.chat([question(image, "Hm?")], ONE)
        for prompt in ({"prompt": text}, {"prompt_token_ids": expected.prompt_token_ids}):
            [found] = llm.generate(prompt | {"multi_modal_data": {"image": image}}, ONE)
            assert found.outputs[0].cumulative_logprob == expected.outputs[0].cumulative_logprob
        with pytest.raises(ValueError, match="2 images, but the prompt has 1 of their placeholder"):
            llm.generate({"prompt": text, "multi_modal_data": {"image": [image, image]}})
        with pytest.raises(ValueError, match="holds only 'image'"):
            llm.generate({"prompt": text, "multi_modal_data": {"video": image}})
        # A user's own words are no placeholder.
        [result] = llm.chat([question("<image>", image, "Hm?")], ONE)
        assert len(result.prompt_token_ids) == len(expected.prompt_token_ids) + len("<image>")


def _without_a_tensor(folder):
    edit_tensors(
        folder, lambda tensors: tensors.pop(min(n for n in tensors if "vision_tower" in n))
    )


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda folder: (folder / "preprocessor_config.json").unlink(), "no preprocessor_config"),
        (
            lambda folder: edit_json(folder / "preprocessor_config.json", do_resize=False),
            "do_resize",
        ),
        (_without_a_tensor, "missing weights"),
    ],
)
def test_a_tower_that_cannot_be_built_is_left_out(damage, reason, seeing_checkpoint, tmp_path):
    damage(folder := shutil.copytree(seeing_checkpoint("gemma3"), tmp_path / "model"))
    result = build_engine(folder, tmp_path / "engine", BuildOptions())
    assert any("tower is left out" in notice and reason in notice for notice in result.notices)
    with LLM(result.path, num_threads=1) as llm:
        assert llm.chat([question("Hello")], ONE)[0].outputs[0].token_ids
        with pytest.raises(ValueError, match="takes no images"):
            llm.chat(conversation())
    with pytest.raises(BuildError, match=reason):
        build_engine(folder, tmp_path / "engine", BuildOptions(max_image_tokens=64))


def test_tensorrt_builds_the_text_model(seeing_checkpoint):
    source = locate(seeing_checkpoint("qwen3_vl"), None)
    assert preview(source, BuildOptions(target="tensorrt", gpu_arch="sm_89")).tower is None
    with pytest.raises(BuildError, match="tensorrt target takes no images"):
        preview(source, BuildOptions(target="tensorrt", gpu_arch="sm_89", max_image_tokens=64))


@pytest.mark.parametrize(("name", "most"), [("idefics3", 50), ("qwen3_vl", 12), ("gemma4", 12)])
def test_max_image_tokens(name, most, seeing_checkpoint, engine_for):
    with LLM(engine_for(seeing_checkpoint(name), max_image_tokens=most), num_threads=1) as llm:
        for size in [(300, 300), (900, 3)]:
            [result] = llm.chat([question(picture(*size))], ONE)
            assert most // 2 < result.prompt_token_ids.count(257) <= most
    config = (engine_for(seeing_checkpoint(name), max_image_tokens=0) / "config.json").read_text()
    assert "images" not in json.loads(config)


@pytest.mark.slow
def test_smolvlm(engine_for):
    """A wide image, of two tiles and the whole."""
    from PIL import Image, ImageDraw
    from transformers import AutoProcessor

    image = Image.new("RGB", (640, 300), "white")
    ImageDraw.Draw(image).ellipse((200, 40, 420, 260), fill="red")
    messages = [question(image, "What colour is the circle?")]
    with LLM(engine_for(SMOLVLM, dtype="float32", max_image_tokens=320)) as llm:
        ids, generated, logits = answer(llm, messages, max_tokens=8)
        assert "red" in llm.tokenizer.decode(generated).lower()
    processor, size = AutoProcessor.from_pretrained(SMOLVLM, backend="pil"), {"longest_edge": 1024}
    expected = reference_logits(SMOLVLM, processor, messages, generated[:-1], size=size)
    assert ids == expected[0]
    np.testing.assert_allclose(logits, expected[1], atol=5e-3)
