"""Follows each page as a reader would: its commands and its Python, in order, in one folder.

The README runs on the model that it names. Elsewhere a tiny model stands in for every other.
"""

import contextlib
import io
import re
import shlex
import shutil

import pytest
from huggingface_hub import snapshot_download

from docs import pages
from docs.pages import PAGES, ROOT
from support import checkpoints
from support.checkpoints import GPT2, SMOLLM2
from support.server import Server
from trtstack.cli import cli
from trtstack.engine import Engine
from trtstack_builder import models

NOT_FOLLOWED = {
    "docs/internals/adding-a-family.md": "parts of files; see test_the_example_family",
    "docs/kv-tiers.md": "names another machine; tests/cluster does the like",
    "docs/performance.md": "its commands are the benchmarks",
    "docs/scaling.md": "names other machines; tests/cluster does the like",
    "docs/targets.md": "needs a GPU; tests/cuda/test_self_test.py does the like",
    "docs/internals/tensorrt.md": "needs a GPU; tests/tensorrt_target does the like",
    "examples/triton/README.md": "needs NVIDIA's container",
}
FOLLOWED = [
    page
    for page in PAGES
    if page not in NOT_FOLLOWED
    and (pages.commands(page, "trtstack") or any(e.is_python for e in pages.examples(page)))
]
DEFAULT_URL = "http://127.0.0.1:8000"
COSTLY = re.compile(r"int4_awq|--max-kl|trtstack eval|trtstack bench .*(--sweep|--rate|--profile)")
TEXT = (ROOT / "LICENSE").read_text()


class Reader:
    """Works in the current folder, and swaps each key of `stand_ins` for its value."""

    def __init__(self, stand_ins, trtstack, monkeypatch, cleanup):
        self.stand_ins, self.trtstack = stand_ins, trtstack
        self.monkeypatch, self.cleanup = monkeypatch, cleanup
        self.server = None
        self.variables = {}
        self.answers = []

    def follow(self, example):
        if not example.is_python and not example.text.startswith("trtstack "):
            return
        text = example.text if example.is_python else shlex.join(example.words)
        assert not re.search("://|--host", text.replace(DEFAULT_URL, "")), "list it in NOT_FOLLOWED"
        for name, stand_in in self.stand_ins.items():
            text = text.replace(name, str(stand_in))
        if DEFAULT_URL in text:
            text = text.replace(DEFAULT_URL, (self.server or self.serve("engine")).url)

        if example.is_python:
            self.run_python(text)
        elif text.startswith("trtstack serve "):
            self.serve(*shlex.split(text)[2:])
        else:
            self.run_command(shlex.split(text)[1:])

    def serve(self, *arguments):
        self.server = self.cleanup.enter_context(Server(*arguments))
        reply = self.server.http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 2})
        assert reply.status_code == 200, reply.text
        return self.server

    def run_python(self, source):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(source, self.variables)
        if "print(" in source:
            assert printed.getvalue().strip(), source
            self.answers.append(printed.getvalue())

    def run_command(self, words):
        if "<" in words:
            words = words[: words.index("<")]
        if "--sweep" in words:  # a tiny model meets any SLO up to a very high load
            words += ["--requests", "8", "--output-len", "2"]
        self.monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"The sky is blue.")))
        status, out, err = self.trtstack(*words)
        assert status == 0 and out.strip(), (words, err)
        if words[0] == "run":
            self.answers.append(out)


@pytest.fixture(scope="module")
def small_model(tiny_checkpoint, tmp_path_factory):
    """Random weights under SmolLM2's tokenizer and chat template."""
    random = tiny_checkpoint(
        "llama",
        max_position_embeddings=704,
        vocab_size=49152,
        hidden_size=64,
        intermediate_size=128,
        head_dim=64,
    )
    folder = shutil.copytree(random, tmp_path_factory.mktemp("docs") / "model")
    hub = snapshot_download(SMOLLM2, allow_patterns=["tokenizer*.json"])
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(f"{hub}/{name}", folder / name)
    return folder


@pytest.fixture
def reader(trtstack, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRTSTACK_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("TRTSTACK_KV_STORE", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with contextlib.ExitStack() as cleanup:
        yield Reader({}, trtstack, monkeypatch, cleanup)


@pytest.fixture
def reader_with_files(reader, small_model, engine_for, tmp_path):
    """Has what the pages suppose: a model, engines of it, and some text."""
    for name in ("engine", "engine-135m", "engine-360m"):
        shutil.copytree(engine_for(small_model, qformat="int8"), tmp_path / name)
    half = len(TEXT) // 2
    (tmp_path / "mine.txt").write_text(TEXT)
    (tmp_path / "other.txt").write_text(TEXT[half:])
    (tmp_path / "a.jsonl").write_text(
        f'{{"text": "{" ".join(re.findall("[a-z]+", TEXT[:half]))}"}}'
    )
    names = [SMOLLM2, "HuggingFaceTB/SmolLM2-360M-Instruct", GPT2, "MODEL"]
    reader.stand_ins = dict.fromkeys(names, small_model) | {
        "ENGINE": "engine",
        "path/to/llama-gptq": ROOT / "tests/importers/fixtures/auto_round_gptq",
    }
    return reader


def test_the_readme(reader):
    for example in pages.examples("README.md"):
        reader.follow(example)
    assert len(reader.answers) == 2 and all("blue" in answer for answer in reader.answers)


@pytest.mark.parametrize("page", [page for page in FOLLOWED if page != "README.md"])
def test_quick_examples(page, reader_with_files):
    for example in pages.examples(page):
        if not COSTLY.search(example.text):
            reader_with_files.follow(example)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in FOLLOWED if any(COSTLY.search(e.text) for e in pages.examples(page))]
)
def test_all_examples(page, reader_with_files):
    for example in pages.examples(page):
        reader_with_files.follow(example)


@pytest.mark.parametrize("page", [page for page in PAGES if page in NOT_FOLLOWED])
def test_commands_that_cannot_run_here_parse(page):
    for example in pages.commands(page, "trtstack"):
        _, name, *arguments = example.words
        context = cli.get_command(None, name).make_context(name, arguments)
        assert not context.args


def test_the_example_family(tiny_checkpoint, engine_for, monkeypatch):
    module, config_line = [
        e.text for e in pages.examples("docs/internals/adding-a-family.md") if e.is_python
    ]
    exec(module, family := {})
    monkeypatch.setattr(models, "FAMILIES", (*models.FAMILIES, family["FAMILY"]))
    for name, config in eval(f"{{{config_line}}}", vars(checkpoints)).items():
        monkeypatch.setitem(checkpoints.TINY_CONFIGS, name, config)
    engine = Engine.open(engine_for(tiny_checkpoint("seed_oss")))
    assert engine.config["pretrained_config"]["architecture"] == "SeedOssForCausalLM"
