from contextlib import closing

import pytest

from tests.cluster.job import Job


@pytest.fixture(scope="package")
def job(tmp_path_factory):
    with closing(Job(6, tmp_path_factory.mktemp("job"))) as job:
        yield job
