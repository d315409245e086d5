"""Finds the text and the chats in the records of a data set, or of a log of requests."""

import itertools
import json
import re
from collections.abc import Iterable
from typing import Any

from trtstack.support.text_files import Record, UnknownFieldsError, fields_of

Message = dict[str, Any]  # in OpenAI's form
Fields = dict[str, Any]  # each is taken out as it is read

_TEXTS = ("text", "content", "article", "document", "sentence")
_CHATS = ("messages", "conversations", "conversation", "contents", "data")
_SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction", "instructions")
_QUESTIONS = ("history", "prompt", "instruction", "question", "query", "context", "input")
_ANSWERS = ("completion", "response", "answer", "output", "chosen", "choices")
_FIELDS = (*_TEXTS, *_CHATS, *_SYSTEMS, *_QUESTIONS, *_ANSWERS)
ROLES = ("system", "developer", "user", "assistant", "tool")
COLUMNS = (*_FIELDS, "role", "from")
JSON_COLUMNS = (*_CHATS[:2], "history", "tools", "tool_calls")

_CONTENTS = ("content", "value", "text", "parts", "message", "refusal")
# Where a response has its answer.
_REPLIES = ("choices", "message", "output", "content", "text", "candidates", "parts")
_TOOL_PARTS = ("tool_use", "tool_result")
_MESSAGE_EXTRAS = ("name", "tool_calls", "tool_call_id", "reasoning_content", "reasoning")
_ROLES = {
    **{role: role for role in ROLES},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "bot", "model", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("function", "observation"), "tool"),
}
_CHAT_ID = re.compile(r"(conv|conversation|chat|dialog|dialogue|session|thread)(_?id)?")
_SPEAKER = re.compile(r"^(system|user|human|assistant): ?", re.IGNORECASE | re.MULTILINE)


class Chat(list[Message]):
    def __init__(self, messages: Iterable[Message], tools: list[Any] | None = None) -> None:
        super().__init__(messages)
        self.tools = tools


Document = str | Chat


def read_transcript(text: str) -> Document:
    """A chat, if the text starts with a speaker's name."""
    if not _SPEAKER.match(text := text.strip()):
        return text
    _, *parts = _SPEAKER.split(text)
    turns = zip(parts[::2], parts[1::2], strict=True)
    return Chat(_message(role, content.strip()) for role, content in turns)


