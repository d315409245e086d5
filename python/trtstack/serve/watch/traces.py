"""OpenTelemetry traces, which need the `otel` extra."""

import time
from urllib.parse import urlsplit

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from trtstack import __version__
from trtstack.serve.watch.requests import Record

_EXPORT_SECONDS = 3  # a collector that is down must not hold up a shutdown
# The fields of a record, under OpenTelemetry's conventions.
_ATTRIBUTES = {
    "status": "http.response.status_code",
    "model": "gen_ai.request.model",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
    "generated_tokens": "gen_ai.usage.output_tokens",
}


class Tracer:
    """Makes a request's spans once it has ended, so tracing costs its tokens nothing."""

    def __init__(self, endpoint: str) -> None:
        if not urlsplit(endpoint).path.strip("/"):
            endpoint = f"{endpoint.rstrip('/')}/v1/traces"
        ours = Resource.create({"service.name": "trtstack", "service.version": __version__})
        resource = ours.merge(OTELResourceDetector().detect())  # OTEL_SERVICE_NAME wins
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        exporter = OTLPSpanExporter(endpoint, timeout=_EXPORT_SECONDS)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("trtstack", __version__)

    def close(self) -> None:
        self._provider.shutdown()

    def record(self, record: Record) -> None:
        offset = time.time() - time.monotonic()

        def nanoseconds(moment: float) -> int:
            return int(1e9 * (offset + moment))

        headers = {name.decode("latin-1"): text.decode("latin-1") for name, text in record.headers}
        fields = record.fields()
        span = self._tracer.start_span(
            record.method if record.status == 404 else f"{record.method} {record.path}",
            TraceContextTextMapPropagator().extract(headers),
            trace.SpanKind.SERVER,
            {"http.request.method": record.method, "url.path": record.path}
            | {"gen_ai.request.id": record.id}
            | {theirs: fields[ours] for ours, theirs in _ATTRIBUTES.items() if ours in fields},
            start_time=nanoseconds(record.start),
        )
        if (record.error or record.status) >= 500:
            span.set_status(trace.StatusCode.ERROR)
        within = trace.set_span_in_context(span)
        for name, (start, end) in record.choices.phases().items() if record.choices else ():
            phase = self._tracer.start_span(name, within, start_time=nanoseconds(start))
            phase.end(nanoseconds(end))
        span.end(nanoseconds(record.end))
