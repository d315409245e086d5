"""`ModelRunnerCpp`: a batch of token ids in, padded tensors out."""

import dataclasses
import os
import queue
import sys
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from trtstack.compat.request_options import SAMPLING_OPTIONS
from trtstack.compat.rules import Table, Translation, refused, same_as
from trtstack.executor import LoraConfig, OutputConfig, Request, Result, SamplingConfig
from trtstack.llm import LLM, LoRARequest, RequestError
from trtstack.llm.dispatcher import Event

_OPTIONS: Table = {
    **SAMPLING_OPTIONS,
    **dict.fromkeys(["num_beams", "beam_width"], same_as("beam_width")),
    **refused("logits_processor", "give from_dir a logits_processor_map, and use its names"),
}


class ModelRunnerCpp:
    """Given PyTorch's tensors, it returns such tensors, on their device. Otherwise, NumPy's."""

    max_prompt_embedding_table_size = 0
    remove_input_padding = True

    def __init__(self, llm: LLM, max_seq_len: int | None = None) -> None:
        self._llm = llm
        self._adapters: dict[str, LoraConfig | None] = {"-1": None}  # by their uids
        model, build = llm.engine.config["pretrained_config"], llm.engine.config["build_config"]
        self.max_batch_size = llm.limits.max_batch_size
        self.max_beam_width = llm.limits.max_beam_width
        self.max_seq_len = min(max_seq_len or sys.maxsize, llm.limits.max_seq_len)
        self.max_sequence_length = self.max_input_len = self.max_seq_len
        self.vocab_size = self.vocab_size_padded = llm.limits.vocab_size
        self.hidden_size, self.num_layers = model["hidden_size"], model["num_hidden_layers"]
        self.num_heads = model["num_attention_heads"]
        self.gather_context_logits = bool(build.get("gather_context_logits"))
        self.gather_generation_logits = bool(build.get("gather_generation_logits"))

    @classmethod
    def from_dir(
        cls,
        engine_dir: str | os.PathLike[str],
        *,
        rank: int = 0,
        max_input_len: int | None = None,
        max_output_len: int | None = None,
        max_attention_window_size: int | list[int] | None = None,
        gather_generation_logits: bool = False,
        enable_chunked_context: bool = True,  # always: no result depends on it
        lookahead_config: object = None,  # nor on this
        lora_dir: str | Sequence[str] | None = None,
        **options: Any,
    ) -> Self:
        """Other keywords are those of `LLM`."""
        if rank != 0:
            raise ValueError("one process runs every rank: start it without mpirun")
        longest = max_input_len + max_output_len if max_input_len and max_output_len else None
        runner = cls(LLM(engine_dir, skip_tokenizer_init=True, **options), longest)
        runner.gather_generation_logits |= gather_generation_logits
        runner._check_windows(max_attention_window_size, runner.max_seq_len)
        for uid, path in enumerate([lora_dir] if isinstance(lora_dir, str) else lora_dir or ()):
            runner._llm.check_adapter(adapter := LoRARequest(str(uid), uid, path))
            runner._adapters[adapter.name] = adapter.to_lora_config()
        return runner

    def _adapters_of(self, uids: Sequence[object] | None, count: int) -> list[LoraConfig | None]:
        """A uid for each prompt, or one for all."""
        if uids and len(uids) not in (1, count):
            raise ValueError(f"lora_uids has {len(uids)} entries for {count} prompts")
        if unknown := set(map(str, uids or ())) - self._adapters.keys():
            raise ValueError(f"lora_uids has {min(unknown)}, which is no index into lora_dir")
        adapters = [self._adapters[str(uid)] for uid in uids or ["-1"]]
        return adapters * (count // len(adapters))

    def _check_windows(self, windows: int | list[int] | None, longest: int) -> None:
        if windows:
            self._llm.engine.check_windows(np.ravel(windows).tolist(), longest)

    @property
    def dtype(self) -> Any:
        import torch

        return getattr(torch, self._llm.engine.config["pretrained_config"]["dtype"])

    def generate(
        self,
        batch_input_ids: Sequence[Any],
        *,
        sampling_config: SamplingConfig | SimpleNamespace | None = None,
        streaming: bool = False,
        **given: Any,
    ) -> Any:
        """Gives `output_ids`, of [prompt, sequence, max_seq_len]: prompt, output, then `end_id`.

        With `return_dict`, a dict of that and of what else is asked for. With `streaming`, a
        generator of such results. Keywords override the fields of `sampling_config`.
        """
        fields = {**vars(sampling_config or SimpleNamespace()), **given}
        options = Translation(_OPTIONS).read(fields)
        batch = self._batch(batch_input_ids, options, streaming)
        return self._run(batch) if streaming else list(self._run(batch))[-1]

    def _batch(self, inputs: Sequence[Any], options: dict[str, Any], streaming: bool) -> "_Batch":
        prompts = [ids.tolist() if hasattr(ids, "tolist") else list(ids) for ids in inputs]
        if not prompts:
            raise ValueError("batch_input_ids is empty")
        max_tokens, end_id = options.pop("max_tokens", 1), options.pop("end_id", None)
        if (longest := max(map(len, prompts))) + max_tokens > self.max_seq_len:
            raise RuntimeError(
                f"a prompt of {longest} tokens and {max_tokens} new ones exceed the limit of "
                f"{self.max_seq_len}"
            )
        self._check_windows(options.pop("max_attention_window_size", None), longest + max_tokens)
        wanted = {
            "sequence_lengths": options.pop("output_sequence_lengths", False),
            "log_probs": options.pop("output_log_probs", False),
            "cum_log_probs": options.pop("output_cum_log_probs", False),
            "context_logits": self.gather_context_logits,
            "generation_logits": options.pop("output_generation_logits", False)
            or self.gather_generation_logits,
        }
        as_dict = options.pop("return_dict", False)
        keys = [name for name, is_wanted in wanted.items() if is_wanted] if as_dict else None
        output = OutputConfig(
            return_log_probs=wanted["log_probs"] or wanted["cum_log_probs"],
            return_context_logits=as_dict and wanted["context_logits"],
            return_generation_logits=as_dict and wanted["generation_logits"],
            exclude_input_from_output=True,
        )
        words = [options.pop(name, None) for name in ("stop_words_list", "bad_words_list")]
        rows = [[None] * len(prompts) if each is None else each for each in words]
        if any(not isinstance(each, list) or len(each) != len(prompts) for each in rows):
            raise ValueError("stop words and bad words are a list of token lists for each prompt")
        names = options.pop("logits_processor_names", None) or [None] * len(prompts)
        if not isinstance(names, list | tuple) or len(names) != len(prompts):
            raise ValueError("logits_processor_names must have a name, or None, for each prompt")
        adapters = self._adapters_of(options.pop("lora_uids", None), len(prompts))
        pad_id = options.pop("pad_id", 0)
        options.pop("return_all_generated_tokens", None)  # every result has them all
        common = Request([], max_tokens, streaming=streaming, end_id=end_id, output_config=output)
        requests = [
            dataclasses.replace(
                common,
                input_token_ids=prompt,
                sampling_config=_sampling(options, index, len(prompts)),
                stop_words=stop,
                bad_words=bad,
                logits_post_processor_name=names[index],
                lora_config=adapters[index],
            )
            for index, (prompt, stop, bad) in enumerate(zip(prompts, *rows, strict=True))
        ]
        for request in requests:
            request.return_all_generated_tokens = request.sampling_config.beam_width > 1
        padding = pad_id if end_id is None else end_id
        return _Batch(requests, keys, self.max_seq_len, padding, _converter_like(inputs[0]))

    def _run(self, batch: "_Batch") -> Iterator[Any]:
        events: queue.SimpleQueue[tuple[int, Event]] = queue.SimpleQueue()
        jobs, unfinished = [], len(batch.requests)
        try:
            for index, request in enumerate(batch.requests):
                jobs.append(self._llm.submit(request, lambda e, i=index: events.put((i, e))))  # type: ignore[misc]
            while unfinished:
                index, event = events.get()
                if isinstance(event, RequestError):
                    raise RuntimeError(f"prompt {index}: {event}")
                batch.add(index, event.result)
                unfinished -= event.finished
                if not unfinished or (
                    batch.requests[0].streaming and events.empty() and batch.is_whole
                ):
                    yield batch.outputs()
        finally:
            for job in jobs:
                job.cancel()


class _Batch:
    """The results so far, as arrays of [prompt, sequence, ...]."""

    def __init__(
        self,
        requests: list[Request],
        keys: list[str] | None,  # None: `output_ids` alone, and in no dict
        width: int,
        padding: int,
        convert: Callable[[NDArray[Any]], Any],
    ) -> None:
        self.requests, self._keys, self._convert = requests, keys, convert
        self.is_whole = True  # not between two beams of one step
        configs = [request.sampling_config for request in requests]
        self._counts = [config.num_return_sequences or config.beam_width for config in configs]
        shape = (len(requests), max(self._counts))
        self._padding = padding
        self._steps = (*shape, requests[0].max_tokens)
        self._context: dict[int, NDArray[np.float32]] = {}
        self._arrays: dict[str, NDArray[Any]] = {
            "output_ids": np.full((*shape, width), padding, np.int32),
            "sequence_lengths": np.zeros(shape, np.int32),
            "log_probs": np.zeros(self._steps, np.float32),
            "cum_log_probs": np.zeros(shape, np.float32),
        }
        for index, request in enumerate(requests):
            length = len(request.input_token_ids)
            self._arrays["output_ids"][index, :, :length] = request.input_token_ids
            self._arrays["sequence_lengths"][index] = length

    def add(self, index: int, result: Result) -> None:
        arrays, row = self._arrays, (index, result.sequence_index)
        [tokens] = result.output_token_ids
        if result.beam_score is not None:  # it replaces what was there
            self.is_whole = result.sequence_index == self._counts[index] - 1
            self._clear(*row)
        start = int(arrays["sequence_lengths"][row])
        arrays["output_ids"][row][start : start + len(tokens)] = tokens
        arrays["sequence_lengths"][row] += len(tokens)
        if (log_probs := result.log_probs) and result.cum_log_probs:
            arrays["log_probs"][row][: len(log_probs[0])] = log_probs[0]
            arrays["cum_log_probs"][row] = result.cum_log_probs[0]
        if result.context_logits is not None:
            self._context[index] = result.context_logits
        if (logits := result.generation_logits) is not None:
            if "generation_logits" not in arrays:
                arrays["generation_logits"] = np.zeros((*self._steps, logits.shape[-1]), np.float32)
            step = start - len(self.requests[index].input_token_ids)
            arrays["generation_logits"][row][step : step + logits.shape[1]] = logits[0]

    def _clear(self, index: int, sequence: int) -> None:
        length = len(self.requests[index].input_token_ids)
        self._arrays["output_ids"][index, sequence, length:] = self._padding
        self._arrays["sequence_lengths"][index, sequence] = length
        for name in self._arrays.keys() & {"log_probs", "generation_logits"}:
            self._arrays[name][index, sequence] = 0

    def outputs(self) -> Any:
        def copy_of(name: str) -> Any:
            if name == "context_logits":  # a list, of [prompt tokens, vocabulary]
                return [self._convert(self._context[i].copy()) for i in sorted(self._context)]
            return self._convert(self._arrays[name].copy()) if name in self._arrays else None

        if self._keys is None:
            return copy_of("output_ids")
        return {name: copy_of(name) for name in ("output_ids", *self._keys)}


def _sampling(options: dict[str, Any], index: int, count: int) -> SamplingConfig:
    """For one of `count` prompts. A list or a tensor has a value for each, or one for all."""
    fields: dict[str, Any] = {}
    for name, given in options.items():
        value = given.tolist() if hasattr(given, "tolist") else given
        if isinstance(value, list) and name != "n":
            if len(value) not in (1, count):
                raise ValueError(f"{name} has {len(value)} values for {count} prompts")
            value = value[index % len(value)]
        if not (name == "top_p" and value == 0):  # how these runners spell None
            fields["num_return_sequences" if name == "n" else name] = value
    return SamplingConfig(**fields)


def _converter_like(given: Any) -> Callable[[NDArray[Any]], Any]:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(given, torch.Tensor):
        return lambda array: array
    return lambda array: torch.from_numpy(array).to(given.device)
