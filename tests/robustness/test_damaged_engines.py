"""A damaged engine is refused at every door, with the file's name and what to do."""

import json
import re
import struct

import pytest

from robustness.stored import ONE_RANK, TWO_RANKS, edit_plan, flip_a_bit
from support.checkpoints import edit_json
from trtstack import LLM, SamplingParams
from trtstack.engine.hashes import seal
from trtstack.executor import Executor, ExecutorConfig, SpeculativeConfig
from trtstack.llm import RequestError

REMEDY = r"`trtstack build|upgrade trtstack"


@pytest.fixture
def engine(copy_of):
    return copy_of(TWO_RANKS)


def overwrite(path, offset, content):
    with path.open("r+b") as file:
        file.seek(offset % path.stat().st_size)
        file.write(content)


def replace_with_folder(path):
    path.unlink()
    path.mkdir()


ANY_FILE = {
    "missing": lambda path: path.unlink(),
    "a folder": replace_with_folder,
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-20]),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "noise": lambda path: overwrite(path, 0, b"\xff\xfe\x80" * 4),
}
RANK_FILE = {
    "longer": lambda path: path.write_bytes(path.read_bytes() + b"\n"),
    "newer": lambda path: overwrite(path, 8, struct.pack("<I", 3)),
    "data outside": lambda path: overwrite(path, 24, struct.pack("<Q", 2**64 - 1)),
    "plan outside": lambda path: overwrite(path, 32, struct.pack("<Q", 2**63)),
    "plan garbled": lambda path: overwrite(path, -30, b"\0\0\0\0"),
}
CASES = [
    pytest.param(name, damage, id=f"{name} {kind}")
    for name in ("config.json", "rank0.engine", "rank1.engine")
    for kind, damage in (ANY_FILE | (RANK_FILE if name.endswith("engine") else {})).items()
]


def check_advice(message, name):
    assert name in message and re.search(REMEDY, message) and "\n" not in message.strip(), message


def check_refused_by_text_doors(engine, name, trtstack):
    with pytest.raises((ValueError, RuntimeError)) as refusal:
        LLM(engine)
    check_advice(str(refusal.value), name)
    for command in (("run", engine, "Hello"), ("inspect", engine)):
        status, output, error = trtstack(*command)
        assert (status, output) == (1, "")
        check_advice(error, name)


def check_refused_everywhere(engine, name, trtstack):
    with pytest.raises(RuntimeError) as refusal:  # this is C++'s own reading and message
        Executor(engine, executor_config=ExecutorConfig(num_threads=1))
    check_advice(str(refusal.value), name)
    check_refused_by_text_doors(engine, name, trtstack)


@pytest.mark.parametrize(("name", "damage"), CASES)
def test_a_damaged_file(engine, name, damage, trtstack):
    damage(engine / name)
    check_refused_everywhere(engine, name, trtstack)


def test_a_newer_format_asks_for_a_newer_release(engine, trtstack):
    edit_json(engine / "config.json", format_version=3)
    with pytest.raises(RuntimeError, match=r"config\.json.*version 3.*newer trtstack"):
        Executor(engine)
    assert re.search(r"version 3.*upgrade trtstack", trtstack("run", engine, "Hello")[2])


def test_swapped_ranks(engine, trtstack):
    (engine / "rank0.engine").write_bytes((engine / "rank1.engine").read_bytes())
    edit_plan(engine, "rank0.engine", lambda plan: None)
    check_refused_everywhere(engine, "rank0.engine", trtstack)


def first_weight(plan):
    return next(iter(plan["weights"].values()))


@pytest.mark.parametrize(
    "change",
    [
        lambda plan: plan["operations"][1].update(op="from_a_newer_release"),
        lambda plan: plan.update(arena_bytes_per_row=256),
        lambda plan: first_weight(plan)["data"].update(offset=2**20),
        lambda plan: first_weight(plan)["data"].update(size=256),
        lambda plan: first_weight(plan).update(layout="cpu_integer_panels_v2"),
    ],
    ids=["operation", "arena", "weight outside", "weight too short", "layout"],
)
def test_a_plan_that_no_kernel_may_see(engine, change):
    edit_plan(engine, "rank1.engine", change)
    with pytest.raises(RuntimeError) as refusal:
        LLM(engine)
    check_advice(str(refusal.value), "rank1.engine")
    assert "hash" not in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "kind"),
    [(name, kind) for name in ("tokenizer.json", "tokenizer_config.json") for kind in ANY_FILE]
    + [("chat_template.jinja", "missing"), ("chat_template.jinja", "noise")],
)
def test_a_damaged_tokenizer(engine, name, kind, trtstack):
    ANY_FILE[kind](engine / name)
    check_refused_everywhere(engine, name, trtstack)


