"""Each way of asking for an adapter gives the executor's tokens."""

import shutil

import pytest

from adapters.running import run_together
from api.executor_helpers import open_executor
from support.adapters import ALL
from support.server import Server
from trtstack import LLM, LoRARequest, RequestError, SamplingParams

SLOW = pytest.mark.slow
PROMPT = [5, 6, 7, 8]
GREEDY = SamplingParams(temperature=0, max_tokens=4)


@pytest.fixture(scope="module")
def engine(engine_for, tiny_llama):
    return engine_for(tiny_llama)


@pytest.fixture(scope="module")
def folders(adapter_for, tiny_llama):
    return [adapter_for(tiny_llama, **ALL, seed=seed) for seed in (0, 1)]


@pytest.fixture(scope="module")
def answers(engine, folders):
    """With each adapter, and then with none."""
    with open_executor(engine) as executor:
        results = run_together(executor, [*folders, None], PROMPT)
    found = [result.output_token_ids[0][len(PROMPT) :] for result in results]
    assert len(set(map(tuple, found))) == 3
    return found


def test_llm(engine, folders, answers):
    adapters = [LoRARequest("same name", 1, str(folder)) for folder in folders]
    with LLM(engine, enable_lora=True, max_lora_rank=8, num_threads=1) as llm:
        outputs = llm.generate([PROMPT] * 3, GREEDY, lora_request=[*adapters, None])
        assert [output.outputs[0].token_ids for output in outputs] == answers
        deltas = llm.stream(PROMPT, GREEDY, lora_request=adapters[1])
        assert [token for delta in deltas for token in delta.outputs[0].token_ids] == answers[1]
        future = llm.generate_async(PROMPT, GREEDY, lora_request=adapters[0])
        assert future.result().outputs[0].token_ids == answers[0]
        with pytest.raises(RequestError, match=r"prompt 1: .*adapter_config.json cannot be read"):
            llm.generate([PROMPT] * 2, lora_request=[None, LoRARequest("x", 3, engine)])


def test_tensorrt_llms_names(engine, folders, answers):
    from trtstack.lora_helper import LoraConfig

    from trtstack.executor import LoRARequest as TheirRequest
    from trtstack.llmapi import LLM as TheirLLM
    from trtstack.llmapi import PeftCacheConfig
    from trtstack.runtime import ModelRunnerCpp

    settings = LoraConfig(lora_dir=[folders[0]], max_lora_rank=64, max_loras=3, max_cpu_loras=3)
    cache = PeftCacheConfig(host_cache_size=1 << 20)
    with TheirLLM(engine, lora_config=settings, peft_cache_config=cache, num_threads=1) as llm:
        [output] = llm.generate([PROMPT], lora_request=[TheirRequest("a", 1, str(folders[1]))])
        assert output.outputs[0].token_ids[:4] == answers[1]
        assert llm.get_stats()[-1]["peftCacheStats"]["maxHostBytes"] == 1 << 20
    runner = ModelRunnerCpp.from_dir(engine, lora_dir=list(map(str, folders)), num_threads=1)
    ids = runner.generate([PROMPT] * 3, max_new_tokens=4, lora_uids=["0", "1", "-1"])
    assert ids[:, 0, 4:8].tolist() == answers


@SLOW
def test_llm_builds_a_merge_anew_when_its_adapter_changes(folders, answers, tmp_path, monkeypatch):
    monkeypatch.setenv("TRTSTACK_CACHE", str(tmp_path / "cache"))
    for folder, answer in zip(folders, answers, strict=False):
        shutil.copytree(folder, tmp_path / "adapter", dirs_exist_ok=True)
        with LLM(tmp_path / "adapter", target="cpu", num_threads=1) as llm:
            assert llm.generate([PROMPT], GREEDY)[0].outputs[0].token_ids == answer


def test_server(engine, folders, answers, tmp_path):
    allowed = tmp_path / "allowed"
    shutil.copytree(folders[1], allowed / "inside")
    (allowed / "link").symlink_to(folders[1])
    flags = ["--lora-modules", f"a={folders[0]}", f"b={folders[1]}"]
    with Server(engine, *flags, "--allowed-lora-dir", allowed) as server:

        def answer(model):
            reply = server.complete(PROMPT, model=model, max_tokens=4, return_token_ids=True)
            assert reply["model"] == model
            return reply["choices"][0]["token_ids"]

        def post(action, name, **fields):
            return server.http.post(f"/v1/{action}_lora_adapter", json={"lora_name": name} | fields)

        assert [answer(model) for model in ("a", "b", "model")] == answers
        assert post("load", "c", lora_path="inside").status_code == 200
        assert answer("c") == answers[1]
        cards = server.http.get("/v1/models").json()["data"]
        assert {card["id"]: card.get("parent") for card in cards} == {
            "model": None
        } | dict.fromkeys("abc", "model")
        for path in (str(folders[0]), "link", "../elsewhere"):
            assert post("load", "d", lora_path=path).status_code == 403
        assert "cannot be read" in post("load", "d", lora_path="absent").text
        assert post("load", "a", lora_path="inside").status_code == 400
        assert post("load", "model", lora_path="inside", load_inplace=True).status_code == 400
        assert post("load", "a", lora_path="inside", load_inplace=True).status_code == 200
        assert answer("a") == answers[1]
        assert [post("unload", name).status_code for name in ("c", "c", "model")] == [200, 404, 400]
        gone = server.http.post("/v1/completions", json={"model": "c", "prompt": PROMPT})
        assert gone.status_code == 404


@SLOW
def test_a_server_loads_nothing_unless_a_folder_is_allowed(engine, folders):
    with Server(engine, "--lora-modules", f"a={folders[0]}") as server:
        body = {"lora_name": "a", "lora_path": str(folders[1]), "load_inplace": True}
        for action in ("load", "unload"):
            response = server.http.post(f"/v1/{action}_lora_adapter", json=body)
            assert response.status_code == 403 and "--allowed-lora-dir" in response.text


@SLOW
def test_a_server_does_not_start_with_an_adapter_that_it_cannot_take(engine, trtstack):
    for given, named in [(f"a={engine}", "adapter_config.json"), ("a", "NAME=DIR")]:
        status, _, error = trtstack("serve", engine, "--port", 0, "--lora-modules", given)
        assert status != 0 and named in error and "Traceback" not in error
