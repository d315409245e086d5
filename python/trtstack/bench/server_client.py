"""Measures any OpenAI-compatible server."""

import contextlib
import json
import time
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from trtstack.bench.client import Exchange, is_chat, peak_resident_bytes
from trtstack.bench.workload import Prompt

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=600)
_FAILURES = (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError, AttributeError)


@contextlib.asynccontextmanager
async def connect(
    url: str, model: str | None, api_key: str | None, pid: int | None, ignore_eos: bool
) -> AsyncIterator["ServerClient"]:
    """`url` may end in /v1. With no `model`, it takes the first that the server lists."""
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    pool = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=pool, headers=headers, timeout=_TIMEOUT) as http:
        client = ServerClient(http, url, pid, ignore_eos)
        client.model = await client.first_model() if model is None else model
        yield client


class ServerClient:
    def __init__(self, http: aiohttp.ClientSession, url: str, pid: int | None, ignore_eos: bool):
        self._http = http
        self._api = url.rstrip("/").removesuffix("/v1") + "/v1"
        parts = urlsplit(self._api)
        self._shown = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        self.model, self._pid = "", pid  # a process of this machine, to read its peak memory
        self._fields = {"ignore_eos": True} if ignore_eos else {}
        try:
            self.peak_memory()
        except OSError:
            raise ValueError(f"--server-pid: there is no process {pid}") from None

    async def first_model(self) -> str:
        try:
            async with self._http.get(f"{self._api}/models") as reply:
                await _check(reply)
                return str((await reply.json())["data"][0]["id"])
        except _FAILURES as error:
            raise ValueError(
                f"{self._shown}/models lists no model ({error}): "
                "check the URL and --api-key, or give --model"
            ) from None

    async def ask(self, prompt: Prompt, max_tokens: int, exchange: Exchange) -> None:
        route, key = (
            ("chat/completions", "messages") if is_chat(prompt) else ("completions", "prompt")
        )
        body = {
            "model": self.model,
            key: prompt,
            "max_tokens": max_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
            **self._fields,
        }
        try:
            async with self._http.post(f"{self._api}/{route}", json=body) as reply:
                await _check(reply)
                async for line in reply.content:
                    if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                        _record(json.loads(line[5:]), exchange)
            if not exchange.output_tokens or not exchange.chunk_times:
                raise ValueError("the stream ended with no tokens or no usage")
        except _FAILURES as error:
            exchange.error = str(error) or type(error).__name__

    def describe(self) -> dict[str, Any]:
        return {"url": self._shown, "model": self.model}

    def peak_memory(self) -> dict[str, int]:
        return {} if self._pid is None else {"resident": peak_resident_bytes(self._pid)}


async def _check(reply: aiohttp.ClientResponse) -> None:
    if not reply.ok:
        raise ValueError(f"HTTP {reply.status}: {(await reply.text(errors='replace'))[:300]}")


def _record(chunk: dict[str, Any], exchange: Exchange) -> None:
    if "error" in chunk:
        raise ValueError(json.dumps(chunk["error"]))
    for choice in chunk.get("choices") or ():
        delta = choice.get("delta") or {}
        text = choice.get("text") or delta.get("content") or ""
        # A chat's first chunk may hold only the role, and any stream's last only the reason.
        is_output = text or any(value for name, value in delta.items() if name != "role")
        if is_output or (choice.get("finish_reason") and not exchange.chunk_times):
            exchange.chunk_times.append(time.perf_counter())
            exchange.text += text
    if usage := chunk.get("usage"):
        exchange.input_tokens = usage["prompt_tokens"]
        exchange.output_tokens = usage["completion_tokens"]
        details = usage.get("prompt_tokens_details") or {}
        exchange.cached_tokens = details.get("cached_tokens") or 0
