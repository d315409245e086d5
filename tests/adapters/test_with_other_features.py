"""Adapters with beams, logits processors, drafts, recurrent state, images and pooling."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import trtstack.executor as trtllm
from adapters.running import PROMPT
from api.beams import run_all, search
from api.executor_helpers import open_executor
from support import retrievers, vision
from support.adapters import ALL, load_base, peft_logits, save_adapter
from support.checkpoints import edit_json
from support.marks import slow_but
from trtstack import LLM, LoRARequest, SamplingParams


def their_beams(checkpoint, adapter, max_tokens, width):
    import peft
    import torch

    model = peft.PeftModel.from_pretrained(load_base(checkpoint), adapter)
    settings = {"num_beams": width, "num_return_sequences": width, "length_penalty": 0.0}
    settings["use_cache"] = False  # with one, Nemotron-H forgets its time_step_min
    ids = model.generate(
        input_ids=torch.tensor([PROMPT]), max_new_tokens=max_tokens, eos_token_id=None, **settings
    )
    return ids[:, len(PROMPT) :].tolist()


@pytest.mark.parametrize("family", slow_but(["llama", "qwen3_next", "nemotron_h", "lfm2"], "llama"))
def test_beams(family, tiny_checkpoint, engine_for, adapter_for):
    """On two ranks. Then with room for one adapter, and so few blocks that beams take turns."""
    checkpoint = tiny_checkpoint(family)
    targets = ALL if family == "llama" else {"target_modules": r".*\.(in_proj\w*|q_proj|v_proj)"}
    adapters = [adapter_for(checkpoint, **targets, seed=seed) for seed in (0, 1)]
    configs = [trtllm.LoraConfig(0, path=adapter) for adapter in adapters]
    requests = [search(PROMPT, 26, 3, lora_config=config) for config in (*configs, None)]
    engine = engine_for(checkpoint, tp_size=2)
    with open_executor(engine) as executor:
        alone = [run_all(executor, [request])[0] for request in requests]
        size = executor.get_latest_iteration_stats()[-1].peft_cache_stats.device_bytes // 2
    assert alone[0].output_token_ids == their_beams(checkpoint, adapters[0], 26, 3)
    assert alone[0].output_token_ids != alone[2].output_token_ids
    pools = {
        "kv_cache_config": trtllm.KvCacheConfig(max_tokens=128),
        "peft_cache_config": trtllm.PeftCacheConfig(device_cache_size=size * 3 // 2),
    }
    with open_executor(engine, **pools) as executor:
        crowd = run_all(executor, requests * 2)
        steps = [step.inflight_batching_stats for step in executor.get_latest_iteration_stats()]
    assert sum(step.num_paused_requests for step in steps) > 0
    assert [each.log_probs for each in crowd] == [each.log_probs for each in alone] * 2


@pytest.mark.parametrize("family", slow_but(["llama", "qwen3_next"], "llama"))
def test_a_processor_beside_drafts(family, tiny_checkpoint, engine_for, adapter_for):
    checkpoint, calls = tiny_checkpoint(family), []
    adapter = trtllm.LoraConfig(
        0, path=adapter_for(checkpoint, target_modules=["q_proj", "v_proj"])
    )
    fields = {"lora_config": adapter, "logit_bias": {5: 100.0}}  # so that drafts are accepted
    plain = search(PROMPT, 30, 1, **fields)
    watched = search(PROMPT, 30, 1, **fields, logits_post_processor=lambda *_: calls.append(1))
    with open_executor(engine := engine_for(checkpoint)) as executor:
        [expected] = run_all(executor, [plain])
    drafts = trtllm.SpeculativeConfig(adaptive=False)
    with open_executor(engine, speculative_config=drafts) as executor:
        results = run_all(executor, [plain, watched])
        assert executor.get_latest_iteration_stats()[-1].spec_decoding_stats.num_accepted_tokens
    assert [result.log_probs for result in results] == [expected.log_probs] * 2
    assert len(calls) == 30


@pytest.mark.parametrize("name", slow_but(vision.MODELS, "qwen3_vl"))
def test_images(name, seeing_checkpoint, engine_for, trtstack, tmp_path):
    """As it runs and merged, against PEFT's merge. Beams then take turns, and keep their bits."""
    import peft
    from transformers import AutoModelForImageTextToText as Model

    checkpoint, messages = seeing_checkpoint(name), vision.conversation()[:1]
    targets = r".*(language|text)_model.*\.(q_proj|o_proj|down_proj)"
    adapter = tmp_path / "adapter"
    save_adapter(
        adapter, checkpoint, base=Model.from_pretrained(checkpoint), target_modules=targets
    )
    theirs = peft.PeftModel.from_pretrained(Model.from_pretrained(checkpoint), adapter)
    theirs.merge_and_unload().save_pretrained(tmp_path / "theirs")
    _, expected = vision.reference_logits(tmp_path / "theirs", vision.processor_of(name), messages)
    assert trtstack("build", adapter, "-o", tmp_path / "merged", "--target", "cpu")[0] == 0
    lora = LoRARequest("own", 1, adapter)
    for engine, request in [(tmp_path / "merged", None), (engine_for(checkpoint), lora)]:
        with LLM(engine, num_threads=1) as llm:
            params = SamplingParams(max_tokens=1, return_context_logits=True)
            [result] = llm.chat(messages, params, lora_request=request)
        np.testing.assert_allclose(result.context_logits, expected, atol=2e-3)

    params = SamplingParams(use_beam_search=True, n=3, max_tokens=34, ignore_eos=True, logprobs=0)
    beams = []
    for cache in {}, {"max_tokens": len(expected) + 66}:
        with LLM(engine, num_threads=1, kv_cache_config=cache) as llm:
            beams.append(llm.chat(messages, params, lora_request=lora)[0].outputs)
            paused = sum(s.inflight_batching_stats.num_paused_requests for s in llm.get_stats())
    assert paused > 0
    assert beams[0] == beams[1]


