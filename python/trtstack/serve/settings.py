"""What an operator chooses, and the limits that HTTP adds to `frontend.limits`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from trtstack.frontend.limits import DEFAULT_QUEUE_SIZE

MAX_SPARE_CONNECTIONS = 4096  # beyond one for each sequence that is accepted
MAX_HEADER_SECONDS = 10
MAX_HEADER_BYTES = 16 * 1024  # the request line included
MAX_HEADERS = 128
MAX_BODY_SECONDS = 60  # for a body to arrive
DEFAULT_BODY_BYTES = 8 << 20
DEFAULT_BODY_BYTES_WITH_IMAGES = 32 << 20  # a phone's photograph is 7 to 14 MB in base64
MAX_HELD_BYTES = 128 << 20  # of all bodies and prompts; more with a larger max_body_size
MAX_HELD_BYTES_WITH_IMAGES = 1 << 30  # in its place, since their scaled pixels count too
MAX_NESTING = 64  # levels of a JSON body
MAX_VALUES = 1 << 20  # in a JSON body, beyond one context's token ids
MAX_STRUCTURES = 1 << 17  # its strings, keys, arrays and objects
MAX_MESSAGES = 4096
MAX_INPUT_ITEMS = 4 * MAX_MESSAGES  # of a response: one message may be several
MAX_STOPS = 32
MAX_TOOLS = 128
MAX_TOP_LOGPROBS = 20
MAX_LOGPROBS = 4_000_000  # in one reply, alternatives included


@dataclass(frozen=True, kw_only=True)
class Settings:
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    max_body_size: int | None = None  # None: by whether an engine takes images
    max_queue_size: int = DEFAULT_QUEUE_SIZE
    response_store_size: int = 128 << 20
    drain_timeout: int = 30  # seconds
    step_timeout: float = 300  # seconds
    access_log: bool = False
    log_prompts: bool = False  # implies `access_log`
    log_format: str = "text"
    otlp_traces_endpoint: str | None = field(default=None, repr=False)
    lora_modules: Mapping[str, str] = field(default_factory=dict)  # paths, by name
    allowed_lora_dir: Path | None = None  # with its links resolved
