"""An engine's config.json, in TensorRT-LLM's layout where that has the field."""

from importlib.metadata import version
from pathlib import Path

from trtstack_builder.engine import directory
from trtstack_builder.engine.engine_file import FORMAT_VERSION, Json
from trtstack_builder.importers.scheme import Scheme
from trtstack_builder.options import BuildOptions
from trtstack_builder.pipeline.prepare import PreparedBuild
from trtstack_machine.text_hashes import dump_config


def write_config(folder: Path, config: Json) -> None:
    (folder / directory.CONFIG_NAME).write_text(dump_config(config))


def describe_engine(prepared: PreparedBuild, files: Json, origin: Json) -> Json:
    """`origin` has further entries for `source`."""
    options, dims, head = prepared.options, prepared.dims, prepared.head
    gathers = ("gather_context_logits", "gather_generation_logits")
    limits = ("max_seq_len", "max_batch_size", "max_num_tokens")
    return {
        "format": directory.FORMAT_NAME,
        "format_version": FORMAT_VERSION,
        "version": version("trtstack"),
        "target": options.target,
        "source": {
            "model": prepared.source.model,
            "revision": prepared.source.commit,
            "random_weights": options.random_weights,
            **origin,
        },
        "pretrained_config": {
            "architecture": prepared.architecture,
            "dtype": prepared.precision.dtype,
            "vocab_size": dims.vocab_size,
            "hidden_size": dims.hidden_size,
            "num_hidden_layers": dims.num_layers,
            "num_attention_heads": dims.num_heads,
            "num_key_value_heads": dims.num_kv_heads,
            "head_size": dims.head_size,
            "max_position_embeddings": dims.max_positions,
            "mapping": _describe_mapping(prepared),
            "quantization": _describe_quantization(prepared.scheme, options),
        },
        **({"draft_head": {"kind": head.kind, "source": head.name}} if head else {}),
        "eos_token_ids": prepared.text.eos_token_ids,
        "sampling_defaults": prepared.text.sampling_defaults,
        **({"pooling": prepared.pooling.stored()} if prepared.pooling else {}),
        **({"images": prepared.tower.settings} if prepared.tower else {}),
        "build_config": prepared.limits | {n: True for n in gathers if getattr(options, n)},
        "given_limits": {name: getattr(options, name) is not None for name in limits},
        "files": files,
    }


def _describe_mapping(prepared: PreparedBuild) -> Json:
    ranks = prepared.options.tp_size
    mapping = {"world_size": ranks, "tp_size": ranks, "pp_size": 1}
    if prepared.dims.num_experts:
        by_expert = len({share.experts for share in prepared.shares})
        mapping |= {"moe_tp_size": ranks // by_expert, "moe_ep_size": by_expert}
    return mapping


def _describe_quantization(scheme: Scheme | None, options: BuildOptions) -> Json:
    fields = {
        "quant_algo": None if options.qformat == "full_prec" else options.qformat,
        "kv_cache_quant_algo": None if options.kv_cache_dtype == "auto" else options.kv_cache_dtype,
    }
    if scheme is not None:
        fields |= {"quant_algo": scheme.qformat, "quant_method": scheme.method}
    return fields
