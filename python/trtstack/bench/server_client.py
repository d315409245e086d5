"""Measures any OpenAI-compatible server."""

import contextlib
import json
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from trtstack.bench.client import Exchange, is_chat, peak_resident_bytes
from trtstack.bench.workload import Prompt

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=600)
_FAILURES = (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError, AttributeError)


@dataclass(frozen=True)
class Server:
    url: str  # with or without /v1
    model: str | None  # None: the first that it lists
    api_key: str | None = field(repr=False)
    pid: int | None  # on this machine, to read its peak memory


@contextlib.asynccontextmanager
async def connect(server: Server, ignore_eos: bool) -> AsyncIterator["ServerClient"]:
    headers = {"Authorization": f"Bearer {server.api_key}"} if server.api_key else {}
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(
        connector=connector, headers=headers, timeout=_TIMEOUT
    ) as http:
        client = ServerClient(http, server, ignore_eos)
        await client.find_model()
        yield client


class ServerClient:
    def __init__(self, http: aiohttp.ClientSession, server: Server, ignore_eos: bool) -> None:
        self._http = http
        self._api = server.url.rstrip("/").removesuffix("/v1") + "/v1"
        parts = urlsplit(self._api)
        self._shown = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        self._model, self._pid = server.model, server.pid
        self._fields = {"ignore_eos": True} if ignore_eos else {}
        try:
            self.peak_memory()
        except OSError:
            raise ValueError(f"--server-pid: there is no process {server.pid}") from None

    async def find_model(self) -> None:
        if self._model is not None:
            return
        try:
            async with self._http.get(f"{self._api}/models") as reply:
                await _check(reply)
                self._model = (await reply.json())["data"][0]["id"]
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
            "model": self._model,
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
        return {"url": self._shown, "model": self._model}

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
        exchange.cached_tokens = (usage.get("prompt_tokens_details") or {}).get(
            "cached_tokens"
        ) or 0