class RecordReader:
    def __init__(self) -> None:
        self.unread: dict[str, None] = {}  # the names of fields whose text is in no document
        self._place = ""

    def read(self, records: list[Record]) -> list[Document]:
        documents: list[Document] = []
        for are_turns, run in itertools.groupby(records, lambda record: _is_turn(record[1])):
            if are_turns:
                documents += self._read_turns(run)
                continue
            for self._place, value in run:
                try:
                    documents += self._read_record(value)
                except UnknownFieldsError as error:  # after records that had text, it is damage
                    raise (ValueError(error) if documents else error) from None
        return documents

    def _read_turns(self, rows: Iterable[Record]) -> list[Chat]:
        """A turn follows its parent, or else the turn before it that has the same chat's id."""
        chats: list[Chat] = []
        latest: dict[str, Chat] = {}  # by the chat's id
        ends: dict[str, tuple[Chat, int]] = {}  # by the turn's id
        for self._place, value in rows:
            fields = fields_of(value)
            key = str([fields.pop(name) for name in list(fields) if _CHAT_ID.fullmatch(name)])
            chat, own_id = latest.get(key), fields.pop("message_id", None)
            if own_id is not None and "parent_id" in fields:
                chat, end = ends.get(str(fields.pop("parent_id")), (None, 0))
                if chat is not None and end < len(chat):  # another reply to the same turn
                    chats.append(chat := Chat(chat[:end]))
            turns = self._read_message(fields)
            if not chat or (key == "[]" and _starts_another_chat(chat[-1], turns[0])):
                chats.append(chat := Chat([]))
            chat += turns
            latest[key], ends[str(own_id)] = chat, (chat, len(chat))
        return chats

    def _read_record(self, value: Any) -> list[Document]:
        if isinstance(value, str):
            return [value.strip()]
        if isinstance(value, list):
            return self.read([(self._place, item) for item in value])
        fields = fields_of(value)
        if not fields.keys() & set(_FIELDS):
            found = f"the fields {', '.join(fields)}" if fields else json.dumps(value)
            raise UnknownFieldsError(
                f'{self._place}: a record needs "text", "messages" or "prompt", but has {found}'
            )
        documents = self._read_fields(fields)
        self._leave(fields)
        return documents

    def _read_fields(self, fields: Fields) -> list[Document]:
        lists = [name for name in _CHATS if fields.get(name) and isinstance(fields[name], list)]
        if lists and (lists[0] == "data" or not any(map(_is_message, fields[lists[0]]))):
            return self._read_record(fields.pop(lists[0]))
        is_answered = _has(fields, _QUESTIONS) and _has(fields, _ANSWERS)
        if _has(fields, _TEXTS) and not (lists or is_answered):
            return [_as_document(self._take(fields, "user", _TEXTS), is_chat=False)]
        is_chat = bool(lists) or any(isinstance(fields.get(name), list) for name in _QUESTIONS)
        asked = self._take(fields, "user", lists) or self._take_questions(fields)
        answer = self._take(fields, "assistant", _ANSWERS)
        if not answer and _is_message(fields.get("message")):  # as Ollama answers
            answer = self._take(fields, "assistant", ["message"])
        if answer[: len(asked)] == asked:  # it repeats the question
            turns = answer
        else:
            turns = asked if asked[-len(answer) :] == answer else asked + answer
        system = self._take(fields, "system", _SYSTEMS)
        turns = turns if turns[:1] == system else system + turns
        if not asked and len(turns) == 1 and "tool_calls" not in turns[0]:
            return [read_transcript(turns[0]["content"])]
        document = _as_document(turns, is_chat)
        if isinstance(document, Chat) and isinstance(fields.get("tools"), list):
            document.tools = fields.pop("tools") or None
        return [document]

    def _take_questions(self, fields: Fields) -> list[Message]:
        """Those that are plain text make one turn."""
        earlier, texts = [], []
        for name in _QUESTIONS:
            if isinstance(fields.get(name), str):
                texts.append(fields.pop(name).strip())
            else:
                earlier += self._take(fields, "user", [name])
        text = "\n\n".join(filter(None, texts))
        return [*earlier, _message("user", text)] if text else earlier

    def _take(self, fields: Fields, role: str, names: Iterable[str]) -> list[Message]:
        """The turns in the first of the fields that has any."""
        for name in names:
            if turns := self._turns(role, name, fields.pop(name, None)):
                return turns
        return []

    def _turns(self, role: str, name: str, value: Any) -> list[Message]:
        """`role` speaks, unless the value says who does."""
        match value:
            case str() | int() | float() if str(value).strip():
                return [_message(role, str(value).strip())]
            case {"type": "function_call" | "tool_use"}:
                return [_message("assistant", "") | {"tool_calls": [_call(value)]}]
            case {"type": "function_call_output" | "tool_result"}:
                result = self._text_of(value.get("output", value.get("content", "")))
                call_id = value.get("call_id", value.get("tool_use_id"))
                return [_message("tool", result) | {"tool_call_id": call_id}]
            case dict() if _is_message(value):
                return self._read_message(fields_of(value))
            case dict():
                turns = self._take(fields := fields_of(value), role, _REPLIES)
                self._leave({} if turns else {name: fields})
                return turns
            case [first, _, *_] if name in ("choices", "candidates"):
                self._leave({f"{name} after the first": value})
                return self._turns(role, name, first)
            case [*pairs] if name == "history" and all(isinstance(pair, list) for pair in pairs):
                speakers = itertools.cycle(("user", "assistant"))
                texts = zip(speakers, itertools.chain(*pairs), strict=False)
                return [turn for who, text in texts for turn in self._turns(who, "", text)]
            case [_, *_] if all(isinstance(item, str) for item in value):
                return self._turns(role, name, "\n".join(value))
            case list() if any(isinstance(item, dict) for item in value):
                return [turn for item in value for turn in self._turns(role, name, item)]
        self._leave({name: value})
        return []

    def _read_message(self, fields: Fields) -> list[Message]:
        """OpenAI's form, Anthropic's or ShareGPT's. Results of tools become turns of their own."""
        role = fields.pop("role", None) or fields.pop("from", None)
        if isinstance(call := fields.get("function_call"), dict):
            fields["tool_calls"] = [_call(call)]
            del fields["function_call"]
        is_complete = fields.keys() & {*_CONTENTS, "tool_calls"}
        content = next((fields.pop(name) for name in _CONTENTS if _has(fields, [name])), "")
        if not (is_complete and isinstance(role, str)):
            raise ValueError(f'{self._place}: a message needs a "role" and a "content"')
        extras = {name: found for name in _MESSAGE_EXTRAS if (found := fields.pop(name, None))}
        self._leave(fields)
        results = []
        if isinstance(content, list):
            if calls := [_call(part) for part in content if _type_of(part) == "tool_use"]:
                extras["tool_calls"] = calls
            results = [part for part in content if _type_of(part) == "tool_result"]
            content = [part for part in content if _type_of(part) not in _TOOL_PARTS]
        own = [_message(role, self._text_of(content)) | extras] if content or not results else []
        return self._turns("tool", "content", results) + own

    def _text_of(self, content: Any) -> str:
        if not isinstance(content, list):
            return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
        texts = []
        for part in content:
            if isinstance(text := part.get("text") if isinstance(part, dict) else part, str):
                texts.append(text)
            else:
                self.unread[f"content of type {_type_of(part)}"] = None
        return "\n".join(texts)

    def _leave(self, fields: Fields) -> None:
        for name, value in fields.items():
            if value and isinstance(value, str | list | dict):
                self.unread[name] = None


def _has(fields: Fields, names: Iterable[str]) -> bool:
    return any(fields.get(name) not in (None, "", []) for name in names)


def _is_message(value: Any) -> bool:
    fields = fields_of(value)
    return "role" in fields or {"from", "value"} <= fields.keys()


def _is_turn(row: Any) -> bool:
    """A row's `role` may also be no speaker, but a label on its text."""
    fields = fields_of(row)
    speaker = str(fields.get("role", fields.get("from"))).strip().lower()
    return _is_message(row) and (speaker in _ROLES or not _has(fields, _FIELDS))


def _starts_another_chat(last: Message, turn: Message) -> bool:
    if turn["role"] == "system":
        return bool(last["role"] != "system")
    return bool(turn["role"] == last["role"] == "user")


def _as_document(turns: list[Message], is_chat: bool) -> Document:
    return Chat(turns) if is_chat or len(turns) != 1 else str(turns[0]["content"])


def _type_of(part: Any) -> str:
    return str(fields_of(part).get("type", "unknown"))


def _call(given: Fields) -> Fields:
    function = {"name": given.get("name"), "arguments": given.get("arguments", given.get("input"))}
    return {"id": given.get("call_id", given.get("id")), "type": "function", "function": function}


def _message(role: str, content: str) -> Message:
    role = role.strip().lower()
    return {"role": _ROLES.get(role, role), "content": content}
