"""What differs in the build of an engine that embeds or scores."""

from dataclasses import replace

import onnx_ir as ir
from tokenizers import Tokenizer

from trtstack_builder.checkpoint.pooling import CLASSIFIER, Pooling, architecture_of, read_pooling
from trtstack_builder.checkpoint.source import Source
from trtstack_builder.checkpoint.templates import DEFAULT
from trtstack_builder.checkpoint.tokenizer import TextAssets, read_text_assets
from trtstack_builder.engine.engine_file import Json
from trtstack_builder.errors import BuildError
from trtstack_builder.models.network import Dimensions
from trtstack_builder.operations.encoder_attention import EncoderAttention
from trtstack_builder.options import BuildOptions
from trtstack_builder.targets.target import Precision

# The prompt of Qwen3-Reranker's model card, which its first releases have in no file.
_QWEN3_RERANKER = """\
{%- macro said(role) -%}
{{- messages | selectattr("role", "eq", role) | map(attribute="content") | join -}}
{%- endmacro -%}
<|im_start|>system
Judge whether the Document meets the requirements based on the Query and the Instruct provided. \
Note that the answer can only be "yes" or "no".<|im_end|>
<|im_start|>user
<Instruct>: {{ said("system") or \
"Given a web search query, retrieve relevant passages that answer the query" }}
<Query>: {{ said("query") }}
<Document>: {{ said("document") }}<|im_end|>
<|im_start|>assistant
{{ "<think>\\n\\n</think>\\n\\n" }}"""
_LEAST_ENCODER_TOKENS = 512  # in a step


def find_pooling(source: Source, options: BuildOptions) -> tuple[Pooling | None, str | None]:
    """Also a chat template to take the checkpoint's place."""
    pooling = read_pooling(source, options.task)
    is_headless = pooling and pooling.task == "score" and not pooling.answers
    if not (pooling and is_headless) or architecture_of(source.config).endswith(CLASSIFIER):
        return pooling, None
    if source.config.get("model_type") != "qwen3":
        raise BuildError(
            "--task score needs a classifier, a LogitScore in modules.json, or Qwen3-Reranker"
        )
    text = read_text_assets(source, source.config.size("vocab_size"), lambda notice: None)
    definition = text.files.get("tokenizer.json")
    tokenizer = Tokenizer.from_buffer(definition) if definition else None
    yes, no = (tokenizer.token_to_id(word) if tokenizer else None for word in ("yes", "no"))
    if yes is None or no is None:
        raise BuildError("--task score needs a tokenizer that has the tokens 'yes' and 'no'")
    return replace(pooling, answers=(yes, no), chat={}), _QWEN3_RERANKER


def with_pooling_files(text: TextAssets, pooling: Pooling, template: str | None) -> TextAssets:
    files = text.files | ({DEFAULT: template.encode()} if template else {})
    return replace(text, files=files, sources=[*text.sources, *pooling.sources])


def check_pooling_options(options: BuildOptions, dims: Dimensions) -> None:
    if options.target == "tensorrt":
        raise BuildError("the tensorrt target can neither embed nor score: use --target cuda")
    lacking = {
        "recurrent layers": dims.recurrent is not None,
        "--tp-size": options.tp_size > 1,
        "--fp8-head": options.fp8_head,
        "--draft-head": options.draft_head is not None,
        "--mtp": options.mtp,
        f"--qformat {options.qformat}": options.needs_calibration,
        "--kv-cache-dtype": dims.is_encoder and options.kv_cache_dtype != "auto",
    }
    if names := [name for name, is_asked in lacking.items() if is_asked]:
        raise BuildError(f"a model that embeds or scores cannot be built with {names[0]}")


def pooling_limits(limits: Json, options: BuildOptions, dims: Dimensions, how: Pooling) -> Json:
    """The checkpoint's own length is the default. An encoder takes a whole text in one step."""
    length = options.max_seq_len or min(how.max_length or dims.max_positions, dims.max_positions)
    limits = limits | {"max_seq_len": length}
    if not dims.is_encoder:
        return limits
    if (options.max_num_tokens or length) < length:
        raise BuildError(f"an encoder needs a --max-num-tokens of its --max-seq-len, {length}")
    usual = max(limits["max_num_tokens"], length, _LEAST_ENCODER_TOKENS)
    return limits | {"max_num_tokens": options.max_num_tokens or usual}


def round_attention(graph: ir.Graph, precision: Precision) -> None:
    """Where a decoder would get an int16 cache."""
    for node in EncoderAttention.all_in(graph) if precision.prefers_int16_cache else ():
        node.in_int16 = 1
