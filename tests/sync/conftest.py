from contextlib import closing

import pytest

from tests.cluster.job import PRELOADED, Job

# Six ranks would each import these.
PRELOADED += ["torch.distributed.fsdp", "torch.distributed.checkpoint", "weightlib.sync.sender"]


@pytest.fixture(scope="package")
def job(tmp_path_factory):
    with closing(Job(6, tmp_path_factory.mktemp("job"))) as job:
        yield job
