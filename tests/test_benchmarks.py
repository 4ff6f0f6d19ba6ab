"""The benchmark must compare equal work, and notice when it does not."""

import sys

import pytest

import weightlib as wl
from benchmarks import checkpoints, contenders, engine, report, targets
from benchmarks.job import Job
from benchmarks.rows import ROWS
from benchmarks.runner import Runner
from tests.support.tiny import assert_same

SMALL = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 128, "head_dim": 2}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("benchmarks")
    wl.tools.synth(root / "llama", like=checkpoints.LLAMA | SMALL, dtype="bfloat16", shards=2)
    moe = checkpoints.MOE | SMALL | {"num_experts": 24, "moe_intermediate_size": 8}
    wl.tools.synth(root / "moe", like=moe, dtype="bfloat16", shards=2)
    return root


@pytest.mark.parametrize("row", ["whole-warm", "tp8-warm", "ep8-cold", "moe-tp4-warm"])
@pytest.mark.parametrize("peer", [contenders.map_and_copy, contenders.pread_backend, contenders.read_all_then_cut])
def test_peers_make_the_same_tensors(folders, row, peer):
    job = Job(str(folders / ROWS[row].checkpoint), ROWS[row].options, "cpu", cold=False)
    job.work_out_share()
    assert_same(peer(job)(), contenders.weightlib(job)())


@pytest.mark.parametrize("row", ["resident", "resident-tp8"])
def test_both_ways_fill_resident_memory_alike(folders, row):
    job = Job(str(folders / "llama"), ROWS[row].options, "cpu", cold=False)
    job.work_out_share()
    for contender in (contenders.reload, contenders.map_into_resident):
        assert_same(contender(job)(), contenders.weightlib(job)())


def test_a_traced_engine_makes_the_same_tensors_as_its_peers(folders):
    job = Job(str(folders / "moe"), ROWS["traced-warm"].options, "cpu", cold=False)
    job.work_out_share()
    assert_same(engine.traced(job)(), contenders.map_and_copy(job)())
    assert set(engine.traced_without_reading(job)().traced) == set(job.parts)
    engine.loader_alone(job)()


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads /proc")
def test_a_run_is_reported_and_wrong_outputs_are_noticed(folders):
    runner = Runner("cpu", seed=0)
    row = runner.measure(ROWS["tp8-warm"], folders / "llama", ["weightlib", "map", "instanttensor"], repeats=1)
    assert list(row["skipped"]) == ["instanttensor"]
    assert "| map and copy |" in report.table(row)
    assert report.side_by_side([row]).startswith("| Work | weightlib | map and copy |")
    assert "speed-up over map and copy" in targets.table({"device": "cpu", "rows": {"tp8-warm": row}})
    assert not any("differ" in problem or "failed" in problem for problem in report.problems(row))
    row["contenders"]["map"]["runs"][0]["digest"] += 1
    assert any("differ" in problem for problem in report.problems(row))
