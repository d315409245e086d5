"""What all of a server's requests share."""

from collections.abc import Mapping

from starlette.responses import Response
from starlette.types import Scope

from trtstack.frontend.admission import Admission
from trtstack.frontend.metrics import ServerMetrics
from trtstack.frontend.workers import Workers
from trtstack.llm import LLM
from trtstack.serve import credentials
from trtstack.serve.adapters import add_adapters
from trtstack.serve.errors import ANTHROPIC_PATH, ApiError
from trtstack.serve.models import Models
from trtstack.serve.settings import (
    DEFAULT_BODY_BYTES,
    DEFAULT_BODY_BYTES_WITH_IMAGES,
    MAX_HELD_BYTES,
    MAX_HELD_BYTES_WITH_IMAGES,
    Settings,
)
from trtstack.serve.transport.connections import connection_limit
from trtstack.serve.transport.overload_log import OverloadLog
from trtstack.serve.transport.writer import json_response

BYTES_PER_ID = 8
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ServerState:
    def __init__(self, llms: Mapping[str, LLM], settings: Settings) -> None:
        self.models = Models(llms)
        add_adapters(self.models, settings.lora_modules)
        self.settings = settings
        self.credentials = credentials.Credentials(settings.api_keys)
        batches = sum(llm.limits.max_batch_size for llm in self.models.engines)
        capacity = batches + settings.max_queue_size
        self.max_connections = connection_limit(capacity)
        sees = any(llm.image_format for llm in self.models.engines)
        held = MAX_HELD_BYTES_WITH_IMAGES if sees else MAX_HELD_BYTES
        usual = DEFAULT_BODY_BYTES_WITH_IMAGES if sees else DEFAULT_BODY_BYTES
        self.max_body_size = usual if settings.max_body_size is None else settings.max_body_size
        self.admission = Admission(
            max_requests=self.max_connections * 7 // 8,  # the others can ask for /health
            max_sequences=capacity,
            max_size=max(held, 2 * BYTES_PER_ID * self.max_body_size),
        )
        self.metrics = ServerMetrics(list(self.models.engines.values()), self.admission)
        self.overload_log = OverloadLog()
        self.preparers, self.writers = Workers(), Workers()

    def error_response(self, error: ApiError, scope: Scope) -> Response:
        self.count_error(error)
        body = error.to_anthropic() if scope["path"].startswith(ANTHROPIC_PATH) else error.to_json()
        return json_response(body, error.status, **_ERROR_HEADERS.get(error.status, {}))

    def count_error(self, error: ApiError) -> None:
        self.metrics.error_statuses[str(error.status)] += 1
        if error.status in (408, 429):
            self.overload_log.add(f"refused a request with {error.status}: {error}")

    def abort_all(self) -> None:
        self.admission.end_all(ApiError("the server is shutting down", status=503))
