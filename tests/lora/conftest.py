from functools import cache
from types import SimpleNamespace

import pytest

from tests.support.tiny import save_llama


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny float32 Llama with attention biases: its folder and its tensors."""
    folder = tmp_path_factory.mktemp("llama")
    return SimpleNamespace(folder=folder, tensors=save_llama(folder, attention_bias=True))


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Gives a tiny transformers model by its name, and the folder that it is saved in."""
    from tests.support.models import save_tiny

    @cache
    def get(name, **changes):
        folder = tmp_path_factory.mktemp(name)
        return save_tiny(folder, name, **changes), folder

    return get
