"""Structured output through the executor and the real llguidance, judged by jsonschema and re."""

import json
import re
import shutil

import jsonschema
import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

import trtstack.executor as trtllm
from api import scripted_model
from api.executor_helpers import final_results, open_executor
from api.text_fixtures import sentencepiece_tokenizer
from support.checkpoints import SMOLLM2

GuideType = trtllm.GuidedDecodingParams.GuideType
END_ID, LENGTH = trtllm.FinishReason.END_ID, trtllm.FinishReason.LENGTH


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


WORD = {"type": "string", "maxLength": 10}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMAS = [
    record(name=WORD, age={"type": "integer", "minimum": 18, "maximum": 120}),
    record(city={"enum": ["Zürich", "東京", 'a "b"', None]}, ok={"type": "boolean"}),
    record(address={"type": "string", "format": "ipv4"}),
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    record(price={"type": "number", "exclusiveMinimum": 0, "maximum": 5, "multipleOf": 0.25}),
    {"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 4},
    {"type": "array", "prefixItems": [WORD, {"const": 2**53}], "items": False, "minItems": 2},
    {"anyOf": [record(cat=DIGIT), record(dog=WORD), {"type": "null"}]},
    {"$defs": {"n": record(next={"anyOf": [DIGIT, {"$ref": "#/$defs/n"}]})}, "$ref": "#/$defs/n"},
    {"type": "object", "additionalProperties": DIGIT, "maxProperties": 2},
]


class Model:
    def __init__(self, engine, prompt, **config):
        self.tokenizer = Tokenizer.from_file(str(engine / "tokenizer.json"))
        self.prompt = self.tokenizer.encode(prompt).ids
        self.executor = open_executor(engine, **config)

    def enqueue(self, guide_type, guide=None, *, n=1, max_tokens=40, min_tokens=None, **fields):
        request = trtllm.Request(
            self.prompt,
            max_tokens,
            sampling_config=trtllm.SamplingConfig(
                top_k=0, num_return_sequences=n, min_tokens=min_tokens
            ),
            output_config=trtllm.OutputConfig(exclude_input_from_output=True, top_log_probs=1),
            guided_decoding_params=trtllm.GuidedDecodingParams(guide_type, guide),
            **fields,
        )
        return self.executor.enqueue_request(request)

    def results(self, *guide, **options):
        return final_results(self.executor, self.enqueue(*guide, **options))

    def text(self, result):
        return self.tokenizer.decode(result.output_token_ids[0], skip_special_tokens=False)

    def texts(self, *guide, **options):
        results = self.results(*guide, **options)
        assert {result.finish_reasons[0] for result in results} == {END_ID}
        return [self.text(result) for result in results]

    def refusal(self, *guide, **options):
        [response] = self.executor.await_responses(self.enqueue(*guide, **options))
        assert response.error_kind is trtllm.ErrorKind.REFUSED
        return response.error_msg


@pytest.fixture(scope="module")
def smollm2(engine_for):
    prompt = "<|im_start|>user\nGive an example in JSON.<|im_end|>\n<|im_start|>assistant\n"
    model = Model(engine_for(SMOLLM2, qformat="int4"), prompt)
    yield model
    model.executor.shutdown(cancel=True)


@pytest.fixture
def open_tiny(scripted_engine):
    """A SentencePiece tokenizer, a padded vocabulary, and a model that wants to say its script."""
    opened = []

    def open_model(**config):
        opened.append(Model(scripted_engine, scripted_model.PROMPT, **config))
        return opened[-1]

    yield open_model
    for model in opened:
        model.executor.shutdown(cancel=True)


@pytest.mark.real_model
def test_200_sampled_outputs_validate_unless_cut_by_length(smollm2):
    ids = [smollm2.enqueue(GuideType.JSON_SCHEMA, json.dumps(schema), n=20) for schema in SCHEMAS]
    num_whole = 0
    for schema, request_id in zip(SCHEMAS, ids, strict=True):
        whole = []
        for result in final_results(smollm2.executor, request_id):
            if result.finish_reasons == [LENGTH]:
                assert len(result.output_token_ids[0]) == 40
                continue
            assert result.finish_reasons == [END_ID]
            whole.append(smollm2.text(result))
            checker = jsonschema.FormatChecker()
            jsonschema.validate(json.loads(whole[-1]), schema, format_checker=checker)
        assert len(set(whole)) > 1
        num_whole += len(whole)
    assert num_whole >= 150


@pytest.mark.parametrize(
    ("guide_type", "guide", "pattern"),
    [
        (GuideType.REGEX, r"[0-9]{3}-(é|聪){2}", r"[0-9]{3}-(é|聪){2}"),
        (GuideType.EBNF_GRAMMAR, 'root ::= d "+" d\nd ::= [0-9]', r"[0-9]\+[0-9]"),
        (GuideType.EBNF_GRAMMAR, 'start: "(" W ")"\r\n\r\nW: "yes" | "no"', r"\((yes|no)\)"),
        (GuideType.REGEX, "", ""),
    ],
    ids=["regex", "gbnf", "lark", "empty"],
)
@pytest.mark.real_model
def test_regexes_and_grammars(smollm2, guide_type, guide, pattern):
    for text in smollm2.texts(guide_type, guide, n=3):
        assert re.fullmatch(pattern, text)


@pytest.mark.real_model
def test_json_is_an_object(smollm2):
    closing = {smollm2.tokenizer.token_to_id(piece): 12.0 for piece in ('"', "}")}
    for text in smollm2.texts(GuideType.JSON, n=2, logit_bias=closing):
        assert isinstance(json.loads(text), dict)


@pytest.mark.real_model
def test_whitespace_is_bounded_unless_the_schema_says_otherwise(smollm2):
    blanks = {smollm2.tokenizer.token_to_id(piece): 100.0 for piece in ("Ġ", "Ċ")}
    schema = {"type": "array", "maxItems": 0}
    saved = "\ufeff\r\n" + json.dumps(schema, indent=2)
    [text] = smollm2.texts(GuideType.JSON_SCHEMA, saved, logit_bias=blanks)
    assert re.fullmatch(r"\[\s{1,21}\]", text)
    compact = json.dumps(schema | {"x-guidance": {"whitespace_flexible": False}})
    assert smollm2.texts(GuideType.JSON_SCHEMA, compact, logit_bias=blanks) == ["[]"]


@pytest.mark.parametrize("schema", ["{ }", "true"])
@pytest.mark.real_model
def test_a_schema_that_allows_anything(smollm2, schema):
    bias = {smollm2.tokenizer.token_to_id("null"): 100.0}
    assert smollm2.texts(GuideType.JSON_SCHEMA, schema, logit_bias=bias) == ["null"]


def test_any_end_id_ends_a_complete_output_and_no_other(open_tiny):
    tiny = open_tiny()
    ends = [scripted_model.token_id("z"), scripted_model.PADDING_ID]
    for favourite in ends:
        [result] = tiny.results(
            GuideType.REGEX, "[a-z]{3,9}", end_ids=ends, logit_bias={favourite: 100.0}
        )
        assert (tiny.text(result), result.end_token) == ("abc", favourite)


def test_padding_and_special_tokens_are_never_text(open_tiny):
    unwanted = dict.fromkeys([scripted_model.PADDING_ID, scripted_model.token_id("<s>")], 100.0)
    assert open_tiny().texts(GuideType.REGEX, ".{4}", logit_bias=unwanted) == ["abcd"]


def byte_level_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(
        models.BPE({letter: i for i, letter in enumerate(["<s>", *alphabet])}, [])
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


@pytest.mark.parametrize("make_tokenizer", [sentencepiece_tokenizer, byte_level_tokenizer])
def test_an_added_token_counts_as_the_text_that_it_decodes_to(open_tiny, make_tokenizer):
    tokenizer = make_tokenizer()
    spellings = ["▁▁▁▁", "ĠĠĠĠ", "Ã©Ċ", "a é", "<0x4a>"]
    added = [AddedToken(text, normalized=False) for text in spellings] + [AddedToken("n m")]
    first = tokenizer.get_vocab_size()
    tokenizer.add_tokens(added)
    tokenizer = Tokenizer.from_str(tokenizer.to_str())
    tiny = open_tiny(
        guided_decoding_config=trtllm.GuidedDecodingConfig(tokenizer_str=tokenizer.to_str())
    )

    def text_of(ids):  # in the middle of a text
        return tokenizer.decode([tokenizer.token_to_id("a"), *ids])[1:]

    ascii_only = {i: 20.0 for i in range(1, first) if re.fullmatch("[b-z]", text_of([i]))}
    for token in range(first, first + len(added)):
        bias = ascii_only | {token: 100.0}
        [result] = tiny.results(GuideType.REGEX, r"\S{4}", logit_bias=bias)
        assert re.fullmatch(r"\S{4}", text_of(result.output_token_ids[0]))
        [result] = tiny.results(GuideType.REGEX, text_of([token]), logit_bias=bias)
        assert result.output_token_ids == [[token]]


def test_min_tokens_holds_until_the_grammar_has_no_more_to_say(open_tiny):
    tiny, eager = open_tiny(), {scripted_model.END_OF_TURN_ID: 100.0}
    assert tiny.texts(GuideType.REGEX, "[a-z]+", min_tokens=4, logit_bias=eager) == ["abc"]
    assert tiny.texts(GuideType.REGEX, "[a-z]{1,2}", min_tokens=9, logit_bias=eager) == ["ab"]


@pytest.mark.parametrize(
    ("guide_type", "guide", "reason"),
    [
        (GuideType.JSON_SCHEMA, '{"type": nope}', "line 1 column 11"),
        (GuideType.JSON_SCHEMA, '{"type": "array", "uniqueItems": true}', "uniqueItems"),
        (GuideType.JSON_SCHEMA, '{"$ref": "other.json"}', "does not compile"),
        (GuideType.JSON_SCHEMA, "[" * 100_000, "recursion limit"),
        (GuideType.JSON_SCHEMA, "false", "does not compile"),
        (GuideType.JSON_SCHEMA, "", "does not compile"),
        (GuideType.REGEX, "(" + "é" * 5000, "does not compile"),
        (GuideType.REGEX, "a\0b", "NUL"),
        (GuideType.REGEX, "a" * 262_145, "the limit is 262144"),
        (GuideType.EBNF_GRAMMAR, "start: missing", "missing"),
    ],
    ids=lambda value: str(value)[:20].replace("\0", ""),
)
def test_a_bad_guide_fails_alone(open_tiny, guide_type, guide, reason):
    tiny = open_tiny()
    good = tiny.enqueue(GuideType.REGEX, "[a-z]{5}")
    refusal = tiny.refusal(guide_type, guide)
    assert reason in refusal
    assert len(refusal) < 1200
    assert tiny.text(*final_results(tiny.executor, good)) == "abcde"


def test_a_guide_that_grows_too_costly_fails_alone(open_tiny):
    tiny = open_tiny()
    rules = "".join(f'r{i}: "b" "c"? "{i}"\n' for i in range(3000))
    wide = f'start: "a" "a" ({" | ".join(f"r{i}" for i in range(3000))})\n{rules}'
    assert "cannot be followed further" in tiny.refusal(GuideType.EBNF_GRAMMAR, wide)
    assert tiny.texts(GuideType.REGEX, "[a-z]{5}") == ["abcde"]


def test_a_long_chain_of_rules_does_not_exhaust_the_stack(open_tiny):
    links = "".join(f"T{i}:T{i + 1}\n" for i in range(19_000))
    assert open_tiny().texts(GuideType.EBNF_GRAMMAR, f'start: T0\n{links}T19000: "a"') == ["a"]


def test_what_is_missing_is_named(open_tiny, random_engine, tmp_path, monkeypatch):
    guided = trtllm.GuidedDecodingConfig
    for config, reason in [
        (guided(library=tmp_path / "absent.so"), "absent.so"),
        (guided(tokenizer_str="{}"), "neither byte-level nor byte-fallback"),
        (guided(tokenizer_str="{"), "not valid JSON"),
        (guided(stop_token_ids=[]), "a token to end on"),
    ]:
        assert reason in open_tiny(guided_decoding_config=config).refusal(GuideType.JSON)

    params = trtllm.GuidedDecodingParams(GuideType.JSON)
    with open_executor(random_engine) as executor:
        executor.enqueue_request(trtllm.Request([1], 1, guided_decoding_params=params))
        assert "needs a tokenizer" in executor.await_responses()[0].error_msg

    monkeypatch.setattr("trtstack.executor.guided_decoding._find_library", lambda: None)
    assert "[serve] extra" in open_tiny().refusal(GuideType.JSON)


def test_the_engine_may_be_deleted_before_the_first_guided_request(scripted_engine, copy_of):
    engine = copy_of(scripted_engine)
    model = Model(engine, scripted_model.PROMPT)
    shutil.rmtree(engine)
    with model.executor:
        assert model.texts(GuideType.REGEX, "[a-z]{5}") == ["abcde"]


def test_a_draft_engine_that_cannot_serve_is_named(scripted_engine, random_engine, tmp_path):
    for draft_engine, reason in [(random_engine, "same tokenizer"), (tmp_path, "config.json")]:
        config = trtllm.SpeculativeConfig(draft_engine=draft_engine)
        with pytest.raises((ValueError, RuntimeError), match=f"draft_engine.*{reason}"):
            open_executor(scripted_engine, speculative_config=config)


@pytest.mark.real_model
def test_speculation_changes_no_bit_of_a_guided_output(smollm2, engine_for):
    engine = engine_for(SMOLLM2, qformat="int4")
    schema = json.dumps({"type": "array", "items": record(id=DIGIT), "minItems": 9})

    def run(model):
        results = model.results(GuideType.JSON_SCHEMA, schema, n=2, max_tokens=30)
        return [(result.output_token_ids, result.top_log_probs) for result in results]

    expected = run(smollm2)
    for draft_engine in (None, engine):
        config = trtllm.SpeculativeConfig(
            draft_engine=draft_engine, max_draft_len=3, adaptive=False
        )
        model = Model(engine, "", speculative_config=config)
        model.prompt = smollm2.prompt
        with model.executor:
            assert run(model) == expected
            stats = model.executor.get_latest_iteration_stats()[-1].spec_decoding_stats
        assert stats.num_accepted_tokens > 0
