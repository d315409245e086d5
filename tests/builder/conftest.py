import itertools
import json

import pytest

from support.checkpoints import TINY_CONFIGS
from trtstack_builder import BuildError, BuildOptions, build_engine


@pytest.fixture
def build(tmp_path):
    """build(model, **options) -> BuildResult, in a new folder each time."""
    numbers = itertools.count()
    return lambda model, **options: build_engine(
        model, tmp_path / f"engine-{next(numbers)}", BuildOptions(**options)
    )


@pytest.fixture
def refusal(tmp_path):
    """refusal(model, **options) -> the message of a build that must fail and leave nothing."""

    def refuse(model, **options):
        parent = tmp_path / "refused"
        with pytest.raises(BuildError) as caught:
            build_engine(model, parent / "engine", BuildOptions(**options))
        assert list(parent.glob("*")) == []
        assert "\n" not in str(caught.value)
        return str(caught.value)

    return refuse


@pytest.fixture
def config_only(tmp_path):
    """config_only(family, **fields) -> a folder with just a tiny model's config.json."""
    numbers = itertools.count()

    def write(family="llama", **fields):
        folder = tmp_path / f"config-{next(numbers)}"
        folder.mkdir()
        config = TINY_CONFIGS[family] | {"model_type": family} | fields
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    return write
