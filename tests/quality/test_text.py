import json

import pytest

from trtstack.quality.documents import read_documents
from trtstack.quality.windows import Fingerprint, read_windows
from trtstack.text import Tokenizer

CHAT = [{"role": "user", "content": "Café?"}, {"role": "assistant", "content": "Yes.\nNow."}]
SHARE_GPT = [{"from": "human", "value": "Café?"}, {"from": "gpt", "value": "Yes.\nNow."}]
PARTS = [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in CHAT]


def lines(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


FORMS = [
    ("a.txt", "[1] Café\n\nau lait\n", ["[1] Café\n\nau lait"]),
    ("a.txt", "User: Café?\nAssistant: Yes.\nNow.\n", [CHAT]),
    ("a.jsonl", lines({"text": "é", "id": 1}, {"text": None}, {"Text": "b"}, "c"), ["é", "b", "c"]),
    ("a.txt", lines({"text": "a"}) + "\n\ufeff" + lines({"article": "b"}), ["a", "b"]),
    ("a.json", json.dumps([{"text": "a"}, {"text": "b"}], indent=2), ["a", "b"]),
    ("a.jsonl", lines({"messages": CHAT}, {"conversations": SHARE_GPT}, PARTS), [CHAT] * 3),
    ("a.jsonl", lines(*CHAT), [CHAT]),
    ("a.jsonl", lines({"instruction": "Café?", "input": "", "output": "Yes.\nNow."}), [CHAT]),
]


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
@pytest.mark.parametrize(("name", "content", "expected"), FORMS)
def test_each_form_reads_alike_however_saved(name, content, expected, encoding, newline, tmp_path):
    (tmp_path / name).write_text(content, encoding, newline=newline)
    assert read_documents(tmp_path / name) == read_documents(tmp_path) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \n", "holds no text"),
        (b'{"text": "a"}\n\n{"text": "b', "line 3: not valid JSON"),
        (b'{"text": "a"}\n{"body": "b"}', "line 2: a record needs .* but has the fields body"),
        (b'{"messages": [{"role": "user"}]}', "line 1: a message needs"),
        (b'{"text": "caf\xe9"}', "not saved as UTF-8"),
        (b"PAR1\x15\x00\x15", "is not text"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(content, message, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_documents(tmp_path / "a.jsonl")


def test_a_conversation_goes_through_the_template_with_one_bos(model, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(CHAT))
    tokenizer = Tokenizer(model)
    [window] = read_windows(tmp_path / "a.json", tokenizer, 4, 128, Fingerprint())
    assert tokenizer.decode(window) == "<s> [user] Café?\n[assistant] Yes.\nNow.\n"


def test_text_that_was_tuned_on_is_skipped_at_any_offset(model, text_file, tmp_path):
    tokenizer, seen = Tokenizer(model), text_file(0, 500)
    fingerprint = Fingerprint.of(read_windows(seen, tokenizer, 9, 100, Fingerprint()))
    fingerprint = Fingerprint.from_json(json.loads(json.dumps(fingerprint.to_json())))
    mixed = tmp_path / "mixed.txt"
    mixed.write_text("x" * 333 + seen.read_text() + "y" * 700)
    windows = read_windows(mixed, tokenizer, 99, 40, fingerprint)
    assert set(tokenizer.decode([t for window in windows for t in window[1:]])) == {"x", "y"}
    with pytest.raises(ValueError, match="tuned on the text"):
        read_windows(seen, tokenizer, 99, 40, fingerprint)
