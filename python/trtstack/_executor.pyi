"""The C++ executor. Dicts are keyed by the field names in cpp/include/trtstack."""

import enum
from collections.abc import Iterable, Sequence
from typing import Any, Never, TypeAlias, TypedDict, type_check_only

_Fields: TypeAlias = dict[str, Any]
_Response: TypeAlias = tuple[
    int,  # request_id
    int | None,  # client_id
    tuple[str, ErrorKind] | None,  # error
    bool,  # is_final
    list[int] | SharedValues,  # output_token_ids
    int,  # the value of a FinishReason
    int,  # sequence_index
    bool,  # is_sequence_final
    int,  # decoding_iter
    int | None,  # end_token
    int,  # num_cached_tokens
    _Fields,  # the optional outputs that are present
]

DEFAULT_STORE_TTL_S: int
MAX_GUIDE_BYTES: int
STORE_TIMEOUT_S: int

@type_check_only
class _CpuInfo(TypedDict):
    kernels: str
    threads: int

@type_check_only
class _Outcome(TypedDict):
    name: str
    error: float
    bound: float
    fault: str | None
    ran_to_end: bool
    digest: int
    candidates: set[str]

class QueueFullError(RuntimeError): ...

class FinishReason(enum.Enum):
    NOT_FINISHED = 0
    END_ID = 1
    STOP_WORDS = 2
    LENGTH = 3
    TIMED_OUT = 4
    CANCELLED = 5

class CapacitySchedulerPolicy(enum.Enum):
    GUARANTEED_NO_EVICT = 0
    MAX_UTILIZATION = 1
    STATIC_BATCH = 2

class ContextChunkingPolicy(enum.Enum):
    FIRST_COME_FIRST_SERVED = 0
    EQUAL_PROGRESS = 1

class ErrorKind(enum.Enum):
    REFUSED = 0
    FAILED = 1

class GuideType(enum.Enum):
    JSON = 0
    JSON_SCHEMA = 1
    REGEX = 2
    LARK_GRAMMAR = 3

class KvTransfer(enum.Enum):
    LOCAL = 0
    SEND = 1
    RECEIVE = 2

class RequestStage(enum.Enum):
    QUEUED = 0
    CONTEXT_IN_PROGRESS = 1
    GENERATION_IN_PROGRESS = 2
    GENERATION_COMPLETE = 3

@type_check_only
class _Pybind11Type(type): ...

class Profiler(metaclass=_Pybind11Type):
    def __init__(self, max_bytes: int = ...) -> None: ...
    def ceilings(self) -> list[dict[str, float]]: ...
    def take(self) -> tuple[list[_Fields], int]: ...  # the steps, and how many more were dropped

class SharedValues(metaclass=_Pybind11Type):
    def __init__(self, *args: Never, **kwargs: Never) -> None: ...  # only the module makes one
    def __call__(self) -> Any: ...  # what an array that is not shared would have arrived as

class Adapter(metaclass=_Pybind11Type):
    def __init__(self, matrices: Iterable[Any], /) -> None: ...  # of trtstack.adapters.fitting

class Executor(metaclass=_Pybind11Type):
    def __init__(self, engine_dir: bytes, config: _Fields) -> None: ...
    def enqueue_requests(self, requests: Sequence[_Fields]) -> list[int]: ...
    def await_responses(self, id: int | None, timeout_ms: int) -> list[_Response]: ...
    def get_num_responses_ready(self, id: int | None) -> int: ...
    def cancel_request(self, id: int) -> None: ...
    def cancel_sequence(self, id: int, sequence_index: int) -> None: ...
    def cancel_all_requests(self) -> None: ...
    def get_latest_iteration_stats(self) -> list[_Fields]: ...
    def get_latest_request_stats(self) -> list[_Fields]: ...
    def initial_stats(self) -> _Fields: ...
    def await_kv_events(self, timeout_ms: int) -> list[tuple[int, int, tuple[Any, ...]]]: ...
    def iteration_age(self) -> float: ...
    def limits(self) -> dict[str, int]: ...
    def can_enqueue_requests(self) -> bool: ...
    def failure(self) -> str | None: ...
    def shutdown(self, timeout_ms: int) -> bool: ...

class Pooler(metaclass=_Pybind11Type):
    def __init__(self, engine_dir: bytes, config: _Fields) -> None: ...
    def limits(self) -> dict[str, int]: ...
    def width(self) -> int: ...
    def run(self, texts: Sequence[tuple[Sequence[int], int, int | None]]) -> bytes: ...  # float32
    def num_steps(self) -> int: ...
    def stop(self) -> None: ...

class SelfTest(metaclass=_Pybind11Type):
    def __init__(self) -> None: ...
    def card(self) -> str: ...
    def __len__(self) -> int: ...
    def run(self, index: int) -> _Outcome: ...
    def run_candidate(self, index: int, name: str) -> _Outcome: ...

class Tracer(metaclass=_Pybind11Type):
    def __init__(self, engine_dir: bytes, config: _Fields, operations: Sequence[str]) -> None: ...
    def step(
        self, slices: Sequence[tuple[int, int, Sequence[int]]], temperature: float, seed: int
    ) -> tuple[list[int], list[bytes]]: ...  # a slice is a slot, a position and tokens
    def guess(self, prompt: Sequence[int], depth: int) -> tuple[list[int], list[float]]: ...

class Trials(metaclass=_Pybind11Type):
    def __init__(self, engine_dir: bytes, config: _Fields) -> None: ...
    def card(self) -> str: ...
    def most_rows(self, kind: int) -> int: ...
    def check(
        self, kind: int, rows: int, choices: dict[str, str]
    ) -> tuple[str, dict[str, set[str]]]: ...  # a digest, and each site's candidates
    def time(self, kind: int, rows: int, choices: dict[str, str]) -> float: ...
    def record_name(self) -> str: ...
    def read_record(self) -> dict[str, str]: ...
    def write_record(self, choices: dict[str, str]) -> None: ...

def range_of_rows(rows: int) -> tuple[int, int]: ...
def validate_sampling_config(fields: _Fields) -> None: ...
def engine_notices(folder: bytes) -> list[bytes]: ...
def forecast_sizes(
    engine_dir: bytes, config: _Fields, rooms: Sequence[Sequence[int]]
) -> _Fields: ...
def is_tier_thread() -> bool: ...
def cpu_info() -> _CpuInfo: ...
def gpu_memory(target: str) -> tuple[int, int]: ...  # free bytes, and the most for a default cache
