"""A checkpoint's tokenizer files may disagree, or be of older kinds. transformers is the judge."""

import io
import json
import shutil

import pytest
import sentencepiece
import tokenizers
from transformers import AutoTokenizer

from api.text_fixtures import save_sentencepiece
from support.checkpoints import edit_json
from trtstack.engine import Engine
from trtstack.text import Tokenizer
from trtstack_builder.checkpoint.source import locate
from trtstack_builder.checkpoint.tokenizer import read_text_assets

PROSE = [f"{n} cats sat on the mat, and it's hello  world again.\n" for n in range(0, 900, 7)]
TEXTS = ["the cat", " the  mat 123", "a <new> b<other>c <s>d</s>", "It's é聪\n\n<|endoftext|>x", ""]
NEW = {"content": "<new>", "special": True, "normalized": False}
MAP, ADDED, SETTINGS = "special_tokens_map.json", "added_tokens.json", "tokenizer_config.json"


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


@pytest.fixture
def model(config_only):
    """model(files, family, **settings) -> a folder with a tokenizer of 309 tokens."""

    def make(files, family="llama", **settings):
        return write(save_sentencepiece(config_only(family, vocab_size=400), **settings), files)

    return make


@pytest.fixture
def ours(tmp_path):
    """ours(folder) -> the tokenizer that an engine of it has."""

    def load(folder):
        (engine := tmp_path / "text").mkdir()
        for name, content in read_text_assets(locate(folder, None), 400, print).files.items():
            (engine / name).write_bytes(content)
        return Tokenizer(engine)

    return load


def assert_same(ours, theirs):
    for text in TEXTS:
        ids = theirs.encode(text)
        assert ours.encode(text) == ids
        assert ours.decode(ids) == theirs.decode(ids)
    added = theirs.added_tokens_decoder
    assert ours.special_ids == {index for index in added if added[index].special}


@pytest.mark.parametrize(
    ("settings", "files"),
    [
        ({"added_tokens_decoder": {"309": NEW}}, {}),
        ({"added_tokens_decoder": {"320": NEW | {"lstrip": True, "rstrip": True}}}, {}),
        ({"added_tokens_decoder": {"310": NEW, "309": {"content": "<other>"}}}, {}),
        ({"added_tokens_decoder": {"2": NEW | {"content": "</s>", "lstrip": True}}}, {}),
        ({"added_tokens_decoder": {}}, {ADDED: {"<new>": 309}, MAP: {"pad_token": "<other>"}}),
        ({"additional_special_tokens": ["<other>"], "pad_token": "<new>"}, {}),
        ({"extra_special_tokens": {"image_token": "<new>"}}, {}),
        ({"extra_special_tokens": ["<new>"], "additional_special_tokens": ["<other>"]}, {}),
        (
            {"additional_special_tokens": ["<new>"]},
            {MAP: {"additional_special_tokens": ["<other>"]}},
        ),
        ({"pad_token": NEW | {"__type": "AddedToken"}}, {}),
        ({}, {ADDED: {"<other>": 310, "<new>": 309}}),
        ({}, {ADDED: {"<new>": 309}, MAP: {"eos_token": "<new>"}}),
        ({}, {MAP: {"additional_special_tokens": ["<new>"], "eos_token": {"content": "<other>"}}}),
        ({"add_bos_token": False, "add_eos_token": True}, {}),
        ({"tokenizer_class": "LlamaTokenizerFast", "add_prefix_space": False}, {}),
    ],
    ids=str,
)
def test_tokens_that_other_files_list(settings, files, model, ours):
    folder = model(files, chat_template="{{ bos_token }}{{ eos_token }}{{ pad_token }}", **settings)
    tokenizer, theirs = ours(folder), AutoTokenizer.from_pretrained(folder)
    assert_same(tokenizer, theirs)
    named = json.loads(read_text_assets(locate(folder, None), 400, print).files[SETTINGS])
    eos = named["eos_token"]
    assert (eos["content"] if isinstance(eos, dict) else eos) == theirs.eos_token


