"""What a request's `model` may name."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from trtstack.frontend.metrics import Metrics
from trtstack.llm import LLM
from trtstack.serve.errors import ApiError


@dataclass(frozen=True)
class ServedModel:
    """One name. Several may share an engine, and then its metrics too."""

    name: str
    llm: LLM
    metrics: Metrics
    tasks: tuple[str, ...] = ("generate",)  # the `TASK` of each request that it takes


class Models:
    def __init__(self, llms: Mapping[str, LLM]) -> None:
        """An engine's first name is the label of its metrics."""
        self.engines: dict[LLM, Metrics] = {}
        self._by_name: dict[str, ServedModel] = {}
        self._created = int(time.time())
        for name, llm in llms.items():
            if llm not in self.engines:
                self.engines[llm] = Metrics(llm, name)
            self._by_name[name] = ServedModel(name, llm, self.engines[llm], (llm.engine.task,))

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._by_name.values())

    def find(self, name: str | None, task: str | None = None) -> ServedModel:
        """With no name, the first that can do the task. Raises 404 or 400."""
        if name and name not in self._by_name:
            raise ApiError(
                f"the model {name[:256]!r} does not exist: this server has "
                + ", ".join(map(repr, self._by_name)),
                status=404,
                param="model",
                code="model_not_found",
            )
        able = [model for model in self if task is None or task in model.tasks]
        if found := next((model for model in able if not name or model.name == name), None):
            return found
        if not able:
            raise ApiError(f"this server has no model that can {task}", param="model")
        raise ApiError(f"the model {name!r} cannot {task}: use {able[0].name!r}", param="model")

    def card(self, model: ServedModel) -> dict[str, Any]:
        return {
            "id": model.name,
            "object": "model",
            "created": self._created,
            "owned_by": "trtstack",
            "max_model_len": model.llm.limits.max_seq_len,
        }

    def failure(self, step_timeout: float) -> str | None:
        """Why one of the engines cannot serve, or None if all can."""
        for llm, metrics in self.engines.items():
            if (failure := llm.failure(step_timeout)) is not None:
                return f"{metrics.model}: {failure}" if len(self.engines) > 1 else failure
        return None
