"""Logits processors, with TensorRT-LLM's arguments."""

import abc
import importlib
import importlib.util
import inspect
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from trtstack.executor.options import Options, python_only

Processor: TypeAlias = Callable[..., object]
# From the C++ module, for each request: its id, flat logits, beams' tokens and client id.
_Batch: TypeAlias = list[tuple[int, Any, list[list[int]], int | None]]


class LogitsProcessor(abc.ABC):
    """Any callable with these arguments will do."""

    @abc.abstractmethod
    def __call__(
        self,
        req_id: int,
        logits: Any,
        token_ids: list[list[int]],
        stream_ptr: int | None,
        client_id: int | None,
    ) -> None:
        """Edits `logits`, of [1, beams, vocabulary], in place. `token_ids` include the prompt."""


class BatchedLogitsProcessor(abc.ABC):
    """The same, once a step for all the requests that ask for it."""

    @abc.abstractmethod
    def __call__(
        self,
        req_ids: list[int],
        logits: list[Any],
        token_ids: list[list[list[int]]],
        stream_ptr: int | None,
        client_ids: list[int | None],
    ) -> None: ...


@dataclass
class LogitsPostProcessorConfig(Options):
    """A request picks one by its `logits_post_processor_name`."""

    processor_map: Mapping[str, Processor] | None = None
    processor_batched: Processor | None = None
    replicate: bool = python_only(True)  # under either value, one call serves every rank


def run_processor(processor: Processor, ids: Any, logits: Any, *others: Any) -> None:
    """Raises for one whose work would be lost, as that of one in transformers' style would."""
    returned: Any = processor(ids, logits, *others)
    if inspect.iscoroutine(returned):
        returned.close()
        raise TypeError("it cannot be async")
    are_batches = isinstance(returned, list | tuple) and isinstance(logits, list)
    for new, given in zip(returned, logits, strict=False) if are_batches else [(returned, logits)]:
        is_alike = hasattr(new, "shape") and new.shape == getattr(given, "shape", None)
        if is_alike and new is not given and new.tolist() != given.tolist():
            raise TypeError("it returned new logits, but must edit the given ones in place")


class ProcessorCalls:
    """Wraps one executor's processors for the C++ module, which calls them on its own thread."""

    def __init__(self) -> None:
        self._thread: int | None = None  # while one runs

    def check_outside(self) -> None:
        if self._thread == threading.get_ident():
            raise RuntimeError("a logits processor cannot wait for the executor that runs it")

    def wrap_config(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        named, batched = fields["processor_map"] or {}, fields["processor_batched"]
        if not isinstance(named, Mapping) or not all(isinstance(name, str) for name in named):
            raise ValueError(f"processor_map must map names to processors, but is {named!r}")
        return {
            "processor_map": {name: self.wrap(processor) for name, processor in named.items()},
            "processor_batched": None if batched is None else self.wrap(batched, is_batched=True),
        }

    def wrap(
        self, processor: Processor, *, is_batched: bool = False
    ) -> Callable[[_Batch], bytes | None]:
        if not callable(processor):
            raise ValueError(f"a logits processor must be callable, and {processor!r} is not")
        # Such programs expect PyTorch's tensors, and some insist on a stream: 0 is the default one.
        torch = importlib.import_module("torch") if importlib.util.find_spec("torch") else None
        stream = 0 if torch and torch.cuda.is_available() else None
        as_tensor = torch.from_numpy if torch else lambda array: array

        def call(batch: _Batch) -> bytes | None:
            self._thread = threading.get_ident()
            try:
                ids, tokens, clients = ([entry[i] for entry in batch] for i in (0, 2, 3))
                logits = [as_tensor(flat.reshape(1, len(beams), -1)) for _, flat, beams, _ in batch]
                if is_batched:
                    run_processor(processor, ids, logits, tokens, stream, clients)
                else:
                    run_processor(processor, ids[0], logits[0], tokens[0], stream, clients[0])
            except BaseException as error:
                return f"{type(error).__name__}: {error}".encode(errors="replace")
            finally:
                self._thread = None
            return None

        return call
