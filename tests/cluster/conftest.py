from contextlib import closing

import pytest

from tests.cluster.job import Job
from tests.support.tiny import save_llama


@pytest.fixture(scope="package")
def job(tmp_path_factory):
    with closing(Job(4, tmp_path_factory.mktemp("job"))) as job:
        yield job


@pytest.fixture(scope="package")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    save_llama(folder, shards=3, num_hidden_layers=4, attention_bias=True, tie_word_embeddings=True)
    return folder
