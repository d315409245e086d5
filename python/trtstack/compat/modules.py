"""TensorRT-LLM's module paths, so that a program changes only the package's name."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_MODULES = {
    "bindings": "executor",
    "bindings.executor": "executor",
    "bindings.executor.kv_cache": "executor.kv_cache",
    "runtime.model_runner": "runtime",
    "runtime.model_runner_cpp": "runtime",
    "logger": "runtime.scripts:logger",
    "profiler": "runtime.scripts:timers",
    **dict.fromkeys(["_utils", "builder", "version", "models.convert_utils"], "runtime.scripts"),
    **dict.fromkeys(["_tensorrt_engine", "hlapi", "sampling_params", "plugin"], "llmapi"),
    **dict.fromkeys(["lora_manager", "lora_helper", "disaggregated_params", "hlapi.llm"], "llmapi"),
    **dict.fromkeys(["llmapi.llm", "llmapi.llm_args", "llmapi.llm_utils"], "llmapi"),
    **dict.fromkeys(["models", "models.modeling_utils"], "llmapi"),
    **dict.fromkeys(["quantization", "quantization.mode", "inputs", "inputs.data"], "llmapi"),
}
# What `tensorrt_llm.executor` has, and ours is too low a layer to import.
FROM_EXECUTOR = {
    "CompletionOutput": "llm:CompletionOutput",
    "GenerationResult": "llm:RequestFuture",
    "DynamicBatchConfig": "llmapi:DynamicBatchConfig",
    "ExtendedRuntimePerfKnobConfig": "llmapi:ExtendedRuntimePerfKnobConfig",
    "LoRARequest": "llm:LoRARequest",
    **dict.fromkeys(["RequestError", "CppExecutorError"], "llm:RequestError"),
}
TOP_MODULES = {"executor", "llmapi", "runtime", *(name for name in _MODULES if "." not in name)}


class _Aliases:
    """Finds and loads a module that hands on another's attributes."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        package, _dot, rest = name.partition(".")
        if package != "trtstack" or rest not in _MODULES:
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, _: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        ours = resolve(_MODULES[module.__name__.partition(".")[2]])
        vars(module)["__getattr__"] = lambda name: getattr(ours, name)


def resolve(name: str) -> object:
    import pkgutil  # here, since every program imports this module

    return pkgutil.resolve_name(f"trtstack.{name}")


def install() -> None:
    sys.meta_path.append(_Aliases())
