"""Reads a user's text, from a file or a folder, and names whatever it leaves out."""

import re
from collections.abc import Iterator
from pathlib import Path

from trtstack.quality.corpus.records import (
    COLUMNS,
    JSON_COLUMNS,
    ROLES,
    Chat,
    Document,
    RecordReader,
    read_transcript,
)
from trtstack.support.progress import Notice, show_notice
from trtstack.support.text_files import (
    JSON_SUFFIXES,
    UnknownFieldsError,
    format_suffix,
    json_values,
    read_text,
    table_rows,
)
from trtstack_builder.errors import listing

_TABLE_SUFFIXES = (".csv", ".tsv")
_SUFFIXES = (".txt", ".md", *JSON_SUFFIXES, *_TABLE_SUFFIXES)
_STARTS_AS_JSON = re.compile(r'\s*(\[\s*)*\{\s*"')


def read_documents(path: Path, notice: Notice = show_notice) -> list[Document]:
    """`path` is a file, or a folder of them. Raises ValueError if it holds no usable text."""
    if not path.exists():
        raise ValueError(f"{path} does not exist: give a local file, as no data set is downloaded")
    notes: list[str] = []
    found = _read_folder(path, notes) if path.is_dir() else _read_file(path, notes)
    if not (documents := [document for document in found if document]):
        raise ValueError("; ".join([f"{path} holds no text", *notes]))
    for note in notes:
        notice(note)
    return documents


def sources_of(path: Path) -> list[Path]:
    """The folder and the files that `read_documents` reads. A pipe's mode tells nothing."""
    if path.is_dir():
        return [path, *filter(_is_text, _files_in(path, ()))]
    return [path] if path.is_file() else []


def _is_text(file: Path) -> bool:
    return file.is_file() and format_suffix(file) in _SUFFIXES


def _read_folder(folder: Path, notes: list[str]) -> list[Document]:
    documents, others = [], []
    # A data set's card comes last, or a long one would be all that the first windows hold.
    for file in sorted(_files_in(folder, ()), key=lambda file: file.stem.lower() == "readme"):
        if not _is_text(file):
            others.append(str(file.relative_to(folder)))
            continue
        try:
            documents += _read_file(file, notes)
        except UnknownFieldsError as error:  # a data set's folder has its metadata too
            notes.append(f"skipped {error}")
    if others:
        notes.append(f"skipped {listing(others)} in {folder}: not a {', '.join(_SUFFIXES)} file")
    return documents


def _files_in(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """All that are not hidden, in order of name. A link may lead back to a folder `above`."""
    if any(map(folder.samefile, above)):
        return
    for path in sorted(path for path in folder.iterdir() if not path.name.startswith(".")):
        yield from _files_in(path, (*above, folder)) if path.is_dir() else [path]


def _read_file(path: Path, notes: list[str]) -> list[Document]:
    text, suffix = read_text(path), format_suffix(path)
    if suffix in _TABLE_SUFFIXES:
        records = table_rows(text, path, COLUMNS, JSON_COLUMNS)
    elif suffix in JSON_SUFFIXES or _STARTS_AS_JSON.match(text):
        records = json_values(text, path)
    else:
        return [read_transcript(text)]
    reader = RecordReader()
    documents = reader.read(list(records))
    if reader.unread:
        notes.append(f"skipped these fields of {path}: {', '.join(reader.unread)}")
    turns = (turn for document in documents if isinstance(document, Chat) for turn in document)
    if odd := sorted({turn["role"] for turn in turns} - set(ROLES)):
        notes.append(f"{path} has roles that a chat template may skip: {listing(odd)}")
    return documents
