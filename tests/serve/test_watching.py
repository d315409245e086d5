"""What an operator sees: metrics, request ids, logs, traces and liveness; and `--config`."""

import http.server
import json
import re
import threading
from datetime import datetime

import click
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from api.scripted_model import ENDLESS, PROMPT
from support.server import MODEL, Server
from trtstack.cli import cli

BODY = {"prompt": PROMPT, "max_tokens": 10, "temperature": 0, "ignore_eos": True}
TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


def samples_of(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {
        (sample.name, *sorted(sample.labels.items())): sample.value
        for family in families
        for sample in family.samples
    }


def vllm(samples, name, **labels):
    labels |= {"model_name": MODEL, "engine": "0"}
    return samples[f"vllm:{name}", *sorted(labels.items())]


def test_every_metric_exists_from_the_start_and_under_vllms_names(scripted_engine):
    options = ["--max-batch-size", 1, "--kv-cache-tokens", 65536, "--host-cache-size", "1MB"]
    with Server(scripted_engine, *options, "--log-prompts") as server:
        first = samples_of(server)
        assert vllm(first, "cache_config_info", block_size="32", num_gpu_blocks="2048") == 1
        assert vllm(first, "num_requests_waiting") == vllm(first, "kv_cache_usage_perc") == 0

        endless = BODY | {"max_tokens": ENDLESS, "stream": True}
        waiter = threading.Thread(target=server.complete, args=[PROMPT])
        with server.http.stream("POST", "/v1/completions", json=endless):
            waiter.start()
            server.wait_for_metric("requests_waiting", 1)
            busy = samples_of(server)
        waiter.join()
        assert vllm(busy, "num_requests_running") == vllm(busy, "num_requests_waiting") == 1
        used = busy["trtstack_kv_blocks_used", ("model", MODEL)]
        assert vllm(busy, "kv_cache_usage_perc") == used / 2048 > 0

        last = samples_of(server)
        assert vllm(last, "request_queue_time_seconds_count") == 2
        assert vllm(last, "request_success_total", finished_reason="abort") == 1
        assert vllm(last, "prompt_tokens_total") == vllm(last, "request_prompt_tokens_sum") == 6
        assert {key[0] for key in last.keys() - first.keys()} == {"trtstack_errors_total"}
        server.stop()
        gone, answered = sorted(server.log().splitlines(), key=lambda line: "499" not in line)
    assert " INFO POST /v1/completions request_id=" in gone and " status=200 error=499 " in gone
    assert f'prompts=["{PROMPT}"]' in answered
    queued = float(re.search(r"queue_ms=(\S+)", answered)[1]) / 1000
    assert 0 < queued <= vllm(last, "request_queue_time_seconds_sum") + 1e-4


@pytest.mark.parametrize("path", ["/v1/completions", "/health", "/nowhere"])
def test_every_response_has_a_request_id(server, path):
    def id_for(**headers):
        return server.http.post(path, json=BODY, headers=headers).headers["x-request-id"]

    assert id_for(**{"X-Request-Id": "req-1"}) == "req-1"
    made = [id_for(), id_for(), *(id_for(**{"X-Request-Id": bad}) for bad in ("a b", "x" * 129))]
    assert len(set(made)) == 4 and all(re.fullmatch("[0-9a-f]{32}", each) for each in made)


@pytest.fixture
def collector():
    """Its address, and the spans that it has been sent."""
    spans = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            if self.path == "/v1/traces":
                for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                    spans.extend(span for scope in resource.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{listener.server_port}", spans
        listener.shutdown()


def test_json_logs_and_traces_tell_of_a_request_but_not_its_prompt(
    scripted_engine, collector, tmp_path
):
    url, spans = collector
    config = {"access-log": True, "log_format": "json", "otlp-traces-endpoint": url}
    (path := tmp_path / "serve.json").write_text(json.dumps(config))
    headers = {"x-request-id": "req-1", "traceparent": f"00-{TRACE}-{PARENT}-01"}
    with Server(scripted_engine, "--config", path, env={"no_proxy": "127.0.0.1"}) as server:
        server.http.post("/v1/completions?key=secret", json=BODY, headers=headers)
        server.http.get("/health")
        server.http.post("/v1/completions", json=BODY | {"model": PROMPT})
        assert server.stop() == 0
        log = server.log()
    assert PROMPT not in log + str(spans) and "secret" not in log + str(spans)
    answered, refused = map(json.loads, log.splitlines())
    assert datetime.fromisoformat(answered["time"]).tzinfo and refused["status"] == 404
    expected = {"request_id": "req-1", "path": "/v1/completions", "status": 200, "model": MODEL}
    expected |= {"prompt_tokens": 3, "generated_tokens": 10, "finish_reason": "length"}
    assert expected.items() <= answered.items()
    phases = ("queue", "prefill", "decode")
    assert sum(answered[f"{name}_ms"] for name in phases) <= answered["duration_ms"] + 0.2

    by_name = {span.name: span for span in spans if span.trace_id.hex() == TRACE}
    whole = by_name.pop("POST /v1/completions")
    assert whole.parent_span_id.hex() == PARENT
    assert {name: span.parent_span_id for name, span in by_name.items()} == dict.fromkeys(
        phases, whole.span_id
    )
    attributes = {each.key: each.value for each in whole.attributes}
    assert attributes["gen_ai.usage.output_tokens"].int_value == 10


def test_health_fails_while_a_step_is_overdue(scripted_engine):
    """Here every step is."""
    with Server(scripted_engine, "--step-timeout", 1e-9) as server:
        assert server.http.get("/health").status_code == 200  # being idle is no hang
        endless = BODY | {"max_tokens": ENDLESS, "stream": True}
        with server.http.stream("POST", "/v1/completions", json=endless):
            response = server.http.get("/health")
        assert response.status_code == 503 and "a step has run for" in response.text


@pytest.fixture
def parse(tmp_path):
    """parse(the file's text, *flags) -> what `serve` is called with."""

    def run(text, *flags):
        (path := tmp_path / "serve.yaml").write_text(text)
        words = ["serve", *flags, "--config", str(path)]
        name, command, arguments = cli.resolve_command(click.Context(cli), words)
        return command.make_context(name, arguments).params

    return run


def test_a_config_file_takes_every_flag(parse, tmp_path):
    """Each gets a value that is not its default, on the command line and in the file."""
    (file := tmp_path / "file").write_text("")
    command = cli.get_command(None, "serve")
    for option in command.params:
        if not isinstance(option, click.Option) or option.name == "config" or option.hidden:
            continue
        flag = option.secondary_opts[0] if option.secondary_opts else option.opts[0]
        match option.type:
            case click.Choice():
                value = option.type.choices[-1]
            case click.Path():
                value = str(tmp_path if option.type.dir_okay else file)
            case _:
                value = 0.5 if "float" in option.type.name else 7
        words, value = ([flag], True) if option.is_flag else ([flag, str(value)], value)
        from_file = parse(json.dumps({"model": "m", flag[2:]: value}))
        assert from_file == parse("{}", "m", *words) != parse("{}", "m"), flag


def test_the_command_line_wins_over_the_file(parse):
    text = "models: [a, b]\napi_key: [one, two]\nport: 1\nmax_num_seqs: 2\nkv-reuse: false"
    names = ("models", "api_key", "port", "max_batch_size", "kv_reuse")
    assert [parse(text)[name] for name in names] == [("a", "b"), ("one", "two"), 1, 2, False]
    given = parse(text, "c", "--api-key", "three", "--port=3", "--max-batch-size=4", "--kv-reuse")
    assert [given[name] for name in names] == [("c",), ("three",), 3, 4, True]


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("prot: 1", "no option for prot"),
        ("port: [1, 2]", "port in --config must be text or a number"),
        ("port: many", "not a valid integer"),
        ("api-key: []", "api_key in --config must be"),
        ("access-log: 3", "must be true or false"),
        ("config: other.yaml", "cannot name another"),
        ("- port", "must hold options by name"),
        ("port: [", "cannot be read"),
    ],
)
def test_a_bad_config_file_is_refused(parse, text, error):
    with pytest.raises(click.UsageError, match=error):
        parse(text, "m")