def test_a_merge_takes_its_image_processor(seeing_checkpoint, engine_for, tmp_path):
    from transformers import AutoModelForImageTextToText as Model

    base = Model.from_pretrained(checkpoint := seeing_checkpoint("idefics3"))
    save_adapter(tmp_path, checkpoint, base=base, target_modules=["down_proj"])
    edit_json(
        Path(shutil.copy(checkpoint / "preprocessor_config.json", tmp_path)),
        do_image_splitting=False,
    )
    with LLM(engine_for(tmp_path), num_threads=1) as llm:
        ids = llm.chat_prompt([vision.question(vision.picture(90, 50))])["prompt_token_ids"]
    assert ids.count(vision.IMAGE) == 9  # one tile


@pytest.mark.parametrize("family", slow_but(["Bert", "Qwen3"], "Bert"))
def test_an_embedders_is_merged(family, tiny_retriever, engine_for, tmp_path):
    """sentence-transformers saves its own modules with it, here over a base that has none."""
    import peft
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    backbone = tiny_retriever("embedder", family, "mean").parent / "backbone"
    mode = "cls" if family == "Bert" else "lasttoken"
    first = modules.Transformer(str(backbone), max_seq_length=retrievers.MAX_LENGTH)
    chain = [first, modules.Pooling(first.get_embedding_dimension(), mode)]
    model = SentenceTransformer(modules=chain, prompts={"query": "find "}, device="cpu")
    model.add_adapter(peft.LoraConfig(**ALL, init_lora_weights=False))
    model.save(str(tmp_path), create_model_card=False)
    expected = model.encode(retrievers.TEXTS, prompt_name="query")
    with LLM(engine_for(tmp_path), num_threads=1) as llm:
        found = retrievers.embeddings(llm, retrievers.TEXTS, prompt_name="query")
    np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize("family", slow_but(["Bert", "Qwen3"], "Bert"))
def test_a_rerankers_is_merged(family, tiny_retriever, engine_for, tmp_path):
    """PEFT saves the whole classifier with it."""
    import peft
    from transformers import AutoModelForSequenceClassification as Model

    backbone = tiny_retriever("reranker", family).parent / "backbone"
    adapter = save_adapter(
        tmp_path / "adapter", None, base=Model.from_pretrained(backbone), task_type="SEQ_CLS", **ALL
    )
    theirs = peft.PeftModel.from_pretrained(Model.from_pretrained(backbone), adapter)
    shutil.copytree(backbone, tmp_path / "theirs")
    theirs.merge_and_unload().save_pretrained(tmp_path / "theirs")
    scores = []
    for model in adapter, tmp_path / "theirs":
        with LLM(engine_for(model), num_threads=1) as llm:
            scores.append(retrievers.scores(llm, retrievers.QUERY, retrievers.TEXTS))
    np.testing.assert_allclose(*scores, atol=1e-4)


def test_a_rerankers_tied_head_is_not_changed_with_its_table(tiny_retriever, engine_for, tmp_path):
    model = tiny_retriever("reranker", "Qwen3", "ForCausalLM", tie_word_embeddings=True)
    adapter = save_adapter(tmp_path / "adapter", model, target_modules=["embed_tokens"])
    with LLM(engine_for(adapter), num_threads=1) as llm:
        [found] = llm.score(retrievers.QUERY, retrievers.TEXTS[:1])
        yes, no = (llm.tokenizer.backend.token_to_id(word) for word in ("yes", "no"))
    logits = peft_logits(model, adapter, found.prompt_token_ids)[-1]
    assert found.outputs.score == pytest.approx(
        1 / (1 + np.exp(logits[no] - logits[yes])), abs=1e-5
    )


def test_an_engine_that_embeds_refuses_them(tiny_retriever, engine_for):
    engine = engine_for(tiny_retriever("embedder", "Bert", "mean"))
    with pytest.raises(ValueError, match="is for an engine that generates"):
        LLM(engine, peft_cache_config=trtllm.PeftCacheConfig(host_cache_size=1 << 20))
    with LLM(engine, num_threads=1) as llm, pytest.raises(ValueError, match="but not generate"):
        llm.check_adapter(LoRARequest("own", 1, "adapter"))
