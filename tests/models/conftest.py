from functools import cache

import pytest

from tests.support.models import save_tiny


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Gives a tiny model by its name, and the folder that it is saved in. Tests must change neither."""

    @cache
    def get(name):
        folder = tmp_path_factory.mktemp(name)
        return save_tiny(folder, name), folder

    return get
