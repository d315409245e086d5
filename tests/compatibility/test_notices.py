"""An engine whose stored arithmetic was wrong still opens, and says so at every door."""

import pytest

from robustness.stored import ONE_RANK, STORED, TWO_RANKS
from trtstack.engine.hashes import seal
from trtstack.executor import Executor, ExecutorConfig

WRONG, RIGHT = STORED / "longrope", STORED.with_name("version-2") / "longrope"
ADVICE = "are not the model's: rebuild it"


def notices_of(engine, capfd):
    Executor(engine, executor_config=ExecutorConfig(num_threads=1)).shutdown()
    return capfd.readouterr().err


@pytest.mark.parametrize("engine", [WRONG, RIGHT, ONE_RANK, TWO_RANKS], ids=range(4))
def test_only_the_first_releases_longrope_gets_a_notice(engine, capfd):
    assert notices_of(engine, capfd).count(ADVICE) == (engine == WRONG)


def test_inspect_gives_it_too_and_sealing_does_not_end_it(copy_of, trtstack):
    ((engine := copy_of(WRONG)) / "chat_template.jinja").write_text("{{ messages }}")
    seal(engine)
    status, _, error = trtstack("inspect", engine)
    assert status == 0 and ADVICE in error
