"""Answers questions over a folder of text, with one server that embeds, reranks and chats.

trtstack serve HuggingFaceTB/SmolLM2-360M-Instruct sentence-transformers/all-MiniLM-L6-v2 \
    cross-encoder/ms-marco-MiniLM-L6-v2 --qformat int8
python examples/python/ask_folder.py docs "What does --drain-timeout do?"

No request names a model, so each goes to the engine that can serve it.
"""

import argparse
import json
import os
import sys
import textwrap
import urllib.error
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

PASSAGE_CHARACTERS = 600
BATCH = 64  # passages in one request
CANDIDATES = 20  # that the embeddings find, for the reranker
SOURCES = 3  # that the reranker keeps, for the chat model
CUT_TO_FIT = {"truncate_prompt_tokens": -1}  # for text with unusually many tokens


class Passage(NamedTuple):
    file: str
    text: str


def post(url: str, **body: Any) -> Any:
    headers = {"Authorization": f"Bearer {os.environ.get('TRTSTACK_API_KEY', 'none')}"}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    try:
        with urllib.request.urlopen(request) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        sys.exit(f"{url}: {error.read().decode(errors='replace')}")
    except urllib.error.URLError as error:
        sys.exit(f"cannot reach {url}: {error.reason}")


def passages_in(folder: Path) -> Iterator[Passage]:
    """Paragraphs, with long ones cut between words."""
    for path in sorted(folder.rglob("*")):
        if path.suffix in (".txt", ".md") and path.is_file():
            for paragraph in path.read_text("utf-8", errors="replace").split("\n\n"):
                for text in textwrap.wrap(paragraph, PASSAGE_CHARACTERS):
                    yield Passage(str(path.relative_to(folder)), text)


def embed(url: str, texts: list[str]) -> NDArray[np.float32]:
    """[texts, width], each of length 1."""
    rows = []
    for start in range(0, len(texts), BATCH):
        reply = post(f"{url}/v1/embeddings", input=texts[start : start + BATCH], **CUT_TO_FIT)
        rows += [item["embedding"] for item in reply["data"]]
    vectors = np.array(rows, np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors


def find(
    url: str, question: str, passages: list[Passage], vectors: NDArray[np.float32]
) -> list[Passage]:
    nearest = np.argsort(-(vectors @ embed(url, [question])[0]))[:CANDIDATES]
    documents = [passages[index].text for index in nearest]
    reply = post(
        f"{url}/v1/rerank", query=question, documents=documents, top_n=SOURCES, **CUT_TO_FIT
    )
    return [passages[nearest[result["index"]]] for result in reply["results"]]


def answer(url: str, question: str, sources: list[Passage]) -> str:
    context = "\n\n".join(source.text for source in sources)
    prompt = f"{context}\n\nUsing only the text above, answer this question: {question}"
    messages = [{"role": "user", "content": prompt}]
    reply = post(f"{url}/v1/chat/completions", messages=messages, temperature=0, max_tokens=128)
    return str(reply["choices"][0]["message"]["content"])


def main() -> None:
    parser = argparse.ArgumentParser(description="Answers questions over a folder of text.")
    parser.add_argument("folder", type=Path, help="its .txt and .md files are read")
    parser.add_argument("questions", nargs="+")
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="the server's address")
    arguments = parser.parse_args()

    passages = list(passages_in(arguments.folder))
    if not passages:
        parser.error(f"{arguments.folder} has no .txt or .md file with text")
    vectors = embed(arguments.url, [passage.text for passage in passages])
    for question in arguments.questions:
        sources = find(arguments.url, question, passages, vectors)
        files = ", ".join(dict.fromkeys(source.file for source in sources))
        print(f"Q: {question}\nA: {answer(arguments.url, question, sources)}\nFrom: {files}\n")


if __name__ == "__main__":
    main()
