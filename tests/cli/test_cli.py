import contextlib
import json
import os
import shlex
import subprocess
import sys

import pytest
import torch

import weightlib as wl
from tests.support.tiny import assert_same, llama_config, llama_tensors, save, save_llama
from tests.tools.helpers import assert_loads_like, save_adapter
from weightlib.cli import main
from weightlib.cli.commands import COMMANDS


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder that holds ./model, and returns its code, output and errors."""
    monkeypatch.chdir(tmp_path)
    for name in ("RANK", "WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)
    save_llama(tmp_path / "model")
    return lambda line: (main(line.split()), *capsys.readouterr())


def test_help_imports_no_torch_and_lists_every_option():
    script = f"""
import contextlib, sys
from weightlib.cli import main
for words in [[], *([name] for name in {list(COMMANDS)})]:
    with contextlib.suppress(SystemExit):
        main([*words, "--help"])
assert main(["load", "model", "--tp-szie", "2"]) == 2
assert "torch" not in sys.modules
"""
    text = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    for name in wl.LoadConfig.model_fields:
        assert f"--{name.replace('_', '-')}" in text


def test_torchrun_divides_the_work(run, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run(
        [*launcher, "-m", "--", "weightlib", "shard", "model", "out", "--tp-size=4"], check=True, timeout=120
    )
    assert_loads_like(tmp_path / "out", tmp_path / "model", tp_size=4)


def test_load_reports_what_the_library_does(run):
    expected = wl.load("model", tp_size=2, tp_rank=1, layout="fused", dtype="bf16", split_vocab=False)
    line = "load model --tp-size 2 --tp-rank 1 --layout fused --dtype bf16 --no-split-vocab"
    report = json.loads(run(f"{line} --json")[1])
    assert (report["bytes_read"], report["bytes_kept"]) == (expected.stats.bytes_read, expected.stats.bytes_kept)
    assert report["share"]["heads"] == [2, 4]
    code, out, err = run(line)
    assert (code, err) == (0, "") and "tp 1 of 2" in out and "bytes kept" in out


def test_plan_lists_ranks_and_fails_if_the_largest_does_not_fit(run):
    line = "plan model --tp-size 2 --pp-size 2 --pp-boundaries 1"
    report = json.loads(run(f"{line} --json")[1])
    assert [rank["nbytes"] for rank in report["ranks"]] == [
        wl.plan("model", tp_size=2, tp_rank=tp, pp_size=2, pp_rank=pp).nbytes for pp in (0, 1) for tp in (0, 1)
    ]
    code, out, _ = run(f"{line} --device-memory 1KiB")
    assert code == 1 and "too large" in out and "1, 2, 4" in out
    assert run(f"{line} --device-memory 80GB")[0] == 0
    assert "lm_head.weight[33:66" in run("plan model --tp-size 2 --tp-rank 1 --explain lm_head.weight")[1]


def test_synth_shard_verify_and_inspect(run, tmp_path):
    sizes = "--hidden-size 16 --intermediate-size 8 --num-hidden-layers 3 --num-attention-heads 2 --vocab-size 10"
    assert "dry run" in run(f"synth made {sizes} --dry-run")[1] and not (tmp_path / "made").exists()
    assert run(f"synth made {sizes} --set model.attention_bias=true --shards 2")[0] == 0
    assert "model.layers.{0-2}.self_attn.q_proj.bias" in run("inspect made")[1]
    assert "waiting" in run("shard made out --tp-size 2 --rank 1 --world-size 2")[1]
    code, out, _ = run("verify out")
    assert code == 1 and "is incomplete" in out
    assert json.loads(run("shard made out --tp-size 2 --rank 0 --world-size 2 --json")[1])["complete"]
    assert run("verify out")[0] == run("load out --tp-size 2")[0] == run("plan out --tp-size 2")[0] == 0
    assert "tp_size=2" in run("inspect out")[1]
    assert run("verify out --max-abs 0.5")[0] == 1
    assert run("publish out acme/tiny --rank 1") == (0, "", "")


def test_adapters_with_weights(run, tmp_path):
    for seed, name in enumerate("ab"):
        save_adapter(tmp_path / name, {"lm_head": (66, 32)}, seed)
    (tmp_path / "c.yaml").write_text("lora: {a: '3'}")
    assert run("shard model three --config c.yaml")[0] == 0
    assert_same(wl.load("three"), wl.load("model", lora=("a", 3)))
    assert run("shard model out --config c.yaml --lora a:0.5 --lora b")[0] == 0
    assert_same(wl.load("out"), wl.load("model", lora=[("a", 0.5), "b"]))


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("", 2, "COMMAND"),
        ("laod model", 2, "did you mean 'load'"),
        ("load", 2, "SOURCE"),
        ("load ./modle", 2, "did you mean 'model'"),
        ("load model --tp-szie 2", 2, "did you mean '--tp-size'"),
        ("load model --tp-size two", 2, "tp_size='two'"),
        ("load model --tp-size 2 --tp-rank 2", 2, "outside tp_size"),
        ("load model --layout fuse", 2, "'fused'"),
        ("load model --device cuda:99", 2, "unavailable"),
        ("load model --expert-placement [[", 2, "--expert-placement is not valid"),
        ("load model --set tp_szie=2", 2, "did you mean 'tp_size'"),
        ("load model --set log.levl=info", 2, "did you mean 'log.level'"),
        ("load model --set tp_size", 2, "KEY=VALUE"),
        ("load model --config nowhere.yaml", 2, "cannot read nowhere.yaml"),
        ("load model --log-file no/where", 2, "cannot log"),
        ("plan model --tp-size 3", 2, "tp_size values that work for all of these weights: 1, 2, 4"),
        ("plan model --device-memory lots", 2, "is not a size"),
        ("shard model model", 2, "source itself"),
        ("synth out", 2, "needs"),
        ("synth out --seed x", 2, "seed='x'"),
        ("synth model/config.json/out --like model", 3, "cannot write"),
    ],
)
def test_an_error_is_one_message_and_an_exit_code(run, line, code, message):
    found, out, err = run(line)
    assert (found, out) == (code, "") and message in err and err.count("weightlib: error:") == 1
    assert json.loads(run(f"{line} --json")[1])["problems"]


def test_ctrl_c_leaves_an_output_that_a_rerun_finishes(run, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("weightlib.tools.sharding.batches", interrupt)
        assert run("shard model out --tp-size 2") == (130, "", "weightlib: interrupted\n")
    assert "is incomplete" in run("load out --tp-size 2")[2]
    assert run("shard model out --tp-size 2")[0] == run("verify out")[0] == 0


def test_names_cannot_drive_the_terminal(run, tmp_path):
    tensors = llama_tensors(llama_config())
    save(tmp_path / "odd", tensors | {"\x1b[2J": tensors["model.norm.weight"] / 0}, llama_config())
    for command in ("inspect", "verify", "load"):
        text = "".join(run(f"{command} odd")[1:])
        assert "\x1b" not in text and "\\x1b[2J" in text


def test_logs_name_the_rank_and_only_rank_0_speaks(run, tmp_path, monkeypatch):
    line = "shard model out --tp-size 2 --world-size 2 --log-level INFO --log-file rank{rank}.log"
    assert "[rank 0] INFO wrote dense-tp0" in run(line)[2]
    monkeypatch.setenv("RANK", "1")
    assert run(line)[2] == ""
    assert run(f"{line} --layout fused")[0] == 2
    log = (tmp_path / "rank1.log").read_text()
    assert "[rank 1] INFO wrote dense-tp1" in log and "[rank 1] CRITICAL" in log


needs_dev_full = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")


@needs_dev_full
def test_a_full_log_does_not_stop_the_command(run):
    code, out, err = run("load model --log-file /dev/full --log-level info")
    assert (code, "tensors" in out, "Traceback" in err, err.count("cannot log to /dev/full")) == (0, True, False, 1)


@needs_dev_full
@pytest.mark.parametrize(
    ("words", "code"),
    [("--help >/dev/full", 3), ("load --json >/dev/full", 2), ("load 2>/dev/full", 2), ("load --json >&- 2>&-", 2)],
)
def test_full_or_closed_streams_leave_the_exit_code_true(words, code):
    line = f"env -u PYTHONUNBUFFERED {shlex.quote(sys.executable)} -m weightlib {words}"
    done = subprocess.run(line, shell=True, capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr, "Exception" in done.stderr) == (code, False, False)


@needs_dev_full
def test_a_report_that_cannot_be_written(run):
    with open("/dev/full", "w") as full, contextlib.redirect_stdout(full):
        code, _, err = run("inspect model --json")
    assert code == 3 and "cannot write to standard output" in err


@pytest.mark.parametrize("way", ["--ignore stray", "--family none"])
def test_the_ways_through_that_a_report_names(run, tmp_path, way):
    config = llama_config()
    save(tmp_path / "extra", llama_tensors(config) | {"stray.weight": torch.ones(1, 32)}, config)
    code, out, _ = run("verify extra")
    assert code == 1 and "ignore=" in out and "family='none'" in out
    assert "would be refused" in run("inspect extra")[1]
    assert run(f"verify extra {way}")[0] == 0
    assert "would be refused" not in run(f"inspect extra {way}")[1]
