"""TensorRT-LLM's config classes. `LLM` reads them by the table in `compat/engine_options.py`."""

import enum
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from trtstack import executor
from trtstack.compat.engine_options import (
    DRAFTS,
    ENGINE_OPTIONS,
    LORA_MODULES,
    RETENTION,
    TRANSFER,
)
from trtstack.executor.options import python_only

QuantAlgo = enum.StrEnum(  # type: ignore[misc]
    "QuantAlgo",
    {
        name: name
        for name in """
        NO_QUANT INT8 FP8 FP8_PER_CHANNEL_PER_TOKEN FP8_BLOCK_SCALES NVFP4 MIXED_PRECISION W8A16
        W4A16 W4A16_AWQ W4A8_AWQ W8A16_GPTQ W4A16_GPTQ W8A8_SQ_PER_CHANNEL W8A8_SQ_PER_TENSOR_PLUGIN
        W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN W8A8_SQ_PER_CHANNEL_PER_TENSOR_PLUGIN
        W8A8_SQ_PER_TENSOR_PER_TOKEN_PLUGIN W4A8_QSERVE_PER_GROUP W4A8_QSERVE_PER_CHANNEL
        """.split()  # noqa: SIM905
    },
)


class Config(SimpleNamespace):
    """Holds only the fields that were set. The others read as None, which is our default."""

    def __getattr__(self, name: str) -> None:
        if name not in ENGINE_OPTIONS:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Config":
        return cls(**fields)

    def to_dict(self) -> dict[str, Any]:
        return {k: v.to_dict() if isinstance(v, Config) else v for k, v in vars(self).items()}


class PluginConfig(Config):
    tokens_per_block: int | None = None


class BuildConfig(Config):
    max_seq_len: int | None = None
    max_batch_size: int | None = None
    max_num_tokens: int | None = None

    def __init__(self, **fields: Any) -> None:
        super().__init__(**{"plugin_config": PluginConfig(), **fields})


class QuantConfig(Config):
    def __init__(
        self, quant_algo: str | None = None, kv_cache_quant_algo: str | None = None, **fields: Any
    ) -> None:
        super().__init__(quant_algo=quant_algo, kv_cache_quant_algo=kv_cache_quant_algo, **fields)


class CalibConfig(Config):
    calib_batch_size: int | None = None
    calib_max_seq_length: int | None = None


@dataclass(kw_only=True)
class KvCacheConfig(executor.KvCacheConfig):
    """`LLM` gives these two to the build."""

    dtype: str | None = python_only(None)
    tokens_per_block: int | None = python_only(None)


def _config(name: str, **preset: str) -> type:
    def init(self: Config, *_unread: object, **fields: Any) -> None:
        vars(self).update(preset | fields)

    return type(name, (Config,), {"__init__": init})


def _refused(name: str, advice: str) -> type:
    """It can be imported, for a program that makes one only on request."""

    def init(*_: object, **__: object) -> None:
        raise ValueError(f"{name} is not supported: {advice}")

    return type(name, (), {"__init__": init})


_CLASSES = [
    *map(_config, ["BuildCacheConfig", "CudaGraphConfig", "DynamicBatchConfig", "MoeConfig"]),
    *map(_config, ["ExtendedRuntimePerfKnobConfig", "TorchCompileConfig"]),
    *map(_config, ["AttentionDpConfig", "LoraConfig"]),
    *(
        _config(f"{kind}DecodingConfig", decoding_type=kind)
        for kind in ("NGram", "DraftTarget", "Lookahead", "Auto", "Eagle", "Eagle3", "MTP")
    ),
    _refused("MedusaDecodingConfig", DRAFTS),
    type("LoraManager", (), {"LORA_MODULE_IDS": {name: i for i, name in enumerate(LORA_MODULES)}}),
    _refused("KvCacheRetentionConfig", RETENTION),
    _refused("DisaggregatedParams", TRANSFER),
]
OTHERS = {cls.__name__: cls for cls in _CLASSES}