@pytest.mark.parametrize("template", [5, [1], [{"name": "default"}], {"default": 5}])
def test_a_malformed_template_entry(engine, template, trtstack):
    edit_json(engine / "tokenizer_config.json", chat_template=template)
    seal(engine)
    with pytest.raises(ValueError, match="chat_template") as refusal:
        LLM(engine)
    check_advice(str(refusal.value), "tokenizer_config.json")


@pytest.mark.parametrize("name", [path.name for path in sorted(TWO_RANKS.glob("[rt]*"))])
def test_one_changed_bit_is_refused_by_default(engine, name, trtstack):
    flip_a_bit(engine / name)
    check_refused_everywhere(engine, name, trtstack)


def test_one_changed_letter_of_the_template(engine, trtstack):
    template = engine / "chat_template.jinja"
    template.write_text(template.read_text().replace("assistant", "assistent"))
    check_refused_everywhere(engine, "chat_template.jinja", trtstack)


def test_one_changed_digit_of_the_config(tiny_llama, engine_for, copy_of, trtstack):
    config = copy_of(engine_for(tiny_llama)) / "config.json"
    config.write_text(config.read_text().replace('"max_batch_size": 64', '"max_batch_size": 65'))
    check_refused_everywhere(config.parent, "config.json", trtstack)


def test_a_damaged_draft_engine(engine):
    flip_a_bit(engine / "rank1.engine")
    config = ExecutorConfig(speculative_config=SpeculativeConfig(draft_engine=engine))
    with pytest.raises(RuntimeError, match=r"draft_engine: .*rank1\.engine.*hash"):
        Executor(TWO_RANKS, executor_config=config)


def test_verify_finds_one_changed_bit_in_each_file(engine, trtstack):
    names = list(json.loads((engine / "config.json").read_text())["files"])
    assert len(names) == 5
    for name in names:
        flip_a_bit(engine / name)
    status, _, error = trtstack("inspect", engine, "--verify")
    assert status == 1 and all(f"{name} does not have the hash" in error for name in names)


@pytest.mark.parametrize(
    ("name", "entry", "complaint"),
    [
        ("tokenizer.json", {"size": 1}, "no hash for tokenizer.json"),
        ("../mine.txt", {"size": 4, "sha256": "0"}, "outside the engine"),
    ],
)
def test_verify_refuses_a_list_that_it_cannot_check(engine, name, entry, complaint, trtstack):
    (engine.parent / "mine.txt").write_text("mine")
    files = json.loads((engine / "config.json").read_text())["files"]
    edit_json(engine / "config.json", files=files | {name: entry})
    assert complaint in trtstack("inspect", engine, "--verify")[2]


def test_weights_that_became_nan_fail_the_request_and_not_the_process(copy_of):
    file = copy_of(ONE_RANK) / "rank0.engine"
    offset, size = struct.unpack_from("<QQ", file.read_bytes(), 16)
    overwrite(file, offset, b"\xff" * size)
    edit_plan(file.parent, file.name, lambda plan: None)  # so that it has its hash
    with LLM(file.parent, num_threads=1) as llm, pytest.raises(RequestError, match=r"finite|NaN"):
        llm.generate("Hello", SamplingParams(max_tokens=2))


def test_an_engines_text_may_be_saved_on_windows(scripted_engine, copy_of):
    def greet():
        with LLM(engine, num_threads=1) as llm:
            [output] = llm.chat([{"role": "user", "content": "Hi"}], SamplingParams(temperature=0))
            return output.prompt_token_ids, output.outputs[0].text

    engine = copy_of(scripted_engine)
    before = greet()
    (config := engine / "config.json").write_text(json.dumps(json.loads(config.read_text())))
    for path in (*engine.glob("*.json"), *engine.glob("*.jinja")):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert greet() == before