@pytest.mark.parametrize("keeps_definition", [False, True])
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {}),
        ("gpt2", {"add_prefix_space": True}),
        ("llama", {"tokenizer_class": "GPT2Tokenizer", "add_bos_token": True}),
        ("qwen2", {"added_tokens_decoder": {"310": NEW}, "add_eos_token": True}),
        ("qwen3", {"add_prefix_space": True}),
    ],
    ids=str,
)
def test_a_vocabulary_and_merges(family, settings, keeps_definition, config_only, ours):
    folder, trained = config_only(family), tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(PROSE, 310, show_progress=False, special_tokens=["<|endoftext|>"])
    trained.save_model(str(folder))
    if keeps_definition:
        AutoTokenizer.from_pretrained(
            write(folder, {SETTINGS: {"tokenizer_class": settings.get("tokenizer_class")}})
        ).save_pretrained(folder)
    write(folder, {SETTINGS: settings})
    assert_same(ours(folder), AutoTokenizer.from_pretrained(folder))


LLAMAS = {
    "model_type": "bpe",
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
}


def save_sentencepiece_model(folder, **settings):
    saved = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE),
        model_writer=saved,
        vocab_size=340,
        hard_vocab_limit=False,
        user_defined_symbols=["<other>"],
        minloglevel=2,
        **settings,
    )
    (folder / "tokenizer.model").write_bytes(saved.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=saved.getvalue())


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", LLAMAS),
        ("gemma2", LLAMAS | {"add_dummy_prefix": False}),
        ("mistral", {"model_type": "bpe", "add_dummy_prefix": False}),
        ("llama", {"model_type": "unigram", "byte_fallback": True}),
    ],
    ids=str,
)
def test_a_sentencepiece_model_gives_its_own_ids(family, settings, config_only, ours):
    theirs = save_sentencepiece_model(folder := config_only(family), **settings)
    tokenizer = ours(write(folder, {SETTINGS: {"bos_token": "<s>", "add_bos_token": True}}))
    for text in [*PROSE[::20], "It's é聪\N{FULLWIDTH DIGIT ONE}\n\n  that  "]:
        assert tokenizer.encode(text) == theirs.encode(text, add_bos=True)
    assert tokenizer.decode(theirs.encode("the cats sat")) == "the cats sat"


def test_a_sentencepiece_model_takes_the_settings(config_only, ours):
    size = save_sentencepiece_model(folder := config_only(), **LLAMAS).vocab_size()
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": True}
    write(folder, {SETTINGS: settings, ADDED: {"<new>": size}})
    tokenizer, theirs = ours(folder), AutoTokenizer.from_pretrained(folder)
    assert [tokenizer.encode(text) for text in TEXTS] == [theirs.encode(text) for text in TEXTS]


def test_vocabularies_that_cannot_be_converted(config_only, refusal):
    save_sentencepiece_model(words := config_only(), model_type="word")
    pointer = write(
        config_only(), {"tokenizer.model": "version https://git-lfs.github.com/spec/v1"}
    )
    half = write(config_only("gpt2"), {"vocab.json": {"a": 0}})
    cut = write(config_only("gpt2"), {"vocab.json": {"a": 0, "aa": 1}, "merges.txt": ""})
    for folder in (words, pointer, half, cut):
        assert "--tokenizer" in refusal(folder)


def test_a_tokenizer_from_elsewhere(model, config_only, build, refusal):
    lender = model({"chat_template.jinja": "{{ 1 }}"}, pad_token="<new>")
    damaged = write(config_only(vocab_size=400), {"tokenizer.json": "{"})
    own = build(lender, random_weights=True).path
    for named in (lender, own):
        engine = build(damaged, random_weights=True, tokenizer=str(named)).path
        for name in ("tokenizer.json", SETTINGS, "chat_template.jinja"):
            assert (engine / name).read_text() == (own / name).read_text()
        assert Engine.open(engine).eos_token_ids == [2]
    assert "is another model's" in refusal(config_only(), tokenizer=str(lender))
    oversized = build(save_sentencepiece(config_only()), random_weights=True).path
    build(config_only(), random_weights=True, tokenizer=str(oversized))
    assert "has no tokenizer.json" in refusal(lender, tokenizer=str(config_only()))
    shutil.rmtree(lender)
    assert "does not exist" in refusal(damaged, tokenizer=str(lender))


