import gzip
import json

import pytest

from trtstack.conversation import ChatFormat
from trtstack.quality.corpus.documents import read_documents
from trtstack.quality.corpus.windows import Fingerprint, read_windows
from trtstack.text import Tokenizer

CHAT = [{"role": "user", "content": "Café?"}, {"role": "assistant", "content": "Yes.\nNow."}]
SHARE_GPT = [{"from": "human", "value": "Café?"}, {"from": "gpt", "value": "Yes.\nNow."}]
PARTS = [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in CHAT]
QUESTION, ANSWER = (message["content"] for message in CHAT)
SYSTEM = {"role": "system", "content": "Be brief."}
COMPLETION = {"id": "x", "choices": [{"index": 0, "message": CHAT[1] | {"refusal": None}}]}
CALL = {"id": "1", "type": "function", "function": {"name": "open", "arguments": {"a": 1}}}
CALLING = [
    CHAT[0],
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "done", "tool_call_id": "1"},
]
USE = {"type": "tool_use", "id": "1", "name": "open", "input": {"a": 1}}
RESULT = {"type": "tool_result", "tool_use_id": "1", "content": "done"}


def row(message, **ids):
    return {"role": message["role"], "text": message["content"], **ids}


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
    (
        "logs.jsonl",
        lines(
            *({"messages": CHAT[:1], "response": r} for r in (COMPLETION, CHAT[1], ANSWER)),
            {"messages": CHAT, "response": COMPLETION},
            {"request": {"messages": CHAT[:1]}, "response": {"body": COMPLETION}},
            {"prompt": QUESTION, "response": {"choices": [{"text": ANSWER}]}},
            {"input": QUESTION, "response": {"output": [{"type": "message", **PARTS[1]}]}},
            {"prompt": CHAT[:1], "completion": CHAT[1:]},
            {"prompt": QUESTION, "chosen": CHAT},
            {"chosen": f"\n\nHuman: {QUESTION}\n\nAssistant: {ANSWER}"},
            {"custom_id": "1", "url": "/v1/chat/completions", "body": {"messages": CHAT}},
            {"custom_id": "1", "params": {"messages": CHAT}},
            {"request": json.dumps({"messages": CHAT[:1]}), "response": json.dumps(COMPLETION)},
            {"messages": json.dumps(CHAT[:1]), "message": CHAT[1]},
            {"contents": CHAT[:1], "response": {"candidates": [{"content": CHAT[1]}]}},
        ),
        [CHAT] * 15,
    ),
    (
        "answers.jsonl",
        lines({"prompt": QUESTION, "response": '{"text": 1}'}),
        [[CHAT[0], CHAT[1] | {"content": '{"text": 1}'}]],
    ),
    (
        "calls.jsonl",
        lines(
            {"messages": [CHAT[0], CALLING[1] | {"content": None}, CALLING[2]]},
            [
                CHAT[0],
                {"role": "assistant", "content": [USE]},
                {"role": "user", "content": [RESULT]},
            ],
        ),
        [CALLING] * 2,
    ),
    (
        "a.jsonl",
        lines({"system": "Be brief.", "history": [[QUESTION, ANSWER]], "question": QUESTION}),
        [[SYSTEM, *CHAT, CHAT[0]]],
    ),
    ("rows.jsonl", lines(*(row(m, chat_id=i) for m in CHAT for i in (1, 2))), [CHAT] * 2),
    ("rows.jsonl", lines(*map(row, [SYSTEM, *CHAT] * 2)), [[SYSTEM, *CHAT]] * 2),
    (
        "tree.jsonl",
        lines(*(row(CHAT[i > 0], message_id=i, parent_id=0 if i else None) for i in range(3))),
        [CHAT] * 2,
    ),
    ("jobs.jsonl", lines({"role": "cook", "text": "a"}, {"role": "vet", "text": "b"}), ["a", "b"]),
    ("a.csv", ',Text\n0,"a, ""b""\nc"\n\n1,\n2,é\n', ['a, "b"\nc', "é"]),
    ("a.csv", "text\na, b; c\n", ["a, b; c"]),
    ("a.CSV", f'My export;\nprompt;response\n{QUESTION};"{ANSWER}"\n;\n', [CHAT]),
    ("a.tsv", f'role\ttext\nuser\t{QUESTION}\nassistant\t"{ANSWER}"\n', [CHAT]),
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


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"text,id\na,1\nb,c,2", "line 3: more cells than columns"),
        ("a.csv", b'text,id\na,1\n"b,2\nc,3', "line 3: not valid CSV"),
        ("a.csv", b"review,stars\ngood,5", 'needs a header, with a column such as "text"'),
        ("a.jsonl.gz", gzip.compress(b'"a"')[:-4], "cannot be decompressed"),
    ],
)
def test_a_bad_table_or_archive_is_refused(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_documents(tmp_path / name)


def test_all_of_a_folder_is_read_or_named(tmp_path):
    (tmp_path / "README.md").write_text("card")
    (tmp_path / "dataset_info.json").write_text('{"splits": 2}')
    (tmp_path / "train.csv").write_text("title,text\nA,table")
    (tmp_path / "train.parquet").write_bytes(b"PAR1")
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / "up").symlink_to("..")
    record = lines({"prompt": QUESTION, "chosen": ANSWER, "rejected": "No.", "score": 1})
    (tmp_path / "sub" / "train.jsonl.gz").write_bytes(gzip.compress(record.encode()))
    notes = []
    assert read_documents(tmp_path, notes.append) == [CHAT, "table", "card"]
    named = ["dataset_info.json", "train.jsonl.gz: rejected", "train.csv: title", "train.parquet"]
    assert all(name in note for name, note in zip(named, notes, strict=True))


def test_a_conversation_goes_through_the_template_with_one_bos(model, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(CHAT))
    tokenizer = Tokenizer(model)
    [window] = read_windows(tmp_path / "a.json", tokenizer, 4, 128, Fingerprint())
    assert tokenizer.decode(window) == "<s> [user] Café?\n[assistant] Yes.\nNow.\n"


def test_a_log_of_calls_has_the_tokens_that_serving_gives_it(model, tmp_path):
    function = {"name": "open", "arguments": '{"a": 1}'}
    messages = [PARTS[0], {"role": "assistant", "tool_calls": [CALL | {"function": function}]}]
    tools = [{"type": "function", "function": {"name": "open", "parameters": {}}}]
    record = {"messages": messages[:1], "tools": tools, "response": {"message": messages[1]}}
    (tmp_path / "a.jsonl").write_text(lines(record))
    [window] = read_windows(
        tmp_path / "a.jsonl", tokenizer := Tokenizer(model), 1, 9999, Fingerprint()
    )
    served = ChatFormat(tokenizer).prompt(messages, add_generation_prompt=False, tools=tools)
    assert window == served.token_ids and '{"a": 1}' in tokenizer.decode(window)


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
