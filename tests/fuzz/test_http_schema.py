"""schemathesis sends a real server what its OpenAPI schema allows, and what it forbids."""

import os
import subprocess
import sys

import pytest

from robustness.stored import ONE_RANK
from support.server import Server

# Not positive_data_acceptance: the schema cannot say which models, tokens and grammars exist.
CHECKS = (
    "not_a_server_error,status_code_conformance,content_type_conformance,"
    "response_schema_conformance,negative_data_rejection,unsupported_method"
)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_no_request_breaks_the_server_or_its_schema(tmp_path):
    examples = os.environ.get("TRTSTACK_FUZZ_EXAMPLES", "100")
    with Server(ONE_RANK, "--max-seq-len", 128) as server:
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
        command += ["--checks", CHECKS, "--phases", "coverage,fuzzing", "--max-examples", examples]
        command += ["--seed", "0", "--suppress-health-check", "all", "--no-shrink"]
        run = subprocess.run(
            command,
            cwd=tmp_path,
            env=os.environ | {"NO_PROXY": "127.0.0.1"},
            capture_output=True,
            text=True,
            check=False,
        )
        print(run.stdout, run.stderr)
        assert run.returncode == 0
        assert server.metric("generated_tokens_total") > 0  # some requests got as far as the engine
        server.wait_for_metric("kv_blocks_used", 0)
        # uvicorn logs the probe that has a NUL in a header.
        untimed = {line.partition(" ")[2] for line in server.log().splitlines()}
        assert untimed <= {"WARNING Invalid HTTP request received."}
