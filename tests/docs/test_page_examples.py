"""Every code block of the manual is run, or tells the reader that it needs a GPU.

The README runs on the model that it names. Elsewhere one tiny model stands in for every other.
"""

import contextlib
import re
import shutil

import click
import pytest
from huggingface_hub import snapshot_download

from docs import pages
from docs.pages import INSTALLS, MANUAL, PAGES, ROOT
from docs.reader import Reader, can_run
from support import checkpoints
from support.adapters import ALL, save_adapter
from support.checkpoints import SMOLLM2
from trtstack.cli import cli
from trtstack.engine import Engine
from trtstack_builder import models

TRITON_PAGE, TRITON_TEST = "docs/triton.md", "tests/triton_server/test_triton_page.py"
TEST_SUITES = (["make", "test"], ["make", "check"])  # a test cannot run the suite that it is in
COSTLY = re.compile(
    r"int4_awq|lut4|--max-(kl|size)|trtstack eval|trtstack bench .*--(sweep|rate|profile)"
    r"|redis|vllm-router|--speculate-ngram|--draft-engine"
)


def followed(page):
    return [e for e in pages.examples(page) if can_run(e) and not e.needs_gpu]


FOLLOWED = [page for page in MANUAL if page not in ("README.md", TRITON_PAGE) and followed(page)]


@pytest.mark.parametrize("page", MANUAL)
def test_every_block_is_run_or_marked(page):
    for block in pages.blocks(page):
        assert block.info in ("sh", "python", "text"), block.content
        if block.info == "text":
            assert not re.search(r"^\W*(trtstack|python|pip|make|curl)\b", block.content, re.M)
    if page == TRITON_PAGE:  # Triton has an environment of its own
        assert page in (ROOT / TRITON_TEST).read_text()
        return
    left = [e for e in pages.examples(page) if not (e.needs_gpu or can_run(e))]
    left = [e for e in left if not INSTALLS.match(e.text)]  # tests/test_install.py runs those
    assert [e.text for e in left if e.words not in TEST_SUITES] == []


@pytest.mark.parametrize("page", [page for page in PAGES if pages.commands(page, "trtstack")])
def test_commands_parse(page):
    for example in pages.commands(page, "trtstack"):
        name, command, arguments = cli.resolve_command(click.Context(cli), example.words[1:])
        if isinstance(command, click.Group):
            name, command, arguments = command.resolve_command(click.Context(command), arguments)
        context = command.make_context(name, arguments)
        assert not context.args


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


@pytest.fixture(scope="module")
def small_adapter(small_model, tmp_path_factory):
    return save_adapter(tmp_path_factory.mktemp("adapter"), small_model, **ALL)


@pytest.fixture
def reader(trtstack, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRTSTACK_CACHE", str(tmp_path / "cache"))
    for name in ("TRTSTACK_KV_STORE", "TRTSTACK_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with contextlib.closing(Reader(trtstack, monkeypatch)) as reader:
        yield reader


@pytest.fixture
def reader_in_a_clone(reader, small_model, small_adapter, engine_for, tmp_path):
    """Has what the pages suppose: the repository's texts, engines and an adapter."""
    shutil.copytree(small_adapter, tmp_path / "adapter")
    for name in ("engine", "small-engine"):
        shutil.copytree(engine_for(small_model, qformat="int8"), tmp_path / name)
    for name in ("LICENSE", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    reader.stand_ins = {SMOLLM2: small_model, "MODEL": small_model}
    return reader


@pytest.mark.real_model
def test_the_readme(reader):
    for example in followed("README.md"):
        reader.follow(example)
    assert len(reader.answers) == 2 and all("blue" in answer for answer in reader.answers)


@pytest.mark.real_model
@pytest.mark.parametrize("page", FOLLOWED)
def test_quick_examples(page, reader_in_a_clone):
    for example in followed(page):
        if not COSTLY.search(example.text):
            reader_in_a_clone.follow(example)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in FOLLOWED if any(COSTLY.search(e.text) for e in followed(page))]
)
def test_all_examples(page, reader_in_a_clone):
    for example in followed(page):
        reader_in_a_clone.follow(example)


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
