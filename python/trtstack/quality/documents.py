"""Reads a user's text: plain, JSON or JSON Lines records, or chat transcripts."""

import itertools
import json
import re
from pathlib import Path
from typing import Any

from trtstack.text_files import json_values, read_text

Conversation = list[dict[str, Any]]  # messages, each with a role and content
Document = str | Conversation

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_SUFFIXES = (".txt", ".md", *_JSON_SUFFIXES)
_LIST_FIELDS = ("messages", "conversations", "conversation", "data")
_TEXT_FIELDS = ("text", "content", "article", "document")
_QUESTION_FIELDS = ("prompt", "instruction", "question", "context", "input")
_ANSWER_FIELDS = ("completion", "response", "answer", "output")
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_SPEAKER = re.compile(r"^(system|user|human|assistant): ?", re.IGNORECASE | re.MULTILINE)
_STARTS_AS_JSON = re.compile(r'\s*(\[\s*)*\{\s*"')


def read_documents(path: Path) -> list[Document]:
    """`path` is a file, or a folder of them. Raises ValueError if it holds no usable text."""
    if not path.exists():
        raise ValueError(f"{path} does not exist: give a local file, as no data set is downloaded")
    files = [path]
    if path.is_dir():
        files = sorted(file for file in path.glob("[!.]*") if file.suffix.lower() in _SUFFIXES)
    documents = [document for file in files for document in _read_file(file) if document]
    if not documents:
        where = f" in any {', '.join(_SUFFIXES)} file" if path.is_dir() else ""
        raise ValueError(f"{path} holds no text{where}")
    return documents


def _read_file(path: Path) -> list[Document]:
    text = read_text(path)
    if path.suffix.lower() in _JSON_SUFFIXES or _STARTS_AS_JSON.match(text):
        return _documents_in(list(json_values(text, path)))
    if not _SPEAKER.match(text := text.strip()):
        return [text]
    _, *parts = _SPEAKER.split(text)
    turns = zip(parts[::2], parts[1::2], strict=True)
    return [[_message(role, content.strip()) for role, content in turns]]


def _documents_in(records: list[tuple[str, Any]]) -> list[Document]:
    """Messages that follow one another are one conversation."""
    documents: list[Document] = []
    for are_messages, run in itertools.groupby(records, lambda record: _is_message(record[1])):
        if are_messages:
            documents.append([_read_message(place, _fields(value)) for place, value in run])
        else:
            documents += [found for place, value in run for found in _read_record(place, value)]
    return documents


def _read_record(place: str, value: Any) -> list[Document]:
    if isinstance(value, str):
        return [value.strip()]
    if isinstance(value, list):
        return _documents_in([(place, item) for item in value])
    fields = _fields(value)
    for name in _LIST_FIELDS:
        if isinstance(fields.get(name), list):
            return _read_record(place, fields[name])
    texts, questions, answers = (
        [fields[name].strip() for name in names if isinstance(fields.get(name), str)]
        for names in (_TEXT_FIELDS, _QUESTION_FIELDS, _ANSWER_FIELDS)
    )
    question = "\n\n".join(filter(None, questions))
    if questions and answers:
        return [[_message("user", question), _message("assistant", answers[0])]]
    if texts or questions:
        return [texts[0] if texts else question]
    if any(name in fields and fields[name] is None for name in _TEXT_FIELDS):
        return []  # how a table's empty cell is exported
    found = f"the fields {', '.join(fields)}" if fields else json.dumps(value)
    raise ValueError(f'{place}: a record needs "text", "messages" or "prompt", but has {found}')


def _fields(value: Any) -> dict[str, Any]:
    items = value.items() if isinstance(value, dict) else ()
    return {name.strip().lower(): field for name, field in items}


def _is_message(value: Any) -> bool:
    fields = _fields(value)
    return "role" in fields or {"from", "value"} <= fields.keys()


def _read_message(place: str, fields: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's form, or ShareGPT's. Only the text of a message is kept."""
    role = fields.get("role", fields.get("from"))
    contents = [fields[name] for name in ("content", "value", "text") if name in fields]
    content = contents[0] if contents else None
    if isinstance(content, list):
        parts = (part.get("text") if isinstance(part, dict) else part for part in content)
        content = "".join(part for part in parts if isinstance(part, str))
    is_complete = bool(contents) or "tool_calls" in fields
    if not (is_complete and isinstance(role, str) and isinstance(content, str | None)):
        raise ValueError(f'{place}: a message needs a "role" and a "content" that are text')
    return _message(role, content or "")


def _message(role: str, content: str) -> dict[str, Any]:
    role = role.strip().lower()
    return {"role": _ROLES.get(role, role), "content": content}
