"""`trtstack run`: answer one prompt, or chat."""

import contextlib
import functools
import io
import json
import sys
from dataclasses import dataclass, field, replace
from typing import Any

import click

from trtstack.cli import report_error
from trtstack.cli.options import option
from trtstack.cli.runtime_options import RuntimeOptions, model_options, runtime_options
from trtstack.llm import LLM, LoRARequest, RequestError, SamplingParams

_RANDOM_SAMPLING_OPTIONS = ("top_k", "top_p", "min_p", "seed")
_note = functools.partial(click.echo, err=True)


@click.command()
@click.argument("engine_or_model")
@click.argument("prompt", required=False)
@option("--raw", "Continue the text as it is, with no chat template.", is_flag=True)
@option("--system", "The system message.", metavar="TEXT")
@option("--max-tokens", "The longest answer.", "--max_output_len", default=512, show_default=True)
@option(
    "--temperature",
    "0 is greedy.  [default: 0, or the model's own with --top-k, --top-p, --min-p or --seed]",
    type=float,
)
@option("--top-k", "Sample from this many of the likeliest tokens.", type=int)
@option("--top-p", "Sample from this share of the probability.", type=float)
@option("--min-p", "Drop tokens this much below the likeliest.", type=float)
@option("--seed", "Makes sampling repeatable.", "--random_seed", type=int)
@option("--repetition-penalty", "Above 1 discourages repeats.", type=float)
@option("--no-repeat-ngram-size", "Never repeat this many tokens in a row.", type=int)
@option("--beam-width", "Search this many beams, and print the best.", "--num_beams", type=int)
@option("--length-penalty", "Above 0 favours longer beams.", type=float)
@option("--early-stopping", "TensorRT-LLM's.", type=int, hidden=True)
@option("--stop", "End the answer here. May be repeated.", metavar="TEXT", multiple=True)
@option("--lora", "Answer with this LoRA adapter: a PEFT folder.", metavar="DIR")
@model_options
@runtime_options
def command(
    engine_or_model: str,
    prompt: str | None,
    raw: bool,
    system: str | None,
    lora: str | None,
    model_keywords: dict[str, Any],
    runtime: RuntimeOptions,
    **options: Any,
) -> None:
    """Stream an answer to PROMPT, or to piped input. With neither, chat.

    A model (a hub name or a checkpoint folder) is built into the cache folder on first use.
    """
    given = {name: value for name, value in options.items() if value is not None}
    if (beam_width := given.pop("beam_width", 1)) != 1:
        given |= {"use_beam_search": True, "best_of": beam_width}
    SamplingParams(**given)  # a mistake shows before the engine loads
    if raw and system is not None:
        raise click.UsageError("--system needs the chat template, which --raw turns off")
    if prompt is None and not sys.stdin.isatty():
        prompt = _read_piped_prompt()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model can write what the locale cannot

    with LLM(engine_or_model, **model_keywords, **runtime.llm_keywords()) as llm:
        if llm.tokenizer is None:
            raise ValueError(f"{engine_or_model} has no tokenizer, so it serves token ids only")
        if not raw and not llm.tokenizer.has_chat_template:
            if system is not None:
                raise ValueError(f"--system needs a chat template, and {engine_or_model} has none")
            _note("This model has no chat template, so it continues the text.")
            raw = True
        adapter = None if lora is None else LoRARequest(lora, 0, lora)
        conversation = _Conversation(llm, _sampling_params(llm, given), raw, system, adapter)
        if prompt is None:
            _chat(conversation)
        else:
            conversation.answer(prompt)


@dataclass
class _Conversation:
    llm: LLM
    params: SamplingParams
    raw: bool  # each prompt stands alone
    system: str | None
    adapter: LoRARequest | None
    turns: list[dict[str, str]] = field(default_factory=list)

    def answer(self, text: str) -> None:
        """Prints the answer as it comes. What was printed joins the history, even if cut short."""
        question = {"role": "user", "content": text}
        opening = [] if self.system is None else [{"role": "system", "content": self.system}]
        prompt = text if self.raw else self.llm.chat_prompt([*opening, *self.turns, question])
        answer, length = "", 0
        try:
            stream = self.llm.stream(prompt, self.params, lora_request=self.adapter)
            with contextlib.closing(stream):
                for delta in stream:
                    output = delta.outputs[0]
                    answer += output.text
                    length += len(output.token_ids)
                    print(output.text, end="", flush=True)
        finally:
            if length:
                self.turns += [question, {"role": "assistant", "content": answer}]
                print(end="" if answer.endswith("\n") else "\n", flush=True)
        if output.finish_reason == "length":
            limit = "--max-tokens" if length == self.params.max_tokens else "the engine's context"
            _note(f"Stopped after {length} tokens, the limit of {limit}.")


def _chat(conversation: _Conversation) -> None:
    _note("Ctrl-C stops an answer, /clear forgets the conversation, Ctrl-D quits.")
    while (line := _read_line()) is not None:
        if line.strip() == "/clear":
            conversation.turns.clear()
        elif line.strip():
            try:
                conversation.answer(line)
            except RequestError as error:
                report_error(str(error))
            except KeyboardInterrupt:
                continue


def _read_line() -> str | None:
    try:
        if not sys.stdout.isatty():
            click.echo("> ", nl=False, err=True)
            return input()
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (gives input() line editing and history)
        return input("> ")
    except EOFError:
        click.echo(err=True)
        return None


def _read_piped_prompt() -> str:
    data = sys.stdin.buffer.read()
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        raise ValueError(f"the input is not UTF-8 text (see byte {error.start})") from None
    if not text.strip():
        raise click.UsageError("there is no prompt: give one as an argument, or pipe one in")
    return text.removesuffix("\n")


def _sampling_params(llm: LLM, given: dict[str, Any]) -> SamplingParams:
    if given.get("temperature") or any(name in given for name in _RANDOM_SAMPLING_OPTIONS):
        return replace(llm.get_default_sampling_params(), **given)
    return replace(SamplingParams(**given), temperature=0)
