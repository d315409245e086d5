"""`trtstack bench` on a real engine and a real server. No test judges a time."""

import json
import random

import pytest
from transformers import AutoTokenizer

from support.server import Server
from trtstack.bench.workload import draw_tokens, spell

SMALL = ("--input-len", 8, "--output-len", 4, "--requests", 4)


@pytest.fixture(scope="module")
def server(scripted_engine):
    with Server(scripted_engine, "--api-key", "secret") as server:
        yield server


@pytest.fixture
def bench(trtstack):
    def run(*arguments):
        status, output, error = trtstack("bench", *arguments, "--json")
        assert status == 0, error
        return json.loads(output)

    return run


@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_a_word_is_a_token(model):
    text = spell(draw_tokens(random.Random(0), 3000), as_ids=False)
    assert len(AutoTokenizer.from_pretrained(model).tokenize(text)) == 3000


def test_lengths_and_a_shared_prefix_in_token_ids(bench, engine_for, tiny_llama):
    flags = ("--prefix-len", 64, "--repeats", 2, "--threads", 1)
    result = bench(engine_for(tiny_llama), *SMALL, *flags)
    [point] = result["results"]
    assert (point["requests"], point["input_tokens"], point["output_tokens"]) == (8, 8 * 72, 32)
    assert 6 * 64 <= point["cached_tokens"] < 7 * 64  # each run's first request is cold
    assert result["peak_memory"]["resident"] > 1e6 and result["settings"]["prefix_len"] == 64


@pytest.mark.parametrize(
    "workload",
    [
        ("--input-len", "4-40", "--output-len", "1-50", "--requests", 6, "--rate", 200),
        (*SMALL, "--turns", 3, "--concurrency", 2),
    ],
)
def test_a_server_faces_the_same_load_as_an_engine(bench, scripted_engine, server, workload):
    workload = (*workload, "--seed", 0)
    direct = bench(scripted_engine, *workload, "--threads", 1)["results"][0]
    served = bench(server.url, *workload, "--api-key", "secret", "--server-pid", server.process.pid)
    for count in ("requests", "input_tokens", "output_tokens"):
        assert served["results"][0][count] == direct[count] > 0
    assert served["peak_memory"]["resident"] > 1e6 and "secret" not in json.dumps(served)


def test_a_traces_bad_request_is_counted(trtstack, scripted_engine, tmp_path):
    records = [
        {"prompt": "the cat", "max_tokens": 3},
        {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 2},
        {"input_ids": [9999], "output_tokens": 1},
    ]
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, records)))
    status, output, _ = trtstack(
        "bench", scripted_engine, "--trace", trace, "-o", tmp_path / "result.json"
    )
    [point] = json.loads((tmp_path / "result.json").read_text())["results"]
    assert status == 1 and "1 failed" in output and "9999" in output and point["output_tokens"] == 5


def test_no_output_may_be_an_input(
    trtstack, scripted_engine, scripted_checkpoint, copy_of, tmp_path
):
    engine, checkpoint = copy_of(scripted_engine), copy_of(scripted_checkpoint)
    (trace := tmp_path / "t.jsonl").write_text('{"prompt": "the cat"}')
    trace.chmod(0o600)
    flags = ("--trace", trace, "--output-len", 2, "--threads", 1)
    for subject, read in [
        (engine, trace),
        (engine, engine / "rank0.engine"),
        (checkpoint, checkpoint / "config.json"),
    ]:
        before = read.read_bytes()
        (link := tmp_path / f"{read.name}.svg").hardlink_to(read)
        for option, path in [("-o", read), ("--profile", link), ("--plot", link)]:
            status, _, error = trtstack("bench", subject, *flags, option, path)
            assert status == 1 and "is an input" in error and read.read_bytes() == before

    (result := engine / "result.json").write_text("older")
    assert trtstack("bench", engine, *flags, "-o", result, "--profile", tmp_path / "p")[0] == 0
    assert json.loads(result.read_text())["results"][0]["output_tokens"] == 2
    assert (tmp_path / "p").stat().st_mode & 0o077 == 0


def test_a_sweep_draws_its_curve(trtstack, scripted_engine, tmp_path):
    flags = ("--sweep", "--slo-ttft", 1e9, "--plot", tmp_path / "curve.svg")
    status, output, _ = trtstack("bench", scripted_engine, *SMALL, *flags)
    assert status == 0 and output.count("at a time") == 4  # 1, 2 and 4, then the highest again
    assert "4 concurrent requests meet the SLO" in (tmp_path / "curve.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("ENGINE", "--sweep"), "SLO"),
        (("ENGINE", "--rate", 1, "--concurrency", 1), "not both"),
        (("ENGINE", "--rate", "nan"), "above 0"),
        (("ENGINE", "--input-len", "9-3"), "range"),
        (("ENGINE", "--trace", __file__), "line 1"),
        (("ENGINE", "--model", "x"), "for a URL"),
        (("ENGINE", "--max-seq-len", 32), "every request failed"),
        (("URL", "--threads", 1), "running"),
        (("URL",), "401"),
    ],
)
def test_refusals(trtstack, scripted_engine, server, arguments, cause):
    subject = {"ENGINE": scripted_engine, "URL": server.url}[arguments[0]]
    status, _, error = trtstack("bench", subject, *arguments[1:])
    assert status != 0 and cause in error.splitlines()[-1]


def test_a_repeated_run_misses_the_prefix_cache_unless_it_has_the_same_seed(bench, server):
    flags = server.url, "--api-key", "secret", *SMALL, "--input-len", 100
    first, second = bench(*flags), bench(*flags)
    third = bench(*flags, "--seed", first["settings"]["seed"])
    assert second["results"][0]["cached_tokens"] == 0 < third["results"][0]["cached_tokens"]
