"""One server with two engines, each of which says its own words."""

import openai
import pytest

from api.scripted_model import PROMPT, SCRIPT, TEXT
from support.server import MODEL, Server

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, of /v1/completions

OTHER = "other"


@pytest.fixture(scope="module")
def both(scripted_engine, checkpoint_with_script, tmp_path_factory):
    """The second is built as the server starts."""
    backwards = checkpoint_with_script(script=[*SCRIPT[25::-1], SCRIPT[-1]])
    cache = {"TRTSTACK_CACHE": str(tmp_path_factory.mktemp("cache"))}
    options = ["--served-model-name", OTHER, "--max-seq-len", 128, "--target", "cpu"]
    with Server(scripted_engine, backwards, *options, env=cache) as server:
        yield server
        assert "Traceback" not in server.log()


def test_the_model_chooses_the_engine_and_the_first_is_the_default(both):
    with both.client() as client:
        for name, text in ((MODEL, TEXT[:3]), (OTHER, "zyx"), (None, TEXT[:3])):
            reply = client.completions.create(model=name, prompt=PROMPT, max_tokens=3, top_p=0)
            assert (reply.model, reply.choices[0].text) == (name or MODEL, text)
        with pytest.raises(openai.NotFoundError, match=f"has '{MODEL}', '{OTHER}'"):
            client.completions.create(model="third", prompt=PROMPT)


def test_an_option_of_one_model_is_for_the_first(both):
    with both.client() as client:
        lengths = {card.id: card.max_model_len for card in client.models.list()}
        assert client.models.retrieve(OTHER).id == OTHER
    assert lengths == {MODEL: 128, OTHER: 65536}
    assert both.complete([5] * 200, model=OTHER, max_tokens=1)["usage"]["prompt_tokens"] == 200


def test_each_engine_has_its_own_metrics(both):
    def counts():
        return [both.metric("generated_tokens_total", model=name) for name in (MODEL, OTHER)]

    before = counts()
    both.complete(PROMPT, model=OTHER, max_tokens=7)
    assert counts() == [before[0], before[1] + 7]
    assert both.http.get("/metrics").text.count("# TYPE trtstack_generated_tokens_total") == 1


@pytest.mark.slow
def test_one_engine_may_have_several_names(scripted_engine):
    with Server(scripted_engine, "--served-model-name", OTHER) as server:
        assert server.complete(PROMPT, model=OTHER, max_tokens=2)["model"] == OTHER
        assert server.metric("generated_tokens_total", model=MODEL) == 2


@pytest.mark.parametrize(
    ("options", "complaint"),
    [([], "two engines have one name"), (["--served-model-name", "a"], "each of the 2 engines")],
)
def test_each_engine_needs_its_own_name(trtstack, options, complaint):
    status, _, errors = trtstack("serve", "engine", "engine", *options)
    assert status == 2
    assert complaint in errors
