import json

import pytest

from support.adapters import save_adapter


@pytest.fixture(scope="session")
def adapter_for(tmp_path_factory):
    """adapter_for(checkpoint, seed=..., **LoraConfig's fields) -> folder."""
    made = {}

    def get(checkpoint, **settings):
        key = json.dumps([str(checkpoint), settings], sort_keys=True)
        if key not in made:
            made[key] = save_adapter(tmp_path_factory.mktemp("adapter"), checkpoint, **settings)
        return made[key]

    return get
