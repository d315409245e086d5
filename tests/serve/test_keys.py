"""Who may ask, and whose prompts they share."""

import pytest

from api.scripted_model import PROMPT
from support.server import Server
from trtstack.serve.credentials import cache_salt

BODY = b'{"prompt": "a", "max_tokens": 1}'


@pytest.fixture(scope="module")
def keyed(scripted_engine, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys.txt"
    keys.write_bytes("# the team\r\nann \r\n\r\nbob".encode("utf-8-sig"))
    options = ["--api-key-file", keys, "--api-key", "cat\n", "--api-key", "dan ce"]
    with Server(scripted_engine, *options, env={"TRTSTACK_API_KEY": "overridden"}) as server:
        yield server


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def test_every_key_opens_and_nothing_else_does(keyed):
    def status(key):
        return keyed.http.get("/v1/models", headers=bearer(key)).status_code

    assert [status(key) for key in ("ann", "bob", "cat", "dan ce")] == [200] * 4
    assert [status(key) for key in ("# the team", "dan", "overridden", "an")] == [401] * 4


def test_prefixes_are_shared_within_one_key_and_salt(keyed):
    def is_cached(key, salt=None):
        body = {"prompt": PROMPT * 100, "max_tokens": 1, "cache_salt": salt}
        reply = keyed.http.post("/v1/completions", json=body, headers=bearer(key)).json()
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    owners = [("ann",), ("bob",), ("ann", "x"), ("bob", "x"), ("bob", "ann"), ("ann", "bob")]
    assert not any(is_cached(*owner) for owner in owners)
    assert all(is_cached(*owner) for owner in owners)


def test_every_process_derives_the_same_salt():
    """The value is RFC 4231's second test case."""
    salt = cache_salt(b"Jefe", "what do ya want for nothing?")
    assert salt == "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"content-type": "application/x-www-form-urlencoded"}, 200),  # curl
        ({"content-type": "text/plain;charset=UTF-8"}, 200),  # Node's fetch
        ({"host": "llm.example.com"}, 200),  # through a proxy
        ({"host": "host.docker.internal:PORT"}, 200),
        ({"origin": "http://127.0.0.1:PORT"}, 200),
        ({"origin": "https://example.com", "content-type": "text/plain"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://127.0.0.1:1"}, 403),
        ({"origin": "http://example.com:1", "host": "example.com:1"}, 403),  # a rebound name
        ({"host": "example.com:PORT"}, 403),  # and its GET, which has no origin
    ],
    ids=str,
)
def test_web_pages_need_a_key(server, keyed, headers, status):
    def statuses(server, key):
        sent = {name: value.replace("PORT", str(server.port)) for name, value in headers.items()}
        sent |= bearer(key)
        return {
            server.http.post("/v1/completions", content=BODY, headers=sent).status_code,
            server.http.get("/v1/models", headers=sent).status_code,
            server.http.get("/metrics", headers=sent).status_code,
        }

    assert statuses(server, "none") == {status}
    assert statuses(keyed, "ann") == {200}
