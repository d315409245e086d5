"""What a request's `model` may name."""

import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from trtstack.frontend.metrics import Metrics
from trtstack.llm import LLM, LoRARequest
from trtstack.serve.errors import ApiError

_MOST_NAMED = 16  # in a message


@dataclass(frozen=True)
class ServedModel:
    """One name. Several may share an engine, and then its metrics too."""

    name: str
    llm: LLM
    metrics: Metrics
    tasks: tuple[str, ...] = ("generate",)  # the `TASK` of each request that it takes
    lora_request: LoRARequest | None = None
    parent: str | None = None  # an adapter's engine


class Models:
    def __init__(self, llms: Mapping[str, LLM]) -> None:
        """An engine's first name is the label of its metrics."""
        self.engines: dict[LLM, Metrics] = {}
        self._by_name: dict[str, ServedModel] = {}
        self._changing = threading.Lock()  # a change replaces the dict, so readers need no lock
        self._created = int(time.time())
        for name, llm in llms.items():
            if llm not in self.engines:
                self.engines[llm] = Metrics(llm, name)
            self._by_name[name] = ServedModel(name, llm, self.engines[llm], (llm.engine.task,))

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._by_name.values())

    def __len__(self) -> int:
        return len(self._by_name)

    def add_adapter(
        self, base: ServedModel, adapter: LoRARequest, *, may_replace: bool
    ) -> ServedModel:
        model = replace(
            base, name=adapter.name, lora_request=adapter, parent=base.parent or base.name
        )
        with self._changing:
            old = self._by_name.get(model.name)
            if old is not None and not (may_replace and old.lora_request):
                raise ApiError(f"there is already a model {model.name!r}", param="lora_name")
            self._by_name = self._by_name | {model.name: model}
        return model

    def remove_adapter(self, name: str) -> None:
        with self._changing:
            if self.find(name).lora_request is None:
                raise ApiError(f"the model {name!r} is not an adapter", param="lora_name")
            self._by_name = {key: model for key, model in self._by_name.items() if key != name}

    def find(self, name: str | None, task: str | None = None) -> ServedModel:
        """With no name, the first that can do the task. Raises 404 or 400."""
        if (named := self._by_name.get(name or "")) and task in (None, *named.tasks):
            return named
        if name and not named:
            names = list(self._by_name)
            raise ApiError(
                f"the model {name[:256]!r} does not exist: this server has "
                + ", ".join(map(repr, names[:_MOST_NAMED]))
                + f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED),
                status=404,
                param="model",
                code="model_not_found",
            )
        able = [model for model in self if task is None or task in model.tasks]
        if able and not name:
            return able[0]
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
        } | ({"parent": model.parent} if model.parent else {})

    def failure(self, step_timeout: float) -> str | None:
        """Why one of the engines cannot serve, or None if all can."""
        for llm, metrics in self.engines.items():
            if (failure := llm.failure(step_timeout)) is not None:
                return f"{metrics.model}: {failure}" if len(self.engines) > 1 else failure
        return None