LISTED = [{"name": "default", "template": "{{ 1 }}"}, {"name": "rag", "template": "{{ 2 }}"}]
FILE = {"chat_template.jinja": "{% generation %}{{ 3 | tojson }}{% endgeneration %}"}
EXTRA = {"additional_chat_templates/tool_use.jinja": "{{ 4 }}"}
PROCESSORS = {"chat_template.json": {"chat_template": "{{ 5 }}"}}


@pytest.mark.parametrize("files", [{}, FILE, EXTRA, FILE | EXTRA, PROCESSORS, FILE | PROCESSORS])
def test_precedence_of_templates(files, model, ours):
    folder = model(files, chat_template=LISTED)
    theirs = AutoTokenizer.from_pretrained(folder).chat_template
    assert ours(folder).chat_templates == (
        theirs if isinstance(theirs, dict) else {"default": theirs}
    )


def test_a_processors_template_serves_where_there_is_no_other(model, ours):
    assert ours(model(PROCESSORS)).chat_templates == {"default": "{{ 5 }}"}


@pytest.mark.parametrize(
    ("files", "settings", "named"),
    [
        ({"chat_template.jinja": "a\n{% for m in messages %}"}, {}, "jinja is not a chat template"),
        ({"chat_template.jinja": "{{ messages | tojsonn }}"}, {}, "tojsonn"),
        ({"chat_template.jinja": "{% break %}"}, {}, "outside loop"),
        ({"chat_template.jinja": ""}, {}, "it is empty"),
        ({"additional_chat_templates/a.jinja": "{{"}, {}, "a.jinja is not"),
        ({}, {"chat_template": "\n{% endif %}"}, "line 2"),
        ({}, {"chat_template": [{"name": "default"}]}, "list of named templates"),
        ({}, {"added_tokens_decoder": {"x": NEW}}, "added_tokens_decoder.x"),
        ({}, {"eos_token": 2}, "eos_token = 2 is not a token"),
        ({MAP: {"eos_token": {}, "pad_token": [1]}}, {}, f"{MAP}: pad_token"),
        ({ADDED: {"<new>": "309"}}, {}, f"{ADDED}: <new>"),
        ({}, {"split_special_tokens": True}, "split_special_tokens = true is not supported"),
    ],
)
def test_faults_are_refused_before_the_weights_are_read(files, settings, named, model, refusal):
    assert named in refusal(model(files, **settings))


@pytest.mark.parametrize(
    ("config", "generation", "ids", "notice"),
    [
        (38, 2, [2], None),  # 38 is the text "#"
        (38, None, [2], "is the plain text '#'"),
        (285, None, [2], "is the plain text '▁'"),
        (1, None, [1, 2], None),
        (1, [0, 50256], [0, 2], "50256 lies outside"),
        (2, 38, [38, 2], "ends answers at '#'"),
    ],
)
def test_end_ids(config, generation, ids, notice, model):
    folder, notices = model({"generation_config.json": {"eos_token_id": generation}}), []
    edit_json(folder / "config.json", eos_token_id=config)
    assert read_text_assets(locate(folder, None), 400, notices.append).eos_token_ids == ids
    assert [notice in text for text in notices] == ([True] if notice else [])


def test_sampling_defaults(model):
    fields = {"temperature": 0.6, "top_k": 20.0, "top_p": 1.5, "min_p": None, "do_sample": False}
    folder, notices = model({"generation_config.json": fields}), []
    defaults = read_text_assets(locate(folder, None), 400, notices.append).sampling_defaults
    assert json.dumps(defaults) == '{"temperature": 0.6, "top_k": 20}'
    assert ["top_p = 1.5" in notice for notice in notices] == [True]
