"""The arithmetic, on made-up times."""

import asyncio
from types import SimpleNamespace

import pytest

from trtstack.bench.client import Exchange
from trtstack.bench.load import Load, Run
from trtstack.bench.summary import Slo, summarize
from trtstack.bench.sweep import capacity_of, size_of, sweep
from trtstack.bench.trace import Trace
from trtstack.bench.workload import Lengths


def test_latencies_throughput_and_goodput():
    quick = Exchange(0, [0.1, 0.2, 0.5], input_tokens=10, output_tokens=5, cached_tokens=4)
    slow = Exchange(1, [1.3], input_tokens=30, output_tokens=1)
    failed = Exchange(1, [1.1], input_tokens=99, output_tokens=99, error="no")
    runs = [Run([quick], 0.5), Run([slow, failed], 1.5)]
    point = summarize(runs, Load(1), Slo(ttft_ms=200, tpot_ms=150))
    assert point.latencies["ttft_ms"] == pytest.approx(
        {"mean": 200, "p50": 200, "p95": 290, "p99": 298}
    )
    assert point.latencies["tpot_ms"]["mean"] == pytest.approx(100)
    assert point.latencies["itl_ms"]["mean"] == pytest.approx(200)
    assert (point.input_tokens_per_s, point.output_tokens_per_s) == (20, 3)
    assert point.output_tokens_per_s_by_repeat == [10, 1 / 1.5]
    assert (point.errors, point.cached_tokens) == ({"no": 1}, 4)
    assert (point.goodput_per_s, point.good_share, point.meets_slo) == (0.5, 1 / 3, False)


@pytest.mark.parametrize(
    ("start", "requests", "most", "least_found"),
    [
        (Load(concurrency=1), None, 6, 6),
        (Load(concurrency=16), None, 3, 3),
        (Load(concurrency=1), None, 100, 87),
        (Load(concurrency=1), 12, 100, 12),
        (Load(rate=1), None, 0.4, 0.34),
        (Load(concurrency=2), None, 0, 0),
    ],
)
def test_a_sweep_finds_the_highest_load_that_passes(start, requests, most, least_found):
    async def measure(load):
        assert size_of(load) <= (requests or 1000)
        return SimpleNamespace(load=load, meets_slo=size_of(load) <= most)

    best = capacity_of(asyncio.run(sweep(measure, start, requests)))
    assert least_found <= (size_of(best.load) if best else 0) <= most


def test_a_trace_shares_hashed_blocks_and_reads_as_windows_saves_it(tmp_path):
    lines = [
        '{"timestamp": 1500, "input_length": 600, "output_length": 2, "hash_ids": [7, 9]}',
        "",
        '{"timestamp": 1000, "input_length": 520, "output_length": 3, "hash_ids": [7, 8]}',
    ]
    (path := tmp_path / "trace.jsonl").write_text("\r\n".join(lines), "utf-8-sig")
    first, second = Trace(path, token_ids=True).sessions(2, "seed")
    assert [(s.arrival, s.turns[0].max_tokens) for s in (first, second)] == [(0, 3), (0.5, 2)]
    a, b = first.turns[0].prompt, second.turns[0].prompt
    assert (len(a), len(b)) == (520, 600) and a[:512] == b[:512] and a[512:] != b[512:520]


@pytest.mark.parametrize(
    "content",
    [
        "TIMESTAMP,ContextTokens,GeneratedTokens\n"
        "2023-11-16 18:15:59.7500000,5,3\n2023-11-16 18:16:00.2500000,6,2\n",
        "Timestamp,Model,Request tokens,Response tokens\n5,a,5,3\n5.5,a,6,2\n",
        'Monday\n\ninput_len; output_len; timestamp; hash_ids\n5.0;3;0;"[1]"\n;;;\n6;2;500;\n',
        '{"timestamp": "2025-01-01T01:00:00+01:00", "input_len": 5, "max_completion_tokens": 3}'
        '{"timestamp": "2025-01-01T00:00:00.5Z", "input_len": "6", "max_tokens": 2}',
        '{"timestamp": 1700000000, "body": {"prompt": [1, 2, 3, 4, 5], "max_tokens": 3}}'
        '{"timestamp": 1700000000.5, "max_tokens": 99,'
        ' "response": {"usage": {"prompt_tokens": 6, "completion_tokens": 2}}}',
    ],
)
def test_each_form_of_a_trace_gives_the_same_requests(content, tmp_path):
    (path := tmp_path / "trace").write_text(content)
    sessions = Trace(path, token_ids=True).sessions(9, "seed")
    found = [(s.arrival, len(s.turns[0].prompt), s.turns[0].max_tokens) for s in sessions]
    assert found == [(0, 5, 3), (0.5, 6, 2)]


def test_output_len_is_for_the_requests_that_have_none(tmp_path):
    (path := tmp_path / "trace.csv").write_text("prompt,max_tokens,top_p\na,,1\nb,2,1\n")
    trace = Trace(path, False, Lengths(7, 7))
    assert [s.turns[0].max_tokens for s in trace.sessions(2, "seed")] == [7, 2]
    assert list(trace.unused_fields) == ["top_p"]
    with pytest.raises(ValueError, match=r"line 2: .* or give --output-len"):
        Trace(path, False)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("1.000,1,0", "input_len must be a count"),
        ("1,1,01/02/2024", "timestamp must be a number"),
        ("1,1,2024-02-01", "this request has a time with no zone"),
        ("1,1,", "this request has no timestamp"),
    ],
)
def test_an_ambiguous_row_is_refused(row, cause, tmp_path):
    (path := tmp_path / "trace.csv").write_text(f"input_len,output_len,timestamp\n1,1,0\n{row}")
    with pytest.raises(ValueError, match=f"line 3: {cause}"):
        Trace(path, False)


def test_a_spreadsheets_days_are_not_taken_for_milliseconds(tmp_path):
    rows = "input_len,output_len,timestamp\n1,3E+00,45688.5\n1,1,45689.5"
    (path := tmp_path / "trace.csv").write_text(rows)
    with pytest.raises(ValueError, match="spreadsheet's days"):
        Trace(path, False)
    path.write_text(rows.replace("timestamp", "timestamp_ms"))
    assert Trace(path, False).sessions(2, "seed")[1].arrival == 0.001
